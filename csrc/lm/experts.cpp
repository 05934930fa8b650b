#include "lm/experts.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "lm/executor.h"

namespace taut {
namespace {

constexpr int kRowsInTask = 16;

template <class Body>
void for_rows(ThreadPool::Region& region, int rows, Body body) {
    region.run(ceil_div(rows, kRowsInTask), [&](int task, int) {
        for (int row = task * kRowsInTask; row < std::min(rows, (task + 1) * kRowsInTask); ++row) body(row);
    });
}

}  // namespace

Experts::Experts(const Kernels& kernels, const Record& record, std::vector<std::unique_ptr<Executor>> parts)
    : kernels_(kernels), parts_(std::move(parts)), count_(int(parts_.size()) - 1) {
    chosen_ = record.integer("chosen", 1, std::min(count_, 1024)), normalized_ = record.flag("normalized");
    width_ = parts_[0]->inputs();
    require(parts_[0]->outputs() == count_, "a router scores every expert");
    for (int expert = 1; expert <= count_; ++expert)
        require(parts_[expert]->inputs() == width_ && parts_[expert]->outputs() == width_, "an expert keeps the width");
}

Experts::~Experts() = default;

// A score that is not a number makes every share one too, and still names real experts.
void Experts::choose(float* scores, int* experts, float* shares) const {
    const float peak = *std::max_element(scores, scores + count_);
    float all = 0, taken = 0;
    for (int expert = 0; expert < count_; ++expert) all += std::exp(scores[expert] - peak);
    for (int rank = 0; rank < chosen_; ++rank) {
        experts[rank] = int(std::max_element(scores, scores + count_) - scores);
        taken += shares[rank] = std::exp(std::exchange(scores[experts[rank]], -INFINITY) - peak);
    }
    for (int rank = 0; rank < chosen_; ++rank) shares[rank] /= normalized_ && !std::isnan(all) ? taken : all;
}

void Experts::run(ThreadPool::Region& region, ExpertMemory& memory, Rows input, Rows output, int rows) {
    const size_t choices = size_t(rows) * chosen_;
    memory.rows.reserve(std::bit_ceil(choices * width_ * sizeof(float)));
    memory.workers.resize(region.threads());
    memory.workers[0].reserve(std::bit_ceil(parts_[0]->working_bytes(rows, region.threads())));
    memory.scores.resize(size_t(rows) * count_), memory.shares.resize(choices);
    memory.experts.resize(choices), memory.places.resize(choices);
    const Rows grouped{memory.rows.as<float>(), size_t(width_)};

    for_rows(region, rows, [&](int row) { std::copy_n(input[row], width_, grouped[row]); });
    parts_[0]->map_rows(region, memory.workers[0], grouped.data, memory.scores.data(), rows);
    for_rows(region, rows, [&](size_t row) {
        choose(&memory.scores[row * count_], &memory.experts[row * chosen_], &memory.shares[row * chosen_]);
    });

    // A counting sort, which leaves expert e with the places from starts[e] to starts[e + 1].
    memory.starts.assign(count_ + 2, 0);
    for (int expert : memory.experts) ++memory.starts[expert + 2];
    std::partial_sum(memory.starts.begin(), memory.starts.end(), memory.starts.begin());
    for (size_t choice = 0; choice < choices; ++choice)
        memory.places[choice] = memory.starts[memory.experts[choice] + 1]++;
    for_rows(region, rows, [&](size_t row) {
        for (int rank = 0; rank < chosen_; ++rank)
            std::copy_n(input[row], width_, grouped[memory.places[row * chosen_ + rank]]);
    });

    run_experts(region, memory);
    for_rows(region, rows, [&](size_t row) {
        std::fill_n(output[row], width_, 0.0f);
        for (size_t choice = row * chosen_; choice < (row + 1) * chosen_; ++choice)
            kernels_.add(output[row], grouped[memory.places[choice]], memory.shares[choice], output[row], width_);
    });
}

void Experts::run_experts(ThreadPool::Region& region, ExpertMemory& memory) {
    const int threads = region.threads();
    auto rows_of = [&](int expert) { return memory.starts[expert + 1] - memory.starts[expert]; };
    std::vector<int>& busy = memory.busy;
    busy.clear();
    size_t bytes = 0;
    for (int expert = 0; expert < count_; ++expert) {
        if (!rows_of(expert)) continue;
        busy.push_back(expert);
        bytes = std::max(bytes, parts_[1 + expert]->working_bytes(rows_of(expert), threads));
    }
    for (Memory& working : memory.workers) working.reserve(std::bit_ceil(bytes));
    std::ranges::sort(busy, std::greater{}, rows_of);

    auto apply = [&](ThreadPool::Region& on, int worker, int expert) {
        float* rows = memory.rows.as<float>() + size_t(memory.starts[expert]) * width_;
        parts_[1 + expert]->map_rows(on, memory.workers[worker], rows, rows, rows_of(expert));
    };
    int done = 0;
    for (int left = memory.starts[count_]; left; left -= rows_of(busy[done++])) {
        const bool few_rows = rows_of(busy[done]) <= kStreamRows;  // Then every expert takes the same time.
        if (few_rows ? (int(busy.size()) - done) % threads == 0 : 2 * threads * rows_of(busy[done]) <= left) break;
        apply(region, 0, busy[done]);
    }
    region.run(int(busy.size()) - done, [&](int task, int worker) {
        ThreadPool::Region alone;
        apply(alone, worker, busy[done + task]);
    });
}

}  // namespace taut
