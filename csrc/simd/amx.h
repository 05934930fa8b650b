// This tier is AVX-512 with Intel's eight matrix registers. Each holds 16 lines of up to 64 bytes.
// GCC 12's intrinsics for them do not tell the compiler what memory they touch, hence the assembly.
#pragma once

#include "simd/avx512.h"

#define TAUT_HAS_AMX

namespace taut {

constexpr int kAmxLines = 16;

// While it lives, registers 0 to 3 hold sums, 4 and 5 hold `depth` inputs of each row, and 6 and 7 their weights.
// A thread that keeps the registers makes every switch of tasks save 8 KB more, so they are given back.
class AmxScope {
   public:
    explicit AmxScope(int depth) {
        struct {
            uint8_t palette = 1, reserved[15] = {};
            uint16_t line_bytes[16] = {};
            uint8_t lines[16] = {};
        } shapes;
        for (int at = 0; at < 8; ++at)
            shapes.line_bytes[at] = at / 2 == 2 ? depth : 64, shapes.lines[at] = at / 2 == 3 ? depth / 4 : kAmxLines;
        asm volatile("ldtilecfg %0" ::"m"(shapes));
    }
    AmxScope(const AmxScope&) = delete;
    ~AmxScope() { asm volatile("tilerelease"); }
};

template <int kRegister>
TAUT_INLINE void amx_clear() {
    asm volatile("tilezero %%tmm%c0" ::"n"(kRegister));
}

template <int kRegister>
TAUT_INLINE void amx_load(const void* from, size_t stride) {
    asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"n"(kRegister), "r"(from), "r"(stride) : "memory");
}

template <int kRegister>
TAUT_INLINE void amx_store(Ints (&to)[kAmxLines]) {
    asm volatile("tilestored %%tmm%c1, (%2,%3,1)" : "=m"(to) : "n"(kRegister), "r"(to), "r"(sizeof(Ints)));
}

// Computes sums[row][output] += inputs[row][k] * weights[k / 4][output][k % 4], all signed.
template <int kSums, int kInputs, int kWeights>
TAUT_INLINE void amx_dot() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(kSums), "n"(kInputs), "n"(kWeights));
}

}  // namespace taut
