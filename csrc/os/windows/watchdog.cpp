// The C runtime turns Ctrl-C into a signal, and runs its handler in a new thread. This file and Python must therefore
// share one C runtime, the UCRT.
#include <windows.h>

#include <atomic>
#include <csignal>

#include "os/os.h"

#ifndef _UCRT
#error "taut must be linked to the Universal C Runtime, as Python is."
#endif

namespace taut::os {
namespace {

using SignalHandler = void (*)(int);

std::atomic<int> exit_status, patience_milliseconds;
std::atomic<bool> has_deadline;
std::atomic<SignalHandler> earlier_handlers[NSIG];

void CALLBACK end_process(PTP_CALLBACK_INSTANCE, void*, PTP_TIMER) {
    const HANDLE errors = GetStdHandle(STD_ERROR_HANDLE);
    if (CONSOLE_CURSOR_INFO cursor; GetConsoleCursorInfo(errors, &cursor)) {  // A progress bar hides the cursor.
        cursor.bVisible = TRUE;
        SetConsoleCursorInfo(errors, &cursor);
    }
    TerminateProcess(GetCurrentProcess(), exit_status);
}

void start_countdown(int number) {
    // Pressing Ctrl-C again must not postpone the deadline.
    if (!has_deadline) end_after(patience_milliseconds, 128 + number);
    const SignalHandler earlier = earlier_handlers[number];
    earlier(number);
    // A handler lasts for one signal, so Python's has just installed itself again. Any other is newer, and stays.
    if (const SignalHandler present = std::signal(number, start_countdown); present != earlier)
        std::signal(number, present);
}

}  // namespace

void end_after(int milliseconds, int status) {
    static const PTP_TIMER timer = CreateThreadpoolTimer(end_process, nullptr, nullptr);
    exit_status = status;
    has_deadline = milliseconds != 0;
    const uint64_t ticks = -10'000ll * milliseconds;  // A negative time counts from now, in units of 100 ns.
    FILETIME due{DWORD(ticks), DWORD(ticks >> 32)};
    if (timer) SetThreadpoolTimer(timer, milliseconds ? &due : nullptr, 0, 0);
}

void watch_signal(int number, int milliseconds) {
    const SignalHandler present = std::signal(number, SIG_GET);
    if (present == SIG_ERR || present == SIG_DFL || present == SIG_IGN || present == start_countdown) return;
    patience_milliseconds = milliseconds;
    earlier_handlers[number] = present;
    std::signal(number, start_countdown);
}

}  // namespace taut::os
