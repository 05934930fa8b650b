// Moves a panel's targets by the errors of earlier visits, as both kinds of rounding do.
#pragma once

#include "fitting/contract.h"
#include "simd/blocks.h"

namespace taut {

// `feedback` has a row of `stride` floats for each of `count` targets. It and `errors` begin at the first of `depth`
// earlier visits.
inline void absorb_errors(float* targets, int count, const float* feedback, size_t stride, const float* errors,
                          int depth) {
    constexpr int kDepth = 128;
    for (int earlier = 0; earlier < depth; earlier += kDepth)
        for_row_blocks(count, [&](int j, auto rows) {
            const float* own = feedback + j * stride + earlier;
            for (int row = 0; row < rows; ++row)
                for (int at = 0; at < kDepth; at += 16) prefetch_to_l2(own + row * stride + kDepth + at);
            accumulate_panel<rows>(targets + j * kPanelOutputs, own, stride, std::min(kDepth, depth - earlier),
                                   errors + size_t(earlier) * kPanelOutputs);
        });
}

}  // namespace taut
