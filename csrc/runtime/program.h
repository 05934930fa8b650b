// A program is a list of records, checked once and then run on one batch after another.
#pragma once

#include "runtime/memory.h"
#include "runtime/record.h"

namespace taut {

class Program {
   public:
    virtual ~Program() = default;
    // Runs one batch. Calls must not overlap.
    virtual void run(const Record& batch) = 0;
    // Passes any number of rows through a program that only maps rows. The bias may be empty. Programs of one device
    // may share `working`.
    virtual void map(std::span<const float>, std::span<float>, std::span<const float> /*bias*/, Memory& /*working*/) {
        require(false, "this program needs a batch");
    }
};

}  // namespace taut
