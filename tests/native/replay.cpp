// Stands in for the Python binding, so that the kernel tests can run under an emulator or a sanitizer.
// Usage: replay FOLDER [TIER]. It prints its tier, then answers records on standard input; tests/emulation.py is the
// other end. A "batch" runs the program read so far, and any other record with result arrays is a job.
#include <iostream>

#include "os/os.h"
#include "runtime/device.h"
#include "runtime/record_stream.h"
#include "runtime/tiers.h"

using namespace taut;

int main(int count, char** arguments) {
    os::use_binary_streams();
    const std::string tier = count > 2 ? arguments[2] : supported_tiers().at(0);
    Device device(arguments[1], tier, 2);
    std::cout << tier << std::endl;

    RecordStream stream(std::cin);
    std::vector<Record> records;
    std::unique_ptr<Program> program;
    while (const auto record = stream.read()) {
        if (record->kind == "reset") {
            program.reset(), records.clear(), stream.forget();
        } else if (record->kind == "batch") {
            if (!program) program = device.compile(records);
            program->run(*record);
        } else if (!stream.results().empty()) {
            device.run_job(*record);
        } else {
            records.push_back(*record);
        }
        for (auto bytes : stream.results()) std::cout.write(reinterpret_cast<char*>(bytes.data()), bytes.size());
        std::cout.flush();
    }
}
