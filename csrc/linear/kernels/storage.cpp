// Holds the table of storages, and the checks that they share.
#include "linear/kernels/storage.h"

#include <algorithm>
#include <bit>

namespace taut {
namespace {

std::map<std::string, Storage::Read>& storages() {
    static std::map<std::string, Storage::Read> table;
    return table;
}

struct NamedScaling {
    const char* name;
    Scaling scaling;
    int bytes;  // A tile takes this many for each group.
};
constexpr NamedScaling kScalings[] = {{"f16", Scaling::f16, 32},        {"f32", Scaling::f32, 64},
                                      {"e8m0", Scaling::e8m0, 16},      {"e4m3", Scaling::e4m3, 16},
                                      {"nested", Scaling::nested, 20},  {"cubic", Scaling::cubic, 128},
                                      {"stepped", Scaling::stepped, 16}};

size_t tiles_of(const Matrix& matrix) { return ceil_div(matrix.outputs, kTileOutputs); }

Transform read_transform(const Record& record, int inputs) {
    const int block = record.integer("block");
    require(block == 1 || (block >= kUnitInputs && std::has_single_bit(unsigned(block))),
            "a Hadamard block must be 1, or a power of two from 32");
    return {record.array<float>("channel_scales", inputs), block};
}

CheckedMatrix read_matrix(const Record& record) {
    const auto storage = storages().find(record.name("storage"));
    if (storage == storages().end()) record.fail("storage " + record.name("storage"), "is unknown");
    if (!storage->second) record.fail("storage " + storage->first, "is defined twice");
    CheckedMatrix checked;
    Matrix& matrix = checked.matrix;
    matrix.outputs = record.integer("outputs");
    matrix.inputs = record.integer("inputs");
    matrix.bias = record.optional_array<float>("bias", matrix.outputs);
    matrix.scale = float(record.number("scale"));
    matrix.levels = record.array<uint8_t>("levels", kLevelBytes);
    storage->second(record, checked);
    for (const auto& [name, array] : record.arrays) checked.bytes += array.size();
    return checked;
}

}  // namespace

// This runs while the library loads, where it cannot throw. So a second entry of one name only spoils the first.
Storage::Storage(const char* name, Read read) {
    if (!storages().emplace(name, read).second) storages()[name] = nullptr;
}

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
    const NamedScaling& named = record.choice("scaling", kScalings);
    matrix.scaling = named.scaling, matrix.scale_bytes = named.bytes;
    const size_t groups = ceil_div(round_up(matrix.inputs, kUnitInputs), matrix.group);
    matrix.scales = record.array<uint8_t>("scales", tiles_of(matrix) * groups * matrix.scale_bytes);
}

void read_integer_groups(const Record& record, CheckedMatrix& checked) {
    Matrix& matrix = checked.matrix;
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
    Transform& transform = checked.transform;
    if (record.arrays.count("channel_scales")) transform = read_transform(record, matrix.inputs);
    transform.input_bits = record.integer("input_bits", 2, 8);
    transform.wide_groups = record.integer("wide_groups", 0);
    transform.group = matrix.group;
    checked.prepare = prepare_int8;
    checked.operand_row_bytes = round_up(round_up(matrix.inputs, matrix.group), 64);
}

void use_float_operands(CheckedMatrix& checked) {
    checked.prepare = prepare_floats;
    checked.operand_row_bytes = round_up(checked.matrix.inputs, kDenseChunk) * sizeof(float);
}

const void* taut_kernels() {
    static constexpr LinearKernels kKernels{.read_matrix = read_matrix,
                                            .read_transform = read_transform,
                                            .transform_row = transform_row,
                                            .multiply_int8 = multiply_int8};
    return &kKernels;
}

}  // namespace taut
