// This is 64-bit ARM with the dot-product extension, compiled with and without the int8 matrix extension (I8MM).
// portable.h says what each operation means.
#pragma once

#include <arm_neon.h>

#define TAUT_LANES 4
#include "simd/types.h"

namespace taut {

constexpr int kBlockVectors = 4, kBlockRows = 5, kStreamSums = 16;

TAUT_INLINE Floats fma(Floats a, Floats b, Floats c) {
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}
TAUT_INLINE Floats sqrt(Floats v) { return Floats(vsqrtq_f32(float32x4_t(v))); }
TAUT_INLINE unsigned lane_bits(Ints mask) { return vaddvq_s32(int32x4_t(mask & Ints{1, 2, 4, 8})); }
TAUT_INLINE Ints pack_lanes(Ints v, unsigned bits) {
    return Ints(vqtbl1q_u8(uint8x16_t(v), vld1q_u8(kPackOrders<4>[bits].data())));
}
TAUT_INLINE Ints load_first(const int32_t* from, int count) {
    if (count >= kLanes) return load<Ints>(from);
    return Ints{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
TAUT_INLINE Floats load_f16(const void* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
TAUT_INLINE Ints load_i16(const void* from) { return Ints(vmovl_s16(load<int16x4_t>(from))); }
TAUT_INLINE void store_f16(void* to, Floats v) { store(to, vcvt_f16_f32(float32x4_t(v))); }
TAUT_INLINE void store_i8(void* to, Ints v) {
    int16x4_t shorts = vmovn_s32(int32x4_t(v));
    store(to, vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0));
}
TAUT_INLINE Words load_table(const void* from) { return load<Words>(from); }
TAUT_INLINE Words look_up_bytes(Words table, Words at) { return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(at))); }
TAUT_INLINE Ints load_i8(const void* from) {
    return Ints(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(load<uint32_t>(from))))));
}
TAUT_INLINE Words load_u8(const void* from) {
    return Words(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}
TAUT_INLINE uint64_t zero_bytes(Words v) {
    const uint8x16_t bits = vceqzq_u8(uint8x16_t(v)) & uint8x16_t(vdupq_n_u64(0x8040201008040201u));
    return vaddv_u8(vget_low_u8(bits)) | vaddv_u8(vget_high_u8(bits)) << 8;
}
TAUT_INLINE Floats look_up_floats(const void* table, Words at) {
    const Words bytes = (at & 15) * 0x04040404u + 0x03020100u;
    return Floats(vqtbl4q_u8(vld1q_u8_x4(static_cast<const uint8_t*>(table)), uint8x16_t(bytes)));
}

#define TAUT_HAS_LOOK_UP_WIDE
template <int kBits>
TAUT_INLINE Words look_up_wide(const uint8_t* table, Words at) {
    uint8x16_t found = vqtbl4q_u8(vld1q_u8_x4(table), uint8x16_t(at));
    for (int first = 64; first < 1 << kBits; first += 64)
        found = vqtbx4q_u8(found, vld1q_u8_x4(table + first), uint8x16_t(at) - uint8_t(first));
    return Words(found);
}

#ifdef __ARM_FEATURE_MATMUL_INT8
constexpr int kFullRangeZero = 128;

template <bool kFullRange>
TAUT_INLINE Ints dot(Ints sums, Words weights, Words inputs) {
    if (kFullRange) return Ints(vusdotq_s32(int32x4_t(sums), uint8x16_t(weights), int8x16_t(inputs)));
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(inputs)));
}

// A square is the sums of two outputs and two rows, in the order [output][row].
#define TAUT_HAS_SQUARES

// Adds eight products to each sum. `weights` has eight unsigned bytes of each output, and `inputs` eight of each row.
TAUT_INLINE Ints dot_square(Ints sums, Words weights, Words inputs) {
    return Ints(vusmmlaq_s32(int32x4_t(sums), uint8x16_t(weights), int8x16_t(inputs)));
}

// From two quads of the weights of four outputs, returns those of the first or of the last two outputs.
TAUT_INLINE Words square_weights(int half, Words quad, Words next) {
    return Words(half ? vzip2q_u32(uint32x4_t(quad), uint32x4_t(next))
                      : vzip1q_u32(uint32x4_t(quad), uint32x4_t(next)));
}

// From 16 inputs of each of two rows, returns the first or the last eight of both.
TAUT_INLINE Words square_inputs(int half, Words row, Words next) {
    return Words(half ? vzip2q_u64(uint64x2_t(row), uint64x2_t(next)) : vzip1q_u64(uint64x2_t(row), uint64x2_t(next)));
}

// Returns one row's sums from the two squares of four outputs.
TAUT_INLINE Ints row_of_squares(int row, const Ints* squares) {
    const int32x4_t first = int32x4_t(squares[0]), last = int32x4_t(squares[1]);
    return Ints(row ? vuzp2q_s32(first, last) : vuzp1q_s32(first, last));
}
#else
constexpr int kFullRangeZero = 0;

template <bool kFullRange>
TAUT_INLINE Ints dot(Ints sums, Words weights, Words inputs) {
    return Ints(vdotq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(inputs)));
}
#endif

}  // namespace taut
