// y = x * W^T for a row-major BF16, fp16 or fp32 matrix, read where the checkpoint is mapped.
// Speed:  weights are transposed in registers, so a lane is an output, as in the packed formats. A few rows
//         use them at once; more rows share a panel of floats in L1. All arithmetic is fp32.
// Order:  both loops add the inputs in rising order, so an output does not depend on the other rows.
// Twin:   taut.formats.dense.DenseMatrix.decode.
#include <bit>

#include "linear_fp32/kernels/operands.h"

namespace taut {
namespace {

enum class Item { bf16, f16, f32 };

template <Item kItem>
struct DenseReader {
    static constexpr int kItemBytes = kItem == Item::f32 ? 4 : 2;
    // BF16 is transposed in pairs, before it is widened.
    static constexpr int kStep = kItem == Item::bf16 ? 2 * kLanes : kLanes;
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
            block[lane] = kItem == Item::f16 ? load_f16(from) : load<Floats>(from);
        }
        transpose(block);
        TAUT_UNROLL for (int k = 0; k < kLanes; ++k) {
            if constexpr (kItem == Item::bf16) {
                use(2 * k, Floats(Words(block[k]) << 16));
                use(2 * k + 1, Floats(Words(block[k]) & 0xffff0000));
            } else {
                use(k, block[k]);
            }
        }
    }
};

template <Item kItem, int kRows>
__attribute__((noinline)) void stream_dense(const Matrix& matrix, const float* x, int first, int last, Rows output) {
    const DenseReader<kItem> reader(matrix);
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

template <Item kItem>
void panel_dense(const Matrix& matrix, const float* x, int rows, int first, int last, Rows output, float* totals) {
    const DenseReader<kItem> reader(matrix);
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
            // This fetches one line more, since a row need not start on one.
            Upcoming upcoming(next, kPanelOutputs, reader.row_bytes, kDenseChunk * reader.kItemBytes + 64, rows);
            auto multiply = [&](int row, auto count, float* sums) {
                const float* inputs = x + size_t(input) * rows + row * kDenseChunk;
                for (int at = 0; at < count * kDenseChunk; at += 16) prefetch_to_l2(inputs + 16 * kDenseChunk + at);
                accumulate_panel<count>(sums, inputs, kDenseChunk, kDenseChunk, panel);
            };
            multiply_rows(matrix, rows, first, tiles, input == 0, finishes, upcoming, output, totals, multiply);
        }
    }
}

template <Item kItem>
void multiply_dense(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* scratch) {
    const float* inputs = reinterpret_cast<const float*>(x.data);
    if (x.rows > kStreamRows) return panel_dense<kItem>(matrix, inputs, x.rows, first, last, output, scratch);
    with_constant<kStreamRows>(x.rows,
                               [&](auto rows) { stream_dense<kItem, rows>(matrix, inputs, first, last, output); });
}

template <Item kItem>
void look_up_dense(const Matrix& matrix, const Transform&, int index, float factor, float* output, float*) {
    const uint8_t* item = DenseReader<kItem>(matrix).at(index, 0);
    for (int i = 0; i < matrix.inputs; ++i, item += DenseReader<kItem>::kItemBytes) {
        uint16_t halves[kLanes] = {load<uint16_t>(item)};
        float value = kItem == Item::f32   ? load<float>(item)
                      : kItem == Item::f16 ? load_f16(halves)[0]
                                           : std::bit_cast<float>(uint32_t(halves[0]) << 16);
        output[i] = value * factor;
    }
}

template <Item kItem>
void read_dense(const Record& record, CheckedMatrix& checked) {
    Matrix& matrix = checked.matrix;
    matrix.data = record.array<uint8_t>("values", DenseReader<kItem>(matrix).row_bytes * matrix.outputs);
    use_float_operands(checked);
    checked.multiply = multiply_dense<kItem>, checked.look_up = look_up_dense<kItem>;
}

const Storage bf16("bfloat16", read_dense<Item::bf16>), f16("float16", read_dense<Item::f16>),
    f32("float32", read_dense<Item::f32>);

}  // namespace
}  // namespace taut
