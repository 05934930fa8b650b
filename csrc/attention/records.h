// Reads and checks what attention steps and page jobs have in common.
#pragma once

#include "attention/contract.h"
#include "runtime/record.h"

namespace taut {

struct NamedEncoding {
    const char* name;
    Encoding encoding;
};
constexpr NamedEncoding kEncodings[] = {
    {"f16", Encoding::f16}, {"q8", Encoding::q8}, {"q4", Encoding::q4}, {"qjl", Encoding::qjl}};

inline void check_pages(const int32_t* lines, int first, int last, size_t page_bytes, size_t arena_bytes) {
    uint32_t largest = 0;
    for (int page = first; page < last; ++page) largest = std::max(largest, uint32_t(lines[page]));
    require(first >= last || (largest <= INT32_MAX && size_t(largest) * kLineBytes + page_bytes <= arena_bytes),
            "a page lies outside the pool");
}

// Checks the pages that a job writes and, if it `attends`, those that it reads.
inline void check_table(const Attention& job, size_t length, size_t arena_bytes, bool attends) {
    require(job.first_slot >= 0 && job.first_slot <= kMaxExtent, "a cached length is out of range");
    require(size_t(job.last_page()) < length, "a page table is too short");
    auto check_open = [&](int first, int last) {
        check_pages(job.table.open_lines, first, last, job.shape.open_bytes(), arena_bytes);
    };
    const int written = job.first_slot / kPageSlots, first = attends ? job.first_page() : written;
    if (!job.shape.packs()) return check_open(first, job.last_page() + 1);
    check_open(first, 1), check_open(written, job.last_page() + 1);
    const int full = (job.first_slot + job.tokens) / kPageSlots;
    check_pages(job.table.packed_lines, std::max(first, 1), full, job.shape.packed_bytes(), arena_bytes);
}

inline std::span<uint8_t> read_arena(const Record& record) {
    const std::span<float> floats = record.array<float>("pages");
    return {reinterpret_cast<uint8_t*>(floats.data()), floats.size_bytes()};
}

inline Attention read_shape(const Record& record, int rotary) {
    Attention job{};
    job.head_size = job.head_stride = record.integer("head_size", 1, kMaxHeadSize);
    job.shape = {record.choice("encoding", kEncodings).encoding, record.integer("key_width", 1, kMaxLatent),
                 record.integer("value_width", 1, kMaxLatent)};
    job.latent = record.integer("latent", 0, kMaxHeadSize);
    require(!job.latent || !job.shape.sketch_bits(), "latent attention has no sketches");
    job.rotary = rotary, job.queries_per_token = 1;
    require(rotary % 2 == 0 && rotary <= job.head_size, "the rotated part must fit in a head");
    if (const int bits = job.shape.sketch_bits()) job.sketch = record.array<float>("sketch", job.head_size * bits);
    return job;
}

inline bool holds_heads(const Attention& job) {
    return job.shape.key_width == job.head_size && job.shape.value_width == job.value_size();
}

}  // namespace taut
