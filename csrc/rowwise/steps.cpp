// Adds every step that kernels/steps.cpp lists to the executor.
#include "rowwise/contract.h"
#include "runtime/device.h"

namespace taut {
namespace {

const Family rowwise([](Device& device) {
    for (const auto& [kind, read] : device.kernels<RowwiseKernels>().steps) device.add<ReadRowStep>(kind, read);
});

}  // namespace
}  // namespace taut
