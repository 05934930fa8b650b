// Reads records from another process, as taut.kernels.program.serialize writes them.
#pragma once

#include <deque>
#include <istream>
#include <optional>

#include "runtime/record.h"

namespace taut {

class RecordStream {
   public:
    explicit RecordStream(std::istream& input) : input_(input) {}

    // Returns nothing at the end of the stream. The record's arrays live until forget().
    std::optional<Record> read() {
        Record record;
        if (!(input_ >> record.kind)) return {};
        for (int left = next<int>(); left-- > 0;) record.views.push_back({next<int>(), next<int>(), next<int>()});
        for (int left = next<int>(); left-- > 0;) record.matrices.push_back(next<int>());
        for (int left = next<int>(); left-- > 0;) {
            const std::string name = next_line();
            record.numbers[name] = next<double>();
        }
        for (int left = next<int>(); left-- > 0;) {
            const std::string field = next_line();
            record.names[field] = next_line();
        }
        results_.clear();
        for (int left = next<int>(); left-- > 0;) {
            const std::string name = next_line();
            const bool is_result = next<int>();
            auto& bytes = storage_.emplace_back(next<size_t>());
            require(bool(input_.ignore().read(reinterpret_cast<char*>(bytes.data()), bytes.size())), kCut);
            record.arrays[name] = bytes;
            if (is_result) results_.push_back(bytes);
        }
        return record;
    }

    // Returns the arrays of the last record that its sender wants back.
    const std::vector<std::span<uint8_t>>& results() const { return results_; }
    void forget() { storage_.clear(); }

   private:
    static constexpr const char* kCut = "a record is cut short";

    template <class T>
    T next() {
        T value{};
        require(bool(input_ >> value), kCut);
        return value;
    }

    std::string next_line() {
        std::string line;
        std::getline(input_ >> std::ws, line);
        return line;
    }

    std::istream& input_;
    std::deque<std::vector<uint8_t>> storage_;
    std::vector<std::span<uint8_t>> results_;
};

}  // namespace taut
