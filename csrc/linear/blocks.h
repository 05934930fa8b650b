// What every product shares: the float register block, and the last step of an output.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace taut {

constexpr int kTileVectors = kTileOutputs / kLanes;
constexpr int kPanelTiles = kPanelOutputs / kTileOutputs;
constexpr int kPanelVectors = kPanelOutputs / kLanes;

// sums[r][v] += left[r][k] * right(k, v), for k in rising order whatever the block's shape.
template <int kRows, int kVectors, class Right>
TAUT_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const float* left, size_t stride, int depth, Right right) {
    _Pragma("GCC unroll 2") for (int k = 0; k < depth; ++k) {
        Floats column[kVectors];
        TAUT_UNROLL for (int v = 0; v < kVectors; ++v) column[v] = right(k, v);
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            Floats factor = splat(left[r * stride + k]);
            TAUT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(factor, column[v], sums[r][v]);
        }
    }
}

// The same on sums that live in memory, with `right` as rows of kPanelOutputs floats.
template <int kRows>
__attribute__((noinline)) void accumulate_panel(float* totals, const float* left, size_t stride, int depth,
                                                const float* right) {
    for (int first = 0; first < kPanelOutputs; first += kBlockFloats) {
        Floats sums[kRows][kBlockVectors];
        auto at = [&](int row, int v) { return row * kPanelOutputs + first + v * kLanes; };
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) sums[r][v] = load<Floats>(totals + at(r, v));
        }
        accumulate(sums, left, stride, depth, [&](int k, int v) { return load<Floats>(right + at(k, v)); });
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) store(totals + at(r, v), sums[r][v]);
        }
    }
}

// Calls body(first row, row count as a constant) over `rows`, kBlockRows at a time.
template <class Body>
TAUT_INLINE void for_row_blocks(int rows, Body body) {
    for (int row = 0; row < rows; row += kBlockRows)
        with_constant<kBlockRows>(std::min(kBlockRows, rows - row), [&](auto count) { body(row, count); });
}

TAUT_INLINE void finish(const Matrix& matrix, Floats total, int first_output, float* row) {
    int count = matrix.outputs - first_output;
    if (count <= 0) return;
    total *= matrix.scale;
    if (matrix.bias) total += load_some(matrix.bias + first_output, count);
    store_some(row + first_output, total, count);
}

// Writes the outputs of `tiles` tiles from a [row][kPanelOutputs] array.
inline void finish_panel(const Matrix& matrix, const float* totals, int rows, int first_tile, int tiles, Rows output) {
    const Matrix local = matrix;  // The stores below could alias the original.
    for (int row = 0; row < rows; ++row)
        for (int at = 0; at < tiles * kTileOutputs; at += kLanes)
            finish(local, load<Floats>(totals + row * kPanelOutputs + at), first_tile * kTileOutputs + at, output[row]);
}

}  // namespace taut
