// Compiled once for each instruction set, into a shared library of its own, so that the linker can never
// hand one tier's copy of an inline function to another.
#include "kernels.h"
#include "linear/columns.h"
#include "linear/dense.h"
#include "linear/grouped.h"
#include "linear/listed.h"
#include "linear/rounding.h"
#include "linear/widened.h"
#include "lm/attention.h"
#include "lm/rowwise.h"
#include "potential/tile.h"
#include "runtime/probes.h"

namespace taut {
namespace {

void prepare(const Matrix& matrix, const Transform& transform, const float* input, const Operand& operand, int row,
             float* scratch) {
    const Family family = family_of(matrix.storage);
    if (family == Family::integer) return prepare_grouped(matrix, transform, input, operand, row, scratch);
    (family == Family::listed ? prepare_listed : prepare_dense)(matrix, input, operand, row);
}

void multiply(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* scratch) {
    switch (family_of(matrix.storage)) {
        case Family::integer:
            return multiply_grouped(matrix, x, first, last, output, scratch);
        case Family::dense:
            return multiply_dense(matrix, x, first, last, output, scratch);
        case Family::widened:
            return multiply_widened(matrix, x, first, last, output, scratch);
        case Family::listed:
            return multiply_listed(matrix, x, first, last, output);
    }
}

void look_up(const Matrix& matrix, const Transform& transform, int index, float factor, float* output, float* scratch) {
    const Family family = family_of(matrix.storage);
    if (family == Family::integer) return look_up_grouped(matrix, transform, index, factor, output, scratch);
    (family == Family::dense ? look_up_dense : look_up_widened)(matrix, index, factor, output);
}

constexpr Kernels kKernels{
    transform_row,     prepare,     multiply,        look_up,       couple,          normalize,
    activate,          add,         remember,        attend,        recall,          round_panel,
    quantize_columns,  read_memory, spin_arithmetic, evaluate_tile, list_neighbours, pass_over_edges,
    call_slot_function};

}  // namespace
}  // namespace taut

const taut::Kernels* taut_kernels(const taut::Kernels*) { return &taut::kKernels; }
