// The matrix registers serve only one product, so this tier borrows the rest and saves a minute of compiling.
#include "kernels.h"
#include "linear/amx_panel.h"

namespace taut {
namespace {

Kernels borrowed;

void multiply(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* scratch) {
    if (family_of(matrix.storage) != Family::integer || x.rows < AmxProduct::kLeastRows)
        return borrowed.multiply(matrix, x, first, last, output, scratch);
    with_byte_reader(matrix, [&]<class Reader>(std::type_identity<Reader>) {
        AmxProduct(matrix, x, output, scratch).run<Reader>(first, last);
    });
    if (matrix.zeros) subtract_offsets(matrix, x, first, last, output);
}

double spin_arithmetic(bool integer, int repeats) {
    if (!integer) return borrowed.spin_arithmetic(integer, repeats);
    const AmxScope scope(64);
    for (int repeat = 0; repeat < repeats / 4; ++repeat)
        amx_dot<0, 4, 6>(), amx_dot<1, 4, 7>(), amx_dot<2, 5, 6>(), amx_dot<3, 5, 7>();
    return 4.0 * (repeats / 4) * kAmxLines * kLanes * 64;
}

Kernels extend(Kernels kernels) {
    borrowed = kernels;
    kernels.multiply = multiply, kernels.spin_arithmetic = spin_arithmetic;
    return kernels;
}

}  // namespace
}  // namespace taut

const taut::Kernels* taut_kernels(const taut::Kernels* base) {
    static const taut::Kernels kernels = taut::extend(*base);
    return &kernels;
}
