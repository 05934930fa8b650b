// y[t] = bias + sum over j of weight[j] * x[t - (taps - 1) + j] in each channel, then SiLU if it is asked for.
// Speed:  bound by the cache's bandwidth and the SiLU. A task's last rows and its weights stay in L1.
// Twin:   taut.graph.recurrent.Convolve gives the recurrence.
#pragma once

#include "recurrent/contract.h"
#include "simd/simd.h"

namespace taut {
namespace {

constexpr int kRowsAhead = 2;

// These are the rows that a later token reads and writes. They lie too far away for the CPU to foresee.
struct Ahead {
    const float *input, *output;
};

// kTaps is 0 for a count that only `taps` gives.
template <int kTaps>
void convolve_row(const Convolution& job, const float* const* given, float* output, int first, int end, Ahead ahead) {
    const int taps = kTaps ? kTaps : job.taps;
    const size_t channels = job.channels;
    const float *weight = job.weight, *bias = job.bias, *inputs[kMaxTaps];
    const bool silu = job.silu;
    for (int tap = 0; tap < taps; ++tap) inputs[tap] = given[tap];
    auto some_channels = [&](int at, int count) __attribute__((always_inline)) {
        Floats sum = bias ? load_some(bias + at, count) : Floats{};
        _Pragma("GCC unroll 4") for (int tap = 0; tap < taps; ++tap) {
            sum = fma(load_some(weight + tap * channels + at, count), load_some(inputs[tap] + at, count), sum);
        }
        store_some(output + at, silu ? sum / (1 + exp2(sum * -kLog2E)) : sum, count);
    };
    int at = first;
    for (; at + kLineFloats <= end; at += kLineFloats) {
        prefetch_to_l2(ahead.input + at), prefetch_to_l2(ahead.output + at);
        TAUT_UNROLL for (int lane = 0; lane < kLineFloats; lane += kLanes) some_channels(at + lane, kLanes);
    }
    for (; at < end; at += kLanes) some_channels(at, end - at);
}

void convolve(const Convolution& job, const Stretch& stretch, Rows input, Rows output, int first, int channels) {
    const int reach = job.taps - 1, held = stretch.position % kChunk, end = held + stretch.tokens;
    const Rows carried{stretch.carried, size_t(job.channels)};
    // Places count from the start of the open chunk.
    auto input_at = [&](int place) -> const float* {
        return place >= held ? input[place - held] : place >= 0 ? stretch.open[place] : carried[reach + place];
    };
    if (stretch.position == 0)
        for (int row = 0; row < reach; ++row) std::fill_n(carried[row] + first, channels, 0.f);

    const auto one_row = job.taps == 4 ? convolve_row<4> : job.taps == 3 ? convolve_row<3> : convolve_row<0>;
    for (int place = held; place < end; ++place) {
        const float* inputs[kMaxTaps];
        for (int tap = 0; tap <= reach; ++tap) inputs[tap] = input_at(place - reach + tap);
        const int later = std::min(place + kRowsAhead, end - 1) - held;
        one_row(job, inputs, output[place - held], first, first + channels, {input[later], output[later]});
    }

    const int closed = end / kChunk * kChunk;
    auto keep = [&](int place, float* row) { std::copy_n(input_at(place) + first, channels, row + first); };
    if (closed)
        for (int row = 0; row < reach; ++row) keep(closed - reach + row, carried[row]);
    for (int place = std::max(held, closed); place < end; ++place) keep(place, stretch.open[place - closed]);
}

}  // namespace
}  // namespace taut
