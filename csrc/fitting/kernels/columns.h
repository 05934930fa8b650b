// Rounds the columns of X to int8 as both sides of a product, so that X^T X can use the int8 kernel.
// Both sides hold the same numbers, so the result is still a Gram matrix and can be factored.
// Twin:   taut.fit.reference.second_moment.
#pragma once

#include "fitting/contract.h"
#include "simd/blocks.h"

namespace taut {

inline void quantize_columns(const Columns& job, int group) {
    constexpr int kQuads = kMomentGroup / 4;
    const int first_row = group * kMomentGroup;
    for (int column = 0; column < round_up(job.columns, kTileOutputs); column += kLanes) {
        Floats values[kMomentGroup], peak{};
        for (int row = 0; row < kMomentGroup; ++row) {
            float factor = first_row + row < job.rows ? job.factors[first_row + row] : 0;
            const float* from = job.values + size_t(first_row + row) * job.columns + column;
            prefetch_to_l2(from + 64);
            values[row] = factor ? load_some(from, job.columns - column) * factor : Floats{};
            peak = max(abs(values[row]), peak);
        }
        const size_t tile = size_t(column / kTileOutputs) * job.groups + group, lane = column % kTileOutputs;
        store_f16(job.group_scales + tile * kTileOutputs + lane, peak / 127);
        const Floats scale = load_f16(job.group_scales + tile * kTileOutputs + lane);
        const Floats inverse = scale > 0 ? 1 / scale : Floats{};

        Ints sums{};
        Floats quads[kQuads / kLanes][kLanes];
        for (int quad = 0; quad < kQuads; ++quad) {
            Words bytes{};
            TAUT_UNROLL for (int i = 0; i < 4; ++i) {
                Ints level = round_to_ints(min(max(values[4 * quad + i] * inverse, splat(-127)), splat(127)));
                sums += level;
                bytes |= (Words(level) & 255) << 8 * i;
            }
            store(job.codes + (tile * kQuads + quad) * 64 + 4 * lane, bytes ^ 0x80808080u);
            quads[quad / kLanes][quad % kLanes] = Floats(bytes);
        }
        const size_t entry =
            (size_t(column / kMomentBlock) * job.groups + group) * kMomentBlock + column % kMomentBlock;
        store(job.blocks.scales + entry, scale);
        store(job.blocks.sums + entry, sums);
        for (int part = 0; part < kQuads / kLanes; ++part) {
            transpose(quads[part]);
            for (int i = 0; i < kLanes; ++i)
                store(job.blocks.data + (entry + i) * kMomentGroup + part * sizeof(Words), quads[part][i]);
        }
    }
}

}  // namespace taut
