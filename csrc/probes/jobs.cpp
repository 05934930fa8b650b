// The jobs "bandwidth" and "arithmetic" write bytes or multiply-adds per second to their "rate".
#include <atomic>
#include <chrono>

#include "probes/contract.h"
#include "runtime/device.h"

namespace taut {
namespace {

template <class Body>
double seconds_for(ThreadPool& pool, int tasks, const Body& body) {
    ThreadPool::Region region(pool);
    auto start = std::chrono::steady_clock::now();
    region.run(tasks, body);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void measure_bandwidth(Device& device, const Record& record) {
    const ProbeKernels& kernels = device.kernels<ProbeKernels>();
    const auto data = record.array<uint8_t>("data");
    const bool interleaved = record.flag("interleaved");
    double& rate = *record.array<double>("rate", 1);
    const int tasks = 16 * device.pool.threads();
    const size_t each = data.size() / tasks / 512 * 512;
    auto read = [&](int task, int) { kernels.read_memory(data.data() + task * each, each, interleaved); };
    rate = double(each) * tasks / seconds_for(device.pool, tasks, read);
}

void measure_arithmetic(Device& device, const Record& record) {
    const ProbeKernels& kernels = device.kernels<ProbeKernels>();
    const bool integer = record.flag("integer");
    double& rate = *record.array<double>("rate", 1);
    std::atomic<uint64_t> done{0};
    auto spin = [&](int, int) { done += uint64_t(kernels.spin_arithmetic(integer, 1 << 17)); };
    const double seconds = seconds_for(device.pool, 32 * device.pool.threads(), spin);
    rate = double(done) / seconds;
}

const Family probes([](Device& device) {
    device.add<Job>("bandwidth", measure_bandwidth);
    device.add<Job>("arithmetic", measure_arithmetic);
});

}  // namespace
}  // namespace taut
