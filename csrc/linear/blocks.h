// What every product shares: the float register block, and the last step of an output.
#pragma once

#include "kernels.h"
#include "simd/simd.h"

namespace taut {

constexpr int kTileVectors = kTileOutputs / kLanes;
constexpr int kPanelTiles = kPanelOutputs / kTileOutputs;
constexpr int kPanelVectors = kPanelOutputs / kLanes;

// sums[r][v] += left[r][k] * right(k, v), for k in rising order whatever the block's shape.
template <int kRows, int kVectors, class Right>
TAUT_INLINE void accumulate(Floats (&sums)[kRows][kVectors], const float* left, size_t stride, int depth, Right right) {
    _Pragma("GCC unroll 2") for (int k = 0; k < depth; ++k) {
        Floats column[kVectors];
        TAUT_UNROLL for (int v = 0; v < kVectors; ++v) column[v] = right(k, v);
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            Floats factor = splat(left[r * stride + k]);
            TAUT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(factor, column[v], sums[r][v]);
        }
    }
}

// The same on sums that live in memory, with `right` as rows of kPanelOutputs floats.
template <int kRows>
__attribute__((noinline)) void accumulate_panel(float* totals, const float* left, size_t stride, int depth,
                                                const float* right) {
    for (int first = 0; first < kPanelOutputs; first += kBlockFloats) {
        Floats sums[kRows][kBlockVectors];
        auto at = [&](int row, int v) { return row * kPanelOutputs + first + v * kLanes; };
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) sums[r][v] = load<Floats>(totals + at(r, v));
        }
        accumulate(sums, left, stride, depth, [&](int k, int v) { return load<Floats>(right + at(k, v)); });
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) store(totals + at(r, v), sums[r][v]);
        }
    }
}

// Calls body(first row, row count as a constant) over `rows`, kBlockRows at a time.
template <class Body>
TAUT_INLINE void for_row_blocks(int rows, Body body) {
    for (int row = 0; row < rows; row += kBlockRows)
        with_constant<kBlockRows>(std::min(kBlockRows, rows - row), [&](auto count) { body(row, count); });
}

TAUT_INLINE void finish(const Matrix& matrix, Floats total, int first_output, float* row) {
    int count = matrix.outputs - first_output;
    if (count <= 0) return;
    total *= matrix.scale;
    if (matrix.bias) total += load_some(matrix.bias + first_output, count);
    store_some(row + first_output, total, count);
}

// The weights that the next decode will read, as `runs` runs of bytes. They are fetched a few lines with each block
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

// Passes all rows by one decoded panel. multiply(first row, row count, totals) adds the panel's share of the inputs
// to a [row][kPanelOutputs] array, which the first panel starts and the last one turns into outputs.
template <class Multiply>
TAUT_INLINE void sweep_rows(const Matrix& given, int rows, int first_tile, int tiles, bool starts, bool finishes,
                            Upcoming upcoming, Rows output, float* totals, Multiply multiply) {
    const Matrix matrix = given;  // The stores below could alias the original.
    const int first_output = first_tile * kTileOutputs, outputs = tiles * kTileOutputs;
    for_row_blocks(rows, [&](int row, auto count) {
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
