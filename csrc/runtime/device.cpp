#include "runtime/device.h"

#include <mutex>

#include "os/os.h"
#include "runtime/tiers.h"

namespace taut {
namespace {

std::vector<void (*)(Device&)>& registered_families() {
    static std::vector<void (*)(Device&)> families;
    return families;
}

// This lock is held across fork, so that a child never finds it taken or a library half loaded.
std::mutex loading;
const struct LoadingGuard {
    LoadingGuard() {
        os::around_fork([] { loading.lock(); }, [] { loading.unlock(); });
    }
} loading_guard;

}  // namespace

Family::Family(void (*add_kinds)(Device&)) { registered_families().push_back(add_kinds); }

Device::Device(const std::string& folder, const std::string& tier, int threads, ThreadPool::Team team)
    : pool(threads, team), folder_(folder), tier_(tier) {
    for (auto add_kinds : registered_families()) add_kinds(*this);
}

const void* Device::table_of(const char* family) const try {
    const std::lock_guard lock(loading);
    const void*& table = tables_[family];
    if (!table) table = load_kernels(folder_, tier_, family);
    return table;
} catch (const std::runtime_error& problem) {
    throw LoadError("Cannot load the " + tier_ + " kernels: " + problem.what() + ". Install taut again.");
}

void Device::run_job(const Record& record) {
    const Job job = find<Job>(record.kind);
    if (!job) record.fail("this kind", "is unknown");
    job(*this, record);
}

std::unique_ptr<Program> Device::compile(std::span<const Record> records) {
    const MakeProgram make = records.empty() ? nullptr : find<MakeProgram>(records[0].kind);
    return (make ? make : find<MakeProgram>(kAnyOtherKind))(*this, records);
}

}  // namespace taut
