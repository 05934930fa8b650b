// Causal attention over 16-bit pages, with rotation, scores, softmax and values fused: no score matrix exists.
// Bytes:  see page_bytes in kernels.h. Keys are transposed so that a lane is a slot.
// Order:  a query meets the pages in rising order and a hidden slot adds exactly zero, so its result does not
//         depend on the queries beside it.
// Twin:   taut.lm.torch_executor.
#pragma once

#include <bit>
#include <cfloat>

#include "linear/blocks.h"

namespace taut {

struct Page {
    uint16_t *keys, *values;
    float *key_scales, *value_scales;
    int head_size, value_stride;

    Page(const Attention& job, int number) : head_size(job.head_size), value_stride(round_up(head_size, 16)) {
        keys = reinterpret_cast<uint16_t*>(job.pool[job.page_table[number]]);
        values = keys + kPageSlots * head_size;
        key_scales = reinterpret_cast<float*>(values + kPageSlots * value_stride);
        value_scales = key_scales + kPageSlots;
    }
    uint16_t* key(int slot, int dimension) const { return keys + (slot / 16 * head_size + dimension) * 16 + slot % 16; }
};

// Copies a head, zero-padded to a multiple of 16.
inline void copy_head(const float* from, int size, float* to) {
    for (int at = 0; at < round_up(size, 16); at += kLanes) store(to + at, load_some(from + at, size - at));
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

// Stores a padded head as fp16 and returns the power of two that it was divided by.
inline float narrow_head(const float* head, int padded, uint16_t* to) {
    Ints largest{};
    for (int at = 0; at < padded; at += kLanes) largest = max(largest, magnitude_bits(load<Floats>(head + at)));
    int exponent = std::clamp(max_lanes(largest)[0] >> 23, 127 - 24, 127 + 126);
    float inverse = std::bit_cast<float>((254 - exponent) << 23);
    for (int at = 0; at < padded; at += kLanes) store_f16(to + at, load<Floats>(head + at) * inverse);
    return std::bit_cast<float>(exponent << 23);
}

// Keys are integers because a softmax sees absolute errors, and these are largest in a float's large channels.
// Returns the step between two codes.
inline float round_key(const float* head, const Page& page, int slot) {
    Ints bits{};
    for (int at = 0; at < page.value_stride; at += kLanes) bits = max(bits, magnitude_bits(load<Floats>(head + at)));
    const float largest = std::max(std::bit_cast<float>(max_lanes(bits)[0]), 0x1p-40f);
    alignas(64) int32_t codes[kMaxHeadSize];
    for (int at = 0; at < page.value_stride; at += kLanes)
        store(codes + at, round_to_ints(load<Floats>(head + at) * (32767 / largest)));
    uint16_t* key = page.key(slot, 0);
    for (int dimension = 0; dimension < page.head_size; ++dimension) key[16 * dimension] = uint16_t(codes[dimension]);
    return largest / 32767;
}

// Writes the new tokens' keys and values into their pages.
inline void remember(const Attention& job) {
    alignas(64) float head[kMaxHeadSize];
    for (int token = 0; token < job.tokens; ++token) {
        const Page page(job, (job.first_slot + token) / kPageSlots);
        const int slot = (job.first_slot + token) % kPageSlots;
        for (int at = 0; at < job.head_size && token + 4 < job.tokens; at += 16)
            prefetch(job.keys[token + 4] + at), prefetch(job.values[token + 4] + at);
        rotate_head(job, job.keys[token], token, head);
        page.key_scales[slot] = round_key(head, page, slot);
        copy_head(job.values[token], job.head_size, head);
        page.value_scales[slot] = narrow_head(head, page.value_stride, page.values + slot * page.value_stride);
    }
}

// The running state of softmax for consecutive queries, each a row of `stride` floats.
struct QueryRows {
    float* data;
    int padded, stride;
    QueryRows(float* data, int padded) : data(data), padded(padded), stride(2 * padded + 32) {}
    float* query(int row) const { return data + row * stride; }
    float* mix(int row) const { return query(row) + padded; }
    float* peak(int row) const { return query(row) + 2 * padded; }
    float* total(int row) const { return peak(row) + 16; }
};

struct Visible {
    int begin, end;  // Slots of the page; either may lie outside it.
};

// `ahead` is how far on the next page lies, for the one block of queries that should fetch it.
template <int kRows, bool kFetch>
__attribute__((noinline)) void attend_page(const Page page, const QueryRows state, const Visible* visible,
                                           ptrdiff_t ahead) {
    const int end = std::min(visible[kRows - 1].end, kPageSlots), vectors = ceil_div(end, kLanes);
    alignas(64) float weights[kRows][kPageSlots];
    auto fetch = [&](const uint16_t* now, int v) {
        if (kFetch && v * kLanes % 32 == 0) prefetch_to_l2(reinterpret_cast<const uint8_t*>(now) + ahead);
    };

    for (int first = 0; first < vectors; first += kBlockVectors)
        with_constant<kBlockVectors>(std::min(kBlockVectors, vectors - first), [&](auto count) {
            constexpr int kCount = count;
            Floats scores[kRows][kCount] = {};
            const uint16_t* keys[kCount];
            TAUT_UNROLL for (int v = 0; v < kCount; ++v) keys[v] = page.key((first + v) * kLanes, 0);
            accumulate(scores, state.query(0), state.stride, page.head_size, [&](int k, int v) {
                if (k % 2 == 0 && v * kLanes % 16 == 0) fetch(keys[v] + 16 * k, 0);
                return to_floats(load_i16(keys[v] + 16 * k));
            });
            TAUT_UNROLL for (int v = 0; v < kCount; ++v) {
                Floats scale = load<Floats>(page.key_scales + (first + v) * kLanes);
                TAUT_UNROLL for (int r = 0; r < kRows; ++r)
                    store(weights[r] + (first + v) * kLanes, scores[r][v] * scale);
            }
        });

    float decays[kRows];
    auto soften = [&](int r, int count, auto keep) {
        Floats old_peak = load<Floats>(state.peak(r)), peak = old_peak;
        for (int v = 0; v < count; ++v) peak = max(peak, keep(v, load<Floats>(weights[r] + v * kLanes), peak));
        peak = max_lanes(peak);
        Floats decay = exp2(old_peak - peak), total = load<Floats>(state.total(r)) * decay;
        for (int v = 0; v < count; ++v) {
            Floats weight = exp2(max(splat(-60), load<Floats>(weights[r] + v * kLanes) - peak));
            total += keep(v, weight, Floats{});
            store(weights[r] + v * kLanes, keep(v, weight * load<Floats>(page.value_scales + v * kLanes), Floats{}));
        }
        store(state.peak(r), peak);
        store(state.total(r), total);
        decays[r] = decay[0];
    };
    for (int r = 0; r < kRows; ++r) {
        const Visible range = visible[r];
        if (range.begin <= 0 && range.end >= kPageSlots)
            soften(r, kPageSlots / kLanes, [](int, Floats seen, Floats) { return seen; });
        else
            soften(r, vectors, [=](int v, Floats seen, Floats hidden) {
                Ints slots = lane_numbers() + v * kLanes;
                return slots >= range.begin ? (slots < range.end ? seen : hidden) : hidden;
            });
    }

    for (int first = 0; first < state.padded; first += kBlockFloats)
        with_constant<kBlockVectors>(std::min(kBlockVectors, (state.padded - first) / kLanes), [&](auto count) {
            constexpr int kCount = count;
            Floats mix[kRows][kCount];
            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                TAUT_UNROLL for (int v = 0; v < kCount; ++v) {
                    mix[r][v] = load<Floats>(state.mix(r) + first + v * kLanes) * decays[r];
                }
            }
            accumulate(mix, weights[0], kPageSlots, end, [&](int slot, int v) {
                const uint16_t* values = page.values + slot * page.value_stride + first + v * kLanes;
                fetch(values, v);
                return load_f16(values);
            });
            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                TAUT_UNROLL for (int v = 0; v < kCount; ++v) store(state.mix(r) + first + v * kLanes, mix[r][v]);
            }
        });
}

inline void attend(const Attention& job, float* scratch) {
    const QueryRows state(scratch, round_up(job.head_size, 16));
    const int per_token = job.queries_per_token, rows = job.tokens * per_token;
    for (int token = 0, row = 0; token < job.tokens; ++token)
        for (int head = 0; head < per_token; ++head, ++row) {
            const float* query = job.queries[token] + head * job.head_stride;
            for (int at = 0; at < job.head_size; at += 16) prefetch(query + 4 * job.queries.stride + at);
            rotate_head(job, query, token, state.query(row));
            for (int at = 0; at < state.padded; at += kLanes) {
                store(state.query(row) + at, load<Floats>(state.query(row) + at) * (job.scale * kLog2E));
                store(state.mix(row) + at, Floats{});
            }
            store(state.peak(row), splat(-FLT_MAX));
            store(state.total(row), Floats{});
        }

    auto first_seen = [&](int slot) { return job.window ? std::max(0, slot + 1 - job.window) : 0; };
    const int last_page = (job.first_slot + job.tokens - 1) / kPageSlots;
    for (int number = first_seen(job.first_slot) / kPageSlots; number <= last_page; ++number) {
        const Page page(job, number);
        ptrdiff_t ahead = job.pool[job.page_table[std::min(number + 1, last_page)]] - job.pool[job.page_table[number]];
        int slot = job.first_slot, head = 0;
        for_row_blocks(rows, [&](int row, auto count) {
            Visible visible[count];
            for (Visible& range : visible) {
                range = {first_seen(slot) - number * kPageSlots, slot + 1 - number * kPageSlots};
                if (++head == per_token) head = 0, ++slot;
            }
            if (visible[count - 1].end <= 0 || visible[0].begin >= kPageSlots) return;
            const QueryRows block(state.query(row), state.padded);
            if (row + count == rows && ahead)
                attend_page<count, true>(page, block, visible, ahead);
            else
                attend_page<count, false>(page, block, visible, 0);
        });
    }

    for (int token = 0, row = 0; token < job.tokens; ++token)
        for (int head = 0; head < per_token; ++head, ++row) {
            Floats inverse = 1 / sum_lanes(load<Floats>(state.total(row)));
            float* output = job.output[token] + head * job.head_size;
            for (int at = 0; at < job.head_size; at += kLanes)
                store_some(output + at, load<Floats>(state.mix(row) + at) * inverse, job.head_size - at);
        }
}

}  // namespace taut
