// Lays out the inputs of a product as floats.
#pragma once

#include "linear/kernels/blocks.h"

namespace taut {

constexpr int kDenseChunk = 64;  // This many inputs of a row lie together.

inline void prepare_floats(const Matrix& matrix, const Transform&, const float* input, const Operand& operand, int row,
                           float*) {
    const int inputs = matrix.inputs;
    float* chunk = reinterpret_cast<float*>(operand.data) + size_t(row) * kDenseChunk;
    for (int first = 0; first < inputs; first += kDenseChunk, chunk += size_t(operand.rows) * kDenseChunk)
        for (int at = 0; at < kDenseChunk; at += kLanes)
            store(chunk + at, load_some(input + first + at, inputs - first - at));
}

inline void use_float_operands(CheckedMatrix& checked) {
    checked.prepare = prepare_floats;
    checked.operand_row_bytes = round_up(checked.matrix.inputs, kDenseChunk) * sizeof(float);
}

}  // namespace taut
