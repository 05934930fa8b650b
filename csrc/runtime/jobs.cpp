#include "runtime/jobs.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "runtime/memory.h"

namespace taut {
namespace {

void check_order(const Rounding& job) {
    std::vector<bool> seen(job.inputs);
    for (int visit = 0, group = 0, left = 0; visit < job.inputs; ++visit, --left) {
        int column = job.order[visit];
        require(column >= 0 && column < job.inputs && !seen[column], "the order must name every column once");
        seen[column] = true;
        if (left == 0) group = column / job.group, left = std::min(job.group, job.inputs - group * job.group);
        require(column / job.group == group, "the order must keep each group together");
    }
}

template <class Body>
double seconds_for(ThreadPool& pool, int tasks, const Body& body) {
    ThreadPool::Region region(pool);
    auto start = std::chrono::steady_clock::now();
    region.run(tasks, body);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

void round_matrix(const Kernels& kernels, ThreadPool& pool, const Record& record) {
    Rounding job{};
    job.outputs = record.integer("outputs");
    job.inputs = record.integer("inputs");
    job.group = record.integer("group", 1, kMaxGroup);
    const size_t outputs = job.outputs, inputs = job.inputs;
    job.weights = record.array<float>("weights", outputs * inputs);
    job.order = record.array<int32_t>("order", inputs);
    job.feedback = record.optional_array<float>("feedback", inputs * inputs);
    job.importance = record.array<float>("importance", inputs);
    auto levels = record.array<float>("levels"), factors = record.array<float>("factors");
    require(levels.size() >= 2 && levels.size() <= 256, "rounding needs 2 to 256 levels");
    job.levels = levels.data(), job.level_count = int(levels.size());
    job.factors = factors.data(), job.factor_count = int(factors.size());
    job.codes = record.array<uint8_t>("codes", outputs * inputs);
    job.scales = record.array<float>("scales", outputs * ceil_div(job.inputs, job.group));
    check_order(job);

    const size_t each = rounding_scratch_floats(job.inputs);
    Memory scratch(each * sizeof(float) * pool.threads());
    ThreadPool::Region(pool).run(ceil_div(job.outputs, kPanelOutputs), [&](int panel, int worker) {
        kernels.round_panel(job, panel * kPanelOutputs, scratch.as<float>() + worker * each);
    });
}

double bytes_read_per_second(const Kernels& kernels, ThreadPool& pool, std::span<const uint8_t> data, bool interleaved) {
    const int tasks = 16 * pool.threads();
    const size_t each = data.size() / tasks / 512 * 512;
    auto read = [&](int task, int) { kernels.read_memory(data.data() + task * each, each, interleaved); };
    return double(each) * tasks / seconds_for(pool, tasks, read);
}

double multiply_adds_per_second(const Kernels& kernels, ThreadPool& pool, bool integer) {
    std::atomic<uint64_t> done{0};
    auto spin = [&](int, int) { done += uint64_t(kernels.spin_arithmetic(integer, 1 << 17)); };
    double seconds = seconds_for(pool, 32 * pool.threads(), spin);
    return double(done) / seconds;
}

}  // namespace taut
