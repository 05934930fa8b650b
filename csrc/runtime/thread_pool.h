// A fork-join pool whose workers spin between jobs, so that a whole plan runs as one parallel region.
#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>

namespace taut {

class ThreadPool {
    struct Crew;

   public:
    explicit ThreadPool(int threads);
    ~ThreadPool();
    int threads() const { return threads_; }

    // Sole use of the pool for as long as it lives.
    class Region {
       public:
        explicit Region(ThreadPool& pool);

        // Calls body(task, worker) for every task and returns when all are done. `body` must not throw.
        template <class Body>
        void run(int tasks, const Body& body) {
            if (tasks == 1) return body(0, 0);
            if (tasks > 1)
                share(tasks, &body, [](const void* b, int t, int w) { (*static_cast<const Body*>(b))(t, w); });
        }

       private:
        void share(int tasks, const void* body, void (*call)(const void*, int, int));
        Crew& crew_;
        std::lock_guard<std::mutex> lock_;
    };

   private:
    Crew& crew();
    const int threads_;
    std::unique_ptr<Crew> crew_;
    pid_t owner_;
};

}  // namespace taut
