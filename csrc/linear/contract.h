// The linear family multiplies rows by a matrix in any storage. Other families bring the storages and their kernels,
// and add each to the device as a ReadStorage. Kernels trust their arguments.
#pragma once

#include "runtime/basics.h"

namespace taut {

struct Record;

constexpr int kTileOutputs = 16;   // A packed matrix stores this many outputs side by side.
constexpr int kUnitInputs = 32;    // This is the shortest run of codes that fills whole vectors.
constexpr int kPanelOutputs = 64;  // This many outputs are decoded together when many rows share them.
constexpr int kStreamRows = 4;     // Up to this many rows, weights go from memory straight to registers.
constexpr int kMinGroup = 16, kMaxGroup = 256;
constexpr int kLevelBytes = 512;
// Unless 16 divides an operand's rows, a product may read this many bytes past its end.
constexpr int kOperandPadding = 16 * kMaxGroup;

// These say how a group's scale is stored. Records give them by name, and kernels/storage.h has the table.
enum class Scaling : int32_t { f16, f32, e8m0, e4m3, nested, cubic, stepped, nibbles, none };

// Holds a layout of docs/formats.md, or a row-major float matrix at any alignment. Each storage uses only some fields.
struct Matrix {
    int outputs, inputs;
    const uint8_t* data;  // Holds what has a fixed length: codes, masks or values.
    const float* bias;    // May be null.
    float scale;
    int bits, group;
    Scaling scaling;
    int scale_bytes;  // A tile takes this many for each group.
    const uint8_t* scales;
    const uint8_t* zeros;                            // Integer codes may have these.
    const uint16_t *coarse_scales, *coarse_offsets;  // Without `zeros`, each group has an offset of its own.
    const uint8_t* levels;                           // Holds kLevelBytes: two tables of bytes, or 16 floats.
    const uint8_t* runs;  // Holds what has no fixed length. Each tile's run begins at its entry of `starts`.
    const uint64_t* starts;
    size_t run_bytes;
    const uint32_t* ends;  // Says where each output's listed weights end.
    const uint16_t* columns;
};

// Inputs are scaled by channel, pass through Hadamard transforms of at most `block` channels, and are then rounded.
struct Transform {
    const float* channel_scales;  // Null leaves the input as it is.
    int block;
    int input_bits = 8, wide_groups = 0;  // The first `wide_groups` groups have 8 bits in any case.
    int group = 0;                        // This many inputs share a scale. Zero leaves them as floats.
};

// Holds a batch of inputs in the order that a product reads them: [group][row][group size].
// Integer codes read int8 with a scale and a sum for each [group][row]; the other storages read floats.
struct Operand {
    uint8_t* data;
    float* scales;
    int32_t* sums;
    int rows;
};

// Writes one row of an operand. `scratch` holds one padded row of floats.
using Prepare = void(const Matrix&, const Transform&, const float* input, const Operand&, int row, float* scratch);
// Computes the outputs of tiles [first, last). `scratch` holds kPanelOutputs floats for each row.
using Multiply = void(const Matrix&, const Operand&, int first, int last, Rows output, float* scratch);
// Decodes one row of the matrix, as an embedding does. `scratch` holds one padded row of floats.
using LookUp = void(const Matrix&, const Transform&, int index, float factor, float* output, float* scratch);

// Holds a matrix record whose sizes have been checked, and the kernels that read its storage.
struct CheckedMatrix {
    Matrix matrix{};
    Transform transform{};
    Prepare* prepare = nullptr;
    Multiply* multiply = nullptr;
    LookUp* look_up = nullptr;     // It is null if the storage cannot be an embedding.
    size_t bytes = 0;              // A product reads this many.
    size_t operand_row_bytes = 0;  // This is a multiple of 64.
    bool is_list = false;          // A list of weights costs far less than a full matrix of its shape.
};

// Checks a storage's own fields of a record, and chooses its kernels. The matrix already has its shape, bias, scale and
// levels, and borrows the record's arrays.
using ReadStorage = void (*)(const Record&, CheckedMatrix&);

// The name is the one that a matrix's class gives in taut.formats.matrix.NativeForm.
struct NamedStorage {
    const char* name;
    ReadStorage read;
};

}  // namespace taut
