// The rowwise family has the steps that read and write one row, such as norms, activations and sums.
#pragma once

#include "graph/row_step.h"
#include "runtime/basics.h"

namespace taut {

struct RowStepKind {
    const char* kind;
    ReadRowStep read;
};

struct RowwiseKernels {
    static constexpr char kFamily[] = "rowwise";

    std::span<const RowStepKind> steps;
    // Computes output = left + factor * right, for other families.
    void (*add)(const float* left, const float* right, float factor, float* output, int size);
};

}  // namespace taut
