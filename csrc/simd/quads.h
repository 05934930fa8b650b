// Converts between groups of four numbers and vectors that hold one number of each group.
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

#if TAUT_LANES == 8
// AVX2 shuffles slowly across its halves, so the loads and stores make that move.
TAUT_INLINE std::array<Floats, 4> transpose_halves(Floats a, Floats b, Floats c, Floats d) {
    const __m256 ab0 = _mm256_unpacklo_ps(a, b), ab1 = _mm256_unpackhi_ps(a, b);
    const __m256 cd0 = _mm256_unpacklo_ps(c, d), cd1 = _mm256_unpackhi_ps(c, d);
    return {_mm256_shuffle_ps(ab0, cd0, 0x44), _mm256_shuffle_ps(ab0, cd0, 0xee), _mm256_shuffle_ps(ab1, cd1, 0x44),
            _mm256_shuffle_ps(ab1, cd1, 0xee)};
}

TAUT_INLINE std::array<Floats, 4> load_quads(const float* from, int stride = 4) {
    auto both = [=](int k) { return _mm256_loadu2_m128(from + (k + 4) * stride, from + k * stride); };
    return transpose_halves(both(0), both(1), both(2), both(3));
}

TAUT_INLINE void store_quads(float* to, Floats x, Floats y, Floats z, Floats w) {
    const auto quads = transpose_halves(x, y, z, w);
    TAUT_UNROLL for (int k = 0; k < 4; ++k) _mm256_storeu2_m128(to + 4 * (k + 4), to + 4 * k, quads[k]);
}
#else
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

#endif

// From a line of 16 floats for each lane, writes a vector for each of its columns.
TAUT_INLINE void transpose_lines(Floats (&lines)[16 / kLanes][kLanes], Floats* columns) {
#if TAUT_LANES == 8
    spill(lines);
    TAUT_UNROLL for (int at = 0; at < 16; at += 4) {
        const auto four = load_quads(reinterpret_cast<const float*>(lines[at / kLanes]) + at % kLanes, kLanes);
        TAUT_UNROLL for (int k = 0; k < 4; ++k) columns[at + k] = four[k];
    }
#else
    TAUT_UNROLL for (int part = 0; part < 16 / kLanes; ++part) {
        transpose(lines[part]);
        TAUT_UNROLL for (int lane = 0; lane < kLanes; ++lane) columns[part * kLanes + lane] = lines[part][lane];
    }
#endif
}

// Repeats two consecutive floats.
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
