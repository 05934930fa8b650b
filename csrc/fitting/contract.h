// The fitting family does the heavy parts of quantization. Its kernels trust their arguments, which jobs.cpp checks.
#pragma once

#include "linear/contract.h"

namespace taut {

// Asks for the codes and group scales of a matrix, whose columns are visited in `order`.
struct Rounding {
    const float* weights;
    int outputs, inputs, group;
    const int32_t* order;     // Keeps the columns of each group together.
    const float* feedback;    // [visit][earlier visit]; null rounds each weight on its own.
    const float* importance;  // [visit]
    const float* levels;      // They rise, and are consecutive integers when there are more than 16.
    int level_count;
    const float* factors;  // Lists the scales to try, as multiples of a group's largest weight.
    int factor_count;
    bool plain;  // Scales are positive, and exact in BF16 too.
    // These are optional, as [output][group]. A scale or an offset is a multiple of its step, up to `most_steps`. With
    // offsets, the levels start at zero and a factor is a pair: the fractions of a group's lowest and highest weight
    // at which the levels end.
    const float *scale_steps, *offset_steps;
    int most_steps;
    uint8_t* codes;           // [output][input]
    float *scales, *offsets;  // [output][group]. Without steps, a scale is exact in fp16.
};

constexpr size_t rounding_scratch_floats(int inputs) { return size_t(inputs + 3 * kMaxGroup) * kPanelOutputs; }

constexpr int kRingWeights = 64, kRingInputs = 16;
constexpr int window_bits(int bits) { return bits < 4 ? 10 : 8; }
constexpr int kMostWindows = 1 << window_bits(2), kMostPlainLevels = 4;

// Describes the trellis of one width. A weight is the level of its window plus that of its plain bits.
struct TrellisCode {
    int bits, plain_count;
    const int8_t *levels, *plain;
};

// Asks for the trellis codes of a matrix whose rows are already divided by their scales.
struct TrellisRounding {
    const float* weights;  // Has whole panels of outputs, and whole units of inputs.
    int inputs;
    const int32_t* order;   // Each run of kRingInputs visits is rounded together.
    const float* feedback;  // [visit][earlier visit]; may be null.
    uint8_t* codes;         // [output][input]
};

constexpr size_t kDecisionFloats = kRingWeights * (kMostWindows / 4) * 16 / sizeof(float);
constexpr size_t trellis_scratch_floats(int inputs) { return kDecisionFloats + rounding_scratch_floats(inputs); }

constexpr int kMomentGroup = 128;  // This many rows of X share a scale.
constexpr int kMomentBlock = 128;  // This many columns of X form one operand.

// Holds X^T, with each row of X times its factor, both as an 8-bit matrix and as consecutive operands.
struct Columns {
    const float *values, *factors;
    int rows, columns, groups;
    uint8_t* codes;
    uint16_t* group_scales;
    Operand blocks;
};

struct FittingKernels {
    static constexpr char kFamily[] = "fitting";

    // Rounds the kPanelOutputs outputs from `first`.
    void (*round_panel)(const Rounding&, int first, float* scratch);
    void (*round_trellis_panel)(const TrellisRounding&, int first, const TrellisCode&, float* scratch);
    void (*quantize_columns)(const Columns&, int group);
};

}  // namespace taut
