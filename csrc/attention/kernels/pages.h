// Writes tokens into open pages, and computes scores and sums over them.
#pragma once

#include <bit>

#include "attention/contract.h"
#include "simd/blocks.h"

namespace taut {

constexpr int kPageVectors = kPageSlots / kLanes;
using PageWeights = float[kPageSlots];

struct Page {
    uint16_t *keys, *values;
    float *key_scales, *value_scales;
    int key_width, value_stride;

    Page(uint8_t* bytes, const PageShape& shape) : key_width(shape.key_width), value_stride(shape.padded()) {
        keys = reinterpret_cast<uint16_t*>(bytes);
        values = keys + kPageSlots * key_width;
        key_scales = reinterpret_cast<float*>(values + kPageSlots * value_stride);
        value_scales = key_scales + kPageSlots;
    }
    uint16_t* key(int slot, int dimension) const { return keys + (slot / 16 * key_width + dimension) * 16 + slot % 16; }
};

// Calls body(first vector, vector count as a constant) over `vectors`, for a block of kRows rows. One or two rows take
// four vectors at a time, since fewer sums would wait for each other.
template <int kRows, class Body>
TAUT_INLINE void for_vector_blocks(int vectors, Body body) {
    constexpr int kMost = kRows <= 2 ? 4 : kBlockVectors;
    for (int first = 0; first < vectors; first += kMost)
        with_constant<kMost>(std::min(kMost, vectors - first), [&](auto count) { body(first, count); });
}

// Does what for_row_blocks does, but shares the last two blocks' rows evenly, since a small block is slow.
template <class Body>
TAUT_INLINE void for_even_row_blocks(int rows, Body body) {
    for (int row = 0, size; row < rows; row += size) {
        const int left = rows - row;
        size = left <= kBlockRows ? left : std::min(kBlockRows, ceil_div(left, 2));
        with_constant<kBlockRows>(size, [&](auto count) { body(row, count); });
    }
}

// Copies a head, zero-padded to a multiple of 32.
inline void copy_head(const float* from, int size, float* to) {
    for (int at = 0; at < round_up(size, 32); at += kLanes) store(to + at, load_some(from + at, size - at));
}

inline void rotate_head(const Attention& job, const float* from, int token, float* to) {
    copy_head(from, job.head_size, to);
    const int half = job.rotary / 2;
    for (int at = 0; at < half; at += kLanes) {
        int count = half - at;
        Floats cosine = load_some(job.angles[token] + at, count),
               sine = load_some(job.angles[token] + half + at, count);
        Floats a = load_some(from + at, count), b = load_some(from + half + at, count);
        store_some(to + at, a * cosine - b * sine, count);
        store_some(to + half + at, b * cosine + a * sine, count);
    }
}

TAUT_INLINE int32_t largest_bits(const float* values, int padded) {
    Ints largest{};
    for (int at = 0; at < padded; at += kLanes) largest = max(largest, magnitude_bits(load<Floats>(values + at)));
    return max_lanes(largest)[0];
}

// A value is stored as fp16, divided by a power of two.
inline void store_value(const float* head, const Page& page, int slot) {
    const int exponent = std::clamp(largest_bits(head, page.value_stride) >> 23, 127 - 24, 127 + 126);
    const float inverse = std::bit_cast<float>((254 - exponent) << 23);
    uint16_t* to = page.values + slot * page.value_stride;
    for (int at = 0; at < page.value_stride; at += kLanes) store_f16(to + at, load<Floats>(head + at) * inverse);
    page.value_scales[slot] = std::bit_cast<float>(exponent << 23);
}

// Keys are integers because a softmax sees absolute errors, and these are largest in a float's large channels.
inline void store_key(const float* head, const Page& page, int slot) {
    const int padded = round_up(page.key_width, 16);
    const float largest = std::max(std::bit_cast<float>(largest_bits(head, padded)), 0x1p-40f);
    alignas(64) int32_t codes[kMaxLatent];
    for (int at = 0; at < padded; at += kLanes)
        store(codes + at, round_to_ints(load<Floats>(head + at) * (32767 / largest)));
    uint16_t* key = page.key(slot, 0);
    for (int dimension = 0; dimension < page.key_width; ++dimension) key[16 * dimension] = uint16_t(codes[dimension]);
    page.key_scales[slot] = largest / 32767;
}

inline void load_value(const Page& page, int slot, float* value) {
    const uint16_t* halves = page.values + slot * page.value_stride;
    const float scale = page.value_scales[slot];
    for (int at = 0, width = page.value_stride; at < width; at += kLanes)
        store(value + at, load_f16(halves + at) * scale);
}

// Reads a slot's key and value, each zero-padded to a multiple of 16.
inline void load_slot(const Page& page, int slot, float* key, float* value) {
    const uint16_t* codes = page.key(slot, 0);
    const float step = page.key_scales[slot];
    for (int at = 0; at < page.key_width; ++at) key[at] = int16_t(codes[16 * at]) * step;
    std::fill(key + page.key_width, key + round_up(page.key_width, 16), 0.0f);
    load_value(page, slot, value);
}

// `ahead` is how far on the next page lies, for the one block of rows that should fetch it.
template <bool kFetch>
TAUT_INLINE void fetch_ahead(const void* now, ptrdiff_t ahead) {
    if (kFetch) prefetch_to_l2(static_cast<const uint8_t*>(now) + ahead);
}

// Computes the product of each row of `left` with the keys of the first `vectors` vectors of slots. A lane is a slot.
template <int kRows, bool kFetch>
__attribute__((noinline)) void score_open(const Page page, const float* left, size_t stride, int vectors,
                                          PageWeights* found, ptrdiff_t ahead) {
    for_vector_blocks<kRows>(vectors, [&](int first, auto count) {
        constexpr int kCount = count;
        Floats scores[kRows][kCount] = {};
        const uint16_t* keys[kCount];
        TAUT_UNROLL for (int v = 0; v < kCount; ++v) keys[v] = page.key((first + v) * kLanes, 0);
        accumulate(scores, left, stride, page.key_width, [&](int k, int v) {
            if (k % 2 == 0 && v * kLanes % 16 == 0) fetch_ahead<kFetch>(keys[v] + 16 * k, ahead);
            return to_floats(load_i16(keys[v] + 16 * k));
        });
        TAUT_UNROLL for (int v = 0; v < kCount; ++v) {
            const float* scales = page.key_scales + (first + v) * kLanes;
            fetch_ahead<kFetch>(scales, ahead), fetch_ahead<kFetch>(scales + kPageSlots, ahead);
            TAUT_UNROLL for (int r = 0; r < kRows; ++r)
                store(found[r] + (first + v) * kLanes, scores[r][v] * load<Floats>(scales));
        }
    });
}

// Computes mix = mix * decay + the weighted values of the first `slots` slots. It changes the weights.
template <int kRows, bool kFetch>
__attribute__((noinline)) void mix_open(const Page page, PageWeights* weights, const float* decays, int slots,
                                        float* mixes, size_t stride, ptrdiff_t ahead) {
    for (int r = 0; r < kRows; ++r)
        for (int at = 0; at < slots; at += kLanes)
            store(weights[r] + at, load<Floats>(weights[r] + at) * load<Floats>(page.value_scales + at));
    for_vector_blocks<kRows>(page.value_stride / kLanes, [&](int first, auto count) {
        constexpr int kCount = count;
        auto place = [&](int r, int v) { return mixes + r * stride + (first + v) * kLanes; };
        Floats mix[kRows][kCount];
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kCount; ++v) mix[r][v] = load<Floats>(place(r, v)) * decays[r];
        }
        accumulate(mix, weights[0], kPageSlots, slots, [&](int slot, int v) {
            const uint16_t* values = page.values + slot * page.value_stride + (first + v) * kLanes;
            if (v * kLanes % 32 == 0) fetch_ahead<kFetch>(values, ahead);
            return load_f16(values);
        });
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kCount; ++v) store(place(r, v), mix[r][v]);
        }
    });
}

}  // namespace taut
