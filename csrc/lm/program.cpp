// Turns a program's records into the executor's phases, checking every size on the way.
#include <algorithm>
#include <bit>
#include <cmath>

#include "lm/executor.h"

namespace taut {

Executor::Executor(const Kernels& kernels, ThreadPool& pool, const std::vector<Record>& program)
    : kernels_(kernels), pool_(pool) {
    static const std::map<std::string, void (Executor::*)(const Record&)> adders = {
        {"matrix", &Executor::add_matrix},     {"embed", &Executor::add_embed},
        {"angles", &Executor::add_angles},     {"normalize", &Executor::add_normalize},
        {"activate", &Executor::add_activate}, {"add", &Executor::add_add},
        {"project", &Executor::add_project},   {"attend", &Executor::add_attend},
        {"select", &Executor::add_select}};
    for (const Record& record : program) {
        if (record.kind == "buffer") {
            buffers_.push_back({record.integer("width"), record.flag("external"), record.flag("per_worker")});
            require(!buffers_.back().external || !buffers_.back().per_worker, "an external buffer holds every row");
        } else {
            auto adder = adders.find(record.kind);
            if (adder == adders.end()) record.fail("this kind", "is unknown");
            (this->*adder->second)(record);
        }
    }
    close_row_phase();
}

Executor::View Executor::view(const Record& record, size_t index, int width) {
    if (index >= record.views.size()) record.fail("a view", "is missing");
    auto [number, offset, found] = record.views[index];
    if (number < 0 || size_t(number) >= buffers_.size()) record.fail("a view", "names no buffer");
    Buffer& buffer = buffers_[number];
    if (offset < 0 || found < 1 || found > buffer.width - offset) record.fail("a view", "leaves its buffer");
    if (width >= 0 && found != width) record.fail("a view", "has the wrong width");
    buffer.holds_all_rows |= !selected_;
    return {number, offset, found};
}

const Executor::Weights& Executor::weights(const Record& record, size_t index) const {
    if (index >= record.matrices.size() || size_t(record.matrices[index]) >= weights_.size())
        record.fail("a matrix", "is missing");
    return weights_[record.matrices[index]];
}

void Executor::add_matrix(const Record& record) {
    Matrix matrix{};
    Transform transform{};
    matrix.storage = Storage(record.integer("storage", 0, int(Storage::f32)));
    matrix.outputs = record.integer("outputs");
    matrix.inputs = record.integer("inputs");
    matrix.bias = record.optional_array<float>("bias", matrix.outputs);
    matrix.scale = 1;
    size_t row_bytes;
    if (matrix.storage == Storage::grouped) {
        matrix.bits = record.integer("bits", 2, 8);
        matrix.group = record.integer("group", kUnitInputs, kMaxGroup);
        require(matrix.group % kUnitInputs == 0, "a group must be a multiple of 32");
        matrix.scale = float(record.number("scale"));
        const size_t tiles = ceil_div(matrix.outputs, kTileOutputs), groups = ceil_div(matrix.inputs, matrix.group);
        matrix.data = record.array<uint8_t>("codes", tiles * ceil_div(matrix.inputs, kUnitInputs) * matrix.bits * 64);
        matrix.group_scales = record.array<uint16_t>("scales", tiles * groups * kTileOutputs);
        if (matrix.bits <= 4)
            std::copy_n(record.array<int8_t>("levels", 1 << matrix.bits), 1 << matrix.bits, matrix.levels);
        for (int level : matrix.levels) require(level >= -64 && level < 64, "a level must lie in -64..63");
        transform.channel_scales = record.optional_array<float>("channel_scales", matrix.inputs);
        if (transform.channel_scales) {
            transform.block = record.integer("block", kUnitInputs);
            require(std::has_single_bit(unsigned(transform.block)), "a Hadamard block must be a power of two");
        }
        row_bytes = groups * matrix.group;
    } else {
        const size_t item_bytes = matrix.storage == Storage::f32 ? 4 : 2;
        matrix.data = record.array<uint8_t>("values", item_bytes * matrix.outputs * matrix.inputs);
        row_bytes = round_up(matrix.inputs, kDenseChunk) * sizeof(float);
    }
    operand_row_bytes_ = std::max(operand_row_bytes_, row_bytes);
    widest_input_ = std::max(widest_input_, round_up(matrix.inputs, kUnitInputs));
    weights_.push_back({matrix, transform});
}

void Executor::add_embed(const Record& record) {
    require(!selected_, "an embedding needs every row");
    const Weights table = weights(record, 0);
    const View output = view(record, 0, table.matrix.inputs);
    const bool by_position = record.flag("by_position");
    const float factor = float(record.number("factor"));
    int& limit = by_position ? position_limit_ : token_limit_;
    limit = std::min(limit, table.matrix.outputs);
    open_row_steps_.push_back([=, this](int row, int worker) {
        int index = (by_position ? positions_ : tokens_)[row];
        kernels_.look_up(table.matrix, table.transform, index, factor, at(output, row, worker), scratch(worker));
    });
}

void Executor::add_angles(const Record& record) {
    require(!selected_, "angles need every row");
    const View output = view(record, 0);
    const int half = output.width / 2;
    const float* usual = record.array<float>("frequencies", half);
    const float* stretched = record.array<float>("long_frequencies", half);
    const float factor = float(record.number("factor"));
    open_row_steps_.push_back([=, this](int row, int worker) {
        float* angles = at(output, row, worker);
        const float* frequencies = long_rows_[row] ? stretched : usual;
        for (int i = 0; i < half; ++i) {
            float angle = float(positions_[row]) * frequencies[i];
            angles[i] = std::cos(angle) * factor, angles[half + i] = std::sin(angle) * factor;
        }
    });
}

void Executor::add_normalize(const Record& record) {
    const View input = view(record, 0), output = view(record, 1, input.width);
    const int size = record.integer("size");
    require(input.width % size == 0, "a norm must divide its input");
    const Norm norm{size, record.flag("centered"), float(record.number("epsilon")), record.array<float>("weight", size),
                    record.optional_array<float>("bias", size)};
    open_row_steps_.push_back([=, this](int row, int worker) {
        for (int first = 0; first < input.width; first += size)
            kernels_.normalize(norm, at(input, row, worker) + first, at(output, row, worker) + first);
    });
}

void Executor::add_activate(const Record& record) {
    const bool is_gated = record.views.size() > 2;
    const View input = view(record, 0), gated = view(record, is_gated, input.width);
    const View output = view(record, 1 + is_gated, input.width);
    const auto kind = Activation(record.integer("function", 0, int(Activation::tanh)));
    const float limit = float(record.number("limit"));
    open_row_steps_.push_back([=, this](int row, int worker) {
        kernels_.activate(kind, limit, at(input, row, worker), is_gated ? at(gated, row, worker) : nullptr,
                          at(output, row, worker), input.width);
    });
}

void Executor::add_add(const Record& record) {
    const View left = view(record, 0), right = view(record, 1, left.width), output = view(record, 2, left.width);
    open_row_steps_.push_back([=, this](int row, int worker) {
        kernels_.add(at(left, row, worker), at(right, row, worker), at(output, row, worker), left.width);
    });
}

void Executor::add_project(const Record& record) {
    const Weights lead = weights(record, 0);
    const View input = view(record, 0, lead.matrix.inputs);
    std::vector<Target> targets;
    for (size_t i = 0; i < record.matrices.size(); ++i) {
        const auto& [matrix, transform] = weights(record, i);
        const float* scales = transform.channel_scales;
        require(matrix.inputs == input.width && matrix.group == lead.matrix.group &&
                    transform.block == lead.transform.block &&
                    (!scales || std::equal(scales, scales + input.width, lead.transform.channel_scales)),
                "matrices that share an input must share its width, group size and transform");
        targets.push_back({matrix, view(record, i + 1, matrix.outputs)});
    }
    open_row_steps_.push_back([=, this](int row, int worker) {
        kernels_.prepare(lead.matrix, lead.transform, at(input, row, worker), operand_, row, scratch(worker));
    });
    add_phase([=, this](ThreadPool::Region& region) { multiply(region, targets); });
}

void Executor::add_attend(const Record& record) {
    require(!selected_, "attention needs every row");
    AttentionStep step{};
    Attention& shape = step.shape;
    const int heads = record.integer("heads", 1, 4096);
    step.kv_heads = record.integer("kv_heads", 1, heads);
    require(heads % step.kv_heads == 0, "KV heads must divide the query heads");
    shape.queries_per_token = heads / step.kv_heads;
    shape.head_size = record.integer("head_size", 1, kMaxHeadSize);
    shape.head_stride = record.integer("head_stride", shape.head_size, 1 << 16);
    shape.window = record.integer("window", 0, 1 << 30);
    shape.scale = float(record.number("scale"));
    require(head_size_ == 0 || head_size_ == shape.head_size, "all layers must have one head size");

    const bool rotates = record.views.size() > 4;
    step.queries = view(record, 0, (heads - 1) * shape.head_stride + shape.head_size);
    step.keys = view(record, 1, (step.kv_heads - 1) * shape.head_stride + shape.head_size);
    step.values = view(record, 2, step.keys.width);
    step.angles = view(record, rotates ? 3 : 0);
    step.output = view(record, 3 + rotates, heads * shape.head_size);
    shape.rotary = rotates ? step.angles.width : 0;
    require(shape.rotary <= shape.head_size, "the rotated part must fit in a head");

    step.first_table = tables_per_sequence_;
    tables_per_sequence_ += step.kv_heads;
    head_size_ = shape.head_size;
    most_queries_ = std::max(most_queries_, shape.queries_per_token);
    add_phase([=, this](ThreadPool::Region& region) { attend(region, step); });
}

// From here on only the wanted rows are computed.
void Executor::add_select(const Record& record) {
    require(!selected_, "rows are selected once");
    std::vector<View> live;
    for (size_t i = 0; i < record.views.size(); ++i) live.push_back(view(record, i));
    add_phase([=, this](ThreadPool::Region&) {
        operand_.rows = rows_ = int(wanted_.size());
        for (View v : live)
            for (int row = 0; row < rows_; ++row)
                if (wanted_[row] != row) std::copy_n(rows_of(v)[wanted_[row]], v.width, rows_of(v)[row]);
    });
    selected_ = true;
}

void Executor::add_phase(Phase phase) {
    close_row_phase();
    phases_.push_back(std::move(phase));
}

void Executor::close_row_phase() {
    if (open_row_steps_.empty()) return;
    phases_.push_back([steps = std::exchange(open_row_steps_, {}), this](ThreadPool::Region& region) {
        const int each = std::min(32, ceil_div(rows_, pool_.threads()));
        region.run(ceil_div(rows_, each), [&](int task, int worker) {
            for (int row = task * each; row < std::min(rows_, (task + 1) * each); ++row)
                for (const RowStep& step : steps) step(row, worker);
        });
    });
}

}  // namespace taut
