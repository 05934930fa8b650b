// The storage "grouped" has codes of 1 to 8 bits, in bit planes.
// Twin:   taut.formats.grouped.GroupedMatrix.levels.
#include "linear_int8/kernels/grouped.h"

#include "linear_int8/contract.h"

namespace taut {
namespace {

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

void read_grouped(const Record& record, CheckedMatrix& checked) {
    const int bits = checked.matrix.bits = record.integer("bits", 1, 8);
    read_units(record, checked.matrix, bits);
    with_constant<8>(bits, [&](auto known) { use_byte_reader<PlaneReader<known>>(record, checked); });
}

const Storage grouped("grouped", read_grouped);

}  // namespace

// The family's table is here because its product for other families is this storage's.
const void* taut_kernels() {
    static const Int8Kernels kKernels{.storages = Storage::all(),
                                      .read_transform = read_transform,
                                      .transform_row = transform_row,
                                      .multiply = multiply_grouped<PlaneReader<8>>};
    return &kKernels;
}

}  // namespace taut
