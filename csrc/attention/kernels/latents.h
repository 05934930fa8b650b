// With Palu's latents, a group of heads caches its coordinates in a basis, and keys are rebuilt a page at a time.
// Speed:  bound by that rebuilding, which takes rank / 2 times the arithmetic of one query's attention.
#pragma once

#include "attention/kernels/pages.h"

namespace taut {

inline void to_latent(const Attention& job, const float* heads, const float* basis, int rank, float* latent) {
    const int size = job.head_size;
    for_vector_blocks<1>(rank / kLanes, [&](int first, auto count) {
        constexpr int kCount = count;
        Floats sums[1][kCount] = {};
        for (int head = 0; head < job.latents.heads; ++head)
            accumulate(sums, heads + head * job.head_stride, 0, size, [&](int k, int v) {
                return load<Floats>(basis + size_t(head * size + k) * rank + (first + v) * kLanes);
            });
        TAUT_UNROLL for (int v = 0; v < kCount; ++v) store(latent + (first + v) * kLanes, sums[0][v]);
    });
}

// Writes one head's rotated keys, as [dimension][slot].
inline void rebuild_keys(const Attention& job, const Page& page, int number, PageWeights* keys) {
    const int rank = page.key_width, half = job.rotary / 2;
    const float* basis = job.latents.keys + size_t(job.latents.member) * job.head_size * rank;
    for_row_blocks(job.head_size, [&](int dimension, auto count) {
        score_open<count, false>(page, basis + dimension * rank, rank, kPageVectors, keys + dimension, 0);
    });
    const float* angles = job.latents.past_angles + size_t(number) * job.rotary * kPageSlots;
    for (int i = 0; i < half; ++i)
        for (int slot = 0; slot < kPageSlots; slot += kLanes) {
            const Floats cosine = load<Floats>(angles + i * kPageSlots + slot);
            const Floats sine = load<Floats>(angles + (half + i) * kPageSlots + slot);
            const Floats a = load<Floats>(keys[i] + slot), b = load<Floats>(keys[half + i] + slot);
            store(keys[i] + slot, a * cosine - b * sine);
            store(keys[half + i] + slot, b * cosine + a * sine);
        }
}

template <int kRows>
TAUT_INLINE void score_rebuilt(const PageWeights* keys, int size, const float* queries, size_t stride,
                               PageWeights* found) {
    static_assert(kPageSlots == kPanelWidth);
    std::memset(found, 0, kRows * sizeof(PageWeights));
    accumulate_panel<kRows>(found[0], queries, stride, size, keys[0]);
}

inline void from_latent(const Attention& job, const float* latent, float factor, float* head) {
    const int rank = job.shape.value_width;
    const float* basis = job.latents.values + size_t(job.latents.member) * job.head_size * rank;
    for (int dimension = 0; dimension < job.head_size; ++dimension, basis += rank) {
        Floats sum{};
        for (int at = 0; at < rank; at += kLanes) sum = fma(load<Floats>(basis + at), load<Floats>(latent + at), sum);
        head[dimension] = sum_lanes(sum)[0] * factor;
    }
}

}  // namespace taut
