// The contract between the executor and an instruction-set tier: plain structs and one function table.
// Kernels trust their arguments; the executor checks every size before it calls one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace taut {

constexpr int kTileOutputs = 16;   // Outputs stored side by side in a packed matrix.
constexpr int kUnitInputs = 32;    // Inputs in the smallest run of codes that fills whole vectors.
constexpr int kPanelOutputs = 64;  // Outputs expanded together when many rows share them.
constexpr int kStreamRows = 4;     // Up to this many rows, weights go from memory straight to registers.
constexpr int kMaxGroup = 256;
constexpr int kOperandPadding = 16 * kMaxGroup;  // Bytes that may be read past an operand, unless 16 divides its rows.
constexpr int kHalfUnit = 16;                    // The smallest group of a format that is widened to floats.
constexpr int kCoarseGroups = 8;                 // Stepped scales that share a coarse one.
constexpr int kLevelBytes = 512;
constexpr int kLosslessLines = 11;
constexpr int kRunPadding = 576;  // A unit's worth of values, and a line.
constexpr int kDenseChunk = 64;   // Inputs of a dense matrix expanded at a time.

constexpr int ceil_div(int value, int step) { return (value + step - 1) / step; }
constexpr int round_up(int value, int step) { return ceil_div(value, step) * step; }

enum class Storage : int32_t { grouped, paired, masked_codes, bf16, f16, f32, levels, lossless, masked_bf16, listed };
enum class Scaling : int32_t { f16, f32, e8m0, e4m3, nested, cubic, stepped };
enum class Activation : int32_t { silu, gelu, gelu_tanh, relu, tanh };

// Which loops serve a storage: those of linear/grouped.h, dense.h, widened.h or listed.h.
enum class Family { integer, dense, widened, listed };
constexpr Family family_of(Storage storage) {
    return storage < Storage::bf16     ? Family::integer
           : storage < Storage::levels ? Family::dense
           : storage < Storage::listed ? Family::widened
                                       : Family::listed;
}

// Of one group of a tile.
constexpr int scaling_bytes(Scaling scaling) {
    constexpr int kBytes[] = {32, 64, 16, 16, 20, 128, 16};
    return kBytes[int(scaling)];
}

// A layout of docs/formats.md, or a row-major float matrix at any alignment. Each storage uses only some fields.
struct Matrix {
    Storage storage;
    int outputs, inputs;
    const uint8_t* data;  // What has a fixed length: codes, masks or values.
    const float* bias;    // Optional.
    float scale;
    int bits, group;
    Scaling scaling;
    const uint8_t* scales;
    const uint8_t* zeros;  // Optional, for integer codes.
    const uint16_t *coarse_scales, *coarse_offsets;
    const uint8_t* levels;  // kLevelBytes: two tables of bytes, or 16 floats.
    const uint8_t* runs;    // What has not: each tile's run begins at its entry of `starts`.
    const uint64_t* starts;
    size_t run_bytes;
    const uint32_t* ends;  // Of each output's listed weights.
    const uint16_t* columns;
};

// Channel scaling, then Hadamard transforms of at most `block` channels, then rounding.
struct Transform {
    const float* channel_scales;  // Null leaves the input as it is.
    int block;
    int input_bits = 8, wide_groups = 0;  // That many leading groups have 8 bits.
};

// output[i][k] = sum over j of factors[i][j][k] * input[j][k]
struct Coupling {
    const float* factors;
    int output_blocks, input_blocks, rank;
};

// A batch of inputs in the order that a product reads them: [group][row][group size].
// Integer codes read int8 with a scale and a sum for each [group][row]; the others read floats.
struct Operand {
    uint8_t* data;
    float* scales;
    int32_t* sums;
    int rows;
};

struct Rows {
    float* data;
    size_t stride;
    float* operator[](size_t row) const { return data + row * stride; }
};

struct Norm {
    int size;
    bool centered;
    float epsilon;
    const float* weight;
    const float* bias;  // Optional.
};

// Chooses codes and group scales for a matrix, visiting its columns in `order`.
struct Rounding {
    const float* weights;
    int outputs, inputs, group;
    const int32_t* order;     // Keeps the columns of each group together.
    const float* feedback;    // [visit][earlier visit]; null rounds each weight on its own.
    const float* importance;  // [visit]
    const float* levels;      // Rising; consecutive integers when there are more than 16.
    int level_count;
    const float* factors;  // Scales to try, as multiples of a group's largest weight.
    int factor_count;
    bool plain;  // Scales are positive, and exact in BF16 too.
    // Optional, as [output][group]: a scale or an offset is up to `most_steps` of these. With offsets, the levels start
    // at zero and a factor is a pair: the shares of a group's lowest and highest weight at which they end.
    const float *scale_steps, *offset_steps;
    int most_steps;
    uint8_t* codes;           // [output][input]
    float *scales, *offsets;  // [output][group]. Without steps, a scale is exact in fp16.
};

constexpr size_t rounding_scratch_floats(int inputs) { return size_t(inputs + 3 * kMaxGroup) * kPanelOutputs; }

constexpr int kMomentGroup = 128;  // Rows of X that share a scale.
constexpr int kMomentBlock = 128;  // Columns of X that form one operand.

// X^T, with each row of X times its factor, as an 8-bit matrix and as consecutive operands.
struct Columns {
    const float *values, *factors;
    int rows, columns, groups;
    uint8_t* codes;
    uint16_t* group_scales;
    Operand blocks;
};

// See lm/contract.h.
struct Attention;
struct Share;

// See potential/contract.h.
struct Potential;
struct Tile;
struct Totals;
struct Points;
struct EdgeBatch;
struct SlotFunction;
enum class EdgePass : int32_t;

struct Kernels {
    // `output` holds the row padded to a multiple of 32.
    void (*transform_row)(const Transform&, const float* input, int size, float* output);
    // `scratch` holds one padded row of floats.
    void (*prepare)(const Matrix&, const Transform&, const float* input, const Operand&, int row, float* scratch);
    // Computes the outputs of tiles [first, last). `scratch` holds kPanelOutputs floats for each row.
    void (*multiply)(const Matrix&, const Operand&, int first, int last, Rows output, float* scratch);
    void (*look_up)(const Matrix&, const Transform&, int index, float factor, float* output, float* scratch);
    void (*couple)(const Coupling&, const float* input, float* output);
    void (*normalize)(const Norm&, const float* input, float* output);
    void (*activate)(Activation, float limit, const float* input, const float* gated, float* output, int size);
    // output = left + factor * right
    void (*add)(const float* left, const float* right, float factor, float* output, int size);
    // `scratch` holds Attention::scratch_floats.
    void (*remember)(const Attention&, float* scratch);
    void (*attend)(const Attention&, const Share*, float* scratch);
    void (*recall)(const Attention&, const int32_t* slots);
    // Rounds the kPanelOutputs outputs from `first`.
    void (*round_panel)(const Rounding&, int first, float* scratch);
    void (*quantize_columns)(const Columns&, int group);
    uint32_t (*read_memory)(const uint8_t* data, size_t bytes, bool interleaved);
    // Returns the number of multiply-adds done.
    double (*spin_arithmetic)(bool integer, int repeats);
    // Adds a tile's energies, forces and virials. `scratch` has room for `capacity` edges, a whole number of lines.
    void (*evaluate_tile)(const Potential&, const Tile&, float* scratch, size_t capacity, Totals&);
    // Lists the other points within `reach` of one, and returns their number. `found` has a line to spare.
    int (*list_neighbours)(const Points&, int centre, float reach, int32_t* found);
    // For training. The first scratch is that of a tile with one atom; the second holds kTileAtoms floats a slot.
    void (*pass_over_edges)(const Potential&, const EdgeBatch&, EdgePass, float* scratch, size_t capacity);
    void (*call_slot_function)(const SlotFunction&, float* scratch);
};

}  // namespace taut

// `base` is the tier that this one borrows from, if any.
extern "C" __attribute__((visibility("default"))) const taut::Kernels* taut_kernels(const taut::Kernels* base);
