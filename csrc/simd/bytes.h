// Builds the byte operations that only some instruction sets have from the 16-byte look-up that all have.
#pragma once

#include <bit>

#include "simd/simd.h"

namespace taut {

constexpr int kVectorBytes = sizeof(Words);
// Marks the bits of a 64-bit mask that belong to the first vector of its line.
constexpr uint64_t kVectorMask = ~uint64_t{} >> (64 - kVectorBytes);

#ifndef TAUT_HAS_SELECT_BITS
TAUT_INLINE Words select_bits(uint32_t mask, Words set, Words clear) { return (set & mask) | (clear & ~mask); }
#endif

#ifndef TAUT_HAS_LOOK_UP_NIBBLES
// These two make nibbles from the low four bits of each byte: those of `bytes`, or those that select_bits would give.
TAUT_INLINE Words low_nibbles(Words bytes) { return bytes & 0x0f0f0f0fu; }
TAUT_INLINE Words join_nibbles(uint32_t mask, Words set, Words clear) {
    return (set & (mask & 0x0f0f0f0fu)) | (clear & (~mask & 0x0f0f0f0fu));
}
// Looks up such nibbles in a table from load_table.
TAUT_INLINE Words look_up_nibbles(Words table, Words nibbles) { return look_up_bytes(table, nibbles); }
#endif

#ifndef TAUT_HAS_HIGH_NIBBLES
TAUT_INLINE Words high_nibbles(Words bytes) { return low_nibbles(bytes >> 4); }
#endif

#ifndef TAUT_HAS_LOOK_UP_WIDE
// Returns the entry for each byte of `at`, in a table of 2^kBits bytes.
template <int kBits>
TAUT_INLINE Words look_up_wide(const uint8_t* table, Words at) {
    using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
    const Words low = at & 0x0f0f0f0fu;
    Bytes row = Bytes(at & 0xf0f0f0f0u), found{};
    _Pragma("GCC unroll 4") for (int first = 0; first < 1 << kBits; first += 16, row -= 16) {
        found = row == 0 ? Bytes(look_up_bytes(load_table(table + first), low)) : found;
    }
    return Words(found);
}
#endif

// Each 8-bit mask has a byte for each bit: the number of set bits before it, or 0x80 if it is clear.
constexpr auto kSpreadOrders = [] {
    std::array<uint64_t, 256> orders{};
    for (unsigned bits = 0; bits < 256; ++bits)
        for (int bit = 0; bit < 8; ++bit)
            orders[bits] |= uint64_t(bits >> bit & 1 ? std::popcount(bits & ((1u << bit) - 1)) : 0x80) << 8 * bit;
    return orders;
}();

#ifndef TAUT_HAS_EXPAND_LANES
// Returns a bit for each lane that has this value.
TAUT_INLINE unsigned equal_lanes(Ints v, int value) { return lane_bits(v == value); }

// Consecutive floats go to the marked lanes, and the rest come from `others`. It may read a whole vector.
TAUT_INLINE Floats expand_lanes(const float* from, unsigned lanes, Floats others) {
    const Ints order = load_i8(&kSpreadOrders[lanes]);
#if TAUT_LANES == 8
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load<Floats>(from), __m256i(order)), others, __m256(order));
#else
    return order < 0 ? others : Floats{from[0], from[order[1] & 3], from[order[2] & 3], from[order[3] & 3]};
#endif
}
#endif

#ifndef TAUT_HAS_EXPAND_BYTES
// Consecutive bytes go to the places that `mask` marks, which are zero in `others`. It may read a whole vector.
TAUT_INLINE Words expand_bytes(const uint8_t* from, uint64_t mask, Words others) {
    using Longs = uint64_t __attribute__((vector_size(kVectorBytes)));
    Longs packed{}, order{};
    TAUT_UNROLL for (int eighth = 0; eighth < kVectorBytes / 8; ++eighth) {
        const uint8_t bits = mask >> 8 * eighth;
        packed[eighth] = load<uint64_t>(from), order[eighth] = kSpreadOrders[bits] + eighth % 2 * 0x0808080808080808u;
        from += std::popcount(bits);
    }
    return look_up_bytes(Words(packed), Words(order)) | others;
}
#endif

// Widens each lane's four BF16 values, given as their high and low bytes, to four vectors of floats.
TAUT_INLINE void widen_quad(Words high, Words low, Floats (&values)[4]) {
    const Words even = select_bits(0xff00ff00u, high << 8, low), odd = select_bits(0xff00ff00u, high, low >> 8);
    values[0] = Floats(even << 16), values[1] = Floats(odd << 16);
    values[2] = Floats(even & 0xffff0000u), values[3] = Floats(odd & 0xffff0000u);
}

}  // namespace taut
