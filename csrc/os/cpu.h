// Tells what the CPU can do. Kernels may include this header, unlike os.h.
#pragma once

// Marks the one symbol that a library of kernels exports.
#ifdef _WIN32
#define TAUT_EXPORT __attribute__((dllexport))
#else
#define TAUT_EXPORT __attribute__((visibility("default")))
#endif

namespace taut::os {

// Returns whether this CPU and its operating system run a tier's instructions. An unknown name gives false.
bool cpu_runs(const char* tier);

inline bool cpu_is_amd() {
#ifdef __x86_64__
#ifdef _WIN32
    __builtin_cpu_init();  // Unlike GCC's runtime, zig's does not do this as a library loads.
#endif
    return __builtin_cpu_is("amd");
#else
    return false;
#endif
}

// Tells the CPU that this thread is spinning.
inline void relax_cpu() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
}

}  // namespace taut::os
