// A byte reader turns a unit of codes into the bytes that `dot` takes: level + kZero. It is made from a Matrix, and has
//   kZero, and kFullRange if a byte may lie outside 0..127;
//   kUnitBytes, the length of a unit in matrix.data;
//   kMostStreams and kMostRows, the tiles and rows for which the streaming loop is worth its code;
//   start(tile), the Place that it needs beside a unit's address;
//   read(unit, place, ahead, use), which calls use(quad, vector, weights) and prefetches `ahead` bytes on.
// A storage passes its reader to use_byte_reader in grouped.h.
#pragma once

#include "linear/kernels/codes.h"

namespace taut {

constexpr int kTableZero = 64;

template <int kBits>
struct FixedLength {
    static constexpr int kUnitBytes = 64 * kBits, kMostStreams = 8, kMostRows = kStreamRows;
    struct Place {};
    Place start(size_t) const { return {}; }

    static TAUT_INLINE void fetch(const uint8_t* unit) {
        TAUT_UNROLL for (int line = 0; line < kBits; ++line) prefetch(unit + 64 * line);
    }
};

TAUT_INLINE Words shifted_table(const uint8_t* levels) {
    return (load_table(levels) & 0x7f7f7f7fu) ^ kTableZero * 0x01010101u;  // Adds 64 to each of -64..63.
}

}  // namespace taut
