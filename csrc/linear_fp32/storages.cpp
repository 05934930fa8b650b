// Adds the storages that this family's kernels define to the device.
#include "linear_fp32/contract.h"
#include "runtime/device.h"

namespace taut {
namespace {

const Family linear_fp32([](Device& device) {
    for (const auto& [name, read] : device.kernels<Fp32Kernels>().storages) device.add<ReadStorage>(name, read);
});

}  // namespace
}  // namespace taut
