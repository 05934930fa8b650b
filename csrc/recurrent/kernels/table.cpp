// Lists the recurrent kernels of one tier.
#include "recurrent/kernels/convolution.h"
#include "recurrent/kernels/scan.h"

namespace taut {

const void* taut_kernels() {
    static constexpr RecurrentKernels kKernels{.convolve = convolve, .scan = scan_heads, .keep_keys = keep_keys};
    return &kKernels;
}

}  // namespace taut
