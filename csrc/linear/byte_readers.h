// Readers turn a unit of codes into the bytes that `dot` takes: level + kZero. Each has
//   kUnitBytes, the length of a unit in matrix.data;
//   kMostStreams and kMostRows, the tiles and rows for which the streaming loop is worth its code;
//   start(tile), the Place that it needs beside a unit's address;
//   read(unit, place, ahead, use), which calls use(quad, vector, weights) and prefetches `ahead` bytes on.
// Twins: taut.formats.grouped.GroupedMatrix.levels and taut.formats.masked.MaskedCodes.levels.
#pragma once

#include "linear/codes.h"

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

template <int kBits>
struct PlaneReader : FixedLength<kBits> {
    static constexpr bool kFullRange = kBits == 8;
    static constexpr int kZero = kFullRange ? kFullRangeZero : kBits <= 4 ? kTableZero : 1 << (kBits - 1);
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
};

// One code stands for a weight of an even quad and the same weight of the next quad.
template <int kBits>
struct PairReader : FixedLength<kBits> {
    static constexpr bool kFullRange = false;
    static constexpr int kZero = kTableZero, kMostStreams = kLanes == 16 ? 4 : 1, kMostRows = 1;
    alignas(64) uint8_t tables[kLevelBytes];

    explicit PairReader(const Matrix& matrix) {
        for (int at = 0; at < kLevelBytes; at += kVectorBytes)
            store(tables + at, (load<Words>(matrix.levels + at) & 0x7f7f7f7fu) ^ kZero * 0x01010101u);
    }

    template <class Use>
    TAUT_INLINE void read(const uint8_t* unit, auto&, int ahead, Use use) const {
        if (ahead) this->fetch(unit + ahead);
        TAUT_UNROLL for (int pair = 0; pair < kUnitQuads / 2; ++pair) {
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                const Words codes = read_codes<2 * kBits, kUnitQuads / 2>(unit + v * kVectorBytes, pair);
                use(2 * pair, v, look_up_wide<2 * kBits>(tables, codes));
                use(2 * pair + 1, v, look_up_wide<2 * kBits>(tables + kLevelBytes / 2, codes));
            }
        }
    }
};

// A unit is eight masks. At 4 bits, even quads take the low nibbles of the run and odd quads the high ones.
template <int kBits>
struct MaskReader {
    static constexpr bool kFullRange = kBits == 8;
    static constexpr int kZero = kFullRange ? kFullRangeZero : kTableZero;
    static constexpr int kUnitBytes = 64, kMostStreams = kLanes == 16 ? 4 : 1, kMostRows = 1, kRuns = 8 / kBits;
    struct Place {
        Run runs[kRuns];
    };
    Words table;
    const uint8_t *runs, *last;
    const uint64_t* starts;

    explicit MaskReader(const Matrix& matrix)
        : table(shifted_table(matrix.levels)), runs(matrix.runs), last(last_run_start(matrix)), starts(matrix.starts) {}

    Place start(size_t tile) const {
        Place place;
        for (Run& run : place.runs) run.at = runs + starts[tile];
        return place;
    }

    template <class Use>
    TAUT_INLINE void read(const uint8_t* unit, Place& place, int ahead, Use use) const {
        constexpr int kUsualLines = 3 * kBits / 4;
        if (ahead) prefetch(unit + ahead / 2);
        TAUT_UNROLL for (int line = 0; line < kUsualLines; ++line) prefetch(place.runs[0].at + 1024 + 64 * line);
        TAUT_UNROLL for (int quad = 0; quad < kUnitQuads; ++quad) {
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                const Words codes = place.runs[quad % kRuns].take(read_mask(unit, quad, v));
                if constexpr (kFullRange)
                    use(quad, v, kZero ? codes ^ 0x80808080u : codes);
                else
                    use(quad, v, look_up_bytes(table, codes >> quad % 2 * 4 & 0x0f0f0f0fu));
            }
        }
        TAUT_UNROLL for (int run = 0; run < kRuns; ++run) place.runs[run].keep_inside(last);
    }
};

// Calls `body` with the matrix's reader type, as std::type_identity.
template <class Body>
TAUT_INLINE void with_byte_reader(const Matrix& matrix, Body body) {
    if (matrix.storage == Storage::grouped)
        with_constant<8>(matrix.bits, [&](auto bits) { body(std::type_identity<PlaneReader<bits>>{}); });
    else if (matrix.storage == Storage::paired)
        with_constant<4, 2>(matrix.bits, [&](auto bits) { body(std::type_identity<PairReader<bits>>{}); });
    else
        with_constant<2>(matrix.bits / 4, [&](auto half) { body(std::type_identity<MaskReader<4 * half>>{}); });
}

}  // namespace taut
