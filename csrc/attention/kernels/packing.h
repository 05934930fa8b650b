// Packs a full page, and reads its tokens back.
// Bytes:  values, then keys. Each is a word for every channel, with a BF16 offset above a BF16 step, then the codes:
//         number = offset + step * (code - middle). Ranges are by channel, since a key's outliers keep to a few.
//         QJL's keys are instead a line that lists the outlier channels, a word for every slot with the BF16 norms of
//         the other channels and of those, and the signs of the two sketches.
// Codes:  a word holds 32 / bits steps of the sum that attention takes, so four at a time go into a byte dot product.
//         Keys have a word for each slot side by side, and values one for each channel.
// Twin:   taut.lm.state.reference_attention.
#pragma once

#include <cmath>

#include "attention/kernels/pages.h"

namespace taut {

struct PackedPage {
    uint8_t *value_ranges, *value_codes, *key_ranges, *key_codes;
    uint8_t *outlier_channels, *norms, *signs, *outlier_signs;  // QJL has these in place of the keys' ranges and codes.

    PageShape shape;

    PackedPage(uint8_t* bytes, const PageShape& shape) : shape(shape) {
        value_ranges = bytes, value_codes = bytes + 4 * shape.padded();
        key_ranges = bytes + shape.packed_value_bytes(), key_codes = key_ranges + 4 * shape.padded_keys();
        outlier_channels = key_ranges, norms = key_ranges + kLineBytes, signs = norms + 4 * kPageSlots;
        outlier_signs = signs + shape.sketch_bits() * kPageSlots / 8;
    }
};

constexpr float middle_code(int bits) { return ((1 << bits) - 1) / 2.0f; }
constexpr int code_shift(int step, int bits) { return step % 4 * 8 + step / 4 * bits; }

TAUT_INLINE Floats high_half(Words pairs) { return Floats(pairs & 0xffff0000u); }
TAUT_INLINE Floats low_half(Words pairs) { return Floats(pairs << 16); }
TAUT_INLINE Floats nearest_bf16(Floats v) { return high_half(Words(v) + 0x8000u); }

// codes(k, lane) gives kLanes codes.
template <class Codes>
TAUT_INLINE void pack_codes(uint8_t* to, int bits, int depth, int lanes, Codes codes) {
    const int steps = 32 / bits;
    for (int first = 0; first < depth; first += steps)
        for (int lane = 0; lane < lanes; lane += kLanes, to += sizeof(Words)) {
            Words word{};
            for (int step = 0; step < steps; ++step) word |= Words(codes(first + step, lane)) << code_shift(step, bits);
            store(to, word);
        }
}

// Writes the ranges of [slot][padded] numbers, and replaces each number by its code.
inline void round_channels(float* numbers, int padded, int bits, uint8_t* ranges) {
    for (int at = 0; at < padded; at += kLanes) {
        auto number = [&](int slot) { return load<Floats>(numbers + slot * padded + at); };
        Floats least = number(0), most = least, mean{}, variance{};
        for (int slot = 0; slot < kPageSlots; ++slot)
            least = min(least, number(slot)), most = max(most, number(slot)),
            mean += number(slot) * (1.0f / kPageSlots);
        const Floats offset = nearest_bf16(bits > 2 ? least * 0.5f + most * 0.5f : mean);
        Floats reach = max(most - offset, offset - least);
        if (bits == 2) {  // Four levels serve a bell curve best when they are one deviation apart.
            for (int slot = 0; slot < kPageSlots; ++slot) variance += (number(slot) - offset) * (number(slot) - offset);
            reach = min(reach, 2 * sqrt(variance / kPageSlots));
        }
        // The extremes lie half a step beyond the last levels.
        const Floats step = high_half(Words(max(reach / float(1 << (bits - 1)), splat(0x1p-60f))) + 0xffffu);
        store(ranges + 4 * at, Words(offset) | Words(step) >> 16);
        const Floats inverse = 1 / step, top = splat(float((1 << bits) - 1));
        for (int slot = 0; slot < kPageSlots; ++slot) {
            const Floats code = (number(slot) - offset) * inverse + middle_code(bits);
            store(numbers + slot * padded + at, round_nearest(min(max(code, Floats{}), top)));
        }
    }
}

// `keys` is [dimension][slot], and is changed.
inline void sketch_keys(const Attention& job, float* keys, const PackedPage& page) {
    const int size = job.head_size, bits = job.shape.sketch_bits(), count = job.shape.outliers();
    auto channel = [&](int dimension, int slot) { return load<Floats>(keys + dimension * kPageSlots + slot); };
    float energies[kMaxHeadSize];
    for (int dimension = 0; dimension < size; ++dimension) {
        Floats sum{};
        for (int slot = 0; slot < kPageSlots; slot += kLanes)
            sum += channel(dimension, slot) * channel(dimension, slot);
        energies[dimension] = sum_lanes(sum)[0];
    }
    uint16_t chosen[kLineBytes / 2] = {};
    alignas(64) float outliers[kMaxOutliers][kPageSlots];
    for (int i = 0; i < count; ++i) {
        chosen[i] = uint16_t(std::max_element(energies, energies + size) - energies), energies[chosen[i]] = -1;
        std::copy_n(keys + chosen[i] * kPageSlots, kPageSlots, outliers[i]);
        std::fill_n(keys + chosen[i] * kPageSlots, kPageSlots, 0.0f);
    }
    std::memcpy(page.outlier_channels, chosen, sizeof chosen);
    for (int slot = 0; slot < kPageSlots; slot += kLanes) {
        Floats usual{}, large{};
        for (int dimension = 0; dimension < size; ++dimension)
            usual += channel(dimension, slot) * channel(dimension, slot);
        for (int i = 0; i < count; ++i) large += load<Floats>(outliers[i] + slot) * load<Floats>(outliers[i] + slot);
        store(page.norms + 4 * slot, Words(nearest_bf16(sqrt(usual))) | Words(nearest_bf16(sqrt(large))) >> 16);
    }
    auto pack_signs = [&](uint8_t* to, int width, int terms, auto dimension_of, const float* rows) {
        constexpr int kAtOnce = 8;
        for (int first = 0; first < width; first += 32)
            for (int slot = 0; slot < kPageSlots; slot += kLanes, to += sizeof(Words)) {
                Words word{};
                for (int bit = 0; bit < 32; bit += kAtOnce) {
                    Floats sums[kAtOnce] = {};
                    for (int term = 0; term < terms; ++term) {
                        const float* factors = job.sketch + dimension_of(term) * bits + first + bit;
                        const Floats row = load<Floats>(rows + term * kPageSlots + slot);
                        TAUT_UNROLL for (int i = 0; i < kAtOnce; ++i) sums[i] = fma(splat(factors[i]), row, sums[i]);
                    }
                    TAUT_UNROLL for (int i = 0; i < kAtOnce; ++i) word |= (Words(sums[i] > 0) & 1)
                                                                          << code_shift(bit + i, 1);
                }
                store(to, word);
            }
    };
    pack_signs(page.signs, bits, size, [](int term) { return term; }, keys);
    pack_signs(
        page.outlier_signs, job.shape.outlier_bits(), count, [&](int term) { return chosen[term]; }, outliers[0]);
}

// `scratch` holds three pages of floats.
inline void pack_page(const Attention& job, int number, float* scratch) {
    const Page open(job.table.open(number), job.shape);
    const PackedPage page(job.table.packed(number), job.shape);
    const int padded = job.shape.padded(), width = job.shape.padded_keys(), bits = job.shape.value_bits();
    float *keys = scratch, *values = keys + kPageSlots * width, *by_channel = values + kPageSlots * padded;
    for (int slot = 0; slot < kPageSlots; ++slot) load_slot(open, slot, keys + slot * width, values + slot * padded);

    round_channels(values, padded, bits, page.value_ranges);
    pack_codes(page.value_codes, bits, kPageSlots, padded,
               [&](int slot, int at) { return round_to_ints(load<Floats>(values + slot * padded + at)); });

    if (!job.shape.sketch_bits()) round_channels(keys, width, bits, page.key_ranges);
    for (int slot = 0; slot < kPageSlots; slot += kLanes)
        for (int at = 0; at < width; at += kLanes) {
            Floats square[kLanes];
            TAUT_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<Floats>(keys + (slot + i) * width + at);
            transpose(square);
            TAUT_UNROLL for (int i = 0; i < kLanes; ++i) store(by_channel + (at + i) * kPageSlots + slot, square[i]);
        }
    if (job.shape.sketch_bits()) return sketch_keys(job, by_channel, page);
    pack_codes(page.key_codes, bits, width, kPageSlots,
               [&](int at, int slot) { return round_to_ints(load<Floats>(by_channel + at * kPageSlots + slot)); });
}

TAUT_INLINE Floats from_codes(Floats codes, const uint8_t* ranges, int bits) {
    const Words range = load<Words>(ranges);
    return high_half(range) + low_half(range) * (codes - middle_code(bits));
}

inline void load_value(const PackedPage& page, int slot, float* value) {
    const int padded = page.shape.padded(), bits = page.shape.value_bits(), steps = 32 / bits;
    const uint8_t *codes = page.value_codes + 4 * (slot / steps * padded), *ranges = page.value_ranges;
    const uint32_t shift = code_shift(slot % steps, bits), mask = (1u << bits) - 1;
    for (int at = 0; at < padded; at += kLanes)
        store(value + at,
              from_codes(to_floats(Ints(load<Words>(codes + 4 * at) >> shift & mask)), ranges + 4 * at, bits));
}

// Sketched keys cannot be read back, so this does not serve them.
inline void load_slot(const PackedPage& page, int slot, float* key, float* value) {
    const int width = page.shape.padded_keys(), bits = page.shape.value_bits(), steps = 32 / bits;
    const uint32_t mask = (1u << bits) - 1;
    for (int first = 0; first < width; first += steps) {
        const uint32_t word = load<uint32_t>(page.key_codes + 4 * (first / steps * kPageSlots + slot));
        for (int step = 0; step < steps; ++step) key[first + step] = float(word >> code_shift(step, bits) & mask);
    }
    for (int at = 0; at < width; at += kLanes)
        store(key + at, from_codes(load<Floats>(key + at), page.key_ranges + 4 * at, bits));
    load_value(page, slot, value);
}

}  // namespace taut
