// A matrix record, with every size checked. taut.kernels.program.matrix_record says what it holds.
#pragma once

#include "kernels.h"
#include "runtime/record.h"

namespace taut {

int read_block(const Record&);

struct CheckedMatrix {
    explicit CheckedMatrix(const Record&);

    // Whether both would prepare the same operand from the same input.
    bool reads_like(const CheckedMatrix& other) const;

    Matrix matrix{};
    Transform transform{};
    size_t bytes = 0;              // That a product reads.
    size_t operand_row_bytes = 0;  // A multiple of 64.
};

}  // namespace taut
