// Runs one call of the executor: checks the batch, lays out memory, and runs the phases in order.
#include "graph/executor.h"

#include <algorithm>
#include <chrono>

namespace taut {
namespace {

constexpr size_t kMappedRows = 256;  // A map takes this many at a time, so that their operands stay in cache.

}  // namespace

void Executor::run(const Record& batch) {
    ThreadPool::Region region(device_.pool);
    read_batch(batch);
    for (const auto& state : states_) state->read_batch(batch, batch_);
    int32_t* const paused = batch.optional_array<int32_t>("paused", 1);
    const size_t bytes = working_bytes(batch_.rows, region.threads());
    const auto sizes = std::array{size_t(batch_.rows), batch_.wanted.size(), bytes};
    if (paused && *paused)
        require(sliced_.next_phase && sliced_.sizes == sizes, "this is not the batch that was paused");
    else if (paused)
        sliced_.next_phase = 0, sliced_.rows = batch_.rows, sliced_.sizes = sizes;
    Memory& working = paused ? sliced_.working : working_;
    working.reserve(bytes);
    lay_out_memory(working.as(), batch_.rows, region.threads());
    for (size_t index = 0; index < buffers_.size(); ++index) {
        Buffer& buffer = buffers_[index];
        if (!buffer.external) continue;
        size_t count = (buffer.holds_all_rows ? batch_.rows : batch_.wanted.size()) * buffer.width;
        buffer.rows = {batch.array<float>("buffer " + std::to_string(index), count), size_t(buffer.width)};
    }
    if (paused)
        *paused = run_slice(region, batch.number("seconds"));
    else
        run_phases(region);
}

// A phase is predicted to take as long for each row as it last did, or else as long as the longest so far.
bool Executor::run_slice(ThreadPool::Region& region, double seconds) {
    using Clock = std::chrono::steady_clock;
    std::vector<double>& history = sliced_.row_seconds;
    const size_t first = std::exchange(sliced_.next_phase, 0), rows = batch_.rows;
    batch_.rows = sliced_.rows;
    history.resize(phases_.size());
    for (size_t index = first; index < phases_.size() && batch_.rows; ++index) {
        const double predicted = rows * (history[index] ? history[index] : std::ranges::max(history));
        if (index > first && predicted > seconds) {
            sliced_.next_phase = index, sliced_.rows = batch_.rows;
            return true;
        }
        const auto start = Clock::now();
        phases_[index](region);
        const double taken = std::chrono::duration<double>(Clock::now() - start).count();
        history[index] = taken / rows, seconds -= taken;
    }
    return false;
}

void Executor::run_phases(ThreadPool::Region& region) {
    for (const Phase& phase : phases_)
        if (batch_.rows) phase(region);
}

void Executor::check_maps() const {
    require(!needs_batch_ && std::ranges::count_if(buffers_, &Buffer::external) == 2 && buffers_[0].external &&
                buffers_[1].external,
            "this program needs a batch");
}

void Executor::map(std::span<const float> input, std::span<float> output, std::span<const float> bias,
                   Memory& working) {
    check_maps();
    const size_t rows = input.size() / inputs(), batches = (rows + kMappedRows - 1) / kMappedRows;
    require(input.size() == rows * inputs() && output.size() == rows * outputs(), "the rows have the wrong size");
    require(bias.empty() || bias.size() == size_t(outputs()), "the bias has the wrong size");
    ThreadPool::Region region(device_.pool);
    for (size_t number = 0; number < batches; ++number) {
        const size_t first = rows * number / batches, count = rows * (number + 1) / batches - first;
        working.reserve(working_bytes(count, region.threads()));
        map_rows(region, working, &input[first * inputs()], &output[first * outputs()], count);
        if (!bias.empty()) add_bias(region, bias.data());
    }
}

void Executor::map_rows(ThreadPool::Region& region, const Memory& working, const float* input, float* output,
                        int rows) {
    batch_.rows = rows;
    lay_out_memory(working.as(), rows, region.threads());
    buffers_[0].rows = {const_cast<float*>(input), size_t(inputs())};
    buffers_[1].rows = {output, size_t(outputs())};
    run_phases(region);
}

// The bias goes through the registry's "add" step, which has the tier's vector width.
void Executor::add_bias(ThreadPool::Region& region, const float* bias) {
    if (!add_bias_) {
        Record add;
        add.kind = "add", add.numbers["factor"] = 1;
        add.views.assign(3, {1, 0, outputs()});
        add_bias_ = device_.find<ReadRowStep>(add.kind)(add);
    }
    region.run(ceil_div(batch_.rows, 16), [&](int task, int) {
        for (int row = 16 * task; row < std::min(batch_.rows, 16 * task + 16); ++row) {
            float* const views[] = {buffers_[1].rows[row], const_cast<float*>(bias), buffers_[1].rows[row]};
            add_bias_(views);
        }
    });
}

void Executor::read_batch(const Record& record) {
    const int rows = batch_.rows = record.integer("rows", 0, 1 << 16);
    batch_.tokens = {record.array<int32_t>("tokens", rows), size_t(rows)};
    batch_.positions = {record.array<int32_t>("positions", rows), size_t(rows)};
    const auto wanted = batch_.wanted = record.array<int32_t>("wanted");
    require(all_below(wanted, rows) && std::ranges::adjacent_find(wanted, std::greater_equal{}) == wanted.end(),
            "the wanted rows must rise and lie in the batch");
    batch_.sequences = record.array<Sequence>("sequences");
    int covered = 0;
    for (const Sequence& sequence : batch_.sequences) {
        require(sequence.tokens > 0 && sequence.tokens <= rows - covered, "a sequence leaves the batch");
        covered += sequence.tokens;
    }
    require(covered == rows, "the sequences must cover the batch");
}

size_t Executor::lay_out_memory(uint8_t* start, size_t rows, size_t threads) {
    scratch_.stride = 0;
    for (const auto& state : states_)
        scratch_.stride = std::max(scratch_.stride, (state->scratch_floats(rows) + 15) / 16 * 16);
    Layout layout{start};
    layout.take(scratch_.data, scratch_.stride * threads);
    for (const auto& state : states_) state->lay_out(layout, rows);
    for (Buffer& buffer : buffers_) {
        if (buffer.external) continue;
        // An odd number of cache lines in a row spreads a column over all cache sets.
        buffer.rows.stride = round_up(buffer.width, 16) | 16;
        layout.take(buffer.rows.data, buffer.rows.stride * std::max(rows, threads));
    }
    return layout.used;
}

}  // namespace taut
