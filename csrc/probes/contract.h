// The probes family measures the machine's limits, which the real kernels are compared with.
#pragma once

#include "runtime/basics.h"

namespace taut {

struct ProbeKernels {
    static constexpr char kFamily[] = "probes";

    uint32_t (*read_memory)(const uint8_t* data, size_t bytes, bool interleaved);
    // Returns the number of multiply-adds done.
    double (*spin_arithmetic)(bool integer, int repeats);
};

}  // namespace taut
