// y = x * W^T for a row-major BF16, fp16 or fp32 matrix, read where the checkpoint is mapped.
// Speed:  weights are transposed in registers, so a lane is an output, as in the packed formats. A few rows
//         use them at once; more rows share a panel of floats in L1. All arithmetic is fp32.
// Order:  both loops add the inputs in rising order, so an output does not depend on the other rows.
// Twin:   taut.formats.dense.DenseMatrix.decode.
#pragma once

#include <bit>

#include "linear/blocks.h"

namespace taut {

template <Storage kStorage>
struct DenseReader {
    static constexpr int kItemBytes = kStorage == Storage::f32 ? 4 : 2;
    // BF16 is transposed in pairs, before it is widened.
    static constexpr int kStep = kStorage == Storage::bf16 ? 2 * kLanes : kLanes;
    static constexpr int kStepBytes = kStep * kItemBytes;
    const uint8_t* data;
    int outputs, inputs;
    size_t row_bytes;

    explicit DenseReader(const Matrix& matrix)
        : data(matrix.data), outputs(matrix.outputs), inputs(matrix.inputs), row_bytes(size_t(inputs) * kItemBytes) {}

    const uint8_t* at(int output, int input) const { return data + output * row_bytes + size_t(input) * kItemBytes; }

    __attribute__((noinline)) void copy_edge(int output, int input, uint8_t* to) const {
        std::memset(to, 0, kLanes * kStepBytes);
        for (int lane = 0; lane < std::min(kLanes, outputs - output) && input < inputs; ++lane)
            std::memcpy(to + lane * kStepBytes, at(output + lane, input), std::min(kStep, inputs - input) * kItemBytes);
    }

    // Calls use(k, weights of kLanes outputs at input + k) for k below kStep; zeros lie beyond the edges.
    template <class Use>
    TAUT_INLINE void read(int output, int input, size_t ahead, Use use) const {
        const uint8_t* from = at(output, input);
        size_t stride = row_bytes;
        uint8_t edge[kLanes * kStepBytes];
        if (output + kLanes > outputs || input + kStep > inputs) [[unlikely]] {
            copy_edge(output, input, edge);
            from = edge, stride = kStepBytes;
        }
        Floats block[kLanes];
        TAUT_UNROLL for (int lane = 0; lane < kLanes; ++lane, from += stride) {
            if (ahead) prefetch_to_l2(from + ahead);
            block[lane] = kStorage == Storage::f16 ? load_f16(from) : load<Floats>(from);
        }
        transpose(block);
        TAUT_UNROLL for (int k = 0; k < kLanes; ++k) {
            if constexpr (kStorage == Storage::bf16) {
                use(2 * k, Floats(Words(block[k]) << 16));
                use(2 * k + 1, Floats(Words(block[k]) & 0xffff0000));
            } else {
                use(k, block[k]);
            }
        }
    }
};

inline void prepare_dense(const Matrix& matrix, const float* input, const Operand& operand, int row) {
    const int inputs = matrix.inputs;
    float* chunk = reinterpret_cast<float*>(operand.data) + size_t(row) * kDenseChunk;
    for (int first = 0; first < inputs; first += kDenseChunk, chunk += size_t(operand.rows) * kDenseChunk)
        for (int at = 0; at < kDenseChunk; at += kLanes)
            store(chunk + at, load_some(input + first + at, inputs - first - at));
}

template <Storage kStorage, int kRows>
__attribute__((noinline)) void stream_dense(const Matrix& matrix, const float* x, int first, int last, Rows output) {
    const DenseReader<kStorage> reader(matrix);
    constexpr size_t kAhead = 256;
    for (int tile = first; tile < last; ++tile) {
        Floats totals[kTileVectors][kRows] = {};
        for (int input = 0; input < reader.inputs; input += reader.kStep) {
            const float* inputs = x + size_t(input / kDenseChunk) * kRows * kDenseChunk + input % kDenseChunk;
            // Near the end of these rows, reading ahead moves on to the next tile's.
            const bool wraps = input * reader.kItemBytes + kAhead >= reader.row_bytes;
            const size_t ahead = kAhead + wraps * (kTileOutputs - 1) * reader.row_bytes;
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                reader.read(tile * kTileOutputs + v * kLanes, input, ahead, [&](int k, Floats weights) {
                    TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                        totals[v][r] = fma(splat(inputs[r * kDenseChunk + k]), weights, totals[v][r]);
                    }
                });
            }
        }
        TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                finish(matrix, totals[v][r], tile * kTileOutputs + v * kLanes, output[r]);
            }
        }
    }
}

template <Storage kStorage>
void panel_dense(const Matrix& matrix, const float* x, int rows, int first, int last, Rows output, float* totals) {
    const DenseReader<kStorage> reader(matrix);
    alignas(64) float panel[kDenseChunk * kPanelOutputs];
    for (; first < last; first += kPanelTiles) {
        const int tiles = std::min(kPanelTiles, last - first), first_output = first * kTileOutputs;
        for (int input = 0; input < reader.inputs; input += kDenseChunk) {
            for (int lane = 0; lane < kPanelOutputs; lane += kLanes)
                for (int step = 0; step < kDenseChunk; step += reader.kStep)
                    reader.read(first_output + lane, input + step, 0, [&](int k, Floats weights) {
                        store(panel + (step + k) * kPanelOutputs + lane, weights);
                    });
            const bool finishes = input + kDenseChunk >= reader.inputs;
            const uint8_t* next =
                finishes ? reader.at(first_output + kPanelOutputs, 0) : reader.at(first_output, input + kDenseChunk);
            // One line more, since a row need not start on one.
            Upcoming upcoming(next, kPanelOutputs, reader.row_bytes, kDenseChunk * reader.kItemBytes + 64, rows);
            auto multiply = [&](int row, auto count, float* sums) {
                const float* inputs = x + size_t(input) * rows + row * kDenseChunk;
                for (int at = 0; at < count * kDenseChunk; at += 16) prefetch_to_l2(inputs + 16 * kDenseChunk + at);
                accumulate_panel<count>(sums, inputs, kDenseChunk, kDenseChunk, panel);
            };
            sweep_rows(matrix, rows, first, tiles, input == 0, finishes, upcoming, output, totals, multiply);
        }
    }
}

inline void multiply_dense(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* scratch) {
    const float* inputs = reinterpret_cast<const float*>(x.data);
    with_constant<int(Storage::f32), int(Storage::bf16)>(int(matrix.storage), [&](auto storage) {
        constexpr Storage kStorage = Storage(storage.value);
        if (x.rows > kStreamRows) return panel_dense<kStorage>(matrix, inputs, x.rows, first, last, output, scratch);
        with_constant<kStreamRows>(
            x.rows, [&](auto rows) { stream_dense<kStorage, rows>(matrix, inputs, first, last, output); });
    });
}

inline void look_up_dense(const Matrix& matrix, int index, float factor, float* output) {
    const size_t item_bytes = matrix.storage == Storage::f32 ? 4 : 2;
    const uint8_t* item = matrix.data + size_t(index) * matrix.inputs * item_bytes;
    for (int i = 0; i < matrix.inputs; ++i, item += item_bytes) {
        uint16_t halves[kLanes] = {load<uint16_t>(item)};
        float value = matrix.storage == Storage::f32   ? load<float>(item)
                      : matrix.storage == Storage::f16 ? load_f16(halves)[0]
                                                       : std::bit_cast<float>(uint32_t(halves[0]) << 16);
        output[i] = value * factor;
    }
}

}  // namespace taut
