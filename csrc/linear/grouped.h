// y = x * W^T for grouped codes of 2 to 8 bits and int8 inputs.
// Bytes:  a unit is 16 outputs x 32 inputs in `bits` lines of 64 bytes; docs/formats.md has the bit order.
// Speed:  a few rows are bound by memory, so codes go straight to registers from several streams at once,
//         which keeps more reads in flight than one stream does. More rows share a panel decoded into L1.
// Order:  a group's integer sum is exact and groups are added in rising order in both loops, so an output
//         does not depend on the other rows or on how the tiles were shared out.
// Twin:   taut.formats.grouped.GroupedMatrix.decode.
#pragma once

#include "linear/blocks.h"
#include "linear/transform.h"

namespace taut {

constexpr int kUnitQuads = kUnitInputs / 4;

// Turns codes into the bytes that `dot` takes: level + kZero.
template <int kBits>
struct Decoder {
    static constexpr bool kFullRange = kBits == 8;
    static constexpr int kZero = kFullRange ? kFullRangeZero : kBits <= 4 ? 64 : 1 << (kBits - 1);
    static constexpr int kUnitBytes = 64 * kBits;
    Words table;

    explicit Decoder(const Matrix& matrix) {
        uint8_t shifted[16];
        for (int code = 0; code < 16; ++code) shifted[code] = uint8_t(matrix.levels[code] + kZero);
        table = load_table(shifted);
    }

    // The kWidth-bit plane's share of a code, moved to its place above the wider planes.
    template <int kWidth>
    static TAUT_INLINE Words plane(const uint8_t* unit, int quad) {
        if constexpr (!(kBits & kWidth)) return Words{};
        constexpr int kBelow = kBits & ~(2 * kWidth - 1), kPerByte = 8 / kWidth;
        constexpr uint32_t kMask = (((1u << kWidth) - 1) << kBelow) * 0x01010101u;
        Words bytes = load<Words>(unit + 64 * (kBelow + quad / kPerByte));
        int shift = quad % kPerByte * kWidth - kBelow;
        return (shift >= 0 ? bytes >> shift : bytes << -shift) & kMask;
    }

    // Inputs 4 * quad .. 4 * quad + 3 of the kLanes outputs that `unit` points at.
    TAUT_INLINE Words operator()(const uint8_t* unit, int quad) const {
        if constexpr (kFullRange) return load<Words>(unit + 64 * quad) ^ (kZero ? 0u : 0x80808080u);
        Words codes = plane<4>(unit, quad) | plane<2>(unit, quad) | plane<1>(unit, quad);
        return kBits <= 4 ? look_up_bytes(table, codes) : codes;
    }
};

struct GroupedShape {
    int units, groups, group_units;
    explicit GroupedShape(const Matrix& matrix)
        : units(ceil_div(matrix.inputs, kUnitInputs)),
          groups(ceil_div(matrix.inputs, matrix.group)),
          group_units(matrix.group / kUnitInputs) {}
    int units_in(int group) const { return std::min(group_units, units - group * group_units); }
};

TAUT_INLINE Words splat_quad(const uint8_t* inputs) { return load<uint32_t>(inputs) + Words{}; }
TAUT_INLINE Ints initial_sum(int zero, int32_t input_sum) { return int32_t(-uint32_t(zero) * input_sum) + Ints{}; }

template <int kBits, int kRows>
__attribute__((noinline)) void stream_grouped(const Matrix& matrix, const Operand& x, int first, int last,
                                              Rows output) {
    using Decode = Decoder<kBits>;
    constexpr int kStreams = std::clamp(kStreamSums / (kRows * kTileVectors), 1, 8);
    constexpr int kAhead = 4096 / kStreams;
    const Decode decode(matrix);
    const GroupedShape shape(matrix);
    const size_t tile_bytes = size_t(shape.units) * Decode::kUnitBytes, tile_scales = shape.groups * kTileOutputs;
    const int group_size = matrix.group;

    // Stream s walks `rounds` neighbouring tiles, so reading ahead runs on into its next tile.
    const int rounds = ceil_div(last - first, kStreams);
    const size_t stream_bytes = rounds * tile_bytes;
    for (int tile = first; tile < first + rounds; ++tile) {
        const int streams = ceil_div(last - tile, rounds);
        const uint8_t* codes = matrix.data + tile * tile_bytes;
        const uint16_t* scales = matrix.group_scales + tile * tile_scales;
        Floats totals[kStreams][kRows][kTileVectors] = {};

        for (int group = 0; group < shape.groups; ++group, scales += kTileOutputs) {
            Ints sums[kStreams][kRows][kTileVectors];
            TAUT_UNROLL for (int s = 0; s < kStreams; ++s) {
                prefetch(scales + s * rounds * tile_scales + 2 * kTileOutputs);
                TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                    TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                        sums[s][r][v] = initial_sum(Decode::kZero, x.sums[group * kRows + r]);
                    }
                }
            }
            const uint8_t* inputs = x.data + size_t(group) * kRows * group_size;
            for (int left = shape.units_in(group); left > 0; --left) {
                TAUT_UNROLL for (int s = 0; s < kStreams; ++s) {
                    if (s >= streams) continue;
                    const uint8_t* unit = codes + s * stream_bytes;
                    TAUT_UNROLL for (int line = 0; line < kBits; ++line) prefetch(unit + kAhead + 64 * line);
                    TAUT_UNROLL for (int quad = 0; quad < kUnitQuads; ++quad) {
                        TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                            Words weights = decode(unit + v * sizeof(Words), quad);
                            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                                Words quad_inputs = splat_quad(inputs + r * group_size + 4 * quad);
                                sums[s][r][v] = dot<Decode::kFullRange>(sums[s][r][v], weights, quad_inputs);
                            }
                        }
                    }
                }
                codes += Decode::kUnitBytes, inputs += kUnitInputs;
            }
            TAUT_UNROLL for (int s = 0; s < kStreams; ++s) {
                if (s >= streams) continue;
                TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) {
                    Floats scale = load_f16(scales + s * rounds * tile_scales + v * kLanes);
                    TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                        Floats both = scale * x.scales[group * kRows + r];
                        totals[s][r][v] = fma(to_floats(sums[s][r][v]), both, totals[s][r][v]);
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

// A few groups of kPanelOutputs outputs, decoded. From here on the product knows no format.
struct BytePanel {
    Words weights[kMaxGroup / 4][kPanelVectors];
    Floats scales[kMaxGroup / kUnitInputs][kPanelVectors];
    int first_group, quads, group_size, zero;
};

template <bool kFullRange, int kRows>
__attribute__((noinline)) void multiply_block(const BytePanel& panel, const Operand& x, int row, float* totals) {
    const size_t stride = panel.group_size;
    size_t slot = size_t(panel.first_group) * x.rows + row;
    for (int quad = 0, group = 0; quad < panel.quads; quad += stride / 4, ++group, slot += x.rows) {
        for (size_t at = 0; at < kRows * stride; at += 64) prefetch(x.data + (slot + kRows) * stride + at);
        for (int first = 0; first < kPanelVectors; first += kBlockVectors) {
            Ints sums[kRows][kBlockVectors];
            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) sums[r][v] =
                    initial_sum(panel.zero, x.sums[slot + r]);
            }
            const uint8_t* inputs = x.data + slot * stride;
            const uint8_t* const end = inputs + std::min<size_t>(stride, 4 * (panel.quads - quad));
            const Words* weights = &panel.weights[quad][first];
            do {
                TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                    Words quad_inputs = splat_quad(inputs + r * stride);
                    TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                        sums[r][v] = dot<kFullRange>(sums[r][v], weights[v], quad_inputs);
                    }
                }
                inputs += 4, weights += kPanelVectors;
            } while (inputs != end);
            Floats scales[kBlockVectors];
            TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) scales[v] = panel.scales[group][first + v];
            const float* input_scales = x.scales + slot;
            TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                Floats input_scale = splat(input_scales[r]);
                TAUT_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
                    float* total = totals + r * kPanelOutputs + (first + v) * kLanes;
                    store(total, fma(to_floats(sums[r][v]), scales[v] * input_scale, load<Floats>(total)));
                }
            }
        }
    }
}

// Decodes `units` units of `tiles` tiles. A short panel repeats its last tile.
template <int kBits>
void decode_panel(const Matrix& matrix, int first_tile, int tiles, int first_unit, int units, BytePanel& panel) {
    using Decode = Decoder<kBits>;
    const Decode decode(matrix);
    const GroupedShape shape(matrix);
    panel.first_group = first_unit / shape.group_units, panel.quads = units * kUnitQuads;
    panel.group_size = matrix.group, panel.zero = Decode::kZero;
    const int groups = ceil_div(units, shape.group_units);
    for (int v = 0; v < kPanelVectors; ++v) {
        const size_t tile = first_tile + std::min(v / kTileVectors, tiles - 1), lane = v % kTileVectors * kLanes;
        const uint16_t* scales = matrix.group_scales + (tile * shape.groups + panel.first_group) * kTileOutputs + lane;
        for (int group = 0; group < groups; ++group, scales += kTileOutputs) {
            panel.scales[group][v] = load_f16(scales);
            prefetch_to_l2(scales + kPanelTiles * shape.groups * kTileOutputs);
        }
        const uint8_t* unit = matrix.data + (tile * shape.units + first_unit) * Decode::kUnitBytes + 4 * lane;
        for (int done = 0; done < units * kUnitQuads; done += kUnitQuads, unit += Decode::kUnitBytes) {
            Words decoded[kUnitQuads];
            TAUT_UNROLL for (int quad = 0; quad < kUnitQuads; ++quad) decoded[quad] = decode(unit, quad);
            TAUT_UNROLL for (int quad = 0; quad < kUnitQuads; ++quad) panel.weights[done + quad][v] = decoded[quad];
        }
    }
}

template <bool kFullRange>
void panel_grouped(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* totals) {
    const GroupedShape shape(matrix);
    const int span = kMaxGroup / matrix.group * shape.group_units;
    const size_t unit_bytes = 64 * matrix.bits, tile_bytes = shape.units * unit_bytes;
    BytePanel panel;
    for (; first < last; first += kPanelTiles) {
        const int tiles = std::min(kPanelTiles, last - first);
        for (int unit = 0; unit < shape.units; unit += span) {
            const int units = std::min(span, shape.units - unit);
            with_constant<8, 2>(matrix.bits,
                                [&](auto bits) { decode_panel<bits>(matrix, first, tiles, unit, units, panel); });
            const bool finishes = unit + units == shape.units;
            const size_t next = finishes ? kPanelTiles * tile_bytes : (unit + units) * unit_bytes;
            Upcoming upcoming(matrix.data + first * tile_bytes + next, kPanelTiles, tile_bytes, span * unit_bytes,
                              x.rows);
            sweep_rows(
                matrix, x.rows, first, tiles, unit == 0, finishes, upcoming, output, totals,
                [&](int row, auto count, float* sums) { multiply_block<kFullRange, count>(panel, x, row, sums); });
        }
    }
}

inline void multiply_grouped(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* scratch) {
    if (x.rows > kStreamRows)
        return (matrix.bits == 8 ? panel_grouped<true> : panel_grouped<false>)(matrix, x, first, last, output, scratch);
    with_constant<8, 2>(matrix.bits, [&](auto bits) {
        with_constant<kStreamRows>(
            x.rows, [&](auto rows) { stream_grouped<decltype(bits)::value, rows>(matrix, x, first, last, output); });
    });
}

// One row of the matrix as it was before the input transform: an embedding.
inline void look_up_grouped(const Matrix& matrix, const Transform& transform, int index, float factor, float* output,
                            float* scratch) {
    const GroupedShape shape(matrix);
    const size_t tile = index / kTileOutputs;
    const int lane = index % kLanes, first_lane = index % kTileOutputs - lane;
    with_constant<8, 2>(matrix.bits, [&](auto bits) {
        using Decode = Decoder<bits>;
        const Decode decode(matrix);
        for (int unit = 0; unit < shape.units; ++unit) {
            size_t group = tile * shape.groups + unit / shape.group_units;
            float scale = load_f16(matrix.group_scales + group * kTileOutputs + first_lane)[lane] * matrix.scale;
            const uint8_t* codes = matrix.data + (tile * shape.units + unit) * Decode::kUnitBytes + 4 * first_lane;
            TAUT_UNROLL for (int quad = 0; quad < kUnitQuads; ++quad) {
                uint32_t bytes = decode(codes, quad)[lane];
                for (int i = 0; i < 4; ++i)
                    scratch[unit * kUnitInputs + 4 * quad + i] = int8_t((bytes >> 8 * i) - Decode::kZero) * scale;
            }
        }
    });
    const float* channel_scales = transform.channel_scales;
    if (channel_scales) hadamard(scratch, shape.units * kUnitInputs, transform.block);
    for (int i = 0; i < matrix.inputs; ++i) output[i] = scratch[i] * (channel_scales ? channel_scales[i] : 1) * factor;
}

}  // namespace taut
