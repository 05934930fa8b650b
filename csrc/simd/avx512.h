// This is AVX-512, which is compiled with and without VNNI and VBMI2. portable.h says what each operation means.
#pragma once

// GCC 12 warns about the deliberately undefined vectors in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#define TAUT_LANES 16
#include "simd/types.h"

namespace taut {

constexpr int kBlockVectors = 4, kBlockRows = 6, kStreamSums = 16;

TAUT_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TAUT_INLINE Floats sqrt(Floats v) { return _mm512_sqrt_ps(v); }
TAUT_INLINE unsigned lane_bits(Ints mask) { return _mm512_movepi32_mask(__m512i(mask)); }
TAUT_INLINE Ints pack_lanes(Ints v, unsigned bits) {
    return Ints(_mm512_mask_compress_epi32(__m512i(v), __mmask16(bits), __m512i(v)));
}
TAUT_INLINE Ints load_first(const int32_t* from, int count) {
    return Ints(_mm512_maskz_loadu_epi32(__mmask16((1u << (count < 16 ? count : 16)) - 1), from));
}
TAUT_INLINE Floats load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
TAUT_INLINE Ints load_i16(const void* from) { return Ints(_mm512_cvtepi16_epi32(load<__m256i>(from))); }
TAUT_INLINE void store_f16(void* to, Floats v) { store(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
TAUT_INLINE void store_i8(void* to, Ints v) { store(to, _mm512_cvtepi32_epi8(__m512i(v))); }
TAUT_INLINE Words load_table(const void* from) { return Words(_mm512_broadcast_i32x4(load<__m128i>(from))); }
TAUT_INLINE Words look_up_bytes(Words table, Words at) {
    return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(at)));
}

TAUT_INLINE Ints load_i8(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
TAUT_INLINE Words load_u8(const void* from) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
TAUT_INLINE uint64_t zero_bytes(Words v) { return _mm512_testn_epi8_mask(__m512i(v), __m512i(v)); }
TAUT_INLINE Floats look_up_floats(const void* table, Words at) {
    return _mm512_permutexvar_ps(__m512i(at), load<Floats>(table));
}

#define TAUT_HAS_EXPAND_LANES
TAUT_INLINE unsigned equal_lanes(Ints v, int value) {
    return _mm512_cmpeq_epi32_mask(__m512i(v), _mm512_set1_epi32(value));
}
TAUT_INLINE Floats expand_lanes(const float* from, unsigned lanes, Floats others) {
    Floats packed = load<Floats>(from);
    asm("" : "+v"(packed), "+v"(others));  // On Zen, the form that reads memory is slow.
    return _mm512_mask_expand_ps(others, __mmask16(lanes), packed);
}

#define TAUT_HAS_SELECT_BITS
TAUT_INLINE Words select_bits(uint32_t mask, Words set, Words clear) {
    return Words(_mm512_ternarylogic_epi32(__m512i(set), __m512i(clear), _mm512_set1_epi32(mask), 0xe4));
}

#ifdef __AVX512VBMI2__
#define TAUT_HAS_LOOK_UP_WIDE
#define TAUT_HAS_EXPAND_BYTES
#define TAUT_HAS_LOOK_UP_NIBBLES

// The table is there four times over, so the bits above a nibble need no mask.
TAUT_INLINE Words low_nibbles(Words bytes) { return bytes; }
TAUT_INLINE Words join_nibbles(uint32_t mask, Words set, Words clear) { return select_bits(mask, set, clear); }
TAUT_INLINE Words look_up_nibbles(Words table, Words nibbles) {
    return Words(_mm512_permutexvar_epi8(__m512i(nibbles), __m512i(table)));
}

template <int kBits>
TAUT_INLINE Words look_up_wide(const uint8_t* table, Words given) {
    const __m512i at = __m512i(given);
    if (kBits <= 6) return Words(_mm512_permutexvar_epi8(at, load<__m512i>(table)));
    const __m512i low = _mm512_permutex2var_epi8(load<__m512i>(table), at, load<__m512i>(table + 64));
    if (kBits == 7) return Words(low);
    const __m512i high = _mm512_permutex2var_epi8(load<__m512i>(table + 128), at, load<__m512i>(table + 192));
    return Words(_mm512_mask_blend_epi8(_mm512_movepi8_mask(at), low, high));
}

TAUT_INLINE Words expand_bytes(const uint8_t* from, uint64_t mask, Words others) {
    // On Zen, the form that reads memory is slow, and the form that zeroes waits for its register's last value.
    Words packed = load<Words>(from);
    asm("" : "+v"(packed), "+v"(others));
    return Words(_mm512_mask_expand_epi8(__m512i(others), mask, __m512i(packed)));
}
#endif

#ifdef __AVX512VNNI__
constexpr int kFullRangeZero = 128;

template <bool kFullRange>
TAUT_INLINE Ints dot(Ints sums, Words weights, Words inputs) {
    // With the intrinsic, GCC copies every accumulator on each iteration of a loop.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
}
#else
constexpr int kFullRangeZero = 0;

#define TAUT_HAS_PAIR_SUMS
TAUT_INLINE Words pair_sums(Words weights, Words inputs) {
    return Words(_mm512_maddubs_epi16(__m512i(weights), __m512i(inputs)));
}
TAUT_INLINE Ints join_pairs(Words sums) { return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1))); }

template <bool kFullRange>
TAUT_INLINE Ints dot(Ints sums, Words weights, Words inputs) {
    __m512i w = __m512i(weights), x = __m512i(inputs);
    // The pair sum saturates once the unsigned side passes 128, so signs move to the input.
    if (kFullRange) x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), __m512i{}, x), w = _mm512_abs_epi8(w);
    sums += Ints(_mm512_madd_epi16(_mm512_maddubs_epi16(w, x), _mm512_set1_epi16(1)));
    asm("" : "+v"(sums));  // Stops GCC from regrouping the additions, which spills the products.
    return sums;
}
#endif

}  // namespace taut
