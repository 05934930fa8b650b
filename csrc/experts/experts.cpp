// The step "experts" is a mixture. It routes the rows, groups them by expert, runs each expert once and mixes.
// Speed:  a thread takes whole experts, so it streams their matrices without meeting the others at a barrier. Only
//         what cannot be shared out evenly that way is run on all threads, one expert after another.
// Order:  a row's experts are added from the likeliest on, so its result does not depend on the rest of the batch.
// Twin:   taut.graph.torch_executor.
#include <algorithm>
#include <bit>
#include <numeric>

#include "experts/router.h"
#include "graph/executor.h"
#include "linear/contract.h"
#include "rowwise/contract.h"

namespace taut {
namespace {

constexpr int kRowsInTask = 16;

template <class Body>
void for_rows(ThreadPool::Region& region, int rows, Body body) {
    region.run(ceil_div(rows, kRowsInTask), [&](int task, int) {
        for (int row = task * kRowsInTask; row < std::min(rows, (task + 1) * kRowsInTask); ++row) body(row);
    });
}

// All the layers of a program share this memory.
struct ExpertMemory final : StepState {
    explicit ExpertMemory(const Device&) {}

    Memory rows;                  // Holds the inputs grouped by expert, which each expert replaces with its outputs.
    std::vector<Memory> workers;  // Each thread runs its expert in one of these.
    std::vector<float> scores, shares;
    std::vector<int> experts, places;  // These have an entry for each choice of each row. A place is a row of `rows`.
    std::vector<int> starts, busy;
};

class Experts {
   public:
    // Each part maps rows. The first is the router.
    Experts(const RowwiseKernels&, const Record&, std::vector<std::unique_ptr<Executor>> parts);
    int width() const { return width_; }
    int router_width() const { return parts_[0]->inputs(); }
    void run(ThreadPool::Region&, ExpertMemory&, Rows input, Rows router_input, Rows output, int rows);

   private:
    void run_experts(ThreadPool::Region&, ExpertMemory&);

    const RowwiseKernels& kernels_;
    std::vector<std::unique_ptr<Executor>> parts_;
    int count_;
    RouterRule rule_;
    int chosen_, width_;
    bool scales_input_;
};

Experts::Experts(const RowwiseKernels& kernels, const Record& record, std::vector<std::unique_ptr<Executor>> parts)
    : kernels_(kernels), parts_(std::move(parts)), count_(int(parts_.size()) - 1), rule_(record, count_) {
    chosen_ = rule_.chosen(), width_ = parts_[1]->inputs(), scales_input_ = record.flag("scales_input");
    require(parts_[0]->outputs() == count_, "a router scores every expert");
    for (int expert = 1; expert <= count_; ++expert)
        require(parts_[expert]->inputs() == width_ && parts_[expert]->outputs() == width_, "an expert keeps the width");
}

void Experts::run(ThreadPool::Region& region, ExpertMemory& memory, Rows input, Rows router_input, Rows output,
                  int rows) {
    const size_t choices = size_t(rows) * chosen_, routed = router_width();
    memory.rows.reserve(std::bit_ceil(std::max(choices * width_, rows * routed) * sizeof(float)));
    memory.workers.resize(region.threads());
    memory.workers[0].reserve(std::bit_ceil(parts_[0]->working_bytes(rows, region.threads())));
    memory.scores.resize(size_t(rows) * count_), memory.shares.resize(choices);
    memory.experts.resize(choices), memory.places.resize(choices);
    const Rows grouped{memory.rows.as<float>(), size_t(width_)};

    for_rows(region, rows, [&](int row) { std::copy_n(router_input[row], routed, grouped.data + row * routed); });
    parts_[0]->map_rows(region, memory.workers[0], grouped.data, memory.scores.data(), rows);
    for_rows(region, rows, [&](size_t row) {
        rule_.choose(&memory.scores[row * count_], &memory.experts[row * chosen_], &memory.shares[row * chosen_]);
    });

    // This counting sort leaves expert e with the places from starts[e] to starts[e + 1].
    memory.starts.assign(count_ + 2, 0);
    for (int expert : memory.experts) ++memory.starts[expert + 2];
    std::partial_sum(memory.starts.begin(), memory.starts.end(), memory.starts.begin());
    for (size_t choice = 0; choice < choices; ++choice)
        memory.places[choice] = memory.starts[memory.experts[choice] + 1]++;
    for_rows(region, rows, [&](size_t row) {
        for (size_t choice = row * chosen_; choice < (row + 1) * chosen_; ++choice) {
            float* own = grouped[memory.places[choice]];
            if (scales_input_) {
                std::fill_n(own, width_, 0.0f);
                kernels_.add(own, input[row], std::exchange(memory.shares[choice], 1.0f), own, width_);
            } else {
                std::copy_n(input[row], width_, own);
            }
        }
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
    const int balanced = region.balanced_tasks();
    int done = 0;
    for (int left = memory.starts[count_]; left; left -= rows_of(busy[done++])) {
        const bool few_rows = rows_of(busy[done]) <= kStreamRows;  // With few rows, all take equally long.
        const int experts = int(busy.size()) - done;
        if (few_rows ? experts >= balanced && experts % threads == 0 : 2 * balanced * rows_of(busy[done]) <= left)
            break;
        apply(region, 0, busy[done]);
    }
    region.run(int(busy.size()) - done, [&](int task, int worker) {
        ThreadPool::Region alone;
        apply(alone, worker, busy[done + task]);
    });
}

void add_experts(Executor& executor, const Record& record) {
    const RowwiseKernels& kernels = executor.device().kernels<RowwiseKernels>();
    const auto experts = std::make_shared<Experts>(kernels, record, executor.take_parts());
    const bool has_router_input = record.views.size() > 2;
    const View input = executor.view(record, 0, experts->width());
    const View routed = executor.view(record, has_router_input, experts->router_width());
    const View output = executor.view(record, 1 + has_router_input, input.width);
    executor.add_phase([=, &executor, &memory = executor.state<ExpertMemory>()](ThreadPool::Region& region) {
        experts->run(region, memory, executor.rows_of(input), executor.rows_of(routed), executor.rows_of(output),
                     executor.batch().rows);
    });
}

const Family mixtures([](Device& device) { device.add<AddStep>("experts", add_experts); });

}  // namespace
}  // namespace taut
