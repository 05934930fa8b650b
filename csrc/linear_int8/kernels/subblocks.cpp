// The storages "halves" and "wide_table" have the codes of "grouped", with groups of 16 or with levels beyond -64..63.
// Twin:   taut.formats.subblocks.SubblockMatrix.
#include "linear_int8/kernels/small_groups.h"

namespace taut {
namespace {

template <class Reader, class SmallReader>
void use_small_groups(const Record& record, CheckedMatrix& checked) {
    read_integer_groups(record, checked, Reader::kUnitGroups);
    checked.multiply = multiply_small_groups<Reader, SmallReader>, checked.look_up = look_up_grouped<Reader>;
}

template <int kBits>
void use_halves(const Record& record, CheckedMatrix& checked) {
    using Reader = PlaneReader<kBits, 2>;
    if constexpr (kBits <= 4)
        if (!CountingReader<kBits, 2>::reads(checked.matrix))
            return use_small_groups<Reader, AsSmallReader<Reader>>(record, checked);
    use_small_groups<Reader, CountingReader<kBits, 2>>(record, checked);
}

void read_halves(const Record& record, CheckedMatrix& checked) {
    const int bits = checked.matrix.bits = record.integer("bits", 2, 6);
    read_units(record, checked.matrix, bits);
    if (bits == 5) record.fail("bits", "is out of range");
    if (bits == 6) return use_halves<6>(record, checked);
    with_constant<4, 2>(bits, [&](auto known) { use_halves<known>(record, checked); });
}

// Levels lie in -127..123. The inputs of a run add up to at most 131 either way, so no sum of pairs can saturate.
struct WideTableReader : FixedLength<4> {
#ifdef TAUT_HAS_PAIR_SUMS
    static constexpr bool kFullRange = false;
    static constexpr int kZero = 127;
#else
    static constexpr bool kFullRange = true;
    static constexpr int kZero = kFullRangeZero;
#endif
    static constexpr int kRun = 4;
    PlaneReader<4> planes;

    explicit WideTableReader(const Matrix& matrix) : planes(matrix) {
        planes.table = add_to_bytes(load_table(matrix.levels), kZero);
    }

    TAUT_INLINE void read(const uint8_t* unit, Place& place, int ahead, auto use) const {
        planes.read(unit, place, ahead, use);
    }

    ByteRange count_from_lowest() const { return {kZero, kRun}; }
};

void read_wide_table(const Record& record, CheckedMatrix& checked) {
    checked.matrix.bits = record.integer("bits", 4, 4);
    read_units(record, checked.matrix, 4);
    use_small_groups<WideTableReader, AsSmallReader<WideTableReader, WideTableReader::kRun>>(record, checked);
    require(checked.matrix.group == kUnitInputs, "a wide table needs groups of 32");
    checked.prepare = prepare_int8<WideTableReader::kRun>;
}

const Storage halves("halves", read_halves);
const Storage wide_table("wide_table", read_wide_table);

}  // namespace
}  // namespace taut
