// Adds the storages that this family's kernels define to the device.
#include "linear_int8/contract.h"
#include "runtime/device.h"

namespace taut {
namespace {

const Family linear_int8([](Device& device) {
    for (const auto& [name, read] : device.kernels<Int8Kernels>().storages) device.add<ReadStorage>(name, read);
});

}  // namespace
}  // namespace taut
