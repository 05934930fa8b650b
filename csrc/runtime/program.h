// A list of records, checked once and then run on one batch after another.
#pragma once

#include <memory>

#include "kernels.h"
#include "runtime/memory.h"
#include "runtime/record.h"
#include "runtime/thread_pool.h"

namespace taut {

class Program {
   public:
    virtual ~Program() = default;
    // One call at a time.
    virtual void run(const Record& batch) = 0;
    // Any number of rows through a program that only maps rows; the bias may be empty. Programs of one pool may share
    // `working`.
    virtual void map(std::span<const float>, std::span<float>, std::span<const float> /*bias*/, Memory& /*working*/) {
        require(false, "this program needs a batch");
    }
};

// A potential or a language model's plan. The records' arrays must outlive it.
std::unique_ptr<Program> make_program(const Kernels& kernels, ThreadPool& pool, const std::vector<Record>& records);

}  // namespace taut
