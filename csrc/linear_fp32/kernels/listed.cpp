// y = x * W^T for a few listed weights in each row.
// Speed:  the operand is [input][row], so the lanes are rows of the batch and a weight costs one load.
// Twin:   taut.formats.masked.ListedMatrix.decode.
#include "linear_fp32/kernels/operands.h"

namespace taut {
namespace {

void prepare_listed(const Matrix& matrix, const Transform&, const float* input, const Operand& operand, int row,
                    float*) {
    float* column = reinterpret_cast<float*>(operand.data) + row;
    for (int i = 0; i < matrix.inputs; ++i, column += operand.rows) *column = input[i];
}

// Lanes beyond the last row read the next input, or the line that pads the operand, and are dropped.
void multiply_listed(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float*) {
    const size_t rows = x.rows, entries = matrix.ends[matrix.outputs - 1];
    for (int at = first * kTileOutputs; at < std::min(last * kTileOutputs, matrix.outputs); ++at) {
        const size_t begin = at ? matrix.ends[at - 1] : 0, end = matrix.ends[at];
        for (size_t row = 0; row < rows; row += kLanes) {
            const float* inputs = reinterpret_cast<const float*>(x.data) + row;
            Floats sums[4] = {};
            for (size_t entry = begin; entry < end; entry += kLanes) {
                const uint16_t* columns = matrix.columns + entry;
                const uint8_t* halves = matrix.data + 2 * entry;
                uint16_t edge[2][kLanes];
                if (entry + kLanes > entries) [[unlikely]] {
                    std::memset(edge, 0, sizeof edge);
                    std::memcpy(edge[0], columns, 2 * (end - entry)), std::memcpy(edge[1], halves, 2 * (end - entry));
                    columns = edge[0], halves = reinterpret_cast<uint8_t*>(edge[1]);
                }
                float values[kLanes];
                store(values,
                      lane_numbers() < int(std::min<size_t>(end - entry, kLanes)) ? load_f16(halves) : Floats{});
                spill(values);
                TAUT_UNROLL for (int i = 0; i < kLanes; ++i) {
                    sums[i % 4] = fma(splat(values[i]), load<Floats>(inputs + columns[i] * rows), sums[i % 4]);
                }
            }
            float totals[kLanes];
            store(totals,
                  ((sums[0] + sums[1]) + (sums[2] + sums[3])) * matrix.scale + (matrix.bias ? matrix.bias[at] : 0));
            for (size_t lane = 0; lane < std::min<size_t>(kLanes, rows - row); ++lane)
                output[row + lane][at] = totals[lane];
        }
    }
}

void read_listed(const Record& record, CheckedMatrix& checked) {
    Matrix& matrix = checked.matrix;
    matrix.ends = record.array<uint32_t>("ends", matrix.outputs);
    const size_t entries = matrix.ends[matrix.outputs - 1];
    matrix.columns = record.array<uint16_t>("columns", entries);
    matrix.data = record.array<uint8_t>("values", 2 * entries);
    require(
        std::is_sorted(matrix.ends, matrix.ends + matrix.outputs) &&
            std::all_of(matrix.columns, matrix.columns + entries, [&](int column) { return column < matrix.inputs; }),
        "an outlier lies outside its matrix");
    checked.prepare = prepare_listed, checked.multiply = multiply_listed, checked.is_list = true;
    checked.operand_row_bytes = round_up(matrix.inputs, kDenseChunk) * sizeof(float) + 64;
}

const Storage listed("listed", read_listed);

}  // namespace
}  // namespace taut
