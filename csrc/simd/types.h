// Vector types of the tier's width. Arithmetic on them is the compiler's vector extension.
#pragma once

#include <cstdint>
#include <cstring>

#define TAUT_INLINE inline __attribute__((always_inline))
#define TAUT_UNROLL _Pragma("GCC unroll 32")

namespace taut {

constexpr int kLanes = TAUT_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));  // Also holds four bytes a lane.

template <class T>
TAUT_INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
TAUT_INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

}  // namespace taut
