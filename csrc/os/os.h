// Declares everything that native code needs from the operating system.
// The folders posix/, for Linux and macOS, and windows/ implement it. Paths are UTF-8 on Windows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

namespace taut::os {

// Returns page-aligned zeros that become resident only where they are touched, or throws std::bad_alloc.
void* allocate_pages(size_t bytes);
void free_pages(void* data, size_t bytes);

// Loads a shared library for good and returns one of its symbols, or throws std::runtime_error.
void* load_symbol(const std::string& library, const char* name);

int64_t process_id();
// Calls `before` ahead of every fork, and `after` in both processes.
void around_fork(void (*before)(), void (*after)());
// Stops standard input and output from translating newlines, as they do on Windows.
void use_binary_streams();

// Only the LAMMPS pair style needs these two, so Windows has neither.
// Returns the folder of the shared library that holds `address`.
std::string folder_of_library(const void* address);
// Runs a program without input, and returns what it printed if it succeeds. `command` ends with a null pointer.
std::optional<std::string> output_of(const char* const* command);

void yield_thread();
[[noreturn]] void sleep_forever();

// The watchdog ends a command that does not react to a signal in time. It needs neither the GIL nor a thread.
// From this call on, the signal sets a deadline before it reaches its present handler, which must be a function.
// Installing another handler replaces both.
void watch_signal(int number, int milliseconds);
// Sets a deadline in place of any earlier one. Zero milliseconds only cancel the deadline.
void end_after(int milliseconds, int status);

}  // namespace taut::os
