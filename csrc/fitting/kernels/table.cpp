#include "fitting/kernels/columns.h"
#include "fitting/kernels/rounding.h"
#include "fitting/kernels/trellis.h"

namespace taut {

const void* taut_kernels() {
    static constexpr FittingKernels kKernels{
        .round_panel = round_panel, .round_trellis_panel = round_trellis_panel, .quantize_columns = quantize_columns};
    return &kKernels;
}

}  // namespace taut
