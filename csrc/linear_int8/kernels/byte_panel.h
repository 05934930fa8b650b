// This is the product of grouped.h for many rows. Codes are decoded into a panel in L1, which all rows then share.
#pragma once

#include "linear_int8/kernels/byte_readers.h"
#include "linear_int8/kernels/group_scales.h"

namespace taut {

struct GroupedShape {
    int units, groups, group_units;
    explicit GroupedShape(const Matrix& matrix)
        : units(ceil_div(matrix.inputs, kUnitInputs)),
          groups(ceil_div(matrix.inputs, matrix.group)),
          group_units(ceil_div(matrix.group, kUnitInputs)) {}
    int units_in(int group) const { return std::min(group_units, units - group * group_units); }
};

TAUT_INLINE Words splat_quad(const uint8_t* inputs) { return load<uint32_t>(inputs) + Words{}; }
TAUT_INLINE Ints initial_sum(int zero, int32_t input_sum) { return int32_t(-uint32_t(zero) * input_sum) + Ints{}; }

// Holds a few groups of kPanelOutputs outputs, decoded. From here on the product knows no format.
struct BytePanel {
    Words weights[kMaxGroup / 4][kPanelVectors];
    Floats scales[kMaxGroup / kMinGroup][kPanelVectors];
    int first_group, quads, group_size, zero;
    // The next tiles' codes are fetched from within the innermost loop, `pace` bytes twice an iteration. A burst of
    // prefetches anywhere else would stall the arithmetic just as the reads themselves would.
    const uint8_t *upcoming, *upcoming_end;
    size_t pace;
};

// Scales a group's sums, which are sum(row, vector), and adds them to the totals.
template <int kRows, int kVectors>
TAUT_INLINE void add_scaled(const Floats* group_scales, const float* input_scales, float* totals, auto sum) {
    Floats scales[kVectors];
    TAUT_UNROLL for (int v = 0; v < kVectors; ++v) scales[v] = group_scales[v];
    TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
        const Floats input_scale = splat(input_scales[r]);
        TAUT_UNROLL for (int v = 0; v < kVectors; ++v) {
            float* total = totals + r * kPanelOutputs + v * kLanes;
            store(total, fma(to_floats(sum(r, v)), scales[v] * input_scale, load<Floats>(total)));
        }
    }
}

template <bool kFullRange, bool kJoined, int kRows>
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
                        if constexpr (kJoined)
                            sums[r][v] = dot_of_two(sums[r][v], weights[v], quad_inputs, weights[kPanelVectors + v],
                                                    splat_quad(inputs + r * stride + 4));
                        else
                            sums[r][v] = dot<kFullRange>(sums[r][v], weights[v], quad_inputs);
                    }
                }
                prefetch_to_l2(upcoming += pace), prefetch_to_l2(upcoming += pace);
                inputs += 4 << kJoined, weights += kPanelVectors << kJoined;
            } while (inputs != end);
            add_scaled<kRows, kBlockVectors>(&panel.scales[group][first], x.scales + entry, totals + first * kLanes,
                                             [&](int r, int v) __attribute__((always_inline)) { return sums[r][v]; });
        }
    }
    panel.upcoming = upcoming;
}

// A byte is level + kZero unless it is `levels`. With `squares`, each two quads are replaced by their square_weights.
enum class Decoded { bytes, levels, squares };

// Decodes the next `units` units of a tile into its columns of a panel, which start at `weights`.
template <Decoded kForm = Decoded::bytes, class Reader>
__attribute__((noinline)) void decode_tile(const Reader& __restrict reader, const uint8_t* unit,
                                           typename Reader::Place& given, int units, Words* __restrict weights) {
    typename Reader::Place place = given;
    [[maybe_unused]] Words earlier[kTileVectors];
    for (; units > 0; --units, unit += Reader::kUnitBytes, weights += kUnitQuads * kPanelVectors) {
        reader.read(unit, place, 0, [&](int quad, int v, Words bytes) __attribute__((always_inline)) {
            Words* const own = weights + quad * kPanelVectors + v;
            if constexpr (kForm != Decoded::squares)
                *own = kForm == Decoded::levels ? add_to_bytes(bytes, -Reader::kZero) : bytes;
            else if (quad % 2 == 0)
                earlier[v] = bytes;
            else
                own[-kPanelVectors] = square_weights(0, earlier[v], bytes), *own = square_weights(1, earlier[v], bytes);
        });
    }
    given = place;
}

TAUT_INLINE void load_scales(const Matrix& matrix, BytePanel& panel, int first_tile, int tiles) {
    const GroupScales scales(matrix);
    const size_t tile_scales = ceil_div(matrix.inputs, matrix.group) * kTileOutputs;
    const int groups = ceil_div(4 * panel.quads, matrix.group);
    for (int v = 0; v < kPanelVectors; ++v) {
        const size_t tile = first_tile + std::min(v / kTileVectors, tiles - 1);
        size_t at = tile * tile_scales + panel.first_group * kTileOutputs + v % kTileVectors * kLanes;
        for (int group = 0; group < groups; ++group, at += kTileOutputs) {
            panel.scales[group][v] = scales(at);
            prefetch_to_l2(scales.address(at + kPanelTiles * tile_scales));
            prefetch(scales.address(at + groups * kTileOutputs));
        }
    }
}

// Gives a panel its scales, and multiplies all rows by it.
template <class Block>
__attribute__((noinline)) void multiply_byte_panel(const Matrix& matrix, const Operand& x, BytePanel& panel,
                                                   int first_tile, int tiles, bool finishes, Rows output,
                                                   float* totals) {
    load_scales(matrix, panel, first_tile, tiles);
    const size_t turns = size_t(ceil_div(x.rows, Block::kMostRows)) * Block::kUnitTurns * panel.quads / kUnitQuads;
    panel.pace = std::min<size_t>(64, (panel.upcoming_end - panel.upcoming + 2 * turns - 1) / (2 * turns));
    multiply_rows<Block::kMostRows>(
        matrix, x.rows, first_tile, tiles, panel.first_group == 0, finishes, Upcoming(), output, totals,
        [&](int row, auto count, float* sums) { Block::template multiply<count>(panel, x, row, sums); });
}
using PanelProduct = void(const Matrix&, const Operand&, BytePanel&, int, int, bool, Rows, float*);

// A block multiplies up to kMostRows rows by a panel, and takes kUnitTurns turns of its innermost loop for each unit.
template <bool kFullRange, bool kJoined>
struct DotBlock {
    // Two quads of weights leave registers for only three rows.
    static constexpr int kMostRows = kJoined ? 3 : kBlockRows;
    static constexpr int kUnitTurns = (kUnitQuads >> kJoined) * kPanelVectors / kBlockVectors;

    template <int kRows>
    static TAUT_INLINE void multiply(BytePanel& panel, const Operand& x, int row, float* totals) {
        multiply_block<kFullRange, kJoined, kRows>(panel, x, row, totals);
    }
};

// A short panel repeats its last tile.
template <Decoded kForm, class Reader>
void panel_grouped(const Reader& reader, int zero, PanelProduct* multiply, const Matrix& matrix, const Operand& x,
                   int first, int last, Rows output, float* totals) {
    const GroupedShape shape(matrix);
    const int span_groups = kMaxGroup / matrix.group, span = span_groups * matrix.group / kUnitInputs;
    const size_t unit_bytes = Reader::kUnitBytes, tile_bytes = shape.units * unit_bytes;
    BytePanel panel;
    panel.group_size = matrix.group, panel.zero = zero;
    for (; first < last; first += kPanelTiles) {
        const int tiles = std::min(kPanelTiles, last - first);
        typename Reader::Place places[kPanelTiles];
        for (int t = 0; t < kPanelTiles; ++t) places[t] = reader.start(first + std::min(t, tiles - 1));
        const uint8_t* const codes = matrix.data + first * tile_bytes;
        panel.first_group = 0;
        for (int unit = 0; unit < shape.units; unit += span, panel.first_group += span_groups) {
            const int units = std::min(span, shape.units - unit);
            panel.quads = units * kUnitQuads;
            for (int t = 0; t < kPanelTiles; ++t)
                decode_tile<kForm>(reader, codes + std::min(t, tiles - 1) * tile_bytes + unit * unit_bytes, places[t],
                                   units, &panel.weights[0][t * kTileVectors]);
            const bool finishes = unit + units == shape.units;
            panel.upcoming = codes + kPanelTiles * (tile_bytes + unit * unit_bytes);
            panel.upcoming_end = panel.upcoming + kPanelTiles * units * unit_bytes;
            multiply(matrix, x, panel, first, tiles, finishes, output, totals);
        }
    }
}

}  // namespace taut
