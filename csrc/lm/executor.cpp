// One call of the executor: checks the batch, lays out memory, and shares each phase among the threads.
#include "lm/executor.h"

#include <algorithm>

namespace taut {
namespace {

constexpr size_t kStreamTaskBytes = 1 << 20;

bool all_below(std::span<const int32_t> values, size_t limit) {
    uint32_t largest = 0;
    for (int32_t value : values) largest = std::max(largest, uint32_t(value));
    return values.empty() || largest < limit;
}

}  // namespace

void Executor::run(const Record& batch) {
    ThreadPool::Region region(pool_);
    read_batch(batch);
    lay_out_memory(batch, cache_.is_empty() ? 0 : cache_.read_batch(batch, sequences_, rows_));
    for (const Phase& phase : phases_)
        if (rows_) phase(region);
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

void Executor::lay_out_memory(const Record& batch, size_t attention_floats) {
    const size_t threads = pool_.threads(), rows = rows_;
    scratch_floats_ = std::max({size_t(widest_input_), rows * kPanelOutputs, (attention_floats + 15) / 16 * 16});

    // The first pass only measures.
    for (bool placing : {false, true}) {
        size_t used = 0;
        auto take = [&]<class T>(T*& pointer, size_t count) {
            if (placing) pointer = reinterpret_cast<T*>(working_.as() + used);
            used += (count * sizeof(T) + 63) / 64 * 64;
        };
        take(scratch_, scratch_floats_ * threads);
        take(operands_.data, rows * operand_row_.bytes_before);
        take(operands_.scales, rows * operand_row_.groups_before);
        take(operands_.sums, rows * operand_row_.groups_before);
        for (Buffer& buffer : buffers_) {
            if (buffer.external) continue;
            // An odd number of cache lines a row spreads a column over all cache sets.
            buffer.rows.stride = round_up(buffer.width, 16) | 16;
            take(buffer.rows.data, buffer.rows.stride * std::max(rows, threads));
        }
        working_.reserve(used);
    }
    for (size_t index = 0; index < buffers_.size(); ++index) {
        Buffer& buffer = buffers_[index];
        if (!buffer.external) continue;
        size_t count = (buffer.holds_all_rows ? rows : wanted_.size()) * buffer.width;
        buffer.rows = {batch.array<float>("buffer " + std::to_string(index), count), size_t(buffer.width)};
    }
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
    const int threads = pool_.threads();
    const int per_thread =
        streaming ? int(std::clamp(total / threads / kStreamTaskBytes, 1.0, 16.0)) : std::min(rows_ / 4, 32);
    const int tasks = std::min(spans, threads * per_thread);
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
