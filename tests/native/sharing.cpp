// Checks how the thread pool shares out work. Usage: sharing CHECK. test_sharing.py runs each check.
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <iostream>
#include <map>
#include <numeric>
#include <string>
#include <thread>

#include "os/cores.h"
#include "runtime/thread_pool.h"

using namespace taut;

namespace {

#define EXPECT(condition) \
    if (!(condition)) std::cerr << "line " << __LINE__ << ": " << #condition << '\n', std::_Exit(1)

struct Outcome {
    double share_of_ideal;
    std::vector<int> tasks;
    int ranges;
};

// Plays one job on cores with these rates, in simulated time, and lets `speeds` learn from it.
Outcome simulate(Speeds& speeds, const std::vector<double>& rates, int tasks, Grain grain) {
    std::vector<Portion> portions;
    for (size_t worker = 0; worker < rates.size(); ++worker) portions.emplace_back(tasks, speeds.share(worker), grain);
    std::vector<double> free_at(rates.size());
    Outcome outcome{0, std::vector<int>(rates.size()), 0};
    for (int left = tasks; left > 0; ++outcome.ranges) {
        const int worker = int(std::ranges::min_element(free_at) - free_at.begin());
        const int length = std::min(portions[worker].take(left), left);
        EXPECT(length >= 1 && length <= grain.most);
        left -= length, outcome.tasks[worker] += length, free_at[worker] += length / rates[worker];
        speeds.report(worker, length, length / rates[worker]);
    }
    speeds.learn();
    outcome.share_of_ideal = tasks / std::reduce(rates.begin(), rates.end()) / std::ranges::max(free_at);
    return outcome;
}

Outcome once_learned(Speeds& speeds, const std::vector<double>& rates, int tasks, Grain grain) {
    for (int job = 0; job < 64; ++job) simulate(speeds, rates, tasks, grain);
    return simulate(speeds, rates, tasks, grain);
}

void equal_cores_get_equal_portions_in_few_ranges() {
    for (int threads : {2, 3, 6, 7, 16}) {
        Speeds speeds(threads);
        const std::vector<double> rates(threads, 1);
        const Outcome small = once_learned(speeds, rates, 20 * threads, {16, 256});
        EXPECT(speeds.are_even() && small.ranges == threads && small.tasks == std::vector<int>(threads, 20));
        const Outcome large = once_learned(speeds, rates, 64 * threads, {8, 128});
        EXPECT(large.ranges <= 3 * threads && large.tasks == std::vector<int>(threads, 64));
    }
}

void a_slow_core_gets_less_even_of_a_small_job() {
    const std::vector<double> laptop{1, 1, 1, 1, 1, 1, .5, .5, .5, .5, .5, .5, .5, .5};
    for (const std::vector<double>& rates : {{1, 0.5}, {0.5, 1}, {1, 0.25}, {1, 0.75}, laptop}) {
        const int threads = int(rates.size());
        Speeds speeds(threads);
        const Outcome small = once_learned(speeds, rates, 30 * threads, {32, 512});
        EXPECT(small.share_of_ideal > 0.93 && small.ranges == threads);
        EXPECT(speeds.are_even() == (std::ranges::min(rates) > 0.7));
        EXPECT(once_learned(speeds, rates, 256 * threads, {8, 128}).share_of_ideal > 0.97);
    }
}

void others_help_a_core_that_slows_down_unexpectedly() {
    Speeds speeds(2);
    // Equal halves would reach two thirds of the ideal.
    EXPECT(simulate(speeds, {1, 0.5}, 256, {8, 128}).share_of_ideal > 0.85);
}

void speeds_follow_threads_that_change_cores() {
    Speeds speeds(2);
    once_learned(speeds, {1, 0.5}, 60, {32, 512});
    EXPECT(once_learned(speeds, {0.5, 1}, 60, {32, 512}).share_of_ideal > 0.93);
    once_learned(speeds, {1, 1}, 60, {32, 512});
    EXPECT(speeds.share(0) == 0.5);
    simulate(speeds, {1, 1e-6}, 60, {32, 512});  // One stall is no reason to change the portions.
    EXPECT(speeds.share(0) == 0.5);
}

void start_team(void (*work)(void*), void* data, unsigned threads, unsigned) {
    std::vector<std::thread> team;
    while (team.size() < threads) team.emplace_back(work, data);
    for (std::thread& member : team) member.join();
}

void every_task_runs_once() {
    for (auto [threads, team] : {std::pair<int, ThreadPool::Team>{1, {}}, {2, {}}, {5, {}}, {3, start_team}}) {
        ThreadPool pool(threads, team);
        ThreadPool::Region region(pool);
        std::vector<int> by_worker(threads);
        for (int job = 0; job < (team ? 100 : 2000); ++job) {
            std::vector<int> runs(job * 37 % 301);
            auto count = [&](int task, int worker) { ++runs.at(task), ++by_worker.at(worker); };
            if (job % 3 == 0)
                region.run(int(runs.size()), count);
            else
                region.run_ranges(int(runs.size()), {1 + job % 20, 1 + job % 47}, [&](int first, int last, int worker) {
                    EXPECT(first < last);
                    if (job % 50 == 1) std::this_thread::yield();  // It lets the others in on a single core.
                    while (first < last) count(first++, worker);
                });
            EXPECT(runs == std::vector<int>(runs.size(), 1));
        }
    }
}

// Each thread in turn stays in its first range until the other has done all the rest.
void a_stalled_thread_keeps_only_one_range() {
    ThreadPool pool(2);
    ThreadPool::Region region(pool);
    for (int stalled : {0, 1}) {
        std::atomic<int> held{0}, done{0};
        region.run_ranges(1000, {4, 100}, [&](int first, int last, int worker) {
            if (worker == stalled) held += last - first;
            while (worker == stalled ? held + done < 1000 : !held) std::this_thread::yield();
            if (worker != stalled) done += last - first;
        });
        EXPECT(held <= 100);
    }
}

// The caller's portion must grow from a half to three quarters. Otherwise this never ends, and the test times out.
void the_pool_gives_a_slow_thread_less() {
    ThreadPool pool(2);
    ThreadPool::Region region(pool);
    EXPECT(region.balanced_tasks() == 2);
    for (int portion = 0; portion < 48;)
        region.run_ranges(64, {64, 64}, [&](int first, int last, int worker) {
            if (first == 0) portion = last;
            std::this_thread::sleep_for(std::chrono::microseconds((worker ? 300 : 10) * (last - first)));
        });
    EXPECT(region.balanced_tasks() > 2);
}

void a_thread_that_leaves_a_core_is_not_pinned() {
    cpu_set_t before, after;
    sched_getaffinity(0, sizeof before, &before);
    int moves = 0;
    for (int attempt = 0; attempt < 10; ++attempt) {
        const int core = os::current_core();
        os::leave_core(core);
        moves += os::current_core() != core;
    }
    sched_getaffinity(0, sizeof after, &after);
    EXPECT(CPU_EQUAL(&before, &after));
    EXPECT(CPU_COUNT(&before) > 1 ? moves >= 5 : moves == 0);  // The system may move it back at any time.
}

}  // namespace

int main(int, char** arguments) {
#define CHECK(name) \
    {               \
        #name, name \
    }
    const std::map<std::string, void (*)()> checks{
        CHECK(equal_cores_get_equal_portions_in_few_ranges),
        CHECK(a_slow_core_gets_less_even_of_a_small_job),
        CHECK(others_help_a_core_that_slows_down_unexpectedly),
        CHECK(speeds_follow_threads_that_change_cores),
        CHECK(every_task_runs_once),
        CHECK(a_stalled_thread_keeps_only_one_range),
        CHECK(the_pool_gives_a_slow_thread_less),
        CHECK(a_thread_that_leaves_a_core_is_not_pinned),
    };
    checks.at(arguments[1])();
}
