// Adds the records "matrix", "embed" and "project" to the executor.
#include <algorithm>
#include <cmath>

#include "graph/executor.h"
#include "linear/contract.h"

namespace taut {
namespace {

// A stream needs a long run to reach full speed.
constexpr double kLeastStreamBytes = 128 << 10, kMostStreamBytes = 2 << 20;
// These count multiplications. Signals are handled, and a core is given up, only between two ranges.
constexpr double kLeastPanelWork = 1 << 21, kMostPanelWork = 1 << 25;

// Says where an operand lies among those of its step, for each row of the batch.
struct OperandOffset {
    size_t bytes, groups;
};

struct Product {
    CheckedMatrix weights;
    View input, output;
    OperandOffset offset;
};

// Holds a program's matrices, and the memory for the operands of one step at a time.
struct Matrices final : StepState {
    explicit Matrices(const Device&) {}

    const CheckedMatrix& named_by(const Record& record, size_t index) const {
        if (index >= record.matrices.size() || size_t(record.matrices[index]) >= all.size())
            record.fail("a matrix", "is missing");
        return all[record.matrices[index]];
    }

    Operand operand(OperandOffset offset, int rows) const {
        const size_t groups = rows * offset.groups;
        return {operands.data + rows * offset.bytes, operands.scales + groups, operands.sums + groups, rows};
    }

    void read_batch(const Record&, const Batch& batch) override {
        require(all_below(batch.tokens, token_limit), "a token lies outside the embedding");
        require(all_below(batch.positions, position_limit), "a position lies outside the embedding");
    }

    size_t scratch_floats(size_t rows) const override { return std::max(size_t(widest_input), rows * kPanelOutputs); }

    void lay_out(Layout& layout, size_t rows) override {
        layout.take(operands.data, rows * widest_step.bytes + kOperandPadding);
        layout.take(operands.scales, rows * widest_step.groups);
        layout.take(operands.sums, rows * widest_step.groups);
    }

    std::vector<CheckedMatrix> all;
    int token_limit = INT32_MAX, position_limit = INT32_MAX, widest_input = 0;
    OperandOffset widest_step{};
    Operand operands{};
};

void add_matrix(Executor& executor, const Record& record) {
    const std::string& storage = record.name("storage");
    const ReadStorage read = executor.device().find<ReadStorage>(storage);
    if (!read) record.fail("storage " + storage, "is unknown");
    Matrices& matrices = executor.state<Matrices>();
    CheckedMatrix& checked = matrices.all.emplace_back();
    Matrix& matrix = checked.matrix;
    matrix.outputs = record.integer("outputs");
    matrix.inputs = record.integer("inputs");
    matrix.bias = record.optional_array<float>("bias", matrix.outputs);
    matrix.scale = float(record.number("scale"));
    matrix.levels = record.array<uint8_t>("levels", kLevelBytes);
    read(record, checked);
    for (const auto& [name, array] : record.arrays) checked.bytes += array.size();
    matrices.widest_input = std::max(matrices.widest_input, round_up(matrix.inputs, kUnitInputs));
}

// The table is the record's matrices, one above the other. If its rows are stored sorted, "sources" has the place of
// each, "scales" its factor, and "mean" may be a row that is added to all whose factor is not zero.
void add_embed(Executor& executor, const Record& record) {
    executor.require_whole_batch(record);
    Matrices& matrices = executor.state<Matrices>();
    const View output = executor.view(record, 0, matrices.named_by(record, 0).matrix.inputs);
    std::vector<CheckedMatrix> bands;
    int rows = 0;
    for (size_t index = 0; index < record.matrices.size(); ++index) {
        const CheckedMatrix& band = bands.emplace_back(matrices.named_by(record, index));
        require(band.look_up, "a matrix in this storage cannot be an embedding");
        require(band.matrix.inputs == output.width && band.matrix.outputs <= INT32_MAX - rows,
                "the bands of an embedding do not fit together");
        rows += band.matrix.outputs;
    }
    const int32_t* sources = record.optional_array<int32_t>("sources", rows);
    require(!sources || all_below({sources, size_t(rows)}, rows), "a source lies outside the embedding");
    const float* scales = record.optional_array<float>("scales", rows);
    const float* mean = record.optional_array<float>("mean", output.width);
    const bool by_position = record.flag("by_position");
    const float factor = float(record.number("factor"));
    int& limit = by_position ? matrices.position_limit : matrices.token_limit;
    limit = std::min(limit, rows);
    executor.add_row_work([=, &executor](int row, int worker) {
        const int index = (by_position ? executor.batch().positions : executor.batch().tokens)[row];
        int place = sources ? sources[index] : index;
        const CheckedMatrix* band = bands.data();
        for (; place >= band->matrix.outputs; ++band) place -= band->matrix.outputs;
        float* values = executor.at(output, row, worker);
        band->look_up(band->matrix, band->transform, place, scales ? scales[index] * factor : factor, values,
                      executor.scratch()[worker]);
        for (int at = 0; mean && (!scales || scales[index]) && at < output.width; ++at) values[at] += mean[at] * factor;
    });
}

// Returns whether both matrices would prepare the same operand from the same input.
bool share_operand(const CheckedMatrix& a, const CheckedMatrix& b) {
    const auto& [scales, block, input_bits, wide_groups, group] = a.transform;
    const Transform& other = b.transform;
    return a.prepare == b.prepare && a.matrix.inputs == b.matrix.inputs && group == other.group &&
           block == other.block && input_bits == other.input_bits && wide_groups == other.wide_groups &&
           (!scales || std::equal(scales, scales + a.matrix.inputs, other.channel_scales));
}

void multiply_all(ThreadPool::Region& region, const Executor& executor, const Matrices& matrices,
                  const std::vector<Product>& products) {
    const int rows = executor.batch().rows;
    const bool streaming = rows <= kStreamRows;
    const int span = streaming ? 1 : kPanelOutputs / kTileOutputs;
    // A few rows cost the bytes that they read, and many rows cost their multiplications.
    auto cost_of = [&](const CheckedMatrix& weights) {
        if (weights.is_list) return 4.0 * weights.bytes;
        return streaming ? double(weights.bytes) : double(weights.matrix.outputs) * weights.matrix.inputs;
    };
    int tasks = 0;
    double total = 0;
    for (const Product& product : products)
        tasks += ceil_div(product.weights.matrix.outputs, span * kTileOutputs), total += cost_of(product.weights);
    auto tasks_for = [&](double cost) { return int(std::clamp(std::round(cost / total * tasks), 1.0, 1.0 * tasks)); };
    const Grain grain =
        streaming ? Grain{tasks_for(kLeastStreamBytes), region.threads() == 1 ? tasks : tasks_for(kMostStreamBytes)}
                  : Grain{tasks_for(kLeastPanelWork / rows), tasks_for(kMostPanelWork / rows)};
    region.run_ranges(tasks, grain, [&](int first, int last, int worker) {
        double before = 0;
        for (const auto& [weights, input, output, offset] : products) {
            const int tiles = ceil_div(weights.matrix.outputs, kTileOutputs);
            const double cost = cost_of(weights);
            auto boundary = [&](int next_task) {
                const double share = std::clamp((total * next_task / tasks - before) / cost, 0.0, 1.0);
                return next_task == tasks ? tiles : std::min(int(share * ceil_div(tiles, span) + 0.5) * span, tiles);
            };
            const int begin = boundary(first), end = boundary(last);
            if (begin < end)
                weights.multiply(weights.matrix, matrices.operand(offset, rows), begin, end, executor.rows_of(output),
                                 executor.scratch()[worker]);
            before += cost;
        }
    });
}

// Each distinct operand is prepared once, and all the products share one phase.
void add_project(Executor& executor, const Record& record) {
    Matrices& matrices = executor.state<Matrices>();
    std::vector<Product> products;
    OperandOffset used{};
    for (size_t i = 0, count = record.matrices.size(); i < count; ++i) {
        const CheckedMatrix& next = matrices.named_by(record, i);
        const View input = executor.view(record, i, next.matrix.inputs);
        const View output = executor.view(record, count + i, next.matrix.outputs);
        auto sharer = std::ranges::find_if(products, [&](const Product& earlier) {
            const bool same_input = earlier.input.buffer == input.buffer && earlier.input.offset == input.offset;
            return same_input && share_operand(earlier.weights, next);
        });
        const OperandOffset offset = sharer == products.end() ? used : sharer->offset;
        if (sharer == products.end()) {
            const int group = next.transform.group ? std::min(next.transform.group, kUnitInputs) : kUnitInputs;
            used.bytes += next.operand_row_bytes, used.groups += ceil_div(input.width, group);
            executor.add_row_work([=, &executor, &matrices](int row, int worker) {
                next.prepare(next.matrix, next.transform, executor.at(input, row, worker),
                             matrices.operand(offset, executor.batch().rows), row, executor.scratch()[worker]);
            });
        }
        products.push_back({next, input, output, offset});
    }
    matrices.widest_step.bytes = std::max(matrices.widest_step.bytes, used.bytes);
    matrices.widest_step.groups = std::max(matrices.widest_step.groups, used.groups);
    executor.add_phase(
        [=, &executor, &matrices](ThreadPool::Region& region) { multiply_all(region, executor, matrices, products); });
}

const Family linear([](Device& device) {
    device.add<AddStep>("matrix", add_matrix);
    device.add<AddStep>("embed", add_embed);
    device.add<AddStep>("project", add_project);
});

}  // namespace
}  // namespace taut
