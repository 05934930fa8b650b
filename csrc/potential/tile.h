// The potential's entries in a tier's function table. kernels.h says what they do.
#pragma once

#include "potential/contract.h"

namespace taut {

void evaluate_tile(const Potential& potential, const Tile& tile, float* scratch, size_t capacity, Totals& totals);
int list_neighbours(const Points& points, int centre, float reach, int32_t* found);

}  // namespace taut
