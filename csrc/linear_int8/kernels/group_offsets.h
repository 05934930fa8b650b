// Some formats take an offset from every weight of a group. It meets only the sum of the group's inputs, so the offsets
// are a second product, with a column for each group.
// Order:  groups are added in rising order, whatever the number of rows.
// Twin:   taut.formats.grouped.GroupedMatrix.group_offsets.
#pragma once

#include "linear_int8/kernels/group_scales.h"

namespace taut {

inline bool has_offsets(const Matrix& matrix) { return matrix.zeros || matrix.coarse_offsets; }

// Loads offsets as GroupScales loads scales.
struct GroupOffsets {
    GroupScales scales;
    const uint8_t* zeros;
    const uint16_t* halves;
    int zero_shift;
    float middle;  // The readers centre wide codes on zero, and with offsets those count from zero instead.
    explicit GroupOffsets(const Matrix& matrix)
        : scales(matrix),
          zeros(matrix.zeros),
          halves(matrix.coarse_offsets),
          zero_shift(matrix.scaling == Scaling::nibbles ? 4 : 0),
          middle(matrix.bits <= 4 ? 0 : 1 << (matrix.bits - 1)) {}
    const void* address(size_t at) const { return zeros ? static_cast<const void*>(zeros + at) : halves + at; }
    TAUT_INLINE Floats load_zeros(size_t at, int shift) const { return to_floats(Ints(load_u8(zeros + at) >> shift)); }
    TAUT_INLINE Floats operator()(size_t at) const {
        const Floats offsets = zeros
                                   ? load_zeros(at, zero_shift) * (halves ? scales.load_coarse(halves, at) : scales(at))
                                   : load_f16(halves + at);
        return middle ? offsets - scales(at) * middle : offsets;
    }

    // `decoded` holds the span's scales.
    TAUT_INLINE void each_of_span(size_t at, int count, const Floats (*decoded)[kTileVectors], auto use) const {
        auto each = [&](auto load) __attribute__((always_inline)) {
            if (!middle) return each_vector(count, [&](int g, int v, int i) { use(g, v, load(g, v, at + i)); });
            each_vector(count, [&](int g, int v, int i) { use(g, v, load(g, v, at + i) - decoded[g][v] * middle); });
        };
        prefetch_span(address(at), count * kTileOutputs << !zeros);
        if (!zeros) return each([&](int, int, size_t i) { return load_f16(halves + i); });
        if (!halves) return each([&](int g, int v, size_t i) { return load_zeros(i, 0) * decoded[g][v]; });
        const auto shared = scales.coarse_of_tile(halves, at);
        if (zero_shift) return each([&](int, int v, size_t i) { return load_zeros(i, 4) * shared[v]; });
        each([&](int, int v, size_t i) { return load_zeros(i, 0) * shared[v]; });
    }
};

TAUT_INLINE float input_sum(const Operand& x, size_t entry) { return x.scales[entry] * float(x.sums[entry]); }

TAUT_INLINE void take_from_output(const Matrix& matrix, Floats total, int first_output, float* row) {
    const int left = matrix.outputs - first_output;
    if (left > 0) store_some(row + first_output, load_some(row + first_output, left) - total * matrix.scale, left);
}

// A few rows use each offset as it is decoded.
template <int kRows>
__attribute__((noinline)) void stream_offsets(const Matrix& matrix, const Operand& x, int first, int last,
                                              Rows output) {
    const GroupOffsets offsets(matrix);
    const int groups = ceil_div(matrix.inputs, matrix.group);
    for (int tile = first; tile < last; ++tile) {
        Floats totals[kRows][kTileVectors] = {};
        size_t at = size_t(tile) * groups * kTileOutputs;
        for (int group = 0; group < groups; ++group, at += kTileOutputs) {
            prefetch(offsets.address(at + 64 * kTileOutputs));
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                const Floats offset = offsets(at + v * kLanes);
                TAUT_UNROLL for (int r = 0; r < kRows; ++r) totals[r][v] =
                    fma(offset, splat(input_sum(x, group * kRows + r)), totals[r][v]);
            }
        }
        for (int r = 0; r < kRows; ++r)
            for (int v = 0; v < kTileVectors; ++v)
                take_from_output(matrix, totals[r][v], tile * kTileOutputs + v * kLanes, output[r]);
    }
}

// More rows share a panel of decoded offsets. A short panel repeats its last tile.
__attribute__((noinline)) inline void panel_offsets(const Matrix& given, const Operand& x, int first, int last,
                                                    Rows output, float* totals) {
    constexpr int kDepth = 64;
    const Matrix matrix = given;  // The stores below could alias the original.
    const GroupOffsets offsets(matrix);
    const int groups = ceil_div(matrix.inputs, matrix.group);
    Floats panel[kDepth][kPanelVectors];
    float sums[kBlockRows][kDepth];
    for (; first < last; first += kPanelTiles)
        for (int start = 0; start < groups; start += kDepth) {
            const int depth = std::min(kDepth, groups - start), tiles = std::min(kPanelTiles, last - first);
            for (int v = 0; v < kPanelVectors; ++v) {
                const size_t tile = first + std::min(v / kTileVectors, tiles - 1);
                const size_t at = (tile * groups + start) * kTileOutputs + v % kTileVectors * kLanes;
                for (int group = 0; group < depth; ++group) panel[group][v] = offsets(at + group * kTileOutputs);
            }
            for_row_blocks(x.rows, [&](int row, auto count) {
                constexpr int kRows = count;
                float* own = totals + row * kPanelOutputs;
                if (!start) std::fill_n(own, kRows * kPanelOutputs, 0);
                for (int group = 0; group < depth; ++group) {
                    const size_t entry = size_t(start + group) * x.rows + row;
                    TAUT_UNROLL for (int r = 0; r < kRows; ++r) sums[r][group] = input_sum(x, entry + r);
                }
                accumulate_panel<kRows>(own, sums[0], kDepth, depth, reinterpret_cast<const float*>(panel));
                for (int r = 0; start + depth == groups && r < kRows; ++r)
                    for (int at = 0; at < tiles * kTileOutputs; at += kLanes)
                        take_from_output(matrix, load<Floats>(own + r * kPanelOutputs + at), first * kTileOutputs + at,
                                         output[row + r]);
            });
        }
}

inline void subtract_offsets(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* totals) {
    if (x.rows > kStreamRows) return panel_offsets(matrix, x, first, last, output, totals);
    with_constant<kStreamRows>(x.rows, [&](auto rows) { stream_offsets<rows>(matrix, x, first, last, output); });
}

}  // namespace taut
