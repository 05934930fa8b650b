// An operator is a DPA4C model for a fixed set of elements. It is checked once, and copied into aligned memory.
#pragma once

#include <algorithm>

#include "potential/contract.h"
#include "runtime/memory.h"
#include "runtime/record.h"

namespace taut {

class Operator {
   public:
    // Takes one "potential" record and then its "layer" records, as taut.potential.runtime.cpu_operator builds them.
    explicit Operator(std::span<const Record> records);
    Operator(const Operator&) = delete;

    const Potential& potential() const { return potential_; }

   private:
    template <class T>
    const T* keep(const Record& record, const std::string& name, size_t count);
    template <class T>
    const T* keep(const T* given, size_t count);
    void keep_tables();
    void read_guards(const Record& record);
    void read_layers(std::span<const Record> records, int inputs, int wanted);

    Potential potential_{};
    std::vector<Layer> layers_;
    std::vector<float> guard_reach_;
    Memory memory_;
    size_t used_ = 0;
};

// Holds one thread's scratch for tiles. It grows to the largest tile seen, and then never again.
class TileScratch {
   public:
    void reserve(const Potential& potential, size_t capacity) {
        if (capacity <= capacity_) return;
        // An odd number of lines keeps the arrays of edges out of each other's cache sets.
        const size_t grown = (capacity * 5 / 4 / kLine | 1) * kLine;
        capacity_ = 0;
        memory_.reserve(tile_scratch_floats(potential, grown) * sizeof(float));
        capacity_ = grown;
    }

    void evaluate(const PotentialKernels& kernels, const Potential& potential, const Tile& tile, Totals& totals) const {
        kernels.evaluate_tile(potential, tile, memory_.as<float>(), capacity_, totals);
    }

   private:
    Memory memory_;
    size_t capacity_ = 0;
};

}  // namespace taut
