// Computes scores and sums over packed pages, as byte dot products on the packed codes.
// A page's steps are folded into the query, which is then rounded to 8 bits; so are the page's softmax weights. Both
// roundings multiply only a code's distance from the middle. The offsets' share is added in floats.
// Speed:  bound by memory for one query, so each load also fetches the same line of the next page.
// Twin:   taut.lm.state.reference_attention.
#pragma once

#include "attention/kernels/packing.h"

namespace taut {

constexpr int kMostBytes = 2 * kMaxHeadSize;
using RoundedRow = int8_t[kMostBytes];

// With these, sum(number * (code - middle)) = scale * dot + base.
struct Rounded {
    float scale, base;
};

// Only some instruction sets multiply a whole unsigned byte.
template <int kBits>
constexpr int kCodeShift = kBits == 8 ? 128 - kFullRangeZero : 0;

template <int kBits>
TAUT_INLINE Rounded round_row(const float* numbers, int count, int8_t* to) {
    const float largest = std::max(std::bit_cast<float>(largest_bits(numbers, count)), 0x1p-100f);
    const float inverse = 127 / largest, scale = largest * (1.0f / 127);
    Ints sum{};
    for (int at = 0; at < count; at += kLanes) {
        const Ints codes = round_to_ints(load<Floats>(numbers + at) * inverse);
        store_i8(to + at, codes);
        sum += codes;
    }
    return {scale, scale * (kCodeShift<kBits> - middle_code(kBits)) * float(sum_lanes(sum)[0])};
}

// Calls finish(row, lane, sums) with sum(number * (code - middle)) for each vector of lanes.
template <int kBits, int kRows, class Finish>
TAUT_INLINE void dot_codes(const uint8_t* codes, int lanes, int depth, const RoundedRow* left, const Rounded* rounded,
                           ptrdiff_t ahead, Finish finish) {
    constexpr int kPlanes = 8 / kBits;
    constexpr uint32_t kMask = ((1u << kBits) - 1) * 0x01010101u;
    auto block = [&](int first, auto count) {
        constexpr int kCount = count;
        Ints sums[kRows][kCount] = {};
        const uint8_t* line = codes + 4 * first;
        for (int k = 0; k < depth; k += 4 * kPlanes, line += 4 * lanes) {
            TAUT_UNROLL for (int v = 0; v < kCount; ++v) {
                if (v * kLanes % 16 == 0) fetch_ahead<true>(line + v * sizeof(Words), ahead);
            }
            TAUT_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
                Words column[kCount];
                TAUT_UNROLL for (int v = 0; v < kCount; ++v) {
                    const Words word = load<Words>(line + v * sizeof(Words));
                    column[v] = kCodeShift<kBits> ? word ^ 0x80808080u : word >> plane * kBits & kMask;
                }
                TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
                    const Words quad = Words{} + load<uint32_t>(left[r] + k + 4 * plane);
                    TAUT_UNROLL for (int v = 0; v < kCount; ++v) sums[r][v] =
                        dot<kBits == 8>(sums[r][v], column[v], quad);
                }
            }
        }
        TAUT_UNROLL for (int r = 0; r < kRows; ++r) {
            TAUT_UNROLL for (int v = 0; v < kCount; ++v) finish(
                r, first + v * kLanes, fma(to_floats(sums[r][v]), splat(rounded[r].scale), splat(rounded[r].base)));
        }
    };
    int first = 0;
    for (; first + kBlockFloats <= lanes; first += kBlockFloats)
        block(first, std::integral_constant<int, kBlockVectors>{});
    if constexpr (kBlockFloats > 16)
        for (; first < lanes; first += kLanes) block(first, std::integral_constant<int, 1>{});
}

template <int kBits, int kRows>
__attribute__((noinline)) void score_packed(const PackedPage& page, int padded, const float* queries, size_t stride,
                                            PageWeights* found, ptrdiff_t ahead) {
    alignas(64) RoundedRow bytes[kRows];
    Rounded rounded[kRows];
    for (int r = 0; r < kRows; ++r) {
        alignas(64) float stepped[kMaxHeadSize];
        Floats constant{};
        for (int at = 0; at < padded; at += kLanes) {
            const Words range = load<Words>(page.key_ranges + 4 * at);
            const Floats query = load<Floats>(queries + r * stride + at);
            fetch_ahead<true>(page.key_ranges + 4 * at, ahead);
            store(stepped + at, query * low_half(range));
            constant = fma(query, high_half(range), constant);
        }
        rounded[r] = round_row<kBits>(stepped, padded, bytes[r]);
        rounded[r].base += sum_lanes(constant)[0];
    }
    dot_codes<kBits, kRows>(page.key_codes, kPageSlots, padded, bytes, rounded, ahead,
                            [=](int r, int slot, Floats scores) { store(found[r] + slot, scores); });
}

// QJL's estimate is sqrt(pi / 2) |k| / m <S q, sign(S k)>, for the outlier channels and for the others. Each query is
// followed by its whole sketch.
template <int kRows>
__attribute__((noinline)) void score_sketched(const Attention& job, const PackedPage& page, const float* queries,
                                              size_t stride, PageWeights* found, ptrdiff_t ahead) {
    const int bits = job.shape.sketch_bits(), outlier_bits = job.shape.outlier_bits(), count = job.shape.outliers();
    alignas(64) RoundedRow bytes[2][kRows];
    Rounded rounded[2][kRows];
    int channels[kMaxOutliers];
    for (int i = 0; i < count; ++i)
        channels[i] = std::min<int>(load<uint16_t>(page.outlier_channels + 2 * i), job.head_size - 1);
    for (const uint8_t* line = page.outlier_channels; line < page.signs; line += 64) fetch_ahead<true>(line, ahead);
    for (int r = 0; r < kRows; ++r) {
        const float* query = queries + r * stride;
        alignas(64) float usual[kMostBytes], large[kMostBytes];
        for (int at = 0; at < bits; at += kLanes) {
            Floats sum{};
            for (int i = 0; i < count; ++i)
                sum = fma(splat(query[channels[i]]), load<Floats>(job.sketch + channels[i] * bits + at), sum);
            store(large + at, sum);
            store(usual + at, load<Floats>(query + SparseIndex::padded(job.head_size) + at) - sum);
        }
        rounded[0][r] = round_row<1>(usual, bits, bytes[0][r]);
        rounded[1][r] = round_row<1>(large, outlier_bits, bytes[1][r]);
    }
    for (int part = 0; part < 2; ++part) {
        const int depth = part ? outlier_bits : bits;
        const float factor = 2 * 1.25331414f / depth;  // A sign is twice a code's distance from the middle.
        dot_codes<1, kRows>(part ? page.outlier_signs : page.signs, kPageSlots, depth, bytes[part], rounded[part],
                            ahead, [=](int r, int slot, Floats sums) {
                                const Words norms = load<Words>(page.norms + 4 * slot);
                                const Floats share = sums * factor * (part ? low_half(norms) : high_half(norms));
                                store(found[r] + slot, part ? load<Floats>(found[r] + slot) + share : share);
                            });
    }
}

// Computes mix = mix * decay + the page's weighted values.
template <int kBits, int kRows>
__attribute__((noinline)) void mix_packed(const PackedPage& page, int padded, const PageWeights* weights,
                                          const float* decays, float* mixes, size_t stride, ptrdiff_t ahead) {
    alignas(64) RoundedRow bytes[kRows];
    Rounded rounded[kRows];
    float totals[kRows];
    for (int r = 0; r < kRows; ++r) {
        Floats total{};
        for (int slot = 0; slot < kPageSlots; slot += kLanes) total += load<Floats>(weights[r] + slot);
        totals[r] = sum_lanes(total)[0];
        rounded[r] = round_row<kBits>(weights[r], kPageSlots, bytes[r]);
    }
    const uint8_t* ranges = page.value_ranges;
    for (int at = 0; at < padded; at += 16) fetch_ahead<true>(ranges + 4 * at, ahead);
    dot_codes<kBits, kRows>(page.value_codes, padded, kPageSlots, bytes, rounded, ahead,
                            [&](int r, int at, Floats sums) {
                                const Words range = load<Words>(ranges + 4 * at);
                                float* mix = mixes + r * stride + at;
                                const Floats added = fma(sums, low_half(range), high_half(range) * totals[r]);
                                store(mix, fma(load<Floats>(mix), splat(decays[r]), added));
                            });
}

}  // namespace taut
