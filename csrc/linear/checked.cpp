#include "linear/checked.h"

#include <algorithm>
#include <bit>

namespace taut {
namespace {

size_t tiles_of(const Matrix& matrix) { return ceil_div(matrix.outputs, kTileOutputs); }

void read_units(const Record& record, Matrix& matrix, int lines) {
    matrix.data = record.array<uint8_t>("codes", tiles_of(matrix) * ceil_div(matrix.inputs, kUnitInputs) * lines * 64);
}

void read_runs(const Record& record, Matrix& matrix, size_t planes) {
    const auto runs = record.array<uint8_t>("runs");
    matrix.runs = runs.data(), matrix.run_bytes = runs.size() / planes;
    matrix.starts = record.array<uint64_t>("starts", tiles_of(matrix));
    require(matrix.run_bytes >= kRunPadding &&
                *std::max_element(matrix.starts, matrix.starts + tiles_of(matrix)) <= matrix.run_bytes - kRunPadding,
            "a tile starts beyond its values");
}

void read_scales(const Record& record, Matrix& matrix, int step, int most_group) {
    matrix.group = record.integer("group", step, most_group);
    if (matrix.group % step) record.fail("group", "is out of range");
    matrix.scaling = Scaling(record.integer("scaling", 0, int(Scaling::stepped)));
    const size_t groups = ceil_div(round_up(matrix.inputs, kUnitInputs), matrix.group);
    matrix.scales = record.array<uint8_t>("scales", tiles_of(matrix) * groups * scaling_bytes(matrix.scaling));
}

void read_integer_codes(const Record& record, Matrix& matrix, Transform& transform) {
    const bool paired = matrix.storage == Storage::paired, masked = matrix.storage == Storage::masked_codes;
    matrix.bits = record.integer("bits", paired ? 2 : 1, paired ? 4 : 8);
    require(!masked || matrix.bits % 4 == 0, "masked codes have 4 or 8 bits");
    read_units(record, matrix, masked ? 1 : matrix.bits);
    if (masked) read_runs(record, matrix, 1);
    read_scales(record, matrix, kUnitInputs, kMaxGroup);
    const size_t groups = tiles_of(matrix) * kTileOutputs * ceil_div(matrix.inputs, matrix.group);
    matrix.zeros = record.optional_array<uint8_t>("zeros", groups);
    if (matrix.scaling == Scaling::stepped) {
        require(matrix.inputs % (kCoarseGroups * matrix.group) == 0, "stepped scales need whole coarse groups");
        matrix.coarse_scales = record.array<uint16_t>("coarse_scales", groups / kCoarseGroups);
        if (matrix.zeros) matrix.coarse_offsets = record.array<uint16_t>("coarse_offsets", groups / kCoarseGroups);
    } else {
        require(matrix.scaling == Scaling::f16 || matrix.scaling == Scaling::e8m0,
                "integer codes have fp16, E8M0 or stepped scales");
    }
    transform.input_bits = record.integer("input_bits", 2, 8);
    transform.wide_groups = record.integer("wide_groups", 0);
    transform.channel_scales = record.optional_array<float>("channel_scales", matrix.inputs);
    if (transform.channel_scales) transform.block = read_block(record);
}

void read_lists(const Record& record, Matrix& matrix) {
    matrix.ends = record.array<uint32_t>("ends", matrix.outputs);
    const size_t entries = matrix.ends[matrix.outputs - 1];
    matrix.columns = record.array<uint16_t>("columns", entries);
    matrix.data = record.array<uint8_t>("values", 2 * entries);
    require(
        std::is_sorted(matrix.ends, matrix.ends + matrix.outputs) &&
            std::all_of(matrix.columns, matrix.columns + entries, [&](int column) { return column < matrix.inputs; }),
        "an outlier lies outside its matrix");
}

}  // namespace

int read_block(const Record& record) {
    const int block = record.integer("block");
    require(block == 1 || (block >= kUnitInputs && std::has_single_bit(unsigned(block))),
            "a Hadamard block must be 1, or a power of two from 32");
    return block;
}

CheckedMatrix::CheckedMatrix(const Record& record) {
    matrix.storage = Storage(record.integer("storage", 0, int(Storage::listed)));
    matrix.outputs = record.integer("outputs");
    matrix.inputs = record.integer("inputs");
    matrix.bias = record.optional_array<float>("bias", matrix.outputs);
    matrix.scale = float(record.number("scale"));
    matrix.levels = record.array<uint8_t>("levels", kLevelBytes);
    operand_row_bytes = round_up(matrix.inputs, kDenseChunk) * sizeof(float);
    switch (matrix.storage) {
        case Storage::grouped:
        case Storage::paired:
        case Storage::masked_codes:
            read_integer_codes(record, matrix, transform);
            operand_row_bytes = round_up(round_up(matrix.inputs, matrix.group), 64);
            break;
        case Storage::bf16:
        case Storage::f16:
        case Storage::f32:
            matrix.data = record.array<uint8_t>(
                "values", size_t(matrix.storage == Storage::f32 ? 4 : 2) * matrix.outputs * matrix.inputs);
            break;
        case Storage::levels:
            read_scales(record, matrix, kHalfUnit, kMaxExtent);
            require(matrix.scaling != Scaling::stepped, "only integer codes have stepped scales");
            matrix.bits = record.integer("bits", 2, matrix.scaling == Scaling::cubic ? 4 : 8);
            read_units(record, matrix, matrix.bits);
            break;
        case Storage::lossless:
            read_units(record, matrix, kLosslessLines);
            read_runs(record, matrix, 1);
            break;
        case Storage::masked_bf16:
            read_units(record, matrix, 1);
            read_runs(record, matrix, 2);
            break;
        case Storage::listed:
            read_lists(record, matrix);
            operand_row_bytes += 64;
            break;
    }
    for (const auto& [name, array] : record.arrays) bytes += array.size();
}

bool CheckedMatrix::reads_like(const CheckedMatrix& other) const {
    const Family family = family_of(matrix.storage), other_family = family_of(other.matrix.storage);
    if (matrix.inputs != other.matrix.inputs) return false;
    if (family == Family::dense || family == Family::widened)
        return other_family == Family::dense || other_family == Family::widened;
    if (family != other_family) return false;
    const auto& [scales, block, input_bits, wide_groups] = transform;
    return matrix.group == other.matrix.group && block == other.transform.block &&
           input_bits == other.transform.input_bits && wide_groups == other.transform.wide_groups &&
           (!scales || std::equal(scales, scales + matrix.inputs, other.transform.channel_scales));
}

}  // namespace taut
