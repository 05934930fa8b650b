// Moving between records of four numbers and vectors that hold one field of many records.
#pragma once

#include <array>

#include "simd/simd.h"

namespace taut {

using Quad = float __attribute__((vector_size(16)));
using DoubleQuad = double __attribute__((vector_size(32)));

TAUT_INLINE DoubleQuad widen_quad(const float* from) {
#ifdef __AVX__
    return _mm256_cvtps_pd(load<Quad>(from));  // GCC 12 would convert it in halves.
#else
    return __builtin_convertvector(load<Quad>(from), DoubleQuad);
#endif
}

template <int kParity>
constexpr int alternate_lane(int lane) {
    return 2 * lane + kParity;
}
template <int kHalf>
constexpr int zipped_lane(int lane) {
    return lane % 2 * kLanes + kHalf * kLanes / 2 + lane / 2;
}

TAUT_INLINE std::array<Floats, 2> zip(Floats a, Floats b) {
    return {shuffle<zipped_lane<0>>(a, b), shuffle<zipped_lane<1>>(a, b)};
}
TAUT_INLINE std::array<Floats, 2> unzip(Floats a, Floats b) {
    return {shuffle<alternate_lane<0>>(a, b), shuffle<alternate_lane<1>>(a, b)};
}

TAUT_INLINE std::array<Floats, 4> load_quads(const float* from) {
    const auto [xz0, yw0] = unzip(load<Floats>(from), load<Floats>(from + kLanes));
    const auto [xz1, yw1] = unzip(load<Floats>(from + 2 * kLanes), load<Floats>(from + 3 * kLanes));
    const auto [x, z] = unzip(xz0, xz1);
    const auto [y, w] = unzip(yw0, yw1);
    return {x, y, z, w};
}

TAUT_INLINE void store_quads(float* to, Floats x, Floats y, Floats z, Floats w) {
    const auto xz = zip(x, z), yw = zip(y, w);
    TAUT_UNROLL for (int half = 0; half < 2; ++half) {
        const auto [low, high] = zip(xz[half], yw[half]);
        store(to + 2 * half * kLanes, low);
        store(to + (2 * half + 1) * kLanes, high);
    }
}

// Two consecutive floats, repeated.
TAUT_INLINE Floats splat_pair(const float* from) {
    using Longs = int64_t __attribute__((vector_size(4 * kLanes)));
    return Floats(Longs{} + load<int64_t>(from));
}

// Lane i of the result is the sum of the lanes of rows[i].
template <int kDistance = kLanes / 2>
TAUT_INLINE Floats sum_each(const Floats* rows) {
    Floats folded[kDistance];
    TAUT_UNROLL for (int row = 0; row < kDistance; ++row) {
        const Floats a = rows[row], b = rows[row + kDistance];
        folded[row] = shuffle<low_lane<kDistance>>(a, b) + shuffle<high_lane<kDistance>>(a, b);
    }
    if constexpr (kDistance > 1) return sum_each<kDistance / 2>(folded);
    return folded[0];
}

}  // namespace taut
