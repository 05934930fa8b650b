// Turns a program's records into the executor's phases, checking every size on the way.
#include <algorithm>
#include <cmath>

#include "lm/executor.h"

namespace taut {

Executor::Executor(const Kernels& kernels, ThreadPool& pool, std::span<const Record> program)
    : kernels_(kernels), pool_(pool), cache_(kernels, pool.threads()) {
    static const std::map<std::string, void (Executor::*)(const Record&)> adders = {
        {"matrix", &Executor::add_matrix},     {"embed", &Executor::add_embed},
        {"angles", &Executor::add_angles},     {"normalize", &Executor::add_normalize},
        {"activate", &Executor::add_activate}, {"add", &Executor::add_add},
        {"project", &Executor::add_project},   {"attend", &Executor::add_attend},
        {"select", &Executor::add_select},     {"gather", &Executor::add_gather},
        {"couple", &Executor::add_couple},     {"experts", &Executor::add_experts}};
    for (size_t index = 0; index < program.size(); ++index) {
        const Record& record = program[index];
        for (const char* kind : {"embed", "angles", "attend", "select", "experts"}) needs_batch_ |= record.kind == kind;
        if (record.kind == "part") {
            const auto own = program.subspan(index + 1, record.integer("records", 1, int(program.size() - index - 1)));
            require(std::ranges::count(own, "part", &Record::kind) == 0, "a part has no parts");
            parts_.emplace_back(std::make_unique<Executor>(kernels, pool, own))->check_maps();
            index += own.size();
        } else if (record.kind == "buffer") {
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

const CheckedMatrix& Executor::weights(const Record& record, size_t index) const {
    if (index >= record.matrices.size() || size_t(record.matrices[index]) >= weights_.size())
        record.fail("a matrix", "is missing");
    return weights_[record.matrices[index]];
}

void Executor::add_matrix(const Record& record) {
    widest_input_ = std::max(widest_input_, round_up(weights_.emplace_back(record).matrix.inputs, kUnitInputs));
}

void Executor::add_embed(const Record& record) {
    require(!selected_, "an embedding needs every row");
    const CheckedMatrix table = weights(record, 0);
    require(table.matrix.storage != Storage::listed, "an embedding cannot be a list of outliers");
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
    const float factor = float(record.number("factor"));
    open_row_steps_.push_back([=, this](int row, int worker) {
        kernels_.add(at(left, row, worker), at(right, row, worker), factor, at(output, row, worker), left.width);
    });
}

void Executor::add_gather(const Record& record) {
    const View input = view(record, 0), output = view(record, 1);
    const int32_t* sources = record.array<int32_t>("sources", output.width);
    require(std::all_of(sources, sources + output.width, [&](uint32_t at) { return at < uint32_t(input.width); }),
            "a source lies outside the input");
    open_row_steps_.push_back([=, this](int row, int worker) {
        const float* from = at(input, row, worker);
        std::transform(sources, sources + output.width, at(output, row, worker), [=](int at) { return from[at]; });
    });
}

void Executor::add_couple(const Record& record) {
    const View input = view(record, 0), output = view(record, 1);
    const int rank = record.integer("rank");
    require(input.width % rank == 0 && output.width % rank == 0, "a coupling's rank must divide both widths");
    const Coupling coupling{record.array<float>("factors", size_t(output.width / rank) * input.width),
                            output.width / rank, input.width / rank, rank};
    open_row_steps_.push_back(
        [=, this](int row, int worker) { kernels_.couple(coupling, at(input, row, worker), at(output, row, worker)); });
}

// Each distinct operand is prepared once, and all the products share one phase.
void Executor::add_project(const Record& record) {
    std::vector<Target> targets;
    Slot used{};
    for (size_t i = 0, count = record.matrices.size(); i < count; ++i) {
        const CheckedMatrix& next = weights(record, i);
        const View input = view(record, i, next.matrix.inputs), output = view(record, count + i, next.matrix.outputs);
        auto twin = std::ranges::find_if(targets, [&](const Target& earlier) {
            const bool same_input = earlier.input.buffer == input.buffer && earlier.input.offset == input.offset;
            return same_input && earlier.weights.reads_like(next);
        });
        const Slot slot = twin == targets.end() ? used : twin->slot;
        if (twin == targets.end()) {
            used.bytes_before += next.operand_row_bytes, used.groups_before += ceil_div(input.width, kUnitInputs);
            open_row_steps_.push_back([=, this](int row, int worker) {
                kernels_.prepare(next.matrix, next.transform, at(input, row, worker), operand(slot), row,
                                 scratch(worker));
            });
        }
        targets.push_back({next, input, output, slot});
    }
    operand_row_.bytes_before = std::max(operand_row_.bytes_before, used.bytes_before);
    operand_row_.groups_before = std::max(operand_row_.groups_before, used.groups_before);
    add_phase([=, this](ThreadPool::Region& region) { multiply(region, targets); });
}

void Executor::add_attend(const Record& record) {
    require(!selected_, "attention needs every row");
    const bool rotates = record.views.size() > 4;
    const View angles = view(record, rotates ? 3 : 0);
    const Cache::Layer layer = cache_.add_layer(record, rotates ? angles.width : 0);
    const int size = layer.shape.head_size, stride = layer.shape.head_stride;
    const View queries = view(record, 0, (layer.heads - 1) * stride + size);
    const View keys = view(record, 1, (layer.kv_heads - 1) * stride + size), values = view(record, 2, keys.width);
    const View output = view(record, 3 + rotates, layer.heads * size);
    add_phase([=, this](ThreadPool::Region& region) {
        const AttentionRows rows{rows_of(queries), rows_of(keys), rows_of(values), rows_of(angles), rows_of(output)};
        cache_.attend(region, layer, rows, {scratch_, scratch_floats_});
    });
}

void Executor::add_experts(const Record& record) {
    const auto experts = std::make_shared<Experts>(kernels_, record, std::exchange(parts_, {}));
    const View input = view(record, 0, experts->width()), output = view(record, 1, input.width);
    add_phase([=, this](ThreadPool::Region& region) {
        experts->run(region, expert_memory_, rows_of(input), rows_of(output), rows_);
    });
}

// From here on only the wanted rows are computed.
void Executor::add_select(const Record& record) {
    require(!selected_, "rows are selected once");
    std::vector<View> live;
    for (size_t i = 0; i < record.views.size(); ++i) live.push_back(view(record, i));
    add_phase([=, this](ThreadPool::Region&) {
        rows_ = int(wanted_.size());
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
        const int each = std::min(32, ceil_div(rows_, region.threads()));
        region.run(ceil_div(rows_, each), [&](int task, int worker) {
            for (int row = task * each; row < std::min(rows_, (task + 1) * each); ++row)
                for (const RowStep& step : steps) step(row, worker);
        });
    });
}

}  // namespace taut
