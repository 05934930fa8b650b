// Defines vector types of the tier's width. Arithmetic on them is the compiler's vector extension.
#pragma once

#include <array>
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

// For each set of lanes, lists the numbers of its lanes in order, with a lane cut into kParts parts.
template <int kParts>
constexpr auto kPackOrders = [] {
    std::array<std::array<uint8_t, kLanes * kParts>, 1 << kLanes> orders{};
    for (int bits = 0; bits < 1 << kLanes; ++bits)
        for (int part = 0, filled = 0; part < kLanes * kParts; ++part)
            if (bits >> part / kParts & 1) orders[bits][filled++] = uint8_t(part);
    return orders;
}();

}  // namespace taut
