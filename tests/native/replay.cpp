// Stands in for the Python binding, so that the kernel tests can drive a CPU that only an emulator has.
// Usage: replay FOLDER. It prints the best tier, then answers records on standard input; tests/emulation.py is the
// other end. A "batch" runs the program read so far, and any other record with result arrays is a job.
#include <deque>
#include <iostream>
#include <optional>

#include "lm/executor.h"
#include "runtime/jobs.h"
#include "runtime/tiers.h"

using namespace taut;

template <class T>
T next() {
    T value{};
    std::cin >> value;
    return value;
}

std::string next_line() {
    std::string line;
    std::getline(std::cin >> std::ws, line);
    return line;
}

int main(int, char** arguments) {
    const std::string tier = supported_tiers().front();
    const Kernels& kernels = load_tier(arguments[1], tier);
    ThreadPool pool(2);
    std::cout << tier << std::endl;

    std::deque<std::vector<uint8_t>> storage;
    std::vector<Record> program;
    std::optional<Executor> executor;
    for (Record record; std::cin >> record.kind; record = {}) {
        for (int left = next<int>(); left--;) record.views.push_back({next<int>(), next<int>(), next<int>()});
        for (int left = next<int>(); left--;) record.matrices.push_back(next<int>());
        for (int left = next<int>(); left--;) {
            std::string name = next_line();
            record.numbers[name] = next<double>();
        }
        std::vector<std::span<uint8_t>> results;
        for (int left = next<int>(); left--;) {
            std::string name = next_line();
            bool is_result = next<int>();
            auto& bytes = storage.emplace_back(next<size_t>());
            std::cin.ignore().read(reinterpret_cast<char*>(bytes.data()), bytes.size());
            record.arrays[name] = bytes;
            if (is_result) results.push_back(bytes);
        }

        if (record.kind == "reset") {
            executor.reset(), program.clear(), storage.clear();
        } else if (record.kind != "batch" && !results.empty()) {
            run_job(kernels, pool, record);
        } else if (record.kind == "batch") {
            if (!executor) executor.emplace(kernels, pool, program);
            executor->run(record);
        } else {
            program.push_back(record);
        }
        for (auto bytes : results) std::cout.write(reinterpret_cast<char*>(bytes.data()), bytes.size());
        std::cout.flush();
    }
}
