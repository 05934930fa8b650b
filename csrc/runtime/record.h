// A record is how Python describes work to native code: a kind with numbers, names and arrays. Every read is checked.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace taut {

constexpr int kMaxExtent = 1 << 24;  // Bounds any width or count, so that their sums cannot overflow.

inline void require(bool holds, const char* what) {
    if (!holds) throw std::invalid_argument(what);
}

// Returns whether every value lies in [0, limit).
inline bool all_below(std::span<const int32_t> values, size_t limit) {
    uint32_t largest = 0;
    for (int32_t value : values) largest = uint32_t(value) > largest ? value : largest;
    return values.empty() || largest < limit;
}

struct Record {
    std::string kind;
    std::vector<std::array<int, 3>> views;  // Each is a buffer, an offset and a width.
    std::vector<int> matrices;
    std::map<std::string, double> numbers;
    std::map<std::string, std::string> names;
    std::map<std::string, std::span<uint8_t>> arrays;  // The record borrows these.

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

    const std::string& name(const std::string& field) const {
        auto found = names.find(field);
        if (found == names.end()) fail(field, "is missing");
        return found->second;
    }

    // Returns the entry of a table whose `name` the field holds.
    template <class Entry, size_t kCount>
    const Entry& choice(const std::string& field, const Entry (&table)[kCount]) const {
        const std::string& given = name(field);
        for (const Entry& entry : table)
            if (given == entry.name) return entry;
        fail(field + " " + given, "is unknown");
    }

    // Returns the width of a view, which must be `expected` unless that is negative.
    int view_width(size_t index, int expected = -1) const {
        if (index >= views.size()) fail("a view", "is missing");
        if (expected >= 0 && views[index][2] != expected) fail("a view", "has the wrong width");
        return views[index][2];
    }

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
