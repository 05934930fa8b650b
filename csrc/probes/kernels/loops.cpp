// These loops do nothing but read memory or multiply.
#include "probes/contract.h"
#include "simd/simd.h"

namespace taut {
namespace {

template <int kStreams>
uint32_t read_streams(const uint8_t* data, size_t bytes) {
    const size_t length = bytes / kStreams / 64 * 64;
    Words seen{};
    for (size_t at = 0; at < length; at += 64) {
        TAUT_UNROLL for (int s = 0; s < kStreams; ++s) {
            const uint8_t* line = data + s * length + at;
            prefetch(line + 4096 / kStreams);
            TAUT_UNROLL for (size_t part = 0; part < 64; part += sizeof(Words)) seen ^= load<Words>(line + part);
        }
    }
    return sum_lanes(seen)[0];
}

uint32_t read_memory(const uint8_t* data, size_t bytes, bool interleaved) {
    return interleaved ? read_streams<8>(data, bytes) : read_streams<1>(data, bytes);
}

// Makes the compiler forget a vector's value, so that work on it is neither hoisted nor dropped.
template <class V>
TAUT_INLINE void obscure(V& v) {
#if defined(__x86_64__)
    asm volatile("" : "+v"(v));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(v));
#else
    asm volatile("" : "+m"(v));
#endif
}

template <class Sum, class Operand, class Step>
double spin(int repeats, Step step) {
    constexpr int kSums = kBlockRows * kBlockVectors;
    Sum sums[kSums] = {};
    Operand a{}, b{};
    for (int repeat = 0; repeat < repeats; ++repeat) {
        TAUT_UNROLL for (int i = 0; i < kSums; ++i) {
            obscure(a), obscure(b);
            sums[i] = step(sums[i], a, b);
        }
    }
    TAUT_UNROLL for (int i = 0; i < kSums; ++i) obscure(sums[i]);
    return double(repeats) * kSums * kLanes;
}

double spin_integers(int repeats) {
#ifdef TAUT_HAS_AMX
    const AmxScope scope(64);
    for (int repeat = 0; repeat < repeats / 4; ++repeat)
        amx_dot<0, 4, 6>(), amx_dot<1, 4, 7>(), amx_dot<2, 5, 6>(), amx_dot<3, 5, 7>();
    return 4.0 * (repeats / 4) * kAmxLines * kLanes * 64;
#elif defined(TAUT_HAS_SQUARES)
    return 8 * spin<Ints, Words>(repeats, [](Ints sum, Words a, Words b) { return dot_square(sum, a, b); });
#else
    return 4 * spin<Ints, Words>(repeats, [](Ints sum, Words a, Words b) { return dot<false>(sum, a, b); });
#endif
}

double spin_arithmetic(bool integer, int repeats) {
    if (integer) return spin_integers(repeats);
    return spin<Floats, Floats>(repeats, [](Floats sum, Floats a, Floats b) { return fma(a, b, sum); });
}

}  // namespace

const void* taut_kernels() {
    static constexpr ProbeKernels kKernels{.read_memory = read_memory, .spin_arithmetic = spin_arithmetic};
    return &kKernels;
}

}  // namespace taut
