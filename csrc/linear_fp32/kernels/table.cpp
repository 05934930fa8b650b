#include "linear/kernels/storage.h"
#include "linear_fp32/contract.h"

namespace taut {

const void* taut_kernels() {
    static const Fp32Kernels kKernels{.storages = Storage::all()};
    return &kKernels;
}

}  // namespace taut
