// A mixture of experts as one step: it routes the rows, groups them by expert, runs each expert once and mixes.
// Speed:  a thread takes whole experts, so it streams their matrices without meeting the others at a barrier. Only
//         what cannot be shared out evenly that way is run on all threads, one expert after another.
// Order:  a row's experts are added from the likeliest on, so its result does not depend on the rest of the batch.
// Twin:   taut.lm.torch_executor.
#pragma once

#include <memory>

#include "kernels.h"
#include "runtime/memory.h"
#include "runtime/record.h"
#include "runtime/thread_pool.h"

namespace taut {

class Executor;

// Shared by all the layers of a program.
struct ExpertMemory {
    Memory rows;                  // The inputs grouped by expert, which each expert replaces with its outputs.
    std::vector<Memory> workers;  // An expert's working memory.
    std::vector<float> scores, shares;
    std::vector<int> experts, places;  // Of each row's each choice; a place is a row of `rows`.
    std::vector<int> starts, busy;
};

class Experts {
   public:
    // Each part maps rows. The first is the router.
    Experts(const Kernels&, const Record&, std::vector<std::unique_ptr<Executor>> parts);
    ~Experts();
    int width() const { return width_; }
    void run(ThreadPool::Region&, ExpertMemory&, Rows input, Rows output, int rows);

   private:
    void choose(float* scores, int* experts, float* shares) const;
    void run_experts(ThreadPool::Region&, ExpertMemory&);

    const Kernels& kernels_;
    std::vector<std::unique_ptr<Executor>> parts_;
    int count_, chosen_, width_;
    bool normalized_;
};

}  // namespace taut
