// The linear_int8 family multiplies integer codes by inputs that it rounds to int8.
#pragma once

#include <span>

#include "linear/contract.h"

namespace taut {

struct Int8Kernels {
    static constexpr char kFamily[] = "linear_int8";

    std::span<const NamedStorage> storages;
    // Reads a record's "channel_scales" and "block".
    Transform (*read_transform)(const Record&, int inputs);
    // Applies a transform, without rounding. `output` holds the row padded to a multiple of 32.
    void (*transform_row)(const Transform&, const float* input, int size, float* output);
    // Multiplies by 8-bit grouped codes, for a caller that lays out both sides itself.
    Multiply* multiply;
};

}  // namespace taut
