// The linear_fp32 family widens weights to floats in registers, and multiplies them in fp32.
#pragma once

#include <span>

#include "linear/contract.h"

namespace taut {

struct Fp32Kernels {
    static constexpr char kFamily[] = "linear_fp32";

    std::span<const NamedStorage> storages;
};

}  // namespace taut
