// y = x * W^T in fp32, for the formats whose weights are widened to floats in registers: see float_readers.h.
// Speed:  one row multiplies the weights as they are read, from several distant tiles at once. More rows share a panel.
// Order:  both loops add the inputs in rising order, as dense.cpp does, so lossless weights give the very same sums.
#pragma once

#include "linear_fp32/kernels/float_readers.h"
#include "linear_fp32/kernels/operands.h"

namespace taut {

// Calls use(tile, input within the unit, vector, weights) for one unit of kTiles tiles.
template <int kTiles, class Reader, class Use>
TAUT_INLINE void read_unit(const Reader& reader, typename Reader::Place* places, Use use) {
    TAUT_UNROLL for (int quad = 0; quad < kUnitQuads; ++quad) {
        TAUT_UNROLL for (int t = 0; t < kTiles; ++t) {
            if (quad % (kHalfUnit / 4) == 0) reader.begin_half(places[t]);
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                Floats weights[4];
                reader.read(places[t], quad, v, weights);
                TAUT_UNROLL for (int i = 0; i < 4; ++i) use(t, 4 * quad + i, v, weights[i]);
            }
            asm volatile("");  // Otherwise GCC gathers the prefetches into one burst, which stalls.
        }
    }
    TAUT_UNROLL for (int t = 0; t < kTiles; ++t) reader.end_unit(places[t]);
}

template <class Reader>
__attribute__((noinline)) void stream_widened(const Matrix& matrix, const float* x, int first, int last,
                                              float* output) {
    constexpr int kStreams = 4 / kTileVectors;  // Four chains of sums hide the latency of a multiply-add.
    const Reader reader(matrix);
    const int rounds = ceil_div(last - first, kStreams);
    for (int tile = first; tile < first + rounds; ++tile) {
        typename Reader::Place places[kStreams];
        // A stream that has run out repeats the first one, whose bytes are in cache.
        TAUT_UNROLL for (int s = 0; s < kStreams; ++s) {
            places[s] = reader.start(tile + s * rounds < last ? tile + s * rounds : tile);
        }
        Floats totals[kStreams][kTileVectors] = {};
        for (const float* inputs = x; inputs < x + matrix.inputs; inputs += kUnitInputs)
            read_unit<kStreams>(reader, places,
                                [&](int s, int k, int v, Floats weights) __attribute__((always_inline)) {
                                    totals[s][v] = fma(splat(inputs[k]), weights, totals[s][v]);
                                });
        float sums[kStreams][kTileOutputs];
        TAUT_UNROLL for (int s = 0; s < kStreams; ++s) {
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) store(sums[s] + v * kLanes, totals[s][v]);
        }
        for (int s = 0; tile + s * rounds < last; ++s)
            for (int at = 0; at < kTileOutputs; at += kLanes)
                finish(matrix, load<Floats>(sums[s] + at), (tile + s * rounds) * kTileOutputs + at, output);
    }
}

// Decodes the next `inputs` inputs of one tile into 16 columns of a panel.
template <class Reader>
__attribute__((noinline)) void widen_tile(const Reader& __restrict reader, typename Reader::Place& given, int inputs,
                                          float* __restrict panel) {
    typename Reader::Place place = given;
    for (; inputs > 0; inputs -= kUnitInputs, panel += kUnitInputs * kPanelOutputs)
        read_unit<1>(reader, &place, [&](int, int k, int v, Floats weights) __attribute__((always_inline)) {
            store(panel + k * kPanelOutputs + v * kLanes, weights);
        });
    given = place;
}

// Multiplies all rows by a decoded panel. From here on the product knows no format.
__attribute__((noinline)) inline void multiply_float_panel(const Matrix& matrix, const Operand& x, const float* panel,
                                                           int first_tile, int tiles, int input, Rows output,
                                                           float* totals) {
    const int depth = std::min(kDenseChunk, round_up(matrix.inputs, kUnitInputs) - input);
    auto multiply = [&](int row, auto count, float* sums) {
        const float* inputs = reinterpret_cast<const float*>(x.data) + size_t(input) * x.rows + row * kDenseChunk;
        for (int at = 0; at < count * kDenseChunk; at += 16) prefetch_to_l2(inputs + 16 * kDenseChunk + at);
        accumulate_panel<count>(sums, inputs, kDenseChunk, depth, panel);
    };
    multiply_rows(matrix, x.rows, first_tile, tiles, input == 0, input + kDenseChunk >= matrix.inputs, Upcoming(),
                  output, totals, multiply);
}

template <class Reader>
void panel_widened(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* totals) {
    const Reader reader(matrix);
    alignas(64) float panel[kDenseChunk * kPanelOutputs];
    for (; first < last; first += kPanelTiles) {
        const int tiles = std::min(kPanelTiles, last - first);
        typename Reader::Place places[kPanelTiles];
        for (int t = 0; t < kPanelTiles; ++t) places[t] = reader.start(first + std::min(t, tiles - 1));
        for (int input = 0; input < matrix.inputs; input += kDenseChunk) {
            for (int t = 0; t < kPanelTiles; ++t)
                widen_tile(reader, places[t], std::min(kDenseChunk, matrix.inputs - input), panel + t * kTileOutputs);
            multiply_float_panel(matrix, x, panel, first, tiles, input, output, totals);
        }
    }
}

template <class Reader>
void multiply_widened(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* scratch) {
    if (x.rows > 1) return panel_widened<Reader>(matrix, x, first, last, output, scratch);
    stream_widened<Reader>(matrix, reinterpret_cast<const float*>(x.data), first, last, output[0]);
}

template <class Reader>
void look_up_widened(const Matrix& matrix, const Transform&, int index, float factor, float* output, float*) {
    const Reader reader(matrix);
    auto place = reader.start(index / kTileOutputs);
    alignas(64) float panel[kUnitInputs * kPanelOutputs];
    for (int input = 0; input < matrix.inputs; input += kUnitInputs) {
        widen_tile(reader, place, kUnitInputs, panel);
        for (int k = 0; k < std::min(kUnitInputs, matrix.inputs - input); ++k)
            output[input + k] = panel[k * kPanelOutputs + index % kTileOutputs] * matrix.scale * factor;
    }
}

// Gives the matrix the kernels of this file.
template <class Reader>
void use_float_reader(CheckedMatrix& checked) {
    use_float_operands(checked);
    checked.multiply = multiply_widened<Reader>, checked.look_up = look_up_widened<Reader>;
}

}  // namespace taut
