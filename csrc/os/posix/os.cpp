#include "os/os.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>

#ifdef __APPLE__  // There, only a program can link to the variable.
#include <crt_externs.h>
#define environ (*_NSGetEnviron())
#else
extern char** environ;
#endif

namespace taut::os {

void* allocate_pages(size_t bytes) {
#ifdef __SANITIZE_ADDRESS__  // The sanitizer knows the bounds only of what the allocator gives.
    void* data = nullptr;
    if (posix_memalign(&data, 4096, bytes)) throw std::bad_alloc();
    std::memset(data, 0, bytes);
#else
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) throw std::bad_alloc();
#endif
#ifdef MADV_HUGEPAGE
    madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return data;
}

void free_pages(void* data, [[maybe_unused]] size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
    free(data);
#else
    munmap(data, bytes);
#endif
}

void* load_symbol(const std::string& library, const char* name) {
    void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
    void* symbol = handle ? dlsym(handle, name) : nullptr;
    if (!symbol) throw std::runtime_error(dlerror());
    return symbol;
}

std::string folder_of_library(const void* address) {
    Dl_info library;
    if (!dladdr(address, &library)) throw std::runtime_error("cannot find the kernels");
    const std::string path = library.dli_fname;
    return path.substr(0, path.rfind('/'));
}

int64_t process_id() { return getpid(); }

void around_fork(void (*before)(), void (*after)()) { pthread_atfork(before, after, after); }

std::optional<std::string> output_of(const char* const* command) {
    int ends[2];
    if (pipe(ends)) throw std::runtime_error(std::string("cannot make a pipe: ") + std::strerror(errno));
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, 0, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_adddup2(&actions, ends[1], 1);
    pid_t child;
    const int failure = posix_spawn(&child, command[0], &actions, nullptr, const_cast<char**>(command), environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);

    std::string output, block(1 << 16, 0);
    for (ssize_t size; (size = read(ends[0], block.data(), block.size())) != 0;) {
        if (size < 0 && errno != EINTR) break;
        if (size > 0) output.append(block.data(), size);
    }
    close(ends[0]);
    int status = 0;
    while (!failure && waitpid(child, &status, 0) < 0 && errno == EINTR) continue;
    if (failure || status) return {};
    return output;
}

void use_binary_streams() {}

void yield_thread() { sched_yield(); }

void sleep_forever() {
    while (true) pause();
}

}  // namespace taut::os
