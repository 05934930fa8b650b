// Readers turn a quad of packed weights into four vectors of floats. Each has
//   start(tile), a Place that follows the tile from its first input;
//   begin_half(place), before each 16 inputs, and end_unit(place), which also prefetches;
//   read(place, quad, vector, weights).
// Twins: decode of taut.formats.levels.LevelMatrix, lossless.LosslessMatrix and masked.MaskedFloats.
#pragma once

#include "linear/codes.h"

namespace taut {

constexpr int kReadAhead = 2048;

template <int kBits, bool kCubic>
struct LevelReader {
    struct Place {
        const uint8_t *unit, *scales;
        int halves_left;
        Floats terms[kTileVectors][kCubic ? 3 : 2];  // The scale and the offset, or the curve's coefficients.
    };
    alignas(64) uint8_t levels[kBits <= 4 ? 64 : kLevelBytes];  // Floats, or the high and low bytes of BF16.
    const uint8_t *data, *scales;
    Scaling scaling;
    int units, group_halves, group_bytes, groups;

    explicit LevelReader(const Matrix& matrix)
        : data(matrix.data),
          scales(matrix.scales),
          scaling(matrix.scaling),
          units(ceil_div(matrix.inputs, kUnitInputs)),
          group_halves(matrix.group / kHalfUnit),
          group_bytes(scaling_bytes(scaling)),
          groups(ceil_div(2 * units, group_halves)) {
        std::memcpy(levels, matrix.levels, sizeof levels);
    }

    Place start(size_t tile) const {
        return {data + tile * units * 64 * kBits, scales + tile * groups * group_bytes, 1, {}};
    }

    // The scale (0) or the zero point (1) of a nested group: 3-bit codes with a BF16 step and base.
    static TAUT_INLINE Floats nested(const uint8_t* group, int which, int first_lane) {
        const Words lanes = Words(lane_numbers() + first_lane);
        const Words low = load<uint32_t>(group + 4 * which) + Words{};
        const Words high = load<uint32_t>(group + 8) + Words{};
        const Words codes = (low >> 2 * lanes & 3) | (high >> (lanes + 16 * which) << 2 & 4);
        auto number = [&](int at) {
            const Words both = load<uint32_t>(group + at) + Words{};
            return Floats(which ? both & 0xffff0000u : both << 16);
        };
        return fma(to_floats(Ints(codes)), number(12), number(16));
    }

    TAUT_INLINE void begin_half(Place& place) const {
        if (--place.halves_left) return;
        const uint8_t* group = place.scales;
        prefetch(group + kReadAhead / 2);
        TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            const int lane = v * kLanes;
            auto& terms = place.terms[v];
            if constexpr (kCubic) {
                prefetch(group + kReadAhead / 2 + 64);
                const Floats scale = load<Floats>(group + 4 * lane);
                const Floats a = load_f16(group + 64 + 2 * lane), b = load_f16(group + 96 + 2 * lane);
                terms[0] = scale * a, terms[1] = scale * b, terms[2] = scale * (1 - a - b);
            } else if (scaling == Scaling::nested) {
                terms[0] = nested(group, 0, lane), terms[1] = -nested(group, 1, lane) * terms[0];
            } else {
                terms[0] = scaling == Scaling::e4m3   ? load_e4m3(group + lane)
                           : scaling == Scaling::e8m0 ? load_e8m0(group + lane)
                           : scaling == Scaling::f16  ? load_f16(group + 2 * lane)
                                                      : load<Floats>(group + 4 * lane);
            }
        }
        place.scales += group_bytes, place.halves_left = group_halves;
    }

    TAUT_INLINE void read(Place& place, int quad, int v, Floats (&weights)[4]) const {
        const uint8_t* unit = place.unit + v * kVectorBytes;
        if constexpr (kBits <= 4) {
            // Four bits need no mask, since the look-up reads no more.
            const Words codes = kBits == 4 ? load<Words>(unit + 64 * (quad / 2)) : read_codes<kBits>(unit, quad);
            const int shift = kBits == 4 ? quad % 2 * 4 : 0;
            TAUT_UNROLL for (int i = 0; i < 4; ++i) weights[i] = look_up_floats(levels, codes >> (8 * i + shift));
        } else {
            const Words codes = read_codes<kBits>(unit, quad);
            widen_quad(look_up_wide<kBits>(levels, codes), look_up_wide<kBits>(levels + kLevelBytes / 2, codes),
                       weights);
        }
        const auto& terms = place.terms[v];
        TAUT_UNROLL for (int i = 0; i < 4; ++i) {
            if constexpr (kCubic)
                weights[i] *= fma(fma(terms[2], abs(weights[i]), terms[1]), abs(weights[i]), terms[0]);
            else
                weights[i] = fma(weights[i], terms[0], terms[1]);
        }
    }

    TAUT_INLINE void end_unit(Place& place) const {
        TAUT_UNROLL for (int line = 0; line < kBits; ++line) prefetch(place.unit + kReadAhead + 64 * line);
        place.unit += 64 * kBits;
    }
};

// For the layouts whose units are kUnitBytes long, with a run of further values for each tile.
template <int kUnitBytes>
struct RunReader {
    struct Place {
        const uint8_t* unit;
        Run run;
    };
    const uint8_t *data, *runs, *last;
    const uint64_t* starts;
    size_t tile_bytes;

    explicit RunReader(const Matrix& matrix)
        : data(matrix.data),
          runs(matrix.runs),
          last(last_run_start(matrix)),
          starts(matrix.starts),
          tile_bytes(size_t(ceil_div(matrix.inputs, kUnitInputs)) * kUnitBytes) {}

    Place start(size_t tile) const { return {data + tile * tile_bytes, {runs + starts[tile]}}; }
    TAUT_INLINE void begin_half(Place&) const {}
    TAUT_INLINE void end_unit(Place& place) const {
        place.unit += kUnitBytes;
        place.run.keep_inside(last);
    }
};

// Three planes of exponent codes, then a byte of sign and mantissa for each weight. Code 0 takes a byte of the run.
struct LosslessReader : RunReader<64 * kLosslessLines> {
    Words exponents;

    explicit LosslessReader(const Matrix& matrix) : RunReader(matrix), exponents(load_table(matrix.levels)) {}

    TAUT_INLINE void read(Place& place, int quad, int v, Floats (&weights)[4]) const {
        // Spread over the unit, since a burst of prefetches would stall.
        if (v == 0) prefetch(place.unit + kReadAhead + 64 * quad);
        if (v == 0 && quad < kLosslessLines - kUnitQuads) prefetch(place.unit + kReadAhead + 64 * (kUnitQuads + quad));
        if (v == 0 && quad == kUnitQuads - 1) prefetch(place.run.at + 192);
        const uint8_t* unit = place.unit + v * kVectorBytes;
        const Words codes = read_codes<3>(unit, quad), rest = load<Words>(unit + 64 * (3 + quad));
        const Words exponent = place.run.take(zero_bytes(codes), look_up_bytes(exponents, codes));
        widen_quad(select_bits(0x80808080u, rest, exponent), select_bits(0x80808080u, exponent, rest), weights);
    }
};

// Eight masks a unit. The run holds the low bytes, and the high ones lie matrix.run_bytes further on.
struct MaskedFloatReader : RunReader<64> {
    size_t high_offset;

    explicit MaskedFloatReader(const Matrix& matrix) : RunReader(matrix), high_offset(matrix.run_bytes) {}

    TAUT_INLINE void read(Place& place, int quad, int v, Floats (&weights)[4]) const {
        if (v == 0) prefetch(place.run.at + kReadAhead / 2), prefetch(place.run.at + high_offset + kReadAhead / 2);
        if (v == 0 && quad == 0) prefetch(place.unit + kReadAhead / 4);
        const uint64_t mask = read_mask(place.unit, quad, v);
        const Words high = expand_bytes(place.run.at + high_offset, mask, Words{});
        widen_quad(high, place.run.take(mask), weights);
    }
};

// Calls `body` with the matrix's reader type, as std::type_identity.
template <class Body>
TAUT_INLINE void with_float_reader(const Matrix& matrix, Body body) {
    if (matrix.storage == Storage::lossless)
        body(std::type_identity<LosslessReader>{});
    else if (matrix.storage == Storage::masked_bf16)
        body(std::type_identity<MaskedFloatReader>{});
    else if (matrix.scaling == Scaling::cubic)
        with_constant<4, 2>(matrix.bits, [&](auto bits) { body(std::type_identity<LevelReader<bits, true>>{}); });
    else
        with_constant<8, 2>(matrix.bits, [&](auto bits) { body(std::type_identity<LevelReader<bits, false>>{}); });
}

}  // namespace taut
