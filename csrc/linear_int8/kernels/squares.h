// These are the products of grouped.h on tiers that multiply two outputs by two rows in one instruction.
// Speed:  that instruction does twice the work of `dot`, but needs both sides in another order. Weights are reordered
// as
//         they are decoded, and inputs once for each panel.
// Order:  the integer sums are exact, so the outputs are those of `dot` to the bit.
#pragma once

#include "linear_int8/kernels/byte_panel.h"

namespace taut {

// Holds the sums of one group, for kRows rows and kVectors vectors of outputs. An odd last row is paired with itself.
template <int kRows, int kVectors>
struct SquareSums {
    static constexpr int kPairs = ceil_div(kRows, 2);
    Ints squares[kPairs][kVectors][2];

    static constexpr int second_row(int pair) { return std::min(2 * pair + 1, kRows - 1); }

    // Returns a pair's inputs for two quads, from an even one on. The rows lie `stride` bytes apart.
    static TAUT_INLINE Words pair_inputs(const uint8_t* inputs, size_t stride, int pair, int quad) {
        inputs += quad / 4 * kVectorBytes;
        return square_inputs(quad / 2 % 2, load<Words>(inputs + 2 * pair * stride),
                             load<Words>(inputs + second_row(pair) * stride));
    }

    TAUT_INLINE void start(int zero, const int32_t* input_sums) {
        TAUT_UNROLL for (int pair = 0; pair < kPairs; ++pair) {
            const uint32_t first = input_sums[2 * pair], second = input_sums[second_row(pair)];
            const Ints initial = Ints(Words{first, second, first, second} * -uint32_t(zero));
            TAUT_UNROLL for (int v = 0; v < kVectors; ++v) squares[pair][v][0] = squares[pair][v][1] = initial;
        }
    }

    TAUT_INLINE void add(int pair, int v, int half, Words weights, Words inputs) {
        squares[pair][v][half] = dot_square(squares[pair][v][half], weights, inputs);
    }

    TAUT_INLINE Ints of(int row, int v) const { return row_of_squares(row % 2, squares[row / 2][v]); }
};

// This takes the place of DotSums in the decode loop.
template <class Reader, int kRows>
struct StreamSquares : SquareSums<kRows, kTileVectors> {
    Words earlier[kTileVectors];

    TAUT_INLINE void add_quad(int quad, int v, Words weights, const uint8_t* inputs, int stride) {
        if (quad % 2 == 0) return void(earlier[v] = weights);
        TAUT_UNROLL for (int half = 0; half < 2; ++half) {
            const Words both = square_weights(half, earlier[v], weights);
            TAUT_UNROLL for (int pair = 0; pair < this->kPairs;
                             ++pair) this->add(pair, v, half, both, this->pair_inputs(inputs, stride, pair, quad - 1));
        }
    }
};

// This takes the place of DotBlock. The panel has two quads' square_weights where it would have those quads.
struct SquareBlock {
    static constexpr int kMostRows = 8, kUnitTurns = kUnitQuads / 2 * kPanelVectors / 2;

    template <int kRows>
    __attribute__((noinline)) static void multiply(BytePanel& panel, const Operand& x, int row, float* totals) {
        constexpr int kVectors = 2;
        using Sums = SquareSums<kRows, kVectors>;
        const size_t stride = panel.group_size, pace = panel.pace;
        const uint8_t* upcoming = panel.upcoming;
        size_t entry = size_t(panel.first_group) * x.rows + row;
        for (int start = 0, group = 0; start < panel.quads; start += stride / 4, ++group, entry += x.rows) {
            const int steps = std::min<int>(stride / 4, panel.quads - start) / 2;
            const uint8_t* rows = x.data + entry * stride;
            for (size_t at = 0; at < kRows * stride; at += 64) prefetch(rows + kRows * stride + at);
            Words inputs[kMaxGroup / 8][Sums::kPairs];
            for (int step = 0; step < steps; step += 2, rows += kVectorBytes) {
                TAUT_UNROLL for (int pair = 0; pair < Sums::kPairs; ++pair) {
                    const Words first = Sums::pair_inputs(rows, stride, pair, 0);
                    const Words last = Sums::pair_inputs(rows, stride, pair, 2);
                    inputs[step][pair] = first, inputs[step + 1][pair] = last;
                }
            }
            for (int first = 0; first < kPanelVectors; first += kVectors) {
                Sums sums;
                sums.start(panel.zero, x.sums + entry);
                const Words* weights = &panel.weights[start][first];
                const Words* own = inputs[0];
                do {
                    TAUT_UNROLL for (int at = 0; at < 2 * kVectors; ++at) {
                        const int half = at / kVectors, v = at % kVectors;
                        TAUT_UNROLL for (int pair = 0; pair < Sums::kPairs; ++pair)
                            sums.add(pair, v, half, weights[half * kPanelVectors + v], own[pair]);
                    }
                    prefetch_to_l2(upcoming += pace), prefetch_to_l2(upcoming += pace);
                    weights += 2 * kPanelVectors, own += Sums::kPairs;
                } while (own != inputs[0] + steps * Sums::kPairs);
                add_scaled<kRows, kVectors>(&panel.scales[group][first], x.scales + entry, totals + first * kLanes,
                                            [&](int r, int v) __attribute__((always_inline)) { return sums.of(r, v); });
            }
        }
        panel.upcoming = upcoming;
    }
};

}  // namespace taut
