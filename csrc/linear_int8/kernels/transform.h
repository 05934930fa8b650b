// Prepares the inputs of a product: it scales the channels, applies a block Hadamard transform, and rounds to int8.
// Twin: taut.formats.transform.Transform and taut.formats.grouped.round_inputs.
#pragma once

#include <bit>
#include <cmath>

#include "linear/contract.h"
#include "simd/quads.h"

namespace taut {

template <int kDistance = 1>
TAUT_INLINE Floats hadamard_lanes(Floats v) {
    Floats signs = (lane_numbers() & kDistance) == 0 ? splat(1) : splat(-1);
    v = fma(v, signs, swap_lanes<kDistance>(v));
    if constexpr (2 * kDistance < kLanes) return hadamard_lanes<2 * kDistance>(v);
    return v;
}

// Does the butterflies among kCount vectors that lie `stride` floats apart, each first passed through `before`.
template <int kCount, class Before>
TAUT_INLINE void hadamard_pass(float* data, int size, int stride, Before before) {
    for (float* span = data; span < data + size; span += kCount * stride)
        for (float* at = span; at < span + stride; at += kLanes) {
            Floats v[kCount];
            TAUT_UNROLL for (int i = 0; i < kCount; ++i) v[i] = before(load<Floats>(at + i * stride));
            TAUT_UNROLL for (int distance = 1; distance < kCount; distance *= 2) {
                TAUT_UNROLL for (int i = 0; i < kCount; ++i) {
                    if (i & distance) continue;
                    Floats a = v[i], b = v[i + distance];
                    v[i] = a + b, v[i + distance] = a - b;
                }
            }
            TAUT_UNROLL for (int i = 0; i < kCount; ++i) store(at + i * stride, v[i]);
        }
}

// Works in place and is orthonormal. `width` and `block` are multiples of 32; the tail takes smaller powers of two.
inline void hadamard(float* data, int width, int block) {
    for (int size; width > 0 && block > 1; data += size, width -= size) {
        size = std::min(block, int(std::bit_floor(unsigned(width))));
        float norm = 1 / std::sqrt(float(size));
        for (int stride = kLanes, stages; stride < size; stride <<= stages) {
            stages = std::min(3, std::countr_zero(unsigned(size / stride)));
            with_constant<3>(stages, [&](auto count) {
                if (stride == kLanes)
                    hadamard_pass<1 << count>(data, size, stride, [&](Floats v) { return hadamard_lanes(v * norm); });
                else
                    hadamard_pass<1 << count>(data, size, stride, [](Floats v) { return v; });
            });
        }
    }
}

inline void transform_row(const Transform& transform, const float* input, int size, float* output) {
    const int width = round_up(size, kUnitInputs);
    const float* channel_scales = transform.channel_scales;
    for (int at = 0; at < width; at += kLanes) {
        Floats v = load_some(input + at, size - at);
        store(output + at, channel_scales ? v * load_some(channel_scales + at, size - at) : v);
    }
    if (channel_scales) hadamard(output, width, transform.block);
}

// Returns the bits of a bound on the positive and on the negative part of any run of a unit. A run is the 8 inputs that
// one int16 of pair_sums meets in four quads. Twin: taut.formats.subblocks.run_peaks.
TAUT_INLINE int32_t run_peak_bits(const float* unit) {
    Quad peaks{};
    for (const float* half : {unit, unit + kUnitInputs / 2})
        for (float sign : {1.f, -1.f}) {
            auto part = [&](int quad) { return max(load<Quad>(half + 4 * quad) * sign, Quad{}); };
            const Quad sums = (part(0) + part(2)) + (part(1) + part(3));
            peaks = max(peaks, sums + Quad{sums[1], sums[0], sums[3], sums[2]});
        }
    return std::bit_cast<int32_t>(std::max(peaks[0], peaks[2]));
}

// Returns the bits of half the largest positive or negative part of the 4 inputs that one int16 of pair_sums meets in
// two quads, for the lanes of some consecutive vectors. Twin: taut.formats.trellis.pair_peaks.
TAUT_INLINE Ints pair_peak_bits(const float* values) {
    auto half_sums = [&](float sign) {
        auto part = [&](int at) { return max(load<Floats>(values + at) * sign, Floats{}); };
        const Floats sums = part(0) + (kLanes == 4 ? part(4) : swap_lanes<4 % kLanes>(part(0)));
        return Ints(sums + swap_lanes<1>(sums));
    };
    return max(half_sums(0.5f), half_sums(-0.5f));
}

// With a kRun of 2 or 4, a group's scale is large enough that an int16 can add the products of that many quads: with
// 7-bit weights for 2, and with 8-bit weights for 4, where a group is a unit.
template <int kRun>
void prepare_int8(const Matrix& matrix, const Transform& transform, const float* input, const Operand& operand, int row,
                  float* scratch) {
    const int width = round_up(matrix.inputs, kUnitInputs), group = matrix.group;
    transform_row(transform, input, matrix.inputs, scratch);
    for (int first = 0, entry = row; first < width; first += group, entry += operand.rows) {
        int size = std::min(group, width - first);
        const float* values = scratch + first;
        Ints largest{};  // Comparing bits lets a NaN win, so it reaches the output.
        for (int at = 0; at < size; at += kLanes) largest = max(largest, magnitude_bits(load<Floats>(values + at)));
        for (int at = 0; kRun == 2 && at < size; at += std::max(kLanes, 8))
            largest = max(largest, pair_peak_bits(values + at));
        if constexpr (kRun == 4) largest = max(largest, run_peak_bits(values) + Ints{});
        float peak = Floats(max_lanes(largest))[0];
        const float top = first < int64_t(transform.wide_groups) * group ? 127 : (1 << (transform.input_bits - 1)) - 1;
        float inverse = peak > 1e-30f ? top / peak : 0;
        uint8_t* codes = operand.data + size_t(entry) * group;
        Words sums{};
        for (int at = 0; at < size; at += kLanes) {
            Ints rounded = round_to_ints(load<Floats>(values + at) * inverse);
            store_i8(codes + at, rounded);
            sums += Words(rounded);
        }
        operand.scales[entry] = peak / top;
        operand.sums[entry] = int32_t(sum_lanes(sums)[0]);
    }
}

}  // namespace taut
