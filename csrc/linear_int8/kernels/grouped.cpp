// The storage "grouped" has codes of 1 to 8 bits, in bit planes.
// Twin:   taut.formats.grouped.GroupedMatrix.levels.
#include "linear_int8/contract.h"
#include "linear_int8/kernels/small_groups.h"

namespace taut {
namespace {

void read_grouped(const Record& record, CheckedMatrix& checked) {
    const int bits = checked.matrix.bits = record.integer("bits", 1, 8);
    read_units(record, checked.matrix, bits);
    with_constant<8>(bits, [&](auto known) { use_byte_reader<PlaneReader<known>>(record, checked); });
    if (checked.matrix.group == kUnitInputs && (bits == 4 || bits == 5))
        with_constant<5, 4>(bits, [&](auto known) {
            if (CountingReader<known, 1>::reads(checked.matrix))
                checked.multiply = multiply_small_groups<PlaneReader<known>, CountingReader<known, 1>>;
        });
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
