#include <signal.h>
#include <sys/time.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "os/os.h"

namespace taut::os {
namespace {

std::atomic<int> exit_status, patience_milliseconds;
struct sigaction earlier_actions[NSIG];

void end_process(int) {
    constexpr char kShowCursor[] = "\x1b[?25h\n";  // A progress bar hides the cursor.
    if (isatty(STDERR_FILENO)) [[maybe_unused]]
        auto written = write(STDERR_FILENO, kShowCursor, sizeof kShowCursor - 1);
    _exit(exit_status);
}

void start_countdown(int number) {
    const int saved_errno = errno;
    itimerval timer{};
    getitimer(ITIMER_REAL, &timer);
    // Pressing Ctrl-C again must not postpone the deadline.
    if (!timerisset(&timer.it_value)) end_after(patience_milliseconds, 128 + number);
    earlier_actions[number].sa_handler(number);
    errno = saved_errno;
}

}  // namespace

void end_after(int milliseconds, int status) {
    exit_status = status;
    if (milliseconds) signal(SIGALRM, end_process);
    const itimerval timer{{0, 0}, {milliseconds / 1000, milliseconds % 1000 * 1000}};
    setitimer(ITIMER_REAL, &timer, nullptr);
}

void watch_signal(int number, int milliseconds) {
    struct sigaction action{};
    if (sigaction(number, nullptr, &action) || action.sa_handler == start_countdown) return;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN || action.sa_flags & SA_SIGINFO) return;
    patience_milliseconds = milliseconds;
    earlier_actions[number] = action;
    action.sa_handler = start_countdown;
    sigaction(number, &action, nullptr);
}

}  // namespace taut::os
