// Multiplies floats in blocks of sums that stay in registers.
#pragma once

#include "simd/simd.h"

namespace taut {

constexpr int kPanelWidth = 64;  // A panel is a matrix in L1 whose rows have this many floats.

// Computes sums[r][v] += left[r][k] * right(k, v), for k in rising order whatever the block's shape.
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

// Does the same on sums that live in memory. Both `totals` and `right` are panels.
template <int kRows>
__attribute__((noinline)) void accumulate_panel(float* totals, const float* left, size_t stride, int depth,
                                                const float* right) {
    for (int first = 0; first < kPanelWidth; first += kBlockFloats) {
        Floats sums[kRows][kBlockVectors];
        auto at = [&](int row, int v) { return row * kPanelWidth + first + v * kLanes; };
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) sums[r][v] = load<Floats>(totals + at(r, v));
        }
        accumulate(sums, left, stride, depth, [&](int k, int v) { return load<Floats>(right + at(k, v)); });
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) store(totals + at(r, v), sums[r][v]);
        }
    }
}

// Calls body(first row, row count as a constant) over `rows`, kMost at a time.
template <int kMost = kBlockRows, class Body>
TAUT_INLINE void for_row_blocks(int rows, Body body) {
    for (int row = 0; row < rows; row += kMost)
        with_constant<kMost>(std::min(kMost, rows - row), [&](auto count) { body(row, count); });
}

}  // namespace taut
