// In latent attention with absorbed projections, a token's value is also most of its key, and is stored once.
// Speed:  bound by arithmetic, since many query heads share a page. Values lie slot by slot, so a lane is a channel
//         here, and a vector's worth of slots is expanded into L1 once for all the queries.
#pragma once

#include "attention/kernels/pages.h"
#include "simd/quads.h"

namespace taut {

template <int kRows>
__attribute__((noinline)) void score_expanded(const float* values, int width, const float* queries, size_t stride,
                                              float* scores) {
    static_assert(kLanes % kBlockVectors == 0);
    Floats products[kRows][kLanes];
    for (int first = 0; first < kLanes; first += kBlockVectors) {
        Floats sums[kRows][kBlockVectors] = {};
        _Pragma("GCC unroll 2") for (int at = 0; at < width; at += kLanes) {
            Floats column[kBlockVectors];
            TAUT_UNROLL for (int s = 0; s < kBlockVectors; ++s) column[s] =
                load<Floats>(values + (first + s) * width + at);
            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                const Floats query = load<Floats>(queries + r * stride + at);
                TAUT_UNROLL for (int s = 0; s < kBlockVectors; ++s) sums[r][s] = fma(query, column[s], sums[r][s]);
            }
        }
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int s = 0; s < kBlockVectors; ++s) products[r][first + s] = sums[r][s];
        }
    }
    for (int r = 0; r < kRows; ++r) store(scores + r * kPageSlots, sum_each(products[r]));
}

// Computes the products of `rows` queries with the values in the first `slots` slots of an open or a packed page.
// `expanded` has room for kLanes values.
template <class AnyPage>
inline void score_values(const AnyPage& page, int width, int slots, Rows queries, int rows, PageWeights* scores,
                         float* expanded) {
    for (int first = 0; first < slots; first += kLanes) {
        for (int slot = 0; slot < kLanes; ++slot)
            load_value(page, std::min(first + slot, slots - 1), expanded + slot * width);
        for_even_row_blocks(rows, [&](int row, auto count) {
            score_expanded<count>(expanded, width, queries[row], queries.stride, scores[row] + first);
        });
    }
}

}  // namespace taut
