// Checks the fields that all storages of integer codes have.
#pragma once

#include "linear_int8/kernels/group_scales.h"
#include "linear_int8/kernels/transform.h"

namespace taut {

inline Transform read_transform(const Record& record, int inputs) {
    const int block = record.integer("block");
    require(block == 1 || (block >= kUnitInputs && std::has_single_bit(unsigned(block))),
            "a Hadamard block must be 1, or a power of two from 32");
    return {record.array<float>("channel_scales", inputs), block};
}

// Reads the scales, offsets and input transform, and gives the matrix int8 operands.
inline void read_integer_groups(const Record& record, CheckedMatrix& checked, int unit_groups) {
    Matrix& matrix = checked.matrix;
    if (unit_groups == 1)
        read_scales(record, matrix, kUnitInputs, kMaxGroup);
    else
        read_scales(record, matrix, kMinGroup, kMinGroup);
    require(unit_groups == 1 || matrix.inputs % kUnitInputs == 0, "groups of 16 need whole units");
    const size_t groups = tiles_of(matrix) * kTileOutputs * ceil_div(matrix.inputs, matrix.group);
    matrix.zeros = matrix.scaling == Scaling::nibbles ? matrix.scales : record.optional_array<uint8_t>("zeros", groups);
    if (matrix.scaling == Scaling::stepped || matrix.scaling == Scaling::nibbles) {
        const int shared = coarse_groups(matrix);
        require(matrix.inputs % (shared * matrix.group) == 0, "stepped scales need whole coarse groups");
        matrix.coarse_scales = record.array<uint16_t>("coarse_scales", groups / shared);
        if (matrix.zeros) matrix.coarse_offsets = record.array<uint16_t>("coarse_offsets", groups / shared);
    } else {
        require(matrix.scaling == Scaling::f16 || matrix.scaling == Scaling::e8m0 ||
                    (matrix.scaling == Scaling::none && matrix.group > kUnitInputs),
                "integer codes have fp16, E8M0 or stepped scales, or none in long groups");
        if (!matrix.zeros) matrix.coarse_offsets = record.optional_array<uint16_t>("offsets", groups);
    }
    Transform& transform = checked.transform;
    if (record.arrays.count("channel_scales")) transform = read_transform(record, matrix.inputs);
    transform.input_bits = record.integer("input_bits", 2, 8);
    transform.wide_groups = record.integer("wide_groups", 0);
    transform.group = matrix.group;
    // Only the bands of a trellis matrix have no scales, and all of them share one operand.
    checked.prepare = matrix.scaling == Scaling::none ? prepare_int8<2> : prepare_int8<1>;
    checked.operand_row_bytes = round_up(round_up(matrix.inputs, matrix.group), 64);
}

}  // namespace taut
