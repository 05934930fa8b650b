// Finds the instruction-set tiers that this CPU can run, and loads their kernels.
//
// Each family is a shared library for each tier, so the linker can never hand one tier's copy of an inline function
// to another. cmake/kernels.cmake decides which library serves a family on a tier.
#pragma once

#include <string>
#include <vector>

namespace taut {

// Returns the tiers that were built and that this CPU runs, fastest first.
std::vector<std::string> supported_tiers();

// Returns a family's function table. Throws if the CPU lacks the tier, or if `folder` lacks its library.
const void* load_kernels(const std::string& folder, const std::string& tier, const std::string& family);

}  // namespace taut
