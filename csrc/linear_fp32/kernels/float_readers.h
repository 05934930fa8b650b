// A float reader turns a quad of packed weights into four vectors of floats. It is made from a Matrix, and has
//   start(tile), a Place that follows the tile from its first input;
//   begin_half(place), before each 16 inputs, and end_unit(place), which also prefetches;
//   read(place, quad, vector, weights).
// A storage passes its reader to use_float_reader in widened.h.
#pragma once

#include "linear/kernels/codes.h"

namespace taut {

constexpr int kHalfUnit = 16;  // This is the smallest group.
constexpr int kReadAhead = 2048;

// Serves the layouts whose units are kUnitBytes long, with a run of further values for each tile.
template <int kUnitBytes>
struct RunReader {
    struct Place {
        const uint8_t* unit;
        Run run;
    };
    const uint8_t *data, *runs, *last;
    const uint64_t* starts;
    size_t tile_bytes;

    explicit RunReader(const Matrix& matrix)
        : data(matrix.data),
          runs(matrix.runs),
          last(last_run_start(matrix)),
          starts(matrix.starts),
          tile_bytes(size_t(ceil_div(matrix.inputs, kUnitInputs)) * kUnitBytes) {}

    Place start(size_t tile) const { return {data + tile * tile_bytes, {runs + starts[tile]}}; }
    TAUT_INLINE void begin_half(Place&) const {}
    TAUT_INLINE void end_unit(Place& place) const {
        place.unit += kUnitBytes;
        place.run.keep_inside(last);
    }
};

}  // namespace taut
