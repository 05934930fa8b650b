// Reads what integer codes keep for each group: a scale, and for some formats an offset that is taken from every
// weight. Twin: taut.formats.grouped.GroupedMatrix.group_scales and group_offsets.
#pragma once

#include "linear/kernels/codes.h"

namespace taut {

// `at` counts outputs through [tile][group][16], as the fine arrays lie.
TAUT_INLINE Floats load_coarse(const uint16_t* coarse, size_t at) {
    return load_f16(coarse + at / (kCoarseGroups * kTileOutputs) * kTileOutputs + at % kTileOutputs);
}

// Loads the scales of kLanes outputs, from number `at` on.
struct GroupScales {
    const uint8_t* data;
    const uint16_t* coarse;
    bool halves;
    explicit GroupScales(const Matrix& matrix)
        : data(matrix.scales), coarse(matrix.coarse_scales), halves(matrix.scaling == Scaling::f16) {}
    const uint8_t* address(size_t at) const { return data + (at << halves); }
    TAUT_INLINE Floats operator()(size_t at) const {
        if (halves) [[likely]]
            return load_f16(data + 2 * at);
        return coarse ? to_floats(Ints(load_u8(data + at) << 24) >> 24) * load_coarse(coarse, at)
                      : load_e8m0(data + at);
    }
};

TAUT_INLINE Floats group_offsets(const Matrix& matrix, size_t at) {
    const Floats unit = matrix.coarse_offsets ? load_coarse(matrix.coarse_offsets, at) : GroupScales(matrix)(at);
    const Floats offsets = to_floats(Ints(load_u8(matrix.zeros + at))) * unit;
    // The readers centre wide codes on zero, and with offsets those count from zero instead.
    return matrix.bits <= 4 ? offsets : offsets - GroupScales(matrix)(at) * float(1 << (matrix.bits - 1));
}

// Takes the share of the groups' offsets from the outputs of tiles [first, last).
void subtract_offsets(const Matrix&, const Operand& x, int first, int last, Rows output);

}  // namespace taut
