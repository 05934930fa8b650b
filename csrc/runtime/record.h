// How Python describes work to native code: a kind, and named numbers and arrays. Every read is checked.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace taut {

constexpr int kMaxExtent = 1 << 24;  // Of any width or count; keeps sums of them far from overflow.

inline void require(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
}

struct Record {
    std::string kind;
    std::vector<std::array<int, 3>> views;  // Buffer, offset, width.
    std::vector<int> matrices;
    std::map<std::string, double> numbers;
    std::map<std::string, std::span<uint8_t>> arrays;  // Borrowed.

    double number(const std::string& name) const {
        auto found = numbers.find(name);
        if (found == numbers.end()) fail(name, "is missing");
        return found->second;
    }

    int integer(const std::string& name, int least = 1, int most = kMaxExtent) const {
        double value = number(name);
        if (!(value >= least && value <= most) || value != int(value)) fail(name, "is out of range");
        return int(value);
    }

    bool flag(const std::string& name) const { return integer(name, 0, 1); }

    template <class T>
    std::span<T> array(const std::string& name) const {
        auto found = arrays.find(name);
        if (found == arrays.end()) fail(name, "is missing");
        std::span<uint8_t> bytes = found->second;
        if (bytes.size() % sizeof(T) || reinterpret_cast<uintptr_t>(bytes.data()) % alignof(T))
            fail(name, "is misaligned");
        return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
    }

    template <class T>
    T* array(const std::string& name, size_t count) const {
        std::span<T> items = array<T>(name);
        if (items.size() != count) fail(name, "has the wrong size");
        return items.data();
    }

    template <class T>
    T* optional_array(const std::string& name, size_t count) const {
        return arrays.count(name) ? array<T>(name, count) : nullptr;
    }

    [[noreturn]] void fail(const std::string& name, const std::string& problem) const {
        throw std::invalid_argument(kind + ": " + name + " " + problem);
    }
};

}  // namespace taut
