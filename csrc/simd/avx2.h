// This is AVX2 with FMA and F16C, compiled with and without AVX-VNNI. portable.h says what each operation means.
#pragma once

#include <immintrin.h>

#define TAUT_LANES 8
#include "simd/types.h"

namespace taut {

constexpr int kBlockVectors = 2, kBlockRows = 5, kStreamSums = 8;

TAUT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
TAUT_INLINE Floats sqrt(Floats v) { return _mm256_sqrt_ps(v); }
TAUT_INLINE unsigned lane_bits(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
TAUT_INLINE Ints pack_lanes(Ints v, unsigned bits) {
    const __m128i order = _mm_cvtsi64_si128(load<int64_t>(kPackOrders<1>[bits].data()));
    return Ints(_mm256_permutevar8x32_epi32(__m256i(v), _mm256_cvtepu8_epi32(order)));
}
TAUT_INLINE Ints load_first(const int32_t* from, int count) {
    return Ints(_mm256_maskload_epi32(from, __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count)));
}
TAUT_INLINE Floats load_f16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
TAUT_INLINE Ints load_i16(const void* from) { return Ints(_mm256_cvtepi16_epi32(load<__m128i>(from))); }
TAUT_INLINE void store_f16(void* to, Floats v) { store(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
TAUT_INLINE void store_i8(void* to, Ints v) {
    __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
    store(to, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}
TAUT_INLINE Words load_table(const void* from) { return Words(_mm256_broadcastsi128_si256(load<__m128i>(from))); }
TAUT_INLINE Words look_up_bytes(Words table, Words at) {
    return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(at)));
}
TAUT_INLINE Ints load_i8(const void* from) {
    return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
TAUT_INLINE Words load_u8(const void* from) {
    return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}
TAUT_INLINE uint64_t zero_bytes(Words v) {
    return uint32_t(_mm256_movemask_epi8(_mm256_cmpeq_epi8(__m256i(v), __m256i{})));
}
TAUT_INLINE Floats look_up_floats(const void* table, Words at) {
    const Floats low = load<Floats>(table), high = load<Floats>(static_cast<const uint8_t*>(table) + 32);
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, __m256i(at)), _mm256_permutevar8x32_ps(high, __m256i(at)),
                            __m256(at << 28));
}

// Zen 3 shifts on the two pipes that also look up bytes, and multiplies on the other two.
#define TAUT_HAS_HIGH_NIBBLES
TAUT_INLINE Words high_nibbles(Words bytes) {
    return Words(_mm256_mulhi_epu16(__m256i(bytes), _mm256_set1_epi16(0x1000))) & 0x0f0f0f0fu;
}

#ifdef __AVXVNNI__
constexpr int kFullRangeZero = 128;

template <bool kFullRange>
TAUT_INLINE Ints dot(Ints sums, Words weights, Words inputs) {
    // With the intrinsic, GCC copies every accumulator on each iteration of a loop.
    // Without {vex}, the assembler would choose the encoding of AVX-512, which these CPUs lack.
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
}
#else
constexpr int kFullRangeZero = 0;

#define TAUT_HAS_PAIR_SUMS
TAUT_INLINE Words pair_sums(Words weights, Words inputs) {
    return Words(_mm256_maddubs_epi16(__m256i(weights), __m256i(inputs)));
}
TAUT_INLINE Ints join_pairs(Words sums) { return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1))); }

template <bool kFullRange>
TAUT_INLINE Ints dot(Ints sums, Words weights, Words inputs) {
    __m256i w = __m256i(weights), x = __m256i(inputs);
    // The pair sum saturates once the unsigned side passes 128, so signs move to the input.
    __m256i pairs =
        kFullRange ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w)) : _mm256_maddubs_epi16(w, x);
    sums += Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
    asm("" : "+x"(sums));  // Stops GCC from regrouping the additions, which spills the products.
    return sums;
}
#endif

}  // namespace taut
