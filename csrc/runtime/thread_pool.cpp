#include "runtime/thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <ctime>
#include <stdexcept>
#include <thread>
#include <utility>
#include <vector>

#include "os/cores.h"
#include "os/cpu.h"
#include "os/os.h"

namespace taut {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// Spinning covers a serial step; yielding covers the sampling between two tokens without starving a busy core.
constexpr auto kSpinFor = 40us, kYieldFor = 2000us;
// A worker that loses its core in the middle of a task stalls the whole job. So it offers the core to other programs
// between two tasks, before its time slice can end. Linux's slices last 1.4 ms or more on a machine with several cores.
constexpr auto kOfferCoreAfter = 1000us;
constexpr int kTimedEvery = 7;  // It is prime, so that every step of a layer has its turn.

// Returns false when the wait has grown long enough to sleep.
template <class Ready>
bool wait_briefly(Ready ready) {
    if (ready()) return true;
    const auto start = Clock::now();
    while (true) {
        for (int spin = 0; spin < 32; ++spin, os::relax_cpu())
            if (ready()) return true;
        auto waited = Clock::now() - start;
        if (waited > kYieldFor) return false;
        if (waited > kSpinFor) os::yield_thread();
    }
}

// Tells whether this process has lately had about a whole core's time, or more.
class CoreGauge {
   public:
    bool has_a_core() {
        const std::chrono::duration<double> waited = Clock::now() - start_;
        if (waited < 30ms) return has_a_core_;
        const std::clock_t before = std::exchange(used_, std::clock());
        start_ = Clock::now();
        return has_a_core_ = used_ - before > 0.85 * waited.count() * CLOCKS_PER_SEC;
    }

   private:
    Clock::time_point start_ = Clock::now();
    std::clock_t used_ = std::clock();
    bool has_a_core_ = false;
};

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
    explicit Crew(int threads) : speeds(threads) {}

    // The high half counts the job's tasks, and the low half is the next one.
    alignas(64) std::atomic<uint64_t> tickets{0};
    // These are read before a ticket is taken, so they may belong to another job. That changes no result.
    std::atomic<uint32_t> job_number{0};
    std::atomic<Grain> grain{Grain{1, 1}};
    std::atomic<int> callers_core{-1};
    // These are read only by a thread that holds a task.
    const void* body = nullptr;
    Call call = nullptr;
    bool is_timed = false;
    alignas(64) Speeds speeds;
    alignas(64) unsigned jobs_of_ranges = 0;
    alignas(64) std::atomic<int> unfinished{0};
    alignas(64) std::atomic<int> sleepers{0};
    std::atomic<bool> stopping{false};
    std::mutex in_use, bed;
    std::condition_variable alarm;
    std::vector<std::thread> workers;

    static bool open(uint64_t ticket) { return uint32_t(ticket) < ticket >> 32; }

    // Holds what one thread keeps from one range to the next.
    struct Seat {
        int worker;
        uint32_t job_number = 0;
        Portion portion{};
    };

    int next_length(Seat& seat, int next, int tasks) {
        const uint32_t number = job_number.load(std::memory_order_relaxed);
        if (std::exchange(seat.job_number, number) != number)
            seat.portion = {tasks, speeds.share(seat.worker), grain.load(std::memory_order_relaxed)};
        return std::min(seat.portion.take(tasks - next), tasks - next);
    }

    void run_range(int first, int last, int worker) {
        const auto start = is_timed ? Clock::now() : Clock::time_point();
        call(body, first, last, worker);
        if (is_timed) speeds.report(worker, last - first, std::chrono::duration<double>(Clock::now() - start).count());
        finish(last - first);
    }

    void finish(int tasks) {
        if (unfinished.fetch_sub(tasks) == tasks) wake();
    }

    // Returns false if no task is left. Once it is interrupted, the calling thread takes tasks and runs none of them.
    bool take_range(Seat& seat, Interruption* interruption = nullptr) {
        uint64_t ticket = tickets.load(std::memory_order_acquire);
        if (!open(ticket)) return false;
        const bool skips = interruption && interruption->is_requested();
        const int length = next_length(seat, int(uint32_t(ticket)), int(ticket >> 32));
        if (!open(ticket = tickets.fetch_add(length))) return false;
        const int first = int(uint32_t(ticket)), last = first + std::min(length, int(ticket >> 32) - first);
        skips ? finish(last - first) : run_range(first, last, seat.worker);
        return true;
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
        Seat seat{worker};
        CoreGauge gauge;
        for (auto offered = Clock::now(); !stopping;) {
            if (Clock::now() - offered > kOfferCoreAfter) {
                // Beside a busy program, the system may put both threads on one core, where a worker adds nothing.
                // If every core is busy, moving would only split the process's claim on them.
                if (gauge.has_a_core()) os::leave_core(callers_core.load(std::memory_order_relaxed));
                os::yield_thread();
                offered = Clock::now();
            }
            if (!take_range(seat)) wait([&] { return open(tickets) || stopping; });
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
        auto crew = std::make_unique<Crew>(threads_);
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

int ThreadPool::Region::balanced_tasks() const { return crew_ && !crew_->speeds.are_even() ? 4 * threads_ : threads_; }

void ThreadPool::Region::share(int tasks, Grain grain, const void* body, Call call) {
    stop_if_interrupted();
    Crew& crew = *crew_;
    crew.body = body, crew.call = call;
    // A team's threads get their numbers anew with each job, so their speeds cannot be learned.
    crew.is_timed = !team_ && grain.most > 1 && ++crew.jobs_of_ranges % kTimedEvery == 0;
    crew.grain.store(grain, std::memory_order_relaxed);
    const uint32_t before = crew.job_number.load(std::memory_order_relaxed);
    crew.job_number.store(before + 1, std::memory_order_relaxed);
    crew.unfinished.store(tasks, std::memory_order_relaxed);
    if (team_) {
        crew.tickets = uint64_t(tasks) << 32;
        std::atomic<int> next_worker{0};
        auto work = [&] {
            for (Crew::Seat seat{next_worker++, before}; crew.take_range(seat);) continue;
        };
        return team_([](void* given) { (*static_cast<decltype(work)*>(given))(); }, &work, threads_, 0);
    }
    crew.callers_core.store(os::current_core(), std::memory_order_relaxed);
    Crew::Seat seat{0, before};
    const int length = crew.next_length(seat, 0, tasks);
    crew.tickets = uint64_t(tasks) << 32 | length;
    crew.wake();
    crew.run_range(0, length, 0);
    while (crew.take_range(seat, interruption_)) continue;
    crew.wait([&] { return crew.unfinished == 0; });
    if (crew.is_timed) crew.speeds.learn();
    stop_if_interrupted();
}

}  // namespace taut
