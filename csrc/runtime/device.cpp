#include "runtime/device.h"

#include "runtime/tiers.h"

namespace taut {
namespace {

std::vector<void (*)(Device&)>& registered_families() {
    static std::vector<void (*)(Device&)> families;
    return families;
}

}  // namespace

Family::Family(void (*add_kinds)(Device&)) { registered_families().push_back(add_kinds); }

Device::Device(const std::string& folder, const std::string& tier, int threads, ThreadPool::Team team)
    : pool(threads, team) {
    for (const std::string& family : kernel_families()) tables_[family] = load_kernels(folder, tier, family);
    for (auto add_kinds : registered_families()) add_kinds(*this);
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
