// This is the block product of byte_panel.h for groups of 16 and 32, on tiers whose dot product takes two steps.
// Speed:  the first step gives int16 sums. Small weights leave room to add a run of quads in those, so the second step
//         is taken once for each run, and the multipliers have about half as much to do.
// Order:  the integer sums are exact, so the outputs are those of grouped.h to the bit.
#pragma once

#include "linear_int8/kernels/byte_panel.h"

namespace taut {

// Stops GCC from regrouping the additions, which spills the products.
TAUT_INLINE void pin(auto& vector) { asm volatile("" : "+v"(vector)); }

// Adds a quad's products to the int16 sums of its run, and returns whether that run is complete.
template <int kRun>
TAUT_INLINE bool add_to_run(Words& pairs, int quad, Words weights, Words inputs) {
    using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
    const Words products = pair_sums(weights, inputs);
    pin(pairs = quad % kRun ? Words(Shorts(pairs) + Shorts(products)) : products);
    return (quad + 1) % kRun == 0;
}

// A group has kQuads quads. Without kShifted, a byte is its level.
template <int kQuads, int kRun, bool kShifted>
struct PairBlock {
    static constexpr int kGroup = 4 * kQuads, kMostRows = kBlockRows;
    static constexpr int kUnitTurns = 1;  // It prefetches at a pace of its own.

    template <int kRows>
    static TAUT_INLINE void sum_group(const Words* weights, const uint8_t* inputs, Ints (&sums)[kRows][kBlockVectors]) {
        Words pairs[kRows][kBlockVectors];
        TAUT_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
            Words column[kBlockVectors];
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) column[v] = weights[quad * kPanelVectors + v];
            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                const Words quad_inputs = splat_quad(inputs + r * kGroup + 4 * quad);
                TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                    if (!add_to_run<kRun>(pairs[r][v], quad, column[v], quad_inputs)) continue;
                    const Ints joined = join_pairs(pairs[r][v]);
                    sums[r][v] = quad < kRun ? joined : sums[r][v] + joined;
                    if (kRun < kQuads) pin(sums[r][v]);
                }
            }
        }
    }

    template <int kRows>
    __attribute__((noinline)) static void multiply(BytePanel& panel, const Operand& x, int row, float* totals) {
        size_t entry = size_t(panel.first_group) * x.rows + row;
        for (int group = 0; group < panel.quads / kQuads; ++group, entry += x.rows) {
            const uint8_t* inputs = x.data + entry * kGroup;
            const float* input_scales = x.scales + entry;
            for (int at = 0; at < kRows * kGroup; at += 64) prefetch(inputs + x.rows * kGroup + at);
            prefetch(input_scales + x.rows);
            int32_t shifts[kRows];
            if constexpr (kShifted) {
                prefetch(x.sums + entry + x.rows);
                TAUT_UNROLL for (int r = 0; r < kRows; ++r) shifts[r] = -uint32_t(panel.zero) * x.sums[entry + r];
            }
            // The next tiles' codes are fetched early on, at a rate that memory can keep up with.
            if (panel.upcoming < panel.upcoming_end)
                for (int line = 0; line < kQuads; ++line) prefetch_to_l2(panel.upcoming += 64);
            _Pragma("GCC unroll 1") for (int first = 0; first < kPanelVectors; first += kBlockVectors) {
                const Words* weights = &panel.weights[group * kQuads][first];
                const Floats* scales = &panel.scales[group][first];
                float* own = totals + first * kLanes;
                // Otherwise GCC keeps every address and input of this loop on the stack.
                asm volatile(""
                             : "+r"(weights), "+r"(scales), "+r"(own), "+r"(inputs), "+r"(input_scales), "+m"(shifts));
                Ints sums[kRows][kBlockVectors];
                sum_group(weights, inputs, sums);
                Floats column[kBlockVectors];
                TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) column[v] = scales[v];
                TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                    const Floats input_scale = splat(input_scales[r]);
                    const Ints shift = kShifted ? shifts[r] + Ints{} : Ints{};
                    TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                        float* total = own + r * kPanelOutputs + v * kLanes;
                        store(total, fma(to_floats(sums[r][v] + shift), column[v] * input_scale, load<Floats>(total)));
                    }
                }
            }
        }
    }
};

// Returns null where the bytes are too large for a run, or the groups too long to gain from one.
inline PanelProduct* pair_product(int group, ByteRange range) {
    if (group > kUnitInputs || range.run < 2) return nullptr;
    if (group == kMinGroup)
        return range.run < 4 ? multiply_byte_panel<PairBlock<4, 2, true>> : multiply_byte_panel<PairBlock<4, 4, true>>;
    if (range.run < 8)
        return range.run < 4 ? multiply_byte_panel<PairBlock<8, 2, true>> : multiply_byte_panel<PairBlock<8, 4, true>>;
    return range.zero ? multiply_byte_panel<PairBlock<8, 8, true>> : multiply_byte_panel<PairBlock<8, 8, false>>;
}

}  // namespace taut
