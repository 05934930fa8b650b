// The storage "masked codes" has a bit for each weight, and only the codes that are kept.
// Twin:   taut.formats.masked.MaskedCodes.levels.
#include "linear_int8/kernels/grouped.h"

namespace taut {
namespace {

// A unit is eight masks. At 4 bits, even quads take the low nibbles of the run and odd quads the high ones.
template <int kBits>
struct MaskReader {
    static constexpr bool kFullRange = kBits == 8;
    static constexpr int kZero = kFullRange ? kFullRangeZero : kTableZero;
    static constexpr int kUnitBytes = 64, kUnitGroups = 1, kMostStreams = kLanes == 16 ? 4 : 1, kMostRows = 1,
                         kRuns = 8 / kBits;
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

void read_masked_codes(const Record& record, CheckedMatrix& checked) {
    const int bits = checked.matrix.bits = record.integer("bits", 1, 8);
    require(bits % 4 == 0, "masked codes have 4 or 8 bits");
    read_units(record, checked.matrix, 1);
    read_runs(record, checked.matrix, 1);
    (bits == 4 ? use_byte_reader<MaskReader<4>> : use_byte_reader<MaskReader<8>>)(record, checked);
}

const Storage masked_codes("masked codes", read_masked_codes);

}  // namespace
}  // namespace taut
