// A storage is a named way to lay out a matrix. Each is one .cpp file in the kernels of linear_int8 or linear_fp32,
// which defines a Storage constant. This header has the checks that those files share.
#pragma once

#include <algorithm>

#include "linear/contract.h"
#include "runtime/record.h"

namespace taut {

constexpr int kRunPadding = 576;  // A unit's worth of values and one line follow the last run.

// Enters a storage in its family's table when the library loads.
struct Storage {
    Storage(const char* name, ReadStorage read) { all().push_back({name, read}); }

    static std::vector<NamedStorage>& all() {
        static std::vector<NamedStorage> storages;
        return storages;
    }
};

struct NamedScaling {
    const char* name;
    Scaling scaling;
    int bytes;  // A tile takes this many for each group.
};
constexpr NamedScaling kScalings[] = {
    {"f16", Scaling::f16, 32},         {"f32", Scaling::f32, 64},         {"e8m0", Scaling::e8m0, 16},
    {"e4m3", Scaling::e4m3, 16},       {"nested", Scaling::nested, 20},   {"cubic", Scaling::cubic, 128},
    {"stepped", Scaling::stepped, 16}, {"nibbles", Scaling::nibbles, 16}, {"none", Scaling::none, 0}};

inline size_t tiles_of(const Matrix& matrix) { return ceil_div(matrix.outputs, kTileOutputs); }

// Reads "codes", which has `lines` lines of 64 bytes for each unit.
inline void read_units(const Record& record, Matrix& matrix, int lines) {
    matrix.data = record.array<uint8_t>("codes", tiles_of(matrix) * ceil_div(matrix.inputs, kUnitInputs) * lines * 64);
}

// Reads "starts" and "runs", which has `planes` parts of equal length.
inline void read_runs(const Record& record, Matrix& matrix, size_t planes) {
    const auto runs = record.array<uint8_t>("runs");
    matrix.runs = runs.data(), matrix.run_bytes = runs.size() / planes;
    matrix.starts = record.array<uint64_t>("starts", tiles_of(matrix));
    require(matrix.run_bytes >= kRunPadding &&
                *std::max_element(matrix.starts, matrix.starts + tiles_of(matrix)) <= matrix.run_bytes - kRunPadding,
            "a tile starts beyond its values");
}

// Reads "group", which is a multiple of `step`, then "scaling" and "scales".
inline void read_scales(const Record& record, Matrix& matrix, int step, int most_group) {
    matrix.group = record.integer("group", step, most_group);
    if (matrix.group % step) record.fail("group", "is out of range");
    const NamedScaling& named = record.choice("scaling", kScalings);
    matrix.scaling = named.scaling, matrix.scale_bytes = named.bytes;
    const size_t groups = ceil_div(round_up(matrix.inputs, kUnitInputs), matrix.group);
    if (matrix.scale_bytes)
        matrix.scales = record.array<uint8_t>("scales", tiles_of(matrix) * groups * matrix.scale_bytes);
}

}  // namespace taut
