// These vector operations are written once for every tier.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include TAUT_SIMD_HEADER

namespace taut {

constexpr int kBlockFloats = kBlockVectors * kLanes;

TAUT_INLINE Floats splat(float value) { return value - Floats{}; }
TAUT_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
TAUT_INLINE Ints magnitude_bits(Floats v) { return Ints(v) & 0x7fffffff; }
TAUT_INLINE Floats abs(Floats v) { return Floats(magnitude_bits(v)); }

// Both return `b` when either side is NaN.
template <class V>
TAUT_INLINE V max(V a, V b) {
    return a > b ? a : b;
}
template <class V>
TAUT_INLINE V min(V a, V b) {
    return a < b ? a : b;
}
// Beside a constant, GCC makes those a comparison and a blend.
#if TAUT_LANES == 8
TAUT_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TAUT_INLINE Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
#endif

// Adding this to a float below 2^22 rounds it to an integer, which then fills the low bits.
constexpr float kRounder = 0x1.8p23f;
TAUT_INLINE Floats round_nearest(Floats v) { return (v + kRounder) - kRounder; }
TAUT_INLINE Ints round_to_ints(Floats v) { return Ints(Words(v + kRounder) - Words(splat(kRounder))); }

TAUT_INLINE Ints lane_numbers() {
    Ints numbers{};
    TAUT_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
    return numbers;
}

// Loads the first `count` floats, or a whole vector when there are more; missing lanes read as zero.
TAUT_INLINE Floats load_some(const float* from, int count) {
    if (count >= kLanes) [[likely]]
        return load<Floats>(from);
    float some[kLanes] = {};
    for (int lane = 0; lane < count; ++lane) some[lane] = from[lane];
    return load<Floats>(some);
}

TAUT_INLINE void store_some(float* to, Floats v, int count) {
    if (count >= kLanes) [[likely]]
        return store(to, v);
    float all[kLanes];
    store(all, v);
    for (int lane = 0; lane < count; ++lane) to[lane] = all[lane];
}

// Lane i of the result is lane kPick(i) of `a` followed by `b`.
template <auto kPick, class V>
TAUT_INLINE V shuffle(V a, V b) {
    return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__
        return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
        return __builtin_shuffle(a, b, Ints{kPick(kLane)...});
#endif
    }(std::make_integer_sequence<int, kLanes>{});
}

template <int kDistance>
constexpr int partner_lane(int lane) {
    return lane ^ kDistance;
}
template <int kDistance>
constexpr int low_lane(int lane) {
    return lane & kDistance ? kLanes + (lane ^ kDistance) : lane;
}
template <int kDistance>
constexpr int high_lane(int lane) {
    return lane & kDistance ? kLanes + lane : lane ^ kDistance;
}

template <int kDistance, class V>
TAUT_INLINE V swap_lanes(V v) {
    return shuffle<partner_lane<kDistance>>(v, v);
}

// Every lane of the result holds the whole reduction.
template <int kDistance = kLanes / 2, class V, class Combine>
TAUT_INLINE V reduce(V v, Combine combine) {
    v = combine(v, swap_lanes<kDistance>(v));
    if constexpr (kDistance > 1) return reduce<kDistance / 2>(v, combine);
    return v;
}
template <class V>
TAUT_INLINE V sum_lanes(V v) {
    return reduce(v, [](V a, V b) { return a + b; });
}
template <class V>
TAUT_INLINE V max_lanes(V v) {
    return reduce(v, [](V a, V b) { return max(a, b); });
}

template <int kDistance = kLanes / 2>
TAUT_INLINE void transpose(Floats (&rows)[kLanes]) {
    TAUT_UNROLL for (int row = 0; row < kLanes; ++row) {
        if (row & kDistance) continue;
        Floats a = rows[row], b = rows[row + kDistance];
        rows[row] = shuffle<low_lane<kDistance>>(a, b);
        rows[row + kDistance] = shuffle<high_lane<kDistance>>(a, b);
    }
    if constexpr (kDistance > 1) transpose<kDistance / 2>(rows);
}

// Returns 2^x to 3e-7. It clamps x to [-100, 100], so that no result is subnormal or infinite.
TAUT_INLINE Floats exp2(Floats x) {
    x = min(splat(100), max(splat(-100), x));
    Floats shifted = x + kRounder, fraction = x - (shifted - kRounder);
    Floats power = splat(1.5403530e-4f);
    constexpr float kTerms[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.0f};
    TAUT_UNROLL for (float term : kTerms) power = fma(power, fraction, splat(term));
    return power * Floats((Words(shifted) + 127) << 23);
}
constexpr float kLog2E = 1.44269504f;

// Calls `body` with `count`, which lies in kLeast..kMost, as a compile-time constant.
template <int kMost, int kLeast = 1, class Body>
TAUT_INLINE void with_constant(int count, Body body) {
    if constexpr (kMost > kLeast) {
        if (count < kMost) return with_constant<kMost - 1, kLeast>(count, body);
    }
    body(std::integral_constant<int, kMost>{});
}

// Makes the compiler keep an array in memory and read it from there, where loads are cheaper than its shuffles.
template <class T>
TAUT_INLINE void spill(T& array) {
    asm volatile("" : "+m"(array));
}

TAUT_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 3); }
TAUT_INLINE void prefetch_to_l2(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace taut
