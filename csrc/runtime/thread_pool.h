// The pool forks and joins. Its workers spin between jobs, so that a whole plan runs as one parallel region.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "runtime/interruption.h"
#include "runtime/portions.h"

namespace taut {

class ThreadPool {
    struct Crew;
    using Call = void (*)(const void* body, int first, int last, int worker);

   public:
    // A team is the GOMP_parallel of an OpenMP runtime that the process already has.
    using Team = void (*)(void (*work)(void*), void* data, unsigned threads, unsigned flags);

    // Given a team, the pool starts no threads: two sets of spinning workers would fight over the cores.
    explicit ThreadPool(int threads, Team team = nullptr);
    ~ThreadPool();
    int threads() const { return threads_; }

    // A region has sole use of the pool for as long as it lives.
    class Region {
       public:
        explicit Region(ThreadPool& pool);
        // This one serves work within a task. It runs everything on the calling thread, as worker 0.
        Region() = default;
        int threads() const { return threads_; }
        // Returns how many equal tasks keep the threads busy to the end. Cores that differ in speed need more.
        int balanced_tasks() const;

        // Calls body(task, worker) for every task and returns when all are done. `body` must not throw.
        // If the calling thread's Interruption asks for it, the other tasks are left out and Interrupted is thrown.
        template <class Body>
        void run(int tasks, const Body& body) {
            run_ranges(tasks, {1, 1}, [&](int first, int last, int worker) {
                for (int task = first; task < last; ++task) body(task, worker);
            });
        }

        // Does the same for tasks of about equal cost, and calls body(first, last, worker) for ranges of them.
        // portions.h says how long the ranges are.
        template <class Body>
        void run_ranges(int tasks, Grain grain, const Body& body) {
            if (tasks > 1 && threads_ > 1)
                return share(tasks, grain, &body, [](const void* given, int first, int last, int worker) {
                    (*static_cast<const Body*>(given))(first, last, worker);
                });
            for (int first = 0, last; first < tasks; first = last) {
                stop_if_interrupted();
                body(first, last = first + std::min(grain.most, tasks - first), 0);
            }
        }

       private:
        void stop_if_interrupted() const {
            if (interruption_ && interruption_->is_requested()) throw Interrupted{};
        }
        void share(int tasks, Grain, const void* body, Call);
        Crew* crew_ = nullptr;
        int threads_ = 1;
        Team team_ = nullptr;
        Interruption* interruption_ = nullptr;
        std::unique_lock<std::mutex> lock_;
    };

   private:
    Crew& crew();
    const int threads_;
    const Team team_;
    std::unique_ptr<Crew> crew_;
    int64_t owner_;  // The workers belong to this process.
};

}  // namespace taut
