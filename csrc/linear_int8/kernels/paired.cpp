// The storage "paired" has one code for two weights, which is vector quantization in two dimensions.
// Twin:   taut.formats.grouped.GroupedMatrix.levels.
#include "linear_int8/kernels/grouped.h"

namespace taut {
namespace {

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

void read_paired(const Record& record, CheckedMatrix& checked) {
    const int bits = checked.matrix.bits = record.integer("bits", 2, 4);
    read_units(record, checked.matrix, bits);
    with_constant<4, 2>(bits, [&](auto known) { use_byte_reader<PairReader<known>>(record, checked); });
}

const Storage paired("paired", read_paired);

}  // namespace
}  // namespace taut
