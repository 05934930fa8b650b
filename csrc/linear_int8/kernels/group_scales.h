// Reads the scale that integer codes keep for each group. Twin: taut.formats.grouped.GroupedMatrix.group_scales.
#pragma once

#include "linear/kernels/codes.h"

namespace taut {

// Returns how many stepped scales share a coarse one.
inline int coarse_groups(const Matrix& matrix) { return matrix.group == kMinGroup ? 16 : 8; }

// Calls body(group, vector, the number of its first output) through [group][16].
TAUT_INLINE void each_vector(int groups, auto body) {
    _Pragma("GCC unroll 2") for (int group = 0; group < groups; ++group) {
        TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) body(group, v, group * kTileOutputs + v * kLanes);
    }
}

// Fetches the span after the next.
TAUT_INLINE void prefetch_span(const void* span, int bytes) {
    for (int at = 0; at < bytes; at += 64) prefetch(static_cast<const uint8_t*>(span) + 2 * bytes + at);
}

// Loads the scales of kLanes outputs, from number `at` on. It counts through [tile][group][16], as the fine arrays lie.
struct GroupScales {
    static constexpr uint16_t kOnes[kTileOutputs] = {0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00,
                                                     0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00, 0x3c00};
    const uint8_t* data;
    const uint16_t* coarse;
    bool halves;
    size_t stride;  // It is zero for codes without scales, which read the same ones everywhere.
    int coarse_shift, step_mask;
    explicit GroupScales(const Matrix& matrix)
        : data(matrix.scaling == Scaling::none ? reinterpret_cast<const uint8_t*>(kOnes) : matrix.scales),
          coarse(matrix.coarse_scales),
          halves(matrix.scaling == Scaling::f16 || matrix.scaling == Scaling::none),
          stride(matrix.scaling == Scaling::none ? 0 : 1 + halves),
          coarse_shift(std::countr_zero(unsigned(coarse_groups(matrix) * kTileOutputs))),
          step_mask(matrix.scaling == Scaling::nibbles ? 15 : -1) {}
    const uint8_t* address(size_t at) const { return data + at * stride; }
    TAUT_INLINE Floats load_coarse(const uint16_t* from, size_t at) const {
        return load_f16(from + (at >> coarse_shift) * kTileOutputs + at % kTileOutputs);
    }
    TAUT_INLINE Floats operator()(size_t at) const {
        if (halves) [[likely]]
            return load_f16(address(at));
        return coarse ? to_floats(load_i8(data + at) & step_mask) * load_coarse(coarse, at) : load_e8m0(data + at);
    }

    // Calls use(group, vector, scales) for `count` groups of a tile that share their coarse scales, and reads ahead.
    TAUT_INLINE void each_of_span(size_t at, int count, auto use) const {
        prefetch_span(address(at), count * kTileOutputs << halves);
        if (halves) return each_vector(count, [&](int g, int v, int i) { use(g, v, load_f16(data + 2 * (at + i))); });
        if (!coarse) return each_vector(count, [&](int g, int v, int i) { use(g, v, load_e8m0(data + at + i)); });
        const auto shared = coarse_of_tile(coarse, at);
        auto stepped = [&](int mask) __attribute__((always_inline)) {
            each_vector(count,
                        [&](int g, int v, int i) { use(g, v, to_floats(load_i8(data + at + i) & mask) * shared[v]); });
        };
        step_mask < 0 ? stepped(-1) : stepped(15);
    }

    TAUT_INLINE std::array<Floats, kTileVectors> coarse_of_tile(const uint16_t* from, size_t at) const {
        std::array<Floats, kTileVectors> shared;
        TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) shared[v] = load_coarse(from, at + v * kLanes);
        prefetch(from + ((at >> coarse_shift) + 4) * kTileOutputs);
        return shared;
    }
};

}  // namespace taut
