// Reads what integer codes keep for each group: a scale, and for some formats an offset that is taken from every
// weight. Twin: taut.formats.grouped.GroupedMatrix.group_scales and group_offsets.
#pragma once

#include "linear/kernels/codes.h"

namespace taut {

constexpr int kCoarseGroups = 8;  // This many stepped scales share a coarse one.

// `at` counts outputs through [tile][group][16], as the fine arrays lie.
TAUT_INLINE Floats load_coarse(const uint16_t* coarse, size_t at) {
    return load_f16(coarse + at / (kCoarseGroups * kTileOutputs) * kTileOutputs + at % kTileOutputs);
}

// Loads the scales of kLanes outputs, from number `at` on.
struct GroupScales {
    const uint8_t* data;
    const uint16_t* coarse;
    bool halves;
    explicit GroupScales(const Matrix& matrix)
        : data(matrix.scales), coarse(matrix.coarse_scales), halves(matrix.scaling == Scaling::f16) {}
    const uint8_t* address(size_t at) const { return data + (at << halves); }
    TAUT_INLINE Floats operator()(size_t at) const {
        if (halves) [[likely]]
            return load_f16(data + 2 * at);
        return coarse ? to_floats(Ints(load_u8(data + at) << 24) >> 24) * load_coarse(coarse, at)
                      : load_e8m0(data + at);
    }
};

TAUT_INLINE Floats group_offsets(const Matrix& matrix, size_t at) {
    const Floats unit = matrix.coarse_offsets ? load_coarse(matrix.coarse_offsets, at) : GroupScales(matrix)(at);
    const Floats offsets = to_floats(Ints(load_u8(matrix.zeros + at))) * unit;
    // The readers centre wide codes on zero, and with offsets those count from zero instead.
    return matrix.bits <= 4 ? offsets : offsets - GroupScales(matrix)(at) * float(1 << (matrix.bits - 1));
}

// An offset meets only the sum of its group's inputs, so this is a second product with a column for each group.
__attribute__((noinline)) inline void subtract_offsets(const Matrix& matrix, const Operand& x, int first, int last,
                                                       Rows output) {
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

}  // namespace taut
