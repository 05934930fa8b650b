// Checks and runs the jobs "rounding", "trellis", "transform" and "moment", which taut.fit builds.
#include <algorithm>

#include "fitting/contract.h"
#include "linear_int8/contract.h"
#include "rowwise/contract.h"
#include "runtime/device.h"

namespace taut {
namespace {

const int32_t* read_order(const Record& record, int inputs) {
    const int32_t* order = record.array<int32_t>("order", inputs);
    std::vector<bool> seen(inputs);
    for (int column : std::span(order, inputs)) {
        require(column >= 0 && column < inputs && !seen[column], "the order must name every column once");
        seen[column] = true;
    }
    return order;
}

void check_groups_stay_together(const Rounding& job) {
    for (int visit = 0, group = 0, left = 0; visit < job.inputs; ++visit, --left) {
        int column = job.order[visit];
        if (left == 0) group = column / job.group, left = std::min(job.group, job.inputs - group * job.group);
        require(column / job.group == group, "the order must keep each group together");
    }
}

void round_matrix(Device& device, const Record& record) {
    const FittingKernels& kernels = device.kernels<FittingKernels>();
    Rounding job{};
    job.outputs = record.integer("outputs");
    job.inputs = record.integer("inputs");
    job.group = record.integer("group", 1, kMaxGroup);
    const size_t outputs = job.outputs, inputs = job.inputs;
    job.weights = record.array<float>("weights", outputs * inputs);
    job.order = read_order(record, job.inputs);
    job.feedback = record.optional_array<float>("feedback", inputs * inputs);
    job.importance = record.array<float>("importance", inputs);
    auto levels = record.array<float>("levels"), factors = record.array<float>("factors");
    require(levels.size() >= 2 && levels.size() <= 256, "rounding needs 2 to 256 levels");
    job.levels = levels.data(), job.level_count = int(levels.size());
    const size_t groups = outputs * ceil_div(job.inputs, job.group);
    job.plain = record.flag("plain"), job.most_steps = record.integer("most_steps", 0);
    job.scale_steps = record.optional_array<float>("scale_steps", groups);
    job.offset_steps = record.optional_array<float>("offset_steps", groups);
    require(job.scale_steps || !job.offset_steps, "offsets need stepped scales");
    job.factors = factors.data(), job.factor_count = int(factors.size()) / (job.offset_steps ? 2 : 1);
    job.codes = record.array<uint8_t>("codes", outputs * inputs);
    job.scales = record.array<float>("scales", groups), job.offsets = record.array<float>("offsets", groups);
    check_groups_stay_together(job);

    const size_t each = rounding_scratch_floats(job.inputs);
    Memory scratch(each * sizeof(float) * device.pool.threads());
    ThreadPool::Region(device.pool).run(ceil_div(job.outputs, kPanelOutputs), [&](int panel, int worker) {
        kernels.round_panel(job, panel * kPanelOutputs, scratch.as<float>() + worker * each);
    });
}

// "widths" has the bits of each panel. "levels" and "plain" have a row for each width from 2 to 6.
void round_trellis(Device& device, const Record& record) {
    const FittingKernels& kernels = device.kernels<FittingKernels>();
    const auto widths = record.array<uint8_t>("widths");
    require(std::ranges::all_of(widths, [](int bits) { return bits >= 2 && bits <= 8 && bits != 7; }),
            "a trellis has 2 to 6 bits, or 8");
    TrellisRounding job{};
    job.inputs = record.integer("inputs");
    require(job.inputs % kUnitInputs == 0, "a trellis needs whole units of inputs");
    const size_t inputs = job.inputs, weights = widths.size() * kPanelOutputs * inputs;
    job.weights = record.array<float>("weights", weights), job.codes = record.array<uint8_t>("codes", weights);
    job.order = read_order(record, job.inputs);
    job.feedback = record.optional_array<float>("feedback", inputs * inputs);
    const int8_t* levels = record.array<int8_t>("levels", 5 * kMostWindows);
    const int8_t* plain = record.array<int8_t>("plain", 5 * kMostPlainLevels);

    const size_t each = trellis_scratch_floats(job.inputs);
    Memory scratch(each * sizeof(float) * device.pool.threads());
    ThreadPool::Region(device.pool).run(int(widths.size()), [&](int panel, int worker) {
        const int bits = widths[panel], row = std::min(bits, 6) - 2;
        const TrellisCode code{bits, 1 << std::max(row - 2, 0), levels + row * kMostWindows,
                               plain + row * kMostPlainLevels};
        kernels.round_trellis_panel(job, panel * kPanelOutputs, code, scratch.as<float>() + worker * each);
    });
}

void transform_rows(Device& device, const Record& record) {
    const Int8Kernels& linear = device.kernels<Int8Kernels>();
    const size_t rows = record.integer("rows"), size = record.integer("columns"), width = round_up(size, kUnitInputs);
    const Transform transform = linear.read_transform(record, size);
    const float* input = record.array<float>("values", rows * size);
    float* output = record.array<float>("transformed", rows * width);
    const size_t tasks = std::min<size_t>(rows, 4 * device.pool.threads());
    ThreadPool::Region(device.pool).run(tasks, [&](int task, int) {
        for (size_t row = rows * task / tasks; row < rows * (task + 1) / tasks; ++row)
            linear.transform_row(transform, input + row * size, size, output + row * width);
    });
}

// Adds X^T X to the lower triangle, a slab of rows at a time, then mirrors it.
void second_moment(Device& device, const Record& record) {
    const FittingKernels& kernels = device.kernels<FittingKernels>();
    const auto multiply = device.kernels<Int8Kernels>().multiply;
    const auto add = device.kernels<RowwiseKernels>().add;
    constexpr int kSlabGroups = 32, kSlabRows = kSlabGroups * kMomentGroup, kPanel = kMomentBlock * kPanelOutputs;
    const int rows = record.integer("rows"), columns = record.integer("columns");
    const float* values = record.array<float>("values", size_t(rows) * columns);
    const float* factors = record.array<float>("factors", rows);
    const Rows moment{record.array<float>("moment", size_t(columns) * columns), size_t(columns)};
    const int blocks = ceil_div(columns, kMomentBlock);
    const size_t entries = size_t(blocks) * kMomentBlock * kSlabGroups;
    const size_t each = kPanel + size_t(kMomentBlock) * (columns + 16) / 16 * 16;
    Memory codes(entries * kMomentGroup), group_scales(entries * 2),
        scratch(each * device.pool.threads() * sizeof(float));
    Memory inputs(entries * kMomentGroup), scales(entries * 4), sums(entries * 4);

    ThreadPool::Region region(device.pool);
    for (int first = 0; first < rows; first += kSlabRows) {
        const int count = std::min(kSlabRows, rows - first), groups = ceil_div(count, kMomentGroup);
        const Columns slab{values + size_t(first) * columns,
                           factors + first,
                           count,
                           columns,
                           groups,
                           codes.as(),
                           group_scales.as<uint16_t>(),
                           {inputs.as(), scales.as<float>(), sums.as<int32_t>(), 0}};
        region.run(groups, [&](int group, int) { kernels.quantize_columns(slab, group); });
        Matrix matrix{};
        matrix.outputs = columns, matrix.inputs = groups * kMomentGroup, matrix.bits = 8, matrix.group = kMomentGroup;
        matrix.data = slab.codes, matrix.scaling = Scaling::f16, matrix.scales = group_scales.as(), matrix.scale = 1;
        region.run(blocks, [&](int task, int worker) {
            const int block = blocks - 1 - task, begin = block * kMomentBlock;
            const int end = std::min(begin + kMomentBlock, columns);
            const size_t entry = size_t(begin) * groups;
            const Operand x{slab.blocks.data + entry * kMomentGroup, slab.blocks.scales + entry,
                            slab.blocks.sums + entry, kMomentBlock};
            float* totals = scratch.as<float>() + worker * each;
            const Rows product{totals + kPanel, size_t(columns) + 16};
            multiply(matrix, x, 0, ceil_div(end, kTileOutputs), product, totals);
            for (int row = begin; row < end; ++row) add(moment[row], product[row - begin], 1, moment[row], row + 1);
        });
    }
    region.run(ceil_div(columns, 16), [&](int task, int) {
        for (int row = 16 * task; row < columns; ++row)
            for (int column = 16 * task; column < std::min(row, 16 * task + 16); ++column)
                moment[column][row] = moment[row][column];
    });
}

const Family fitting([](Device& device) {
    device.add<Job>("rounding", round_matrix);
    device.add<Job>("trellis", round_trellis);
    device.add<Job>("transform", transform_rows);
    device.add<Job>("moment", second_moment);
});

}  // namespace
}  // namespace taut
