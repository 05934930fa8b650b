// The storages "masked codes" and "masked bfloat16" have a bit for each weight, and only the values that are kept.
// Twins:  taut.formats.masked.MaskedCodes.levels and MaskedFloats.decode.
#include "linear/kernels/grouped.h"
#include "linear/kernels/widened.h"

namespace taut {
namespace {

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

// A unit is eight masks. The run holds the low bytes, and the high ones lie matrix.run_bytes further on.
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

void read_masked_codes(const Record& record, CheckedMatrix& checked) {
    const int bits = checked.matrix.bits = record.integer("bits", 1, 8);
    require(bits % 4 == 0, "masked codes have 4 or 8 bits");
    read_units(record, checked.matrix, 1);
    read_runs(record, checked.matrix, 1);
    (bits == 4 ? use_byte_reader<MaskReader<4>> : use_byte_reader<MaskReader<8>>)(record, checked);
}

void read_masked_floats(const Record& record, CheckedMatrix& checked) {
    read_units(record, checked.matrix, 1);
    read_runs(record, checked.matrix, 2);
    use_float_reader<MaskedFloatReader>(checked);
}

const Storage masked_codes("masked codes", read_masked_codes), masked_floats("masked bfloat16", read_masked_floats);

}  // namespace
}  // namespace taut
