// The potential's entries in a tier's function table. kernels.h says what they do.
#pragma once

#include "potential/contract.h"

namespace taut {

void evaluate_tile(const Potential& potential, const Tile& tile, float* scratch, size_t capacity, Totals& totals);
void pass_over_edges(const Potential& potential, const EdgeBatch& batch, EdgePass pass, float* scratch,
                     size_t capacity);
void call_slot_function(const SlotFunction& function, float* scratch);
int list_neighbours(const Points& points, int centre, float reach, int32_t* found);

}  // namespace taut
