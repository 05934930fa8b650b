// This tier is plain C++, for any little-endian CPU. This file also defines what every tier must provide.
#pragma once

#define TAUT_LANES 4
#include "simd/types.h"

namespace taut {

// These size the block of sums that a product keeps in registers, and limit the sums of the streaming loop.
constexpr int kBlockVectors = 2, kBlockRows = 4, kStreamSums = 8;
// dot<true> needs this added to a weight of -128..127: 0 if it reads weights as signed, and 128 if as unsigned.
constexpr int kFullRangeZero = 0;

TAUT_INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

TAUT_INLINE Floats sqrt(Floats v) {
    return Floats{__builtin_sqrtf(v[0]), __builtin_sqrtf(v[1]), __builtin_sqrtf(v[2]), __builtin_sqrtf(v[3])};
}

// lane_bits has a bit for each lane where a comparison holds. pack_lanes moves those lanes to the front, before junk.
TAUT_INLINE unsigned lane_bits(Ints mask) { return (mask[0] & 1) | (mask[1] & 2) | (mask[2] & 4) | (mask[3] & 8); }
TAUT_INLINE Ints pack_lanes(Ints v, unsigned bits) {
    const auto& order = kPackOrders<1>[bits];
    return Ints{v[order[0]], v[order[1]], v[order[2]], v[order[3]]};
}

// Reads no further than `count` integers, which is at least one; missing lanes are zero.
TAUT_INLINE Ints load_first(const int32_t* from, int count) {
    if (count >= kLanes) return load<Ints>(from);
    return Ints{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}

TAUT_INLINE Floats load_f16(const void* from) {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    Words half = __builtin_convertvector(load<Halves>(from), Words), size = half & 0x7fff;
    Words normal = (size << 13) + (112u << 23);
    Words subnormal = Words(__builtin_convertvector(Ints(size), Floats) * 0x1p-24f);
    Words bits = size < 0x400 ? subnormal : size >= 0x7c00 ? normal | 0x7f800000 : normal;
    return Floats(bits | (half & 0x8000) << 16);
}

TAUT_INLINE Ints load_i16(const void* from) {
    using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
    return __builtin_convertvector(load<Shorts>(from), Ints);
}

// Rounds to nearest even.
TAUT_INLINE void store_f16(void* to, Floats v) {
    using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
    Words size = Words(v) & 0x7fffffff;
    Words normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    Words subnormal = Words(Floats(size) + 0.5f) - 0x3f000000;  // The last place of 0.5 is 2^-24.
    Words beyond = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
    Words half = size < (113u << 23) ? subnormal : size >= (143u << 23) ? beyond : normal;
    store(to, __builtin_convertvector(half | (Words(v) >> 16 & 0x8000), Halves));
}

// The lanes lie in -127..127.
TAUT_INLINE void store_i8(void* to, Ints v) {
    for (int lane = 0; lane < kLanes; ++lane) static_cast<int8_t*>(to)[lane] = int8_t(v[lane]);
}

TAUT_INLINE Ints load_i8(const void* from) {
    const int8_t* bytes = static_cast<const int8_t*>(from);
    return Ints{bytes[0], bytes[1], bytes[2], bytes[3]};
}

TAUT_INLINE Words load_u8(const void* from) {
    const uint8_t* bytes = static_cast<const uint8_t*>(from);
    return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
}

// These load a table of 16 bytes and look up each byte of `at`; 128 and above give zero. In a wider vector, each 16
// bytes of `at` have their own 16 of the table.
TAUT_INLINE Words load_table(const void* from) { return load<Words>(from); }
__attribute__((noinline)) inline Words look_up_bytes(Words table, Words at) {
    uint8_t entries[16], bytes[16];
    store(entries, table);
    store(bytes, at);
    for (uint8_t& byte : bytes) byte = entries[byte & 15] & ~(int8_t(byte) >> 7);
    return load<Words>(bytes);
}

// bytes.h says what this means, and has a version for the tiers that define none.
#define TAUT_HAS_LOOK_UP_WIDE
template <int kBits>
__attribute__((noinline)) Words look_up_wide(const uint8_t* table, Words at) {
    uint8_t bytes[16];
    store(bytes, at);
    for (uint8_t& byte : bytes) byte = table[byte];
    return load<Words>(bytes);
}

// Returns the entry of a table of 16 floats for the low four bits of each lane.
TAUT_INLINE Floats look_up_floats(const void* table, Words at) {
    auto entry = [&](int lane) { return load<float>(static_cast<const uint8_t*>(table) + 4 * (at[lane] & 15)); };
    return Floats{entry(0), entry(1), entry(2), entry(3)};
}

// Returns a bit for each byte that is zero.
__attribute__((noinline)) inline uint64_t zero_bytes(Words v) {
    uint64_t bits = 0;
    for (int byte = 0; byte < 16; ++byte) bits |= uint64_t(!uint8_t(v[byte / 4] >> byte % 4 * 8)) << byte;
    return bits;
}

// Adds each lane's four byte products to its sum, exactly. Inputs lie in -127..127; weights in 0..127
// unless kFullRange.
// A tier that does this in two steps may offer them, and define TAUT_HAS_PAIR_SUMS. pair_sums(weights, inputs) reads
// the weights as unsigned, and gives a saturated int16 for each two products. join_pairs adds a lane's two int16.
// A tier that multiplies two outputs by two rows at once may define TAUT_HAS_SQUARES, with the operations of neon.h.
template <bool kFullRange>
TAUT_INLINE Ints dot(Ints sums, Words weights, Words inputs) {
    using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
    auto even = [](Words bytes) { return Shorts(bytes << 8) >> 8; };
    auto odd = [](Words bytes) { return Shorts(bytes) >> 8; };
    Words pairs = Words(even(weights) * even(inputs) + odd(weights) * odd(inputs));
    return sums + (Ints(pairs << 16) >> 16) + (Ints(pairs) >> 16);
}

}  // namespace taut
