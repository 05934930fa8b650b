#include "runtime/program.h"

#include "lm/executor.h"
#include "potential/system.h"

namespace taut {

std::unique_ptr<Program> make_program(const Kernels& kernels, ThreadPool& pool, const std::vector<Record>& records) {
    if (!records.empty() && records[0].kind == "potential") return std::make_unique<System>(kernels, pool, records);
    return std::make_unique<Executor>(kernels, pool, records);
}

}  // namespace taut
