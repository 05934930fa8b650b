// The storage "lossless" keeps every bit of BF16 weights, and shortens only their exponents.
// Twin:   taut.formats.lossless.LosslessMatrix.decode.
#include "linear_fp32/kernels/widened.h"

namespace taut {
namespace {

constexpr int kLosslessLines = 11;

// A unit has three planes of exponent codes, then a byte of sign and mantissa for each weight.
// Code 0 takes a byte of the run.
struct LosslessReader : RunReader<64 * kLosslessLines> {
    Words exponents;

    explicit LosslessReader(const Matrix& matrix) : RunReader(matrix), exponents(load_table(matrix.levels)) {}

    TAUT_INLINE void read(Place& place, int quad, int v, Floats (&weights)[4]) const {
        // The prefetches are spread over the unit, since a burst would stall.
        if (v == 0) prefetch(place.unit + kReadAhead + 64 * quad);
        if (v == 0 && quad < kLosslessLines - kUnitQuads) prefetch(place.unit + kReadAhead + 64 * (kUnitQuads + quad));
        if (v == 0 && quad == kUnitQuads - 1) prefetch(place.run.at + 192);
        const uint8_t* unit = place.unit + v * kVectorBytes;
        const Words codes = read_codes<3>(unit, quad), rest = load<Words>(unit + 64 * (3 + quad));
        const Words exponent = place.run.take(zero_bytes(codes), look_up_bytes(exponents, codes));
        widen_quad(select_bits(0x80808080u, rest, exponent), select_bits(0x80808080u, exponent, rest), weights);
    }
};

void read_lossless(const Record& record, CheckedMatrix& checked) {
    read_units(record, checked.matrix, kLosslessLines);
    read_runs(record, checked.matrix, 1);
    use_float_reader<LosslessReader>(checked);
}

const Storage lossless("lossless", read_lossless);

}  // namespace
}  // namespace taut
