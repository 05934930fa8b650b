// Multiplies rows by a matrix that is stored in panels, as [panel][row][kPanel]. The result is stored the same way.
// Each sum runs over the matrix's rows in rising order, whatever the shape of the block that it falls in.
#pragma once

#include "recurrent/contract.h"
#include "simd/blocks.h"

namespace taut {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kWidePanels = 4 / kPanelVectors;  // One or two rows need this many panels to hide an FMA's latency.
constexpr int kBlockPanels = std::max(1, kBlockFloats / kPanel);
constexpr int kTallestBlock = kLanes == 8 ? 6 : kBlockRows * kBlockVectors / (kBlockPanels * kPanelVectors);

struct Panels {
    float* data;
    int rows;

    float* at(int panel, int row = 0) const { return data + (size_t(panel) * rows + row) * kPanel; }
    // Returns where a vector of a row lies, counting from the first vector of a panel.
    float* vector(int panel, int row, int v) const {
        return at(panel + v / kPanelVectors, row) + v % kPanelVectors * kLanes;
    }
};

// Calls body(first panel, panel count as a constant) over `panels`, kMost at a time.
template <int kMost, class Body>
TAUT_INLINE void for_panel_blocks(int panels, Body body) {
    for (int panel = 0; panel < panels; panel += kMost)
        with_constant<kMost>(std::min(kMost, panels - panel), [&](auto count) { body(panel, count); });
}

template <bool kAdds, int kRows, int kPanels>
TAUT_INLINE void multiply_block(Panels result, float kept, Rows left, Panels right, int row, int panel) {
    constexpr int kVectors = kPanels * kPanelVectors;
    Floats sums[kRows][kVectors];
    TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
        TAUT_UNROLL for (int v = 0; v < kVectors; ++v) {
            sums[r][v] = kAdds ? load<Floats>(result.vector(panel, row + r, v)) * kept : Floats{};
        }
    }
    accumulate(sums, left[row], left.stride, right.rows,
               [&](int k, int v) { return load<Floats>(right.vector(panel, k, v)); });
    TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
        TAUT_UNROLL for (int v = 0; v < kVectors; ++v) store(result.vector(panel, row + r, v), sums[r][v]);
    }
}

// Computes result = left @ right, plus kept * result if kAdds. Calls between() before each block.
template <bool kAdds, class Between>
__attribute__((noinline)) void multiply_blocks(Panels result, float kept, Rows left, Panels right, int panels,
                                               Between between) {
    // The blocks are of nearly one height, since a low block waits for its own sums.
    const int blocks = ceil_div(result.rows, kTallestBlock), low = result.rows / blocks, taller = result.rows % blocks;
    for_panel_blocks<kBlockPanels>(panels, [&](int panel, auto count) {
        for (int block = 0, row = 0; block < blocks; row += low + (block++ < taller)) {
            between();
            with_constant<kTallestBlock>(low + (block < taller), [&](auto rows) {
                multiply_block<kAdds, rows, count>(result, kept, left, right, row, panel);
            });
        }
    });
}

// Computes result = left @ right. `left` has as many rows as the result.
__attribute__((noinline)) void multiply(Panels result, Rows left, Panels right, int panels) {
    if (result.rows > 2) return multiply_blocks<false>(result, 0, left, right, panels, [] {});
    for_panel_blocks<kWidePanels>(panels, [&](int panel, auto count) {
        with_constant<2>(result.rows,
                         [&](auto rows) { multiply_block<false, rows, count>(result, 0, left, right, 0, panel); });
    });
}

}  // namespace
}  // namespace taut
