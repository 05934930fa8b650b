#include "runtime/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <stdexcept>
#include <thread>
#include <vector>

#include "os/cpu.h"
#include "os/os.h"

namespace taut {
namespace {

using namespace std::chrono_literals;

// Spinning covers a serial step; yielding covers the sampling between two tokens without starving a busy core.
constexpr auto kSpinFor = 40us, kYieldFor = 2000us;

// Returns false when the wait has grown long enough to sleep.
template <class Ready>
bool wait_briefly(Ready ready) {
    if (ready()) return true;
    const auto start = std::chrono::steady_clock::now();
    while (true) {
        for (int spin = 0; spin < 32; ++spin, os::relax_cpu())
            if (ready()) return true;
        auto waited = std::chrono::steady_clock::now() - start;
        if (waited > kYieldFor) return false;
        if (waited > kSpinFor) os::yield_thread();
    }
}

// This lock guards the swap of a crew. It is held across fork so that a child never finds it taken.
std::mutex rebuilding;
const struct ForkGuard {
    ForkGuard() {
        os::around_fork([] { rebuilding.lock(); }, [] { rebuilding.unlock(); });
    }
} fork_guard;

}  // namespace

// A job ends when its tasks are done, not when every thread has turned up, so a descheduled worker delays no one.
struct ThreadPool::Crew {
    // The high half counts the job's tasks, and the low half is the next one.
    alignas(64) std::atomic<uint64_t> tickets{0};
    const void* body = nullptr;
    void (*call)(const void*, int, int) = nullptr;
    alignas(64) std::atomic<int> unfinished{0};
    alignas(64) std::atomic<int> sleepers{0};
    std::atomic<bool> stopping{false};
    std::mutex in_use, bed;
    std::condition_variable alarm;
    std::vector<std::thread> workers;

    static bool open(uint64_t ticket) { return uint32_t(ticket) < ticket >> 32; }

    // Once it is interrupted, the calling thread takes all the tickets that are left and runs none of them.
    void take_tasks(int worker, Interruption* interruption = nullptr) {
        while (open(tickets.load(std::memory_order_relaxed))) {
            const bool skips = interruption && interruption->is_requested();
            uint64_t ticket = tickets.fetch_add(1);
            if (!open(ticket)) return;
            if (!skips) call(body, int(uint32_t(ticket)), worker);
            if (unfinished.fetch_sub(1) == 1) wake();
        }
    }

    template <class Ready>
    void wait(Ready ready) {
        if (wait_briefly(ready)) return;
        std::unique_lock lock(bed);
        ++sleepers;
        alarm.wait(lock, ready);
        --sleepers;
    }

    void wake() {
        if (sleepers == 0) return;
        std::lock_guard lock(bed);
        alarm.notify_all();
    }

    void serve(int worker) {
        while (!stopping) {
            take_tasks(worker);
            wait([&] { return open(tickets) || stopping; });
        }
    }

    ~Crew() {
        stopping = true;
        wake();
        for (std::thread& worker : workers) worker.join();
    }
};

ThreadPool::ThreadPool(int threads, Team team) : threads_(threads), team_(team), owner_(os::process_id()) {
    if (threads < 1) throw std::invalid_argument("a pool needs at least one thread");
}

ThreadPool::~ThreadPool() {
    if (owner_ != os::process_id()) (void)crew_.release();
}

ThreadPool::Crew& ThreadPool::crew() {
    std::lock_guard lock(rebuilding);
    if (owner_ != os::process_id()) {
        (void)crew_.release();  // Its threads stayed in the parent, so it can never be joined.
        owner_ = os::process_id();
    }
    if (!crew_) {
        auto crew = std::make_unique<Crew>();
        for (int worker = 1; worker < threads_ && !team_; ++worker)
            crew->workers.emplace_back(&Crew::serve, crew.get(), worker);
        crew_ = std::move(crew);
    }
    return *crew_;
}

ThreadPool::Region::Region(ThreadPool& pool)
    : crew_(&pool.crew()),
      threads_(pool.threads_),
      team_(pool.team_),
      interruption_(Interruption::active()),
      lock_(crew_->in_use) {}

void ThreadPool::Region::share(int tasks, const void* body, void (*call)(const void*, int, int)) {
    stop_if_interrupted();
    if (team_) {
        std::atomic<int> next_task{0}, next_worker{0};
        auto work = [&] {
            for (int worker = next_worker++, task; (task = next_task++) < tasks;) call(body, task, worker);
        };
        return team_([](void* given) { (*static_cast<decltype(work)*>(given))(); }, &work, threads_, 0);
    }
    crew_->body = body;
    crew_->call = call;
    crew_->unfinished.store(tasks - 1, std::memory_order_relaxed);
    crew_->tickets = uint64_t(tasks) << 32 | 1;
    crew_->wake();
    call(body, 0, 0);
    crew_->take_tasks(0, interruption_);
    crew_->wait([&] { return crew_->unfinished == 0; });
    stop_if_interrupted();
}

}  // namespace taut
