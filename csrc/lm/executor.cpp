// One call of the executor: checks the batch, lays out memory, and shares each phase among the threads.
#include "lm/executor.h"

#include <algorithm>

namespace taut {
namespace {

constexpr size_t kStreamTaskBytes = 1 << 20;
constexpr size_t kMappedRows = 256;  // At a time, so that their operands stay in cache.

bool all_below(std::span<const int32_t> values, size_t limit) {
    uint32_t largest = 0;
    for (int32_t value : values) largest = std::max(largest, uint32_t(value));
    return values.empty() || largest < limit;
}

}  // namespace

void Executor::run(const Record& batch) {
    ThreadPool::Region region(pool_);
    read_batch(batch);
    const size_t attention_floats = cache_.is_empty() ? 0 : cache_.read_batch(batch, sequences_, rows_);
    working_.reserve(lay_out_memory(nullptr, rows_, region.threads(), attention_floats));
    lay_out_memory(working_.as(), rows_, region.threads(), attention_floats);
    for (size_t index = 0; index < buffers_.size(); ++index) {
        Buffer& buffer = buffers_[index];
        if (!buffer.external) continue;
        size_t count = (buffer.holds_all_rows ? rows_ : wanted_.size()) * buffer.width;
        buffer.rows = {batch.array<float>("buffer " + std::to_string(index), count), size_t(buffer.width)};
    }
    run_phases(region);
}

void Executor::run_phases(ThreadPool::Region& region) {
    for (const Phase& phase : phases_)
        if (rows_) phase(region);
}

void Executor::check_maps() const {
    require(!needs_batch_ && std::ranges::count_if(buffers_, &Buffer::external) == 2 && buffers_[0].external &&
                buffers_[1].external,
            "this program needs a batch");
}

void Executor::map(std::span<const float> input, std::span<float> output, std::span<const float> bias,
                   Memory& working) {
    check_maps();
    const size_t rows = input.size() / inputs(), turns = (rows + kMappedRows - 1) / kMappedRows;
    require(input.size() == rows * inputs() && output.size() == rows * outputs(), "the rows have the wrong size");
    require(bias.empty() || bias.size() == size_t(outputs()), "the bias has the wrong size");
    ThreadPool::Region region(pool_);
    for (size_t turn = 0; turn < turns; ++turn) {
        const size_t first = rows * turn / turns, count = rows * (turn + 1) / turns - first;
        working.reserve(working_bytes(count, region.threads()));
        map_rows(region, working, &input[first * inputs()], &output[first * outputs()], count);
        region.run(bias.empty() ? 0 : ceil_div(count, 16), [&](int task, int) {
            for (int row = 16 * task; row < std::min(rows_, 16 * task + 16); ++row)
                kernels_.add(buffers_[1].rows[row], bias.data(), 1, buffers_[1].rows[row], outputs());
        });
    }
}

void Executor::map_rows(ThreadPool::Region& region, const Memory& working, const float* input, float* output,
                        int rows) {
    lay_out_memory(working.as(), rows_ = rows, region.threads(), 0);
    buffers_[0].rows = {const_cast<float*>(input), size_t(inputs())};
    buffers_[1].rows = {output, size_t(outputs())};
    run_phases(region);
}

void Executor::read_batch(const Record& batch) {
    rows_ = batch.integer("rows", 0, 1 << 16);
    tokens_ = {batch.array<int32_t>("tokens", rows_), size_t(rows_)};
    positions_ = {batch.array<int32_t>("positions", rows_), size_t(rows_)};
    require(all_below(tokens_, token_limit_), "a token lies outside the embedding");
    require(all_below(positions_, position_limit_), "a position lies outside the embedding");
    wanted_ = batch.array<int32_t>("wanted");
    require(all_below(wanted_, rows_) && std::ranges::adjacent_find(wanted_, std::greater_equal{}) == wanted_.end(),
            "the wanted rows must rise and lie in the batch");
    sequences_ = batch.array<Sequence>("sequences");
    long_rows_.clear();
    for (const Sequence& sequence : sequences_) {
        require(sequence.tokens > 0 && sequence.tokens <= rows_ - int(long_rows_.size()),
                "a sequence leaves the batch");
        long_rows_.insert(long_rows_.end(), sequence.tokens, sequence.long_context);
    }
    require(long_rows_.size() == size_t(rows_), "the sequences must cover the batch");
}

size_t Executor::lay_out_memory(uint8_t* start, size_t rows, size_t threads, size_t attention_floats) {
    scratch_floats_ = std::max({size_t(widest_input_), rows * kPanelOutputs, (attention_floats + 15) / 16 * 16});
    size_t used = 0;
    auto take = [&]<class T>(T*& pointer, size_t count) {
        if (start) pointer = reinterpret_cast<T*>(start + used);
        used += (count * sizeof(T) + 63) / 64 * 64;
    };
    take(scratch_, scratch_floats_ * threads);
    take(operands_.data, rows * operand_row_.bytes_before + kOperandPadding);
    take(operands_.scales, rows * operand_row_.groups_before);
    take(operands_.sums, rows * operand_row_.groups_before);
    for (Buffer& buffer : buffers_) {
        if (buffer.external) continue;
        // An odd number of cache lines a row spreads a column over all cache sets.
        buffer.rows.stride = round_up(buffer.width, 16) | 16;
        take(buffer.rows.data, buffer.rows.stride * std::max(rows, threads));
    }
    return used;
}

void Executor::multiply(ThreadPool::Region& region, const std::vector<Target>& targets) {
    const bool streaming = rows_ <= kStreamRows;
    const int span = streaming ? 1 : kPanelOutputs / kTileOutputs;
    // A few rows cost what they read, and many what they multiply.
    auto cost_of = [&](const CheckedMatrix& weights) {
        const Matrix& matrix = weights.matrix;
        if (matrix.storage == Storage::listed) return 4.0 * weights.bytes;
        return streaming ? double(weights.bytes) : double(matrix.outputs) * matrix.inputs;
    };
    int spans = 0;
    double total = 0;
    for (const Target& target : targets)
        spans += ceil_div(target.weights.matrix.outputs, span * kTileOutputs), total += cost_of(target.weights);
    // A stream needs a long run to reach full speed; panels are shared out finely, for balance.
    const int threads = region.threads();
    const int per_thread =
        streaming ? int(std::clamp(total / threads / kStreamTaskBytes, 1.0, 16.0)) : std::min(rows_ / 4, 32);
    // Even one thread takes panels in several tasks, since signals are handled only between tasks.
    const int tasks = threads == 1 && streaming ? 1 : std::min(spans, threads * per_thread);
    region.run(tasks, [&](int task, int worker) {
        double before = 0;
        for (const auto& [weights, input, output, slot] : targets) {
            const int tiles = ceil_div(weights.matrix.outputs, kTileOutputs);
            const double cost = cost_of(weights);
            auto boundary = [&](int next_task) {
                const double share = std::clamp((total * next_task / tasks - before) / cost, 0.0, 1.0);
                return next_task == tasks ? tiles : std::min(int(share * ceil_div(tiles, span) + 0.5) * span, tiles);
            };
            const int begin = boundary(task), end = boundary(task + 1);
            if (begin < end)
                kernels_.multiply(weights.matrix, operand(slot), begin, end, rows_of(output), scratch(worker));
            before += cost;
        }
    });
}

}  // namespace taut
