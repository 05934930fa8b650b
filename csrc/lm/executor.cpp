// One call of the executor: checks the batch, lays out memory, and shares each phase among the threads.
#include "lm/executor.h"

#include <algorithm>

namespace taut {
namespace {

constexpr int kQueryBlockRows = 96;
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
    if (tables_per_sequence_) read_cache(batch);
    lay_out_memory(batch);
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
        require(sequence.cached >= 0 && sequence.cached <= kMaxExtent, "a cached length is out of range");
        long_rows_.insert(long_rows_.end(), sequence.tokens, sequence.long_context);
    }
    require(long_rows_.size() == size_t(rows_), "the sequences must cover the batch");
}

void Executor::read_cache(const Record& batch) {
    const size_t page_count = batch.integer("pages", 0, 1 << 30), bytes = page_bytes(head_size_);
    if (page_count > pages_.size()) {
        const size_t added = page_count - pages_.size();
        uint8_t* slab = slabs_.emplace_back(added * bytes).as();
        for (size_t page = 0; page < added; ++page) pages_.push_back(slab + page * bytes);
    }
    table_length_ = batch.integer("table_length");
    const size_t entries = sequences_.size() * tables_per_sequence_ * table_length_;
    page_tables_ = {batch.array<int32_t>("page_tables", entries), entries};
    require(all_below(page_tables_, pages_.size()), "a page lies outside the pool");

    split_sequences_.clear(), query_blocks_.clear();
    const int each = std::max(1, kQueryBlockRows / most_queries_);
    for (int index = 0, row = 0; index < int(sequences_.size()); row += sequences_[index++].tokens) {
        const auto [tokens, cached, long_context] = sequences_[index];
        require(ceil_div(cached + tokens, kPageSlots) <= table_length_, "a page table is too short");
        if (tokens > each) split_sequences_.push_back({index, row, cached, tokens, true});
        // Late blocks see the most slots, so they start first.
        for (int done = (tokens - 1) / each * each; done >= 0; done -= each)
            query_blocks_.push_back({index, row + done, cached + done, std::min(each, tokens - done), tokens <= each});
    }
}

void Executor::lay_out_memory(const Record& batch) {
    const size_t threads = pool_.threads(), rows = rows_;
    const size_t attention = attention_scratch_floats(std::max(kQueryBlockRows, most_queries_), head_size_);
    scratch_floats_ = std::max({size_t(widest_input_), rows * kPanelOutputs, attention});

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

void Executor::attend(ThreadPool::Region& region, const AttentionStep& step) {
    auto job_for = [&](const QueryBlock& block, int head) {
        Attention job = step.shape;
        auto head_rows = [&](View v, int stride) {
            v.offset += head * stride;
            return rows_of(v, block.first_row);
        };
        job.queries = head_rows(step.queries, job.queries_per_token * job.head_stride);
        job.keys = head_rows(step.keys, job.head_stride);
        job.values = head_rows(step.values, job.head_stride);
        job.output = head_rows(step.output, job.queries_per_token * job.head_size);
        job.angles = head_rows(step.angles, 0);
        job.first_slot = block.first_slot, job.tokens = block.tokens;
        job.pool = pages_.data();
        size_t table = size_t(block.sequence) * tables_per_sequence_ + step.first_table + head;
        job.page_table = &page_tables_[table * table_length_];
        return job;
    };
    const int heads = step.kv_heads;
    region.run(int(split_sequences_.size()) * heads,
               [&](int task, int) { kernels_.remember(job_for(split_sequences_[task / heads], task % heads)); });
    const int blocks = int(query_blocks_.size());
    region.run(blocks * heads, [&](int task, int worker) {
        const QueryBlock& block = query_blocks_[task % blocks];
        const Attention job = job_for(block, task / blocks);
        if (block.whole) kernels_.remember(job);
        kernels_.attend(job, scratch(worker));
    });
}

}  // namespace taut
