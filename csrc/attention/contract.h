// The attention family reads and writes a paged KV cache. taut.lm.state owns the memory, and decides what it holds.
#pragma once

#include <algorithm>

#include "runtime/basics.h"

namespace taut {

constexpr int kPageSlots = 64;
constexpr int kSegmentPages = 8;  // Softmax starts afresh in each segment, so that threads can share one head.
constexpr int kMaxHeadSize = 512;
constexpr int kMaxLatent = 2048;
constexpr int kMaxOutliers = 8;
constexpr int kLineBytes = 64;   // Page tables count in these.
constexpr int kIndexSteps = 16;  // A sparse index has this many steps in one standard deviation.

enum class Encoding : int32_t { f16, q8, q4, qjl };

// An open page has int16 keys as [16-slot block][dimension][16] and fp16 values as [slot][padded dimension], then an
// fp32 scale for each key and each value, which keeps any finite input within range. With a packed encoding, every full
// page but the first is copied into a packed page; see packing.h.
struct PageShape {
    Encoding encoding;
    int key_width, value_width;  // These are the sizes of a key and a value, or the ranks of Palu's latents.

    constexpr bool packs() const { return encoding != Encoding::f16; }
    constexpr int padded() const { return round_up(value_width, 16); }
    constexpr int padded_keys() const { return round_up(key_width, 16); }
    constexpr int value_bits() const { return encoding == Encoding::q8 ? 8 : encoding == Encoding::q4 ? 4 : 2; }
    constexpr int sketch_bits() const { return encoding == Encoding::qjl ? 2 * padded() : 0; }
    constexpr int outlier_bits() const { return round_up(padded(), 32); }
    constexpr int outliers() const { return std::min(kMaxOutliers, key_width / 4); }

    constexpr size_t open_bytes() const { return size_t(kPageSlots) * (2 * key_width + 2 * padded() + 8); }
    constexpr size_t packed_channel_bytes() const { return 4 + kPageSlots * value_bits() / 8; }
    constexpr size_t packed_value_bytes() const { return padded() * packed_channel_bytes(); }
    constexpr size_t packed_bytes() const {
        const size_t sketches = kLineBytes + kPageSlots * (4 + (sketch_bits() + outlier_bits()) / 8);
        return packed_value_bytes() + (sketch_bits() ? sketches : padded_keys() * packed_channel_bytes());
    }
};

// A page table belongs to one KV head of one sequence, or to one group of heads that share latents.
struct PageTable {
    uint8_t* arena;
    const int32_t *open_lines, *packed_lines;  // A line is negative for a page that does not exist in that form.

    uint8_t* open(int page) const { return arena + size_t(open_lines[page]) * kLineBytes; }
    uint8_t* packed(int page) const { return arena + size_t(packed_lines[page]) * kLineBytes; }
};

// Holds the orthonormal bases of a group of KV heads, as [head][dimension][rank]. The cache holds coordinates in them.
struct Latents {
    const float *keys, *values;
    int heads, member;         // `member` is the head that attends.
    const float* past_angles;  // [page][rotary][slot], with the cosines first.
};

// A sparse index holds tokens of which each query reads only a few; see sparse_index.h. One head's bytes are an offset
// and a step for each channel of keys and of values, then the index as [channel][largest, smallest][group], then a row
// for each token.
struct SparseIndex {
    const uint8_t* data;
    int tokens, capacity, bits;
    int group, channels, chosen_groups;

    static constexpr int padded(int head_size) { return round_up(head_size, 32); }
    constexpr size_t index_stride() const { return round_up(ceil_div(capacity, group), kLineBytes); }
    constexpr size_t row_bytes(int head_size) const { return 8 + padded(head_size) * bits / 4; }
    constexpr size_t rows_start(int head_size) const { return 16 * padded(head_size) + 2 * head_size * index_stride(); }
    constexpr size_t bytes(int head_size) const { return rows_start(head_size) + capacity * row_bytes(head_size); }
};

// Queries are multiplied by 1 + beta * log(1 + floor((position + offset) / period)).
struct QueryGrowth {
    float beta;
    int period, offset;
};

// Describes consecutive new tokens of one sequence, as seen by one KV head. Rows start at the first of them.
struct Attention {
    Rows queries, keys, values, output;
    Rows latent_queries;  // With a `latent`, their products with the values are added to the scores.
    Rows angles;          // A row has rotary / 2 cosines, then as many sines.
    Rows observed;        // If given, this gets the rotated queries, scaled so that 2^score is a weight.
    int head_stride;
    int queries_per_token, head_size, rotary;
    int latent;         // In latent attention a value has this size, and `head_size` is that of the rest of a key.
    int window, chunk;  // Where both are zero, a query sees the whole past.
    float scale;
    float cap;           // Unless it is zero, scores become cap * tanh(score / cap).
    const float* sinks;  // If given, each of a token's queries has a logit that joins its softmax's denominator.
    QueryGrowth growth;
    int first_slot, first_position, tokens;
    PageShape shape;
    PageTable table;
    const float* sketch;  // [dimension][sketch_bits]
    Latents latents;      // These two are optional. A sparse index comes before the pages.
    SparseIndex sparse_index;

    constexpr int value_size() const { return latent ? latent : head_size; }
    constexpr int first_seen(int slot) const {
        return std::max(chunk ? slot - slot % chunk : 0, window ? slot + 1 - window : 0);
    }
    // Returns the first slot that no longer sees this one.
    constexpr int first_blind(int slot) const {
        return std::min(chunk ? slot - slot % chunk + chunk : INT32_MAX, window ? slot + window : INT32_MAX);
    }
    constexpr int first_page() const { return first_seen(first_slot) / kPageSlots; }
    constexpr int last_page() const { return (first_slot + tokens - 1) / kPageSlots; }
    constexpr int first_segment() const { return first_page() / kSegmentPages; }
    constexpr int segments() const { return last_page() / kSegmentPages + 1 - first_segment(); }

    // A query is followed by its sketch, or by its latent part.
    constexpr size_t query_floats() const {
        return SparseIndex::padded(head_size) + shape.sketch_bits() + SparseIndex::padded(latent);
    }
    constexpr size_t sum_floats() const { return round_up(shape.value_width, 32) + 32; }
    constexpr size_t segment_floats() const { return size_t(tokens) * queries_per_token * sum_floats(); }
    constexpr size_t scratch_floats() const {
        const size_t pages = size_t(4) * kPageSlots * SparseIndex::padded(std::max(head_size, latent));
        const size_t selection =
            sparse_index.data ? 3 * sparse_index.index_stride() + sparse_index.capacity + 2 * kPageSlots : 0;
        const size_t steps = queries_per_token * (SparseIndex::padded(head_size) + 16);
        const size_t each = query_floats() + (latent ? kPageSlots : 0);
        return size_t(tokens) * queries_per_token * each + 2 * segment_floats() + pages + selection + steps;
    }
};

// A share is the segments [first, last) of an attention, counted from its first one. Their sums are left in `sums`,
// each at its number times segment_floats, and an empty range joins them all into the output.
struct Share {
    int first, last;
    float* sums;
};

// Each `scratch` holds Attention::scratch_floats.
struct AttentionKernels {
    static constexpr char kFamily[] = "attention";

    // Writes the new tokens' keys and values into their pages, and packs the pages that fill up.
    void (*write_tokens)(const Attention&, float* scratch);
    // Reads the tokens in `slots` into the rows of `keys` and `values`, rotating the keys by `angles`.
    void (*read_tokens)(const Attention&, const int32_t* slots);
    // Attends over a share of the segments, or over all of them if the share is null.
    void (*attend)(const Attention&, const Share*, float* scratch);
};

}  // namespace taut
