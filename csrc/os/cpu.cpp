#include "os/cpu.h"

#include <cstring>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__x86_64__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(_WIN32)
#include <windows.h>
#endif

namespace taut::os {
namespace {

// Linux lets a process use the matrix registers only once it has asked.
[[maybe_unused]] bool request_amx() {
#if defined(__x86_64__) && defined(__linux__)
    constexpr long kRequestPermission = 0x1023, kTileData = 18;
    return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
    return false;
#endif
}

#if defined(__aarch64__)
struct ArmFeatures {
    bool dot_product, int8_matrices;
};

// Only the operating system may read ARM's feature registers. Older headers lack the names of the newer features.
ArmFeatures arm_features() {
#if defined(__linux__)
    constexpr unsigned long kI8mm = 1 << 13;
    return {(getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0, (getauxval(AT_HWCAP2) & kI8mm) != 0};
#elif defined(__APPLE__)
    int i8mm = 0;
    size_t size = sizeof i8mm;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &i8mm, &size, nullptr, 0);  // If the name is unknown, it stays zero.
    return {true, i8mm != 0};
#elif defined(_WIN32)
    constexpr unsigned kDotProduct = 43, kI8mm = 66;
    return {IsProcessorFeaturePresent(kDotProduct) != 0, IsProcessorFeaturePresent(kI8mm) != 0};
#else
    return {};
#endif
}
#endif

}  // namespace

bool cpu_runs(const char* tier) {
    auto is = [=](const char* name) { return std::strcmp(tier, name) == 0; };
#if defined(__x86_64__)
    auto has = [](unsigned flags, unsigned wanted) { return (flags & wanted) == wanted; };
    unsigned eax, ebx = 0, ecx = 0, edx, basic = 0, later = 0, saved_state = 0;
    __get_cpuid(1, &eax, &ebx, &basic, &edx);
    // The operating system must also save the wide registers, which XCR0 reports.
    if (has(basic, bit_OSXSAVE)) asm("xgetbv" : "=a"(saved_state), "=d"(edx) : "c"(0));
    // A subleaf that the CPU lacks reads as zeros.
    __get_cpuid_count(7, 1, &later, &ebx, &ecx, &edx);
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) ebx = ecx = edx = 0;
    bool avx2 = has(saved_state, 0x06) && has(basic, bit_FMA | bit_F16C) && has(ebx, bit_AVX2);
    bool avx512 = avx2 && has(saved_state, 0xe6) && has(ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ);
    bool vbmi2 = avx512 && has(ecx, bit_AVX512VNNI | bit_AVX512VBMI | bit_AVX512VBMI2);
    constexpr unsigned kAmxTileAndInt8 = 3 << 24;  // GCC and Clang name these bits differently.
    if (is("amx")) return vbmi2 && has(edx, kAmxTileAndInt8) && has(saved_state, 0x60000) && request_amx();
    if (is("avx512vbmi2")) return vbmi2;
    if (is("avx512vnni")) return avx512 && has(ecx, bit_AVX512VNNI);
    if (is("avx512")) return avx512;
    if (is("avxvnni")) return avx2 && has(later, bit_AVXVNNI);
    if (is("avx2")) return avx2;
#elif defined(__aarch64__)
    const ArmFeatures arm = arm_features();
    if (is("i8mm")) return arm.dot_product && arm.int8_matrices;
    if (is("neon")) return arm.dot_product;
#endif
    return is("portable");
}

}  // namespace taut::os
