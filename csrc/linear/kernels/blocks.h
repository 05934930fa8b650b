// Holds what every product shares: the loop over a decoded panel, and the last step of an output.
#pragma once

#include "linear/kernels/storage.h"
#include "simd/blocks.h"

namespace taut {

constexpr int kTileVectors = kTileOutputs / kLanes;
constexpr int kPanelTiles = kPanelOutputs / kTileOutputs;
constexpr int kPanelVectors = kPanelOutputs / kLanes;
static_assert(kPanelOutputs == kPanelWidth);

TAUT_INLINE void finish(const Matrix& matrix, Floats total, int first_output, float* row) {
    int count = matrix.outputs - first_output;
    if (count <= 0) return;
    total *= matrix.scale;
    if (matrix.bias) total += load_some(matrix.bias + first_output, count);
    store_some(row + first_output, total, count);
}

// Prefetches the weights of the next panel, which are `runs` runs of bytes. It fetches a few lines with each block
// of rows, because a burst of prefetches would stall the arithmetic just as the reads themselves would.
class Upcoming {
   public:
    Upcoming() = default;
    Upcoming(const uint8_t* first, int runs, size_t stride, size_t run_bytes, int rows)
        : run_(first),
          stride_(stride),
          run_bytes_(run_bytes),
          lines_(runs * ceil_div(run_bytes, 64)),
          lines_a_block_(ceil_div(lines_, ceil_div(rows, kBlockRows))) {}

    TAUT_INLINE void fetch_some() {
        for (int line = 0; line < lines_a_block_ && lines_ > 0; ++line, --lines_) {
            prefetch_to_l2(run_ + offset_);
            if ((offset_ += 64) >= run_bytes_) offset_ = 0, run_ += stride_;
        }
    }

   private:
    const uint8_t* run_ = nullptr;
    size_t stride_ = 0, run_bytes_ = 0, offset_ = 0;
    int lines_ = 0, lines_a_block_ = 0;
};

// Multiplies all rows by one decoded panel. multiply(first row, row count, totals) adds the panel's share of the inputs
// to a [row][kPanelOutputs] array, which the first panel starts and the last one turns into outputs.
template <int kMostRows = kBlockRows, class Multiply>
TAUT_INLINE void multiply_rows(const Matrix& given, int rows, int first_tile, int tiles, bool starts, bool finishes,
                               Upcoming upcoming, Rows output, float* totals, Multiply multiply) {
    const Matrix matrix = given;  // The stores below could alias the original.
    const int first_output = first_tile * kTileOutputs, outputs = tiles * kTileOutputs;
    for_row_blocks<kMostRows>(rows, [&](int row, auto count) {
        constexpr int kRows = count;
        float* sums = totals + row * kPanelOutputs;
        upcoming.fetch_some();
        for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int at = 0; at < kPanelOutputs; at += kLanes) {
                if (starts) store(sums + r * kPanelOutputs + at, Floats{});
                if (finishes && at % 16 == 0) prefetch_to_l2(output[row + r] + first_output + at);
            }
        }
        multiply(row, count, sums);
        for (int r = 0; finishes && r < kRows; ++r)
            for (int at = 0; at < outputs; at += kLanes)
                finish(matrix, load<Floats>(sums + r * kPanelOutputs + at), first_output + at, output[row + r]);
    });
}

}  // namespace taut
