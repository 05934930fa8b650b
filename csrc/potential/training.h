// The "edges" and "slots" jobs that taut.potential.training.descriptor builds. Each runs on the calling thread.
#pragma once

#include "kernels.h"
#include "runtime/record.h"

namespace taut {

void run_edge_pass(const Kernels& kernels, const Record& record);
void run_slot_function(const Kernels& kernels, const Record& record);

}  // namespace taut
