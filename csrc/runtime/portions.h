// Decides how much of a job each thread takes at a time, so that cores of any speeds finish together.
//
// A thread's portion is in proportion to its measured speed. It takes most of that in one range, since long reads are
// the fastest, and the rest in shorter ones. Then it helps with whatever the others have left.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

namespace taut {

// A portion is not cut into ranges of fewer than `least` tasks, and no range has more than `most`.
struct alignas(8) Grain {
    int least, most;
};

// This is one thread's part in one job.
class Portion {
   public:
    Portion() = default;
    // Portions are rounded up so that they cover the job, but not for the rounding error of a share.
    Portion(int tasks, float share, Grain grain)
        : rest_(int(std::ceil(tasks * share - 0.01))), share_(share), grain_(grain) {}

    // Returns the length of the thread's next range, given how many of the job's tasks nobody has taken.
    int take(int left) {
        const auto [least, most] = grain_;
        int length = rest_;
        if (rest_ <= 0)
            length = std::max(least / 2, int(left * share_));
        else if (rest_ / 2 >= least)
            length = std::max(least, std::min(rest_ - std::max(least, rest_ / 4), left - left / 3));
        length = std::clamp(length, 1, most);
        rest_ -= length;
        return length;
    }

   private:
    int rest_ = 0;
    float share_ = 0;
    Grain grain_{1, 1};
};

// Learns the threads' speeds from timed jobs. A thread may move to another kind of core, so old timings fade.
class Speeds {
   public:
    explicit Speeds(int threads) : timings_(threads), speeds_(threads, 1), shares_(threads) { deal(); }

    // Any thread may call this at any time.
    float share(int worker) const { return shares_[worker].load(std::memory_order_relaxed); }
    // Returns false if the speeds differ so much that a job of large tasks is worth cutting finer.
    bool are_even() const { return are_even_; }

    // Each thread reports its own work, and `learn` is called once the job has ended.
    void report(int worker, int tasks, double seconds) {
        timings_[worker].tasks += tasks, timings_[worker].seconds += seconds;
    }

    void learn() {
        double rates = 0, speeds = 0;
        for (size_t worker = 0; worker < timings_.size(); ++worker)
            if (timings_[worker].seconds > 0) rates += timings_[worker].rate(), speeds += speeds_[worker];
        // The threads that took part are compared only with each other.
        for (size_t worker = 0; worker < timings_.size(); ++worker) {
            Timing& timing = timings_[worker];
            double& speed = speeds_[worker];
            if (timing.seconds > 0) speed += kFading * (std::max(kSlowest, timing.rate() * speeds / rates) - speed);
            timing = {};
        }
        deal();
    }

   private:
    static constexpr double kFading = 1.0 / 16, kSlowest = 1.0 / 8;
    static constexpr double kNoise = 1.15;  // Speeds within this ratio count as equal.
    static constexpr double kUneven = 1.4;

    struct alignas(64) Timing {
        double tasks = 0, seconds = 0;
        double rate() const { return tasks / seconds; }
    };

    void deal() {
        const auto [slowest, fastest] = std::ranges::minmax(speeds_);
        const bool are_equal = fastest <= kNoise * slowest;
        are_even_ = fastest <= kUneven * slowest;
        double mean = 0;
        for (double speed : speeds_) mean += speed / speeds_.size();
        for (size_t worker = 0; worker < speeds_.size(); ++worker) {
            speeds_[worker] /= mean;
            const float dealt = float((are_equal ? 1 : speeds_[worker]) / speeds_.size());
            if (dealt != share(int(worker))) shares_[worker].store(dealt, std::memory_order_relaxed);
        }
    }

    std::vector<Timing> timings_;
    std::vector<double> speeds_;  // Their mean is one.
    std::vector<std::atomic<float>> shares_;
    bool are_even_ = true;
};

}  // namespace taut
