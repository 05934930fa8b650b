// The interpreter of slot code. A lane is an atom, and only the first kVectors vectors of each slot are used.
// Twin:   taut.potential.slots.
#pragma once

#include "potential/contract.h"
#include "simd/simd.h"

namespace taut {

constexpr int kAtomVectors = 3, kBlockAtoms = kAtomVectors * kLanes;
using Slot = Floats[kAtomVectors];

template <int kVectors>
void fill_fixed_slots(Slot* slots) {
    for (int v = 0; v < kVectors; ++v) {
        slots[kOneSlot][v] = splat(1);
        for (int k = 0; k < 2; ++k) slots[kInverseNormSlots + k][v] = 1 / sqrt(slots[kMomentSlots + k][v] + 0.25f);
    }
}

template <int kVectors>
void execute(const SlotCode code, Slot* slots) {
    const int32_t* operands = code.operands;
    const float* factor = code.factors;
    for (const SlotSum* sum = code.sums; sum != code.sums + code.sum_count; ++sum) {
        Floats totals[kVectors] = {};
        for (const float* end = factor + sum->count; factor != end; ++factor, operands += 2) {
            const Slot &a = slots[operands[0]], &b = slots[operands[1]];
            TAUT_UNROLL for (int v = 0; v < kVectors; ++v) totals[v] = fma(a[v] * *factor, b[v], totals[v]);
        }
        TAUT_UNROLL for (int v = 0; v < kVectors; ++v) slots[sum->slot][v] = totals[v];
    }
}

inline void call(const SlotFunction function, float* scratch) {
    for (int first = 0; first < function.atoms; first += kBlockAtoms) {
        const int atoms = std::min(kBlockAtoms, function.atoms - first);
        for (int lane = 0; lane < atoms; ++lane)
            for (int k = 0; k < function.inputs; ++k)
                scratch[(kMomentSlots + k) * kBlockAtoms + lane] =
                    function.values[size_t(first + lane) * function.inputs + k];
        fill_fixed_slots<kAtomVectors>(reinterpret_cast<Slot*>(scratch));
        execute<kAtomVectors>(function.code, reinterpret_cast<Slot*>(scratch));
        for (int lane = 0; lane < atoms; ++lane)
            for (int k = 0; k < function.outputs; ++k)
                function.results[size_t(first + lane) * function.outputs + k] =
                    scratch[function.output_slots[k] * kBlockAtoms + lane];
    }
}

}  // namespace taut
