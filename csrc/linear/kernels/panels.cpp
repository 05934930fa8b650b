// Holds the parts of a product that know no storage, so that they are compiled once.
#include "linear/kernels/byte_panel.h"
#include "linear/kernels/widened.h"

namespace taut {

template <bool kFullRange, int kRows>
__attribute__((noinline)) void multiply_block(BytePanel& panel, const Operand& x, int row, float* totals) {
    const size_t stride = panel.group_size;
    const uint8_t* upcoming = panel.upcoming;
    const size_t pace = panel.pace;
    size_t entry = size_t(panel.first_group) * x.rows + row;
    for (int quad = 0, group = 0; quad < panel.quads; quad += stride / 4, ++group, entry += x.rows) {
        for (size_t at = 0; at < kRows * stride; at += 64) prefetch(x.data + (entry + kRows) * stride + at);
        for (int first = 0; first < kPanelVectors; first += kBlockVectors) {
            Ints sums[kRows][kBlockVectors];
            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) sums[r][v] =
                    initial_sum(panel.zero, x.sums[entry + r]);
            }
            const uint8_t* inputs = x.data + entry * stride;
            const uint8_t* const end = inputs + std::min<size_t>(stride, 4 * (panel.quads - quad));
            const Words* weights = &panel.weights[quad][first];
            do {
                TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                    Words quad_inputs = splat_quad(inputs + r * stride);
                    TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                        sums[r][v] = dot<kFullRange>(sums[r][v], weights[v], quad_inputs);
                    }
                }
                prefetch_to_l2(upcoming += pace), prefetch_to_l2(upcoming += pace);
                inputs += 4, weights += kPanelVectors;
            } while (inputs != end);
            Floats scales[kBlockVectors];
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) scales[v] = panel.scales[group][first + v];
            const float* input_scales = x.scales + entry;
            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                Floats input_scale = splat(input_scales[r]);
                TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                    float* total = totals + r * kPanelOutputs + (first + v) * kLanes;
                    store(total, fma(to_floats(sums[r][v]), scales[v] * input_scale, load<Floats>(total)));
                }
            }
        }
    }
    panel.upcoming = upcoming;
}

template <bool kFullRange>
void multiply_byte_panel(const Matrix& matrix, const Operand& x, BytePanel& panel, int first_tile, int tiles,
                         bool finishes, Rows output, float* totals) {
    load_scales(matrix, panel, first_tile, tiles);
    multiply_rows(matrix, x.rows, first_tile, tiles, panel.first_group == 0, finishes, Upcoming(), output, totals,
                  [&](int row, auto count, float* sums) { multiply_block<kFullRange, count>(panel, x, row, sums); });
}

template void multiply_byte_panel<false>(const Matrix&, const Operand&, BytePanel&, int, int, bool, Rows, float*);
template void multiply_byte_panel<true>(const Matrix&, const Operand&, BytePanel&, int, int, bool, Rows, float*);

// An offset meets only the sum of its group's inputs, so this is a second product with a column for each group.
void subtract_offsets(const Matrix& matrix, const Operand& x, int first, int last, Rows output) {
    const int groups = ceil_div(matrix.inputs, matrix.group);
    constexpr int kRowsAtOnce = std::max(1, 8 / kTileVectors);
    for (int row = 0; row < x.rows; row += kRowsAtOnce)
        with_constant<kRowsAtOnce>(x.rows - row, [&](auto count) {
            constexpr int kRows = count;
            for (int tile = first; tile < last; ++tile) {
                Floats totals[kRows][kTileVectors] = {};
                size_t at = size_t(tile) * groups * kTileOutputs;
                for (int entry = row; entry < groups * x.rows; entry += x.rows, at += kTileOutputs) {
                    Floats offsets[kTileVectors];
                    TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) offsets[v] =
                        group_offsets(matrix, at + v * kLanes);
                    TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                        const Floats sum = splat(x.scales[entry + r] * float(x.sums[entry + r]));
                        TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) totals[r][v] =
                            fma(offsets[v], sum, totals[r][v]);
                    }
                }
                for (int r = 0; r < kRows; ++r)
                    for (int v = 0, column = tile * kTileOutputs; v < kTileVectors && column < matrix.outputs;
                         ++v, column += kLanes) {
                        float* place = output[row + r] + column;
                        const int left = matrix.outputs - column;
                        store_some(place, load_some(place, left) - totals[r][v] * matrix.scale, left);
                    }
            }
        });
}

void multiply_float_panel(const Matrix& matrix, const Operand& x, const float* panel, int first_tile, int tiles,
                          int input, Rows output, float* totals) {
    const int depth = std::min(kDenseChunk, round_up(matrix.inputs, kUnitInputs) - input);
    auto multiply = [&](int row, auto count, float* sums) {
        const float* inputs = reinterpret_cast<const float*>(x.data) + size_t(input) * x.rows + row * kDenseChunk;
        for (int at = 0; at < count * kDenseChunk; at += 16) prefetch_to_l2(inputs + 16 * kDenseChunk + at);
        accumulate_panel<count>(sums, inputs, kDenseChunk, depth, panel);
    };
    multiply_rows(matrix, x.rows, first_tile, tiles, input == 0, input + kDenseChunk >= matrix.inputs, Upcoming(),
                  output, totals, multiply);
}

}  // namespace taut
