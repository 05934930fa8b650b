// A byte reader turns a unit of codes into the bytes that `dot` takes: level + kZero. It is made from a Matrix, and has
//   kZero, and kFullRange if a byte may lie outside 0..127;
//   kUnitBytes, the length of a unit in matrix.data, and kUnitGroups, which is 2 for groups of 16 and otherwise 1;
//   kMostStreams and kMostRows, the tiles and rows for which the streaming loop is worth its code;
//   start(tile), the Place that it needs beside a unit's address;
//   read(unit, place, ahead, use), which calls use(quad, vector, weights) and prefetches `ahead` bytes on.
// One that also has count_from_lowest() gets the faster product of pair_panel.h for its small groups.
// One with kJoinsQuads gives a vector's quads in order, and has inputs that allow `dot_of_two`.
// A storage passes its reader to use_byte_reader in grouped.h.
#pragma once

#include "linear/kernels/codes.h"

namespace taut {

constexpr int kTableZero = 64;

template <int kBits>
struct FixedLength {
    static constexpr int kUnitBytes = 64 * kBits, kUnitGroups = 1, kMostStreams = 8, kMostRows = kStreamRows;
    struct Place {};
    Place start(size_t) const { return {}; }

    static TAUT_INLINE void fetch(const uint8_t* unit) {
        TAUT_UNROLL for (int line = 0; line < kBits; ++line) prefetch(unit + 64 * line);
    }
};

TAUT_INLINE Words shifted_table(const uint8_t* levels) {
    return (load_table(levels) & 0x7f7f7f7fu) ^ kTableZero * 0x01010101u;  // Adds 64 to each of -64..63.
}

TAUT_INLINE Words add_bytes(Words a, Words b) {
    using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
    return Words(Bytes(a) + Bytes(b));
}
TAUT_INLINE Words add_to_bytes(Words bytes, int amount) {
    return add_bytes(bytes, uint8_t(amount) * 0x01010101u + Words{});
}

// Returns how many quads' pair sums fit in an int16 together, if no byte of weights is above `highest`.
constexpr int longest_run(int highest) { return INT16_MAX / (2 * 127 * std::max(1, highest)); }

#ifdef TAUT_HAS_PAIR_SUMS
template <class Reader>
constexpr bool kJoinsQuads = requires { requires Reader::kJoinsQuads; };

// Does `dot` for two quads, whose sums are added as int16 and so are widened only once.
TAUT_INLINE Ints dot_of_two(Ints sums, Words weights, Words inputs, Words next_weights, Words next_inputs) {
    using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
    sums += join_pairs(Words(Shorts(pair_sums(weights, inputs)) + Shorts(pair_sums(next_weights, next_inputs))));
    asm("" : "+v"(sums));  // Stops GCC from regrouping the additions, which spills the products.
    return sums;
}
#else
template <class Reader>
constexpr bool kJoinsQuads = false;

Ints dot_of_two(Ints, Words, Words, Words, Words);
#endif

#ifndef TAUT_HAS_SQUARES
Words square_weights(int, Words, Words);
#endif

// Says what a reader's bytes hold: level + `zero`, which allow runs of `run` quads.
struct ByteRange {
    int zero, run;
};

// Reads codes of 1 to 8 bits, in bit planes. Twin: taut.formats.grouped.GroupedMatrix.levels.
template <int kBits, int kGroups = 1>
struct PlaneReader : FixedLength<kBits> {
    static constexpr bool kFullRange = kBits == 8;
    static constexpr int kZero = kFullRange ? kFullRangeZero : kBits <= 4 ? kTableZero : 1 << (kBits - 1);
    static constexpr int kUnitGroups = kGroups;
    Words table;

    explicit PlaneReader(const Matrix& matrix) : table(kBits <= 4 ? shifted_table(matrix.levels) : Words{}) {}

    template <class Use>
    TAUT_INLINE void read(const uint8_t* unit, auto&, int ahead, Use use) const {
        if (ahead) this->fetch(unit + ahead);
        TAUT_UNROLL for (int quad = 0; quad < kUnitQuads; ++quad) {
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                const Words codes = read_codes<kBits>(unit + v * kVectorBytes, quad);
                use(quad, v, kBits <= 4 ? look_up_bytes(table, codes) : kZero ? codes : codes ^ 0x80808080u);
            }
        }
    }

    // Makes the bytes as small as they can be.
    ByteRange count_from_lowest() {
        int lowest = 0, highest = (1 << kBits) - 1;
        if constexpr (kBits <= 4) {
            const uint8_t* bytes = reinterpret_cast<const uint8_t*>(&table);
            const auto [least, most] = std::minmax_element(bytes, bytes + (1 << kBits));
            lowest = *least, highest = *most, table = add_to_bytes(table, -lowest);
        }
        return {kZero - lowest, longest_run(highest - lowest)};
    }
};

}  // namespace taut
