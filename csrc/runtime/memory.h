// Working memory is page-aligned, zeroed, and resident only where it has been touched.
#pragma once

#include <utility>

#include "os/os.h"

namespace taut {

class Memory {
   public:
    Memory() = default;
    explicit Memory(size_t bytes) { reserve(bytes); }
    Memory(Memory&& other) noexcept
        : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
    ~Memory() { release(); }

    // The contents are lost when the memory has to grow.
    void reserve(size_t bytes) {
        if (bytes <= bytes_) return;
        release();
        data_ = os::allocate_pages(bytes), bytes_ = bytes;
    }

    template <class T = uint8_t>
    T* as() const {
        return static_cast<T*>(data_);
    }

   private:
    void release() {
        if (data_) os::free_pages(data_, bytes_);
        data_ = nullptr, bytes_ = 0;
    }
    void* data_ = nullptr;
    size_t bytes_ = 0;
};

}  // namespace taut
