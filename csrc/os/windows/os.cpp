#include "os/os.h"

#include <fcntl.h>
#include <io.h>
#include <windows.h>

#include <algorithm>
#include <cstdio>
#include <new>
#include <stdexcept>

namespace taut::os {
namespace {

// The functions that take narrow strings read them in the user's code page, which cannot spell every folder.
std::wstring as_windows_path(const std::string& utf8) {
    std::wstring path(utf8.size(), 0);
    path.resize(MultiByteToWideChar(CP_UTF8, 0, utf8.data(), int(utf8.size()), path.data(), int(path.size())));
    std::replace(path.begin(), path.end(), L'/', L'\\');
    return path;
}

}  // namespace

void* allocate_pages(size_t bytes) {
    void* data = VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
    if (!data) throw std::bad_alloc();
    return data;
}

void free_pages(void* data, size_t) { VirtualFree(data, 0, MEM_RELEASE); }

void* load_symbol(const std::string& library, const char* name) {
    const HMODULE handle = LoadLibraryW(as_windows_path(library).c_str());
    const FARPROC symbol = handle ? GetProcAddress(handle, name) : nullptr;
    if (!symbol) {
        const DWORD error = GetLastError();  // Its message would be in the user's code page, and not UTF-8.
        throw std::runtime_error(library + ": Windows error " + std::to_string(error));
    }
    return reinterpret_cast<void*>(symbol);
}

int64_t process_id() { return GetCurrentProcessId(); }

void around_fork(void (*)(), void (*)()) {}

void use_binary_streams() {
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
}

void yield_thread() { SwitchToThread(); }

void sleep_forever() {
    while (true) Sleep(INFINITE);
}

}  // namespace taut::os
