// A list of records, checked once and then run on one batch after another.
#pragma once

#include <memory>

#include "kernels.h"
#include "runtime/record.h"
#include "runtime/thread_pool.h"

namespace taut {

class Program {
   public:
    virtual ~Program() = default;
    // One call at a time.
    virtual void run(const Record& batch) = 0;
};

// A potential or a language model's plan. The records' arrays must outlive it.
std::unique_ptr<Program> make_program(const Kernels& kernels, ThreadPool& pool, const std::vector<Record>& records);

}  // namespace taut
