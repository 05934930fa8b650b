// Puts the outputs of a trellis matrix back in their order, and scales each. The input has them in bands, by falling
// width, and the lowest bits of an output's fp16 scale name its band. A subnormal scale makes its output zero.
// Speed:  a band keeps its outputs' order, so each vector of outputs takes a run of consecutive floats from each band.
// Twin:   taut.kernels.torch_steps.
#pragma once

#include "rowwise/contract.h"
#include "simd/bytes.h"

namespace taut {

struct Unsorting {
    static constexpr int kMostBands = 8, kPadding = 16;
    int width, bands, marks[kMostBands], starts[kMostBands];
    bool has_common;  // The input's next column after the bands is then added to every output.
    const uint16_t* scales;
    const float* bias;  // May be null.
};

template <int kBands>
void unsort(const Unsorting job, const float* input, float* output) {
    const float* runs[kBands];
    TAUT_UNROLL for (int band = 0; band < kBands; ++band) runs[band] = input + job.starts[band];
    const Floats common = splat(job.has_common ? input[job.width] : 0);
    auto take = [&](int at, int count, const uint16_t* scales) __attribute__((always_inline)) {
        const Ints marks = load_i16(scales) & (Unsorting::kMostBands - 1);
        Floats values{};
        TAUT_UNROLL for (int band = 0; band < kBands; ++band) {
            const unsigned lanes = equal_lanes(marks, job.marks[band]);
            values = expand_lanes(runs[band], lanes, values), runs[band] += std::popcount(lanes);
        }
        const Floats factors = load_f16(scales);
        values = factors < 0x1p-14f ? Floats{} : fma(values, factors, common);
        store_some(output + at, job.bias ? values + load_some(job.bias + at, count) : values, count);
    };
    const int whole = job.width - job.width % kLanes;
    for (int at = 0; at < whole; at += kLanes) prefetch(job.scales + at + 256), take(at, kLanes, job.scales + at);
    if (whole == job.width) return;
    uint16_t last[kLanes] = {};
    std::copy(job.scales + whole, job.scales + job.width, last);
    take(whole, job.width - whole, last);
}

inline RowFunction read_unsort(const Record& record) {
    Unsorting job{};
    job.width = record.view_width(1), job.has_common = record.flag("common");
    require(record.view_width(0) - Unsorting::kPadding == job.width, "the sorted outputs need 16 columns of padding");
    job.scales = record.array<uint16_t>("scales", job.width),
    job.bias = record.optional_array<float>("bias", job.width);
    int counts[Unsorting::kMostBands] = {};
    for (int at = 0; at < job.width; ++at) ++counts[job.scales[at] % Unsorting::kMostBands];
    for (int mark = Unsorting::kMostBands - 1, start = 0; mark >= 0; start += counts[mark--])
        if (counts[mark]) job.marks[job.bands] = mark, job.starts[job.bands++] = start;
    decltype(&unsort<1>) run = nullptr;
    with_constant<Unsorting::kMostBands>(job.bands, [&](auto bands) { run = unsort<bands>; });
    return [=](float* const* views) { run(job, views[0], views[1]); };
}

}  // namespace taut
