// This is the decode loop of grouped.h for groups of 16 and 32, whose scales take as long to decode as their codes.
// Speed:  the scales of 256 inputs are decoded together, in a loop that knows their kind. The offsets are multiplied
//         there too, since a second pass would leave the memory idle.
// Order:  that of grouped.h and group_offsets.h, so the outputs are the same to the bit.
#pragma once

#include "linear_int8/kernels/grouped.h"

namespace taut {

// A small reader is a byte reader with a `zero` that is not constant, and a kRun as in ByteRange.
// This one is for levels that count up in ones, which need no table.
template <int kBits, int kGroups>
struct CountingReader : FixedLength<kBits> {
    static constexpr bool kFullRange = false;
    static constexpr int kUnitGroups = kGroups, kRun = longest_run((1 << kBits) - 1);
    int zero;

    explicit CountingReader(const Matrix& matrix) : zero(kBits <= 4 ? -int8_t(matrix.levels[0]) : 1 << (kBits - 1)) {}

    static bool reads(const Matrix& matrix) {
        for (int code = 1; kBits <= 4 && code < 1 << kBits; ++code)
            if (int8_t(matrix.levels[code]) != int8_t(matrix.levels[0]) + code) return false;
        return true;
    }

    TAUT_INLINE void read(const uint8_t* unit, auto&, int ahead, auto use) const {
        this->fetch(unit + ahead);
        TAUT_UNROLL for (int quad = 0; quad < kUnitQuads; ++quad) {
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v)
                use(quad, v, read_codes<kBits>(unit + v * kVectorBytes, quad));
        }
    }
};

template <class Reader, int kLongestRun = 1>
struct AsSmallReader : Reader {
    static constexpr int kRun = kLongestRun, zero = Reader::kZero;
    using Reader::Reader;
};

// Only the loop over the codes knows the reader, so that the longer code for the scales is compiled just a few times.
template <int kParts, int kRows>
class SmallGroupStreams {
   public:
    SmallGroupStreams(const Matrix& matrix, const Operand& x)
        : matrix_(matrix), x_(x), scales_(matrix), offsets_(matrix), groups_(GroupedShape(matrix).groups) {}

    template <class Reader>
    void run(int first, int last, Rows output) {
        run(&SmallGroupStreams::multiply_span<Reader>, first, last, output);
    }

   private:
    using MultiplySpan = void (SmallGroupStreams::*)(size_t, size_t, int, int, int, int);

    // Stream s walks `rounds` neighbouring tiles, so reading ahead runs on into its next tile.
    __attribute__((noinline)) void run(MultiplySpan multiply, int first, int last, Rows output) {
        // A stream reads up to five arrays here, and Zen 3 loses a sixth with four streams.
        const int most_streams = os::cpu_is_amd() ? 2 : kMostStreams, ahead = os::cpu_is_amd() ? 1024 : 512;
        const int rounds = ceil_div(last - first, most_streams);
        for (int tile = first; tile < first + rounds; ++tile) {
            const int count = ceil_div(last - tile, rounds);
            for (int s = 0; s < count; ++s) streams_[s].sums = {};
            for (int group = 0; group < groups_; group += kSpan) {
                const int span = std::min(kSpan, groups_ - group);
                decode_span(size_t(tile) * groups_ + group, size_t(rounds) * groups_, count, group, span);
                (this->*multiply)(size_t(tile) * groups_ + group, size_t(rounds) * groups_, count, group, span, ahead);
            }
            for (int s = 0; s < count; ++s) write(streams_[s].sums, (tile + s * rounds) * kTileOutputs, output);
        }
    }

    static constexpr int kMostStreams = 8;
    static constexpr int kGroup = kUnitInputs / kParts, kQuads = kGroup / 4;
    static constexpr int kSpan = kMaxGroup / kGroup;  // Stepped scales share their coarse one for this many groups.

    struct Sums {
        Floats totals[kRows][kTileVectors], offsets[kRows][kTileVectors];
    };
    struct Stream {
        Floats scales[kSpan][kTileVectors];
        Sums sums;
    };

    // GCC would copy an array in pieces too narrow to be forwarded to the loads that follow.
    static TAUT_INLINE void copy(const Floats (&from)[kRows][kTileVectors], Floats (&to)[kRows][kTileVectors]) {
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kTileVectors; ++v) to[r][v] = from[r][v];
        }
    }

    // `place` counts groups through the matrix, and `stride` is its distance from one stream to the next.
    TAUT_INLINE void decode_span(size_t place, size_t stride, int count, int group, int span) {
        const GroupScales scales = scales_;  // The stores below could alias the originals.
        const GroupOffsets offsets = offsets_;
        float input_sums[kSpan][kRows];
        const bool shifted = has_offsets(matrix_);
        for (int g = 0; shifted && g < span; ++g)
            for (int r = 0; r < kRows; ++r) input_sums[g][r] = input_sum(x_, (group + g) * kRows + r);
        for (int s = 0; s < count; ++s, place += stride) {
            Stream& stream = streams_[s];
            scales.each_of_span(place * kTileOutputs, span,
                                [&](int g, int v, Floats scale) { stream.scales[g][v] = scale; });
            if (!shifted) continue;
            Floats taken[kRows][kTileVectors];
            copy(stream.sums.offsets, taken);
            offsets.each_of_span(place * kTileOutputs, span, stream.scales, [&](int g, int v, Floats offset) {
                TAUT_UNROLL for (int r = 0; r < kRows; ++r) taken[r][v] =
                    fma(offset, splat(input_sums[g][r]), taken[r][v]);
            });
            copy(taken, stream.sums.offsets);
        }
    }

    template <class Reader>
    void multiply_span(size_t place, size_t stride, int count, int group, int span, int ahead) {
        constexpr int kRun = std::min<int>(std::bit_floor(unsigned(Reader::kRun)), kQuads);
        const Reader reader(matrix_);
        const uint8_t* codes = matrix_.data + place / kParts * Reader::kUnitBytes;
        const size_t stream_bytes = stride / kParts * Reader::kUnitBytes;
        for (int g = 0; g < span; g += kParts, codes += Reader::kUnitBytes) {
            const size_t entry = size_t(group + g) * kRows;
            const uint8_t* inputs = x_.data + entry * kGroup;
            const float* input_scales = x_.scales + entry;
            int32_t shifts[kParts * kRows];
            TAUT_UNROLL for (int i = 0; i < kParts * kRows; ++i) shifts[i] =
                -uint32_t(reader.zero) * x_.sums[entry + i];
            for (int s = 0; s < count; ++s) {
                // Otherwise GCC keeps every input of this loop on the stack.
                asm volatile("" : "+r"(inputs), "+r"(input_scales), "+m"(shifts));
                Stream& stream = streams_[s];
                Ints sums[kRows][kTileVectors];
                [[maybe_unused]] Words pairs[kRows][kTileVectors];
                typename Reader::Place none;
                reader.read(codes + s * stream_bytes, none, ahead,
                            [&](int quad, int v, Words weights) __attribute__((always_inline)) {
                                const int part = quad / kQuads, within = quad % kQuads;
                                TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                                    const int row = part * kRows + r;
                                    if (!within) sums[r][v] = shifts[row] + Ints{};
                                    add_quad<Reader, kRun>(sums[r][v], pairs[r][v], within, weights,
                                                           splat_quad(inputs + row * kGroup + 4 * within));
                                    if (within < kQuads - 1) continue;
                                    Floats& total = stream.sums.totals[r][v];
                                    total = fma(to_floats(sums[r][v]), stream.scales[g + part][v] * input_scales[row],
                                                total);
                                }
                            });
            }
        }
    }

    template <class Reader, int kRun>
    static TAUT_INLINE void add_quad(Ints& sums, [[maybe_unused]] Words& pairs, [[maybe_unused]] int quad,
                                     Words weights, Words inputs) {
#ifdef TAUT_HAS_PAIR_SUMS
        if constexpr (kRun > 1) {
            if (add_to_run<kRun>(pairs, quad, weights, inputs)) pin(sums += join_pairs(pairs));
            return;
        }
#endif
        sums = dot<Reader::kFullRange>(sums, weights, inputs);
    }

    void write(const Sums& sums, int first_output, Rows output) const {
        for (int r = 0; r < kRows; ++r)
            for (int v = 0; v < kTileVectors; ++v) {
                finish(matrix_, sums.totals[r][v], first_output + v * kLanes, output[r]);
                if (has_offsets(matrix_))
                    take_from_output(matrix_, sums.offsets[r][v], first_output + v * kLanes, output[r]);
            }
    }

    const Matrix matrix_;
    const Operand x_;
    const GroupScales scales_;
    const GroupOffsets offsets_;
    const int groups_;
    Stream streams_[kMostStreams];
};

template <class Reader, class SmallReader>
void multiply_small_groups(const Matrix& matrix, const Operand& x, int first, int last, Rows output, float* scratch) {
    if (x.rows <= kStreamRows)
        return with_constant<kStreamRows>(x.rows, [&](auto rows) {
            SmallGroupStreams<SmallReader::kUnitGroups, rows>(matrix, x).template run<SmallReader>(first, last, output);
        });
    multiply_panels<Reader>(matrix, x, first, last, output, scratch);
    if (has_offsets(matrix)) subtract_offsets(matrix, x, first, last, output, scratch);
}

}  // namespace taut
