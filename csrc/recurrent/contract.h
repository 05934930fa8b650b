// The recurrent family runs the steps that remember a fixed number of floats: a causal convolution, and the scans of
// gated DeltaNet and Mamba-2. taut.graph.recurrent gives their recurrences.
//
// Chunks start at multiples of kChunk positions, and close with their last token. A step's state has two parts:
//
//                 carried: as it was before the open chunk     a row for each token of the open chunk
//   convolution   inputs [taps - 1][channel]                   its input
//   scan          matrices [head][panel][key_size][kPanel]     keys [group][key_size], u [head][padded], a [head]
//
// A token changes a head's matrix to a * S + outer(key, u). Values are padded with zeros to whole panels. The carried
// part is cleared at position 0, and is otherwise written only when a chunk closes. So going back within the open chunk
// needs no work, and an output is summed in the same order however the tokens arrive.
#pragma once

#include "runtime/basics.h"

namespace taut {

constexpr int kChunk = 16;
constexpr int kPanel = 16;       // A matrix is stored in panels of this many columns.
constexpr int kLineFloats = 16;  // A cache line holds this many.
constexpr int kMaxTaps = kChunk + 1;
constexpr int kMaxMatrixSide = 1024;

// Describes the tokens that one sequence has in a batch, and one step's part of its state.
struct Stretch {
    int position, tokens;
    float* carried;
    Rows open;
};

struct Convolution {
    int channels, taps;
    bool silu;
    const float *weight, *bias;  // The weight is [tap][channel]. The bias may be null.
};

struct Scan {
    bool is_delta_rule;
    int heads, groups, key_size, value_size;
    const float *rates, *step_bias;  // A head decays by exp(-rate * step).
    float least_step, most_step;
    const float* skip;  // Only a state space has this.
    float strength;     // The delta rule multiplies its sigmoid by this.

    int padded() const { return round_up(value_size, kPanel); }
    size_t matrix_floats() const { return size_t(key_size) * padded(); }
    // These give places in a row of the open chunk.
    size_t update_at(int head) const { return size_t(groups) * key_size + size_t(head) * padded(); }
    size_t decay_at(int head) const { return update_at(heads) + head; }
    size_t scratch_floats() const { return 3 * kChunk * size_t(round_up(key_size, kPanel) + padded()); }
};

// Each starts at the first row of a stretch. Only the delta rule reads `strengths`.
struct ScanRows {
    Rows queries, keys, values, steps, strengths, output;
};

struct RecurrentKernels {
    static constexpr char kFamily[] = "recurrent";

    void (*convolve)(const Convolution&, const Stretch&, Rows input, Rows output, int first_channel, int channels);
    // Runs some heads of one group. It only reads the open chunk's keys, which the group's other heads also need.
    void (*scan)(const Scan&, const Stretch&, const ScanRows&, int first_head, int heads, float* scratch);
    // Adds the keys to the open chunk, once every head has run.
    void (*keep_keys)(const Scan&, const Stretch&, Rows keys);
};

}  // namespace taut
