// Lets the caller of a long native call stop it between two tasks.
#pragma once

#include <chrono>

namespace taut {

// ThreadPool::Region::run throws this once no task is running. The results of the call are then incomplete.
struct Interrupted {};

// While one lives, the pool asks it a few times a second whether the work that this thread started should stop.
class Interruption {
   public:
    Interruption() { active_ = this; }
    Interruption(const Interruption&) = delete;
    virtual ~Interruption() { active_ = nullptr; }

    // Returns the calling thread's interruption, or null.
    static Interruption* active() { return active_; }

    bool is_requested() {
        if (!requested_ && Clock::now() >= next_question_) {
            requested_ = should_stop();
            next_question_ = Clock::now() + kInterval;
        }
        return requested_;
    }

   private:
    using Clock = std::chrono::steady_clock;
    static constexpr std::chrono::milliseconds kInterval{200};

    // It may not throw, since other threads can be in the middle of their tasks.
    virtual bool should_stop() = 0;

    static inline thread_local Interruption* active_ = nullptr;
    Clock::time_point next_question_ = Clock::now() + kInterval;
    bool requested_ = false;
};

}  // namespace taut
