#include "runtime/tiers.h"

#include <stdexcept>
#include <string_view>

#include "os/os.h"
#include "runtime/basics.h"

namespace taut {
namespace {

struct Library {
    const char *tier, *family, *file;
};

// CMake lists every family of every tier that it builds, with the fastest tier first.
constexpr Library kLibraries[] = {
#include "kernel_libraries.inc"
};

}  // namespace

std::vector<std::string> supported_tiers() {
    // The answer is kept, since asking the CPU is slow in a virtual machine.
    static const std::vector<std::string> tiers = [] {
        std::vector<std::string> found;
        for (const Library& library : kLibraries)
            if (std::string_view(library.family) == kLibraries[0].family && os::cpu_runs(library.tier))
                found.push_back(library.tier);
        return found;
    }();
    return tiers;
}

const void* load_kernels(const std::string& folder, const std::string& tier, const std::string& family) {
    if (!os::cpu_runs(tier.c_str())) throw std::runtime_error("this CPU cannot run the " + tier + " kernels");
    for (const Library& library : kLibraries) {
        if (library.tier != tier || library.family != family) continue;
        void* entry = os::load_symbol(folder + "/" + library.file, "taut_kernels");
        return reinterpret_cast<decltype(&taut_kernels)>(entry)();
    }
    throw std::runtime_error("the " + tier + " kernels were left out of this build");
}

}  // namespace taut
