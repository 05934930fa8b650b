#include "runtime/tiers.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace taut {
namespace {

// Linux lets a process use the matrix registers only once it has asked.
[[maybe_unused]] bool is_granted_amx() {
#if defined(__x86_64__) && defined(__linux__)
    constexpr long kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

}  // namespace

std::vector<std::string> supported_tiers() {
    std::vector<std::string> tiers;
#if defined(__x86_64__)
    auto has = [](unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; };
    unsigned eax, ebx = 0, ecx = 0, edx, basic = 0, saved_state = 0;
    __get_cpuid(1, &eax, &ebx, &basic, &edx);
    // The operating system must also save the wide registers, which XCR0 reports.
    if (has(basic, bit_OSXSAVE)) asm("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) ebx = ecx = edx = 0;
    bool avx2 = has(saved_state, 0x06) && has(basic, bit_FMA | bit_F16C) && has(ebx, bit_AVX2);
    bool avx512 = avx2 && has(saved_state, 0xe6) && has(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ);
    bool vbmi2 = avx512 && has(ecx, bit_AVX512VNNI | bit_AVX512VBMI | bit_AVX512VBMI2);
    constexpr unsigned kAmxTileAndInt8 = 3 << 24;  // GCC and Clang name these bits differently.
    if (vbmi2 && has(edx, kAmxTileAndInt8) && has(saved_state, 0x60000) && is_granted_amx()) tiers.push_back("amx");
    if (vbmi2) tiers.push_back("avx512vbmi2");
    if (avx512 && has(ecx, bit_AVX512VNNI)) tiers.push_back("avx512vnni");
    if (avx512) tiers.push_back("avx512");
    if (avx2) tiers.push_back("avx2");
#elif defined(__aarch64__) && defined(__linux__)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tiers.push_back("neon");
#elif defined(__aarch64__) && defined(__APPLE__)
    tiers.push_back("neon");
#endif
    tiers.push_back("portable");
    return tiers;
}

const Kernels& load_tier(const std::string& folder, const std::string& name) {
    const auto tiers = supported_tiers();
    if (std::find(tiers.begin(), tiers.end(), name) == tiers.end())
        throw std::runtime_error("this CPU cannot run the " + name + " kernels");
    const Kernels* base = name == "amx" ? &load_tier(folder, "avx512vbmi2") : nullptr;
    void* library = dlopen((folder + "/libtaut_" + name + ".so").c_str(), RTLD_NOW | RTLD_LOCAL);
    void* entry = library ? dlsym(library, "taut_kernels") : nullptr;
    if (!entry) throw std::runtime_error(dlerror());
    return *reinterpret_cast<decltype(&taut_kernels)>(entry)(base);
}

}  // namespace taut
