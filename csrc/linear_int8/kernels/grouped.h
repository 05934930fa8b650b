// y = x * W^T for codes that stand for small integers, and int8 inputs. byte_readers.h says how they are decoded.
// Bytes:  a unit is 16 outputs x 32 inputs in lines of 64 bytes.
// Speed:  a few rows are bound by memory, so codes go straight to registers from several streams at once,
//         which keeps more reads in flight than one stream does. More rows share a panel decoded into L1.
// Order:  a group's integer sum is exact and groups are added in rising order in every loop, so an output
//         does not depend on the other rows or on how the tiles were shared out.
// Twin:   taut.formats.grouped.GroupedMatrix.decode.
#pragma once

#include "linear_int8/kernels/byte_panel.h"
#include "linear_int8/kernels/checks.h"
#include "linear_int8/kernels/group_offsets.h"
#ifdef TAUT_HAS_PAIR_SUMS
#include "linear_int8/kernels/pair_panel.h"
#endif
#ifdef TAUT_HAS_SQUARES
#include "linear_int8/kernels/squares.h"
#endif
#ifdef TAUT_HAS_AMX
#include "linear_int8/kernels/amx_panel.h"
#endif

namespace taut {

// A Zen 5 core reaches its bandwidth with two streams and loses a tenth with eight, the number that suited a Xeon.
// Zen 3 gains 4 to 9% from four.
inline int useful_streams() { return !os::cpu_is_amd() ? 8 : kLanes == 16 ? 2 : 4; }

// Holds the sums of one group of a tile in the decode loop.
template <class Reader, int kRows>
struct DotSums {
    Ints sums[kRows][kTileVectors];
    Words earlier;

    TAUT_INLINE void start(int zero, const int32_t* input_sums) {
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] = initial_sum(zero, input_sums[r]);
        }
    }

    // `inputs` points at a unit's first quad, and its rows lie `stride` bytes apart.
    TAUT_INLINE void add_quad(int quad, int v, Words weights, const uint8_t*& inputs, int stride) {
        // Otherwise GCC keeps every input for the tile's second vector, on the stack.
        if (kLanes == 8 && kRows > 1 && kJoinsQuads<Reader> && quad == 0) asm volatile("" : "+r"(inputs));
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            const uint8_t* own = inputs + r * stride + 4 * quad;
            if constexpr (!kJoinsQuads<Reader>)
                sums[r][v] = dot<Reader::kFullRange>(sums[r][v], weights, splat_quad(own));
            else if (quad % 2)
                sums[r][v] = dot_of_two(sums[r][v], earlier, splat_quad(own - 4), weights, splat_quad(own));
        }
        earlier = weights;
    }

    TAUT_INLINE Ints of(int row, int v) const { return sums[row][v]; }
};

#ifdef TAUT_HAS_SQUARES
template <class Reader, int kRows>
using StreamSums = std::conditional_t<(kRows > 1), StreamSquares<Reader, kRows>, DotSums<Reader, kRows>>;
#else
template <class Reader, int kRows>
using StreamSums = DotSums<Reader, kRows>;
#endif

// This is the decode loop, for up to four rows.
template <class Reader, int kRows>
__attribute__((noinline)) void stream_grouped(const Matrix& matrix, const Operand& x, int first, int last,
                                              Rows output) {
    constexpr int kStreams = std::clamp(kStreamSums / (kRows * kTileVectors), 1, Reader::kMostStreams);
    const int most_streams = std::min(kStreams, useful_streams());
    const Reader reader(matrix);
    const GroupedShape shape(matrix);
    const GroupScales scales(matrix);
    const size_t tile_bytes = size_t(shape.units) * Reader::kUnitBytes, tile_scales = shape.groups * kTileOutputs;
    const int group_size = matrix.group;

    // Stream s walks `rounds` neighbouring tiles, so reading ahead runs on into its next tile.
    const int rounds = ceil_div(last - first, most_streams);
    const size_t stream_bytes = rounds * tile_bytes;
    const int started = ceil_div(last - first, rounds), ahead = 4096 / started & -64;
    for (int at = 0; at < ahead; at += 64)
        for (int s = 0; s < started; ++s) prefetch(matrix.data + first * tile_bytes + s * stream_bytes + at);
    for (int tile = first; tile < first + rounds; ++tile) {
        const int streams = ceil_div(last - tile, rounds);
        const uint8_t* codes = matrix.data + tile * tile_bytes;
        size_t scale_at = tile * tile_scales;
        typename Reader::Place places[kStreams];
        TAUT_UNROLL for (int s = 0; s < kStreams; ++s) places[s] = reader.start(s < streams ? tile + s * rounds : tile);
        Floats totals[kStreams][kRows][kTileVectors] = {};

        for (int group = 0; group < shape.groups; ++group, scale_at += kTileOutputs) {
            StreamSums<Reader, kRows> sums[kStreams];
            TAUT_UNROLL for (int s = 0; s < kStreams; ++s) {
                if (s < streams) prefetch(scales.address(scale_at + s * rounds * tile_scales) + 64);
                sums[s].start(Reader::kZero, x.sums + group * kRows);
            }
            const uint8_t* inputs = x.data + size_t(group) * kRows * group_size;
            for (int left = shape.units_in(group); left > 0; --left) {
                TAUT_UNROLL for (int s = 0; s < kStreams; ++s) {
                    // GCC builds the reader's constants outside the loop only if it sees that one stream always runs.
                    if (s > 0 && s >= streams) continue;
                    auto add = [&](int quad, int v, Words weights) __attribute__((always_inline)) {
                        sums[s].add_quad(quad, v, weights, inputs, group_size);
                    };
                    reader.read(codes + s * stream_bytes, places[s], ahead, add);
                }
                codes += Reader::kUnitBytes, inputs += kUnitInputs;
            }
            TAUT_UNROLL for (int s = 0; s < kStreams; ++s) {
                if (s >= streams) continue;
                TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                    Floats scale = scales(scale_at + s * rounds * tile_scales + v * kLanes);
                    TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                        Floats both = scale * x.scales[group * kRows + r];
                        totals[s][r][v] = fma(to_floats(sums[s].of(r, v)), both, totals[s][r][v]);
                    }
                }
            }
        }
        for (int s = 0; s < streams; ++s)
            for (int r = 0; r < kRows; ++r)
                for (int v = 0; v < kTileVectors; ++v)
                    finish(matrix, totals[s][r][v], (tile + s * rounds) * kTileOutputs + v * kLanes, output[r]);
    }
}

template <class Reader>
void multiply_panels(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* scratch) {
#ifdef TAUT_HAS_AMX
    if (Reader::kUnitGroups == 1 && x.rows >= AmxProduct::kLeastRows)
        return AmxProduct(matrix, x, output, scratch).run<Reader>(first, last);
#endif
    Reader reader(matrix);
#ifdef TAUT_HAS_SQUARES
    panel_grouped<Decoded::squares>(reader, Reader::kZero, multiply_byte_panel<SquareBlock>, matrix, x, first, last,
                                    output, scratch);
#else
    PanelProduct* product = multiply_byte_panel<DotBlock<Reader::kFullRange, kJoinsQuads<Reader>>>;
    int zero = Reader::kZero;
#ifdef TAUT_HAS_PAIR_SUMS
    if constexpr (requires { reader.count_from_lowest(); }) {
        const ByteRange range = reader.count_from_lowest();
        zero = range.zero;
        if (PanelProduct* faster = pair_product(matrix.group, range)) product = faster;
    }
#endif
    panel_grouped<Decoded::bytes>(reader, zero, product, matrix, x, first, last, output, scratch);
#endif
}

template <class Reader>
void multiply_grouped(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* scratch) {
    if (x.rows <= Reader::kMostRows)
        with_constant<Reader::kMostRows>(
            x.rows, [&](auto rows) { stream_grouped<Reader, rows>(matrix, x, first, last, output); });
    else
        multiply_panels<Reader>(matrix, x, first, last, output, scratch);
    if (has_offsets(matrix)) subtract_offsets(matrix, x, first, last, output, scratch);
}

// Decodes one row of the matrix, and undoes the input transform.
template <class Reader>
void look_up_grouped(const Matrix& matrix, const Transform& transform, int index, float factor, float* output,
                     float* scratch) {
    const GroupedShape shape(matrix);
    const size_t tile = index / kTileOutputs;
    const int lane = index % kLanes, v = index % kTileOutputs / kLanes;
    const Reader reader(matrix);
    auto place = reader.start(tile);
    Words weights[kUnitQuads][kPanelVectors];
    for (int unit = 0; unit < shape.units; ++unit) {
        decode_tile(reader, matrix.data + (tile * shape.units + unit) * Reader::kUnitBytes, place, 1, weights[0]);
        for (int start = 0; start < kUnitInputs; start += kUnitInputs / Reader::kUnitGroups) {
            const size_t group = (unit * kUnitInputs + start) / matrix.group;
            const size_t at = (tile * shape.groups + group) * kTileOutputs + v * kLanes;
            const float scale = GroupScales(matrix)(at)[lane] * matrix.scale;
            const float offset = has_offsets(matrix) ? GroupOffsets(matrix)(at)[lane] * matrix.scale : 0;
            for (int k = start; k < start + kUnitInputs / Reader::kUnitGroups; ++k)
                scratch[unit * kUnitInputs + k] =
                    int8_t((weights[k / 4][v][lane] >> k % 4 * 8) - Reader::kZero) * scale - offset;
        }
    }
    const float* channel_scales = transform.channel_scales;
    if (channel_scales) hadamard(scratch, shape.units * kUnitInputs, transform.block);
    for (int i = 0; i < matrix.inputs; ++i) output[i] = scratch[i] * (channel_scales ? channel_scales[i] : 1) * factor;
}

// Reads the record's scales and input transform, and gives the matrix the kernels of this file.
template <class Reader>
void use_byte_reader(const Record& record, CheckedMatrix& checked) {
    read_integer_groups(record, checked, Reader::kUnitGroups);
    checked.multiply = multiply_grouped<Reader>, checked.look_up = look_up_grouped<Reader>;
}

}  // namespace taut
