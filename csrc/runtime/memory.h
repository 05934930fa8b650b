// Working memory: page-aligned, zeroed, and resident only where it has been touched.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

namespace taut {

class Memory {
   public:
    Memory() = default;
    explicit Memory(size_t bytes) { reserve(bytes); }
    Memory(Memory&& other) noexcept
        : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
    ~Memory() { release(); }

    // The contents are lost when it has to grow.
    void reserve(size_t bytes) {
        if (bytes <= bytes_) return;
        release();
#ifdef __SANITIZE_ADDRESS__  // It knows the ends only of what the allocator gives.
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
        data_ = data, bytes_ = bytes;
    }

    template <class T = uint8_t>
    T* as() const {
        return static_cast<T*>(data_);
    }

   private:
    void release() {
#ifdef __SANITIZE_ADDRESS__
        free(data_);
#else
        if (data_) munmap(data_, bytes_);
#endif
        data_ = nullptr, bytes_ = 0;
    }
    void* data_ = nullptr;
    size_t bytes_ = 0;
};

}  // namespace taut
