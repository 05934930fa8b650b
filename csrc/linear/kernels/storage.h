// A storage is a named way to lay out a matrix. Each is one .cpp file in this folder, which defines a Storage constant.
// The name is the one that the matrix's class gives in taut.formats.matrix.NativeForm.
#pragma once

#include "linear/contract.h"
#include "runtime/record.h"

namespace taut {

constexpr int kHalfUnit = 16;     // This is the smallest group of a format that is widened to floats.
constexpr int kCoarseGroups = 8;  // This many stepped scales share a coarse one.
constexpr int kLevelBytes = 512;
constexpr int kRunPadding = 576;  // A unit's worth of values and one line follow the last run.
constexpr int kDenseChunk = 64;   // This many inputs of a float operand lie together.

// Enters a storage in the table. `read` gets a matrix with its shape, bias, scale and levels. It checks the record's
// other fields and chooses the kernels.
struct Storage {
    using Read = void (*)(const Record&, CheckedMatrix&);
    Storage(const char* name, Read read);
};

// Reads "codes", which has `lines` lines of 64 bytes for each unit.
void read_units(const Record&, Matrix&, int lines);
// Reads "starts" and "runs", which has `planes` parts of equal length.
void read_runs(const Record&, Matrix&, size_t planes);
// Reads "group", which is a multiple of `step`, then "scaling" and "scales".
void read_scales(const Record&, Matrix&, int step, int most_group);
// Reads the scales, offsets and input transform of integer codes, and gives the matrix int8 operands.
void read_integer_groups(const Record&, CheckedMatrix&);
// Gives the matrix float operands, in chunks of kDenseChunk inputs.
void use_float_operands(CheckedMatrix&);

// operands.cpp defines these.
void hadamard(float* data, int width, int block);
void transform_row(const Transform&, const float* input, int size, float* output);
Prepare prepare_int8, prepare_floats;

// grouped.cpp defines this.
Multiply multiply_int8;

}  // namespace taut
