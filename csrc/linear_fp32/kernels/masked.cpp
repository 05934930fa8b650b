// The storage "masked bfloat16" has a bit for each weight, and only the values that are kept.
// Twin:   taut.formats.masked.MaskedFloats.decode.
#include "linear_fp32/kernels/widened.h"

namespace taut {
namespace {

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

void read_masked_floats(const Record& record, CheckedMatrix& checked) {
    read_units(record, checked.matrix, 1);
    read_runs(record, checked.matrix, 2);
    use_float_reader<MaskedFloatReader>(checked);
}

const Storage masked_floats("masked bfloat16", read_masked_floats);

}  // namespace
}  // namespace taut
