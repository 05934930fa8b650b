// Holds the few definitions that the contract of every kernel family uses.
#pragma once

#include <cstddef>
#include <cstdint>

#include "os/cpu.h"

namespace taut {

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

struct Rows {
    float* data;
    size_t stride;
    float* operator[](size_t row) const { return data + row * stride; }
};

// A family's kernels define this, and return the function table that the family's contract.h declares.
extern "C" TAUT_EXPORT const void* taut_kernels();

}  // namespace taut
