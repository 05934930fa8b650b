// Finds the instruction-set tiers that this CPU can run, and opens their libraries.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace taut {

// Fastest first; the last is always "portable".
std::vector<std::string> supported_tiers();

// Throws if the CPU lacks the tier or `folder` lacks its library.
const Kernels& load_tier(const std::string& folder, const std::string& name);

}  // namespace taut
