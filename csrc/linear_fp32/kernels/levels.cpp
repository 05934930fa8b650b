// The storage "levels" has codes of 2 to 8 bits that stand for any floats.
// Twin:   taut.formats.levels.LevelMatrix.decode.
#include "linear_fp32/kernels/widened.h"

namespace taut {
namespace {

template <int kBits, bool kCubic>
struct LevelReader {
    struct Place {
        const uint8_t *unit, *scales;
        int halves_left;
        Floats terms[kTileVectors][kCubic ? 3 : 2];  // These are the scale and the offset, or the curve's coefficients.
    };
    alignas(64) uint8_t levels[kBits <= 4 ? 64 : kLevelBytes];  // Holds floats, or the high and low bytes of BF16.
    const uint8_t *data, *scales;
    Scaling scaling;
    int units, group_halves, group_bytes, groups;

    explicit LevelReader(const Matrix& matrix)
        : data(matrix.data),
          scales(matrix.scales),
          scaling(matrix.scaling),
          units(ceil_div(matrix.inputs, kUnitInputs)),
          group_halves(matrix.group / kHalfUnit),
          group_bytes(matrix.scale_bytes),
          groups(ceil_div(2 * units, group_halves)) {
        std::memcpy(levels, matrix.levels, sizeof levels);
    }

    Place start(size_t tile) const {
        return {data + tile * units * 64 * kBits, scales + tile * groups * group_bytes, 1, {}};
    }

    // Returns the scale (0) or the zero point (1) of a nested group: 3-bit codes with a BF16 step and base.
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

void read_levels(const Record& record, CheckedMatrix& checked) {
    Matrix& matrix = checked.matrix;
    read_scales(record, matrix, kHalfUnit, kMaxExtent);
    require(matrix.scaling != Scaling::stepped && matrix.scaling != Scaling::nibbles && matrix.scaling != Scaling::none,
            "only integer codes have stepped scales, or none");
    const bool cubic = matrix.scaling == Scaling::cubic;
    matrix.bits = record.integer("bits", 2, cubic ? 4 : 8);
    read_units(record, matrix, matrix.bits);
    if (cubic)
        with_constant<4, 2>(matrix.bits, [&](auto bits) { use_float_reader<LevelReader<bits, true>>(checked); });
    else
        with_constant<8, 2>(matrix.bits, [&](auto bits) { use_float_reader<LevelReader<bits, false>>(checked); });
}

const Storage levels("levels", read_levels);

}  // namespace
}  // namespace taut
