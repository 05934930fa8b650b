// Computes an online softmax, whose sums take one page after another and can be joined.
#pragma once

#include <limits>

#include "attention/kernels/pages.h"

namespace taut {

constexpr float kLowestFloat = std::numeric_limits<float>::lowest();

// For each of some consecutive queries, holds the weighted sum of values, the largest score so far, and the weights'
// sum by lane.
struct Sums {
    float* data;
    int width, stride;
    float cap;  // It is in the units of the scores.

    Sums(float* data, const Attention& job)
        : data(data), width(int(job.sum_floats()) - 32), stride(width + 32), cap(job.cap * kLog2E) {}
    float* mix(int row) const { return data + row * stride; }
    float* peak(int row) const { return mix(row) + width; }
    float* total(int row) const { return peak(row) + 16; }

    void clear(int rows) const {
        for (int row = 0; row < rows; ++row) {
            for (int at = 0; at < width; at += kLanes) store(mix(row) + at, Floats{});
            store(peak(row), splat(kLowestFloat));
            store(total(row), Floats{});
        }
    }

    // Joining sums that are still clear changes nothing.
    void join(const Sums& other, int rows) const {
        for (int row = 0; row < rows; ++row) {
            const Floats mine = load<Floats>(peak(row)), theirs = load<Floats>(other.peak(row)),
                         top = max(mine, theirs);
            const Floats kept = exp2(mine - top), added = exp2(theirs - top);
            auto blend = [&](float* to, const float* from) {
                store(to, fma(load<Floats>(to), kept, load<Floats>(from) * added));
            };
            for (int at = 0; at < width; at += kLanes) blend(mix(row) + at, other.mix(row) + at);
            blend(total(row), other.total(row));
            store(peak(row), top);
        }
    }
};

struct Visible {
    int begin, end;  // These are slots of the page, and either may lie outside it.
};

// Turns one query's scores into weights, exactly zero for a hidden slot. Returns the factor for its earlier mix.
__attribute__((noinline)) inline float soften(float* scores, Visible range, int vectors, const Sums& sums, int row) {
    if (const float cap = sums.cap) {
        const float slope = -2 * kLog2E / cap;
        for (float* at = scores; at < scores + vectors * kLanes; at += kLanes) {
            const Floats fall = exp2(load<Floats>(at) * slope);
            store(at, (1 - fall) / (1 + fall) * cap);
        }
    }
    auto over = [&](int count, auto keep) {
        const Floats old_peak = load<Floats>(sums.peak(row));
        Floats peak = old_peak;
        for (int v = 0; v < count; ++v) peak = max(peak, keep(v, load<Floats>(scores + v * kLanes), peak));
        peak = max_lanes(peak);
        const Floats decay = exp2(old_peak - peak);
        Floats total = load<Floats>(sums.total(row)) * decay;
        for (int v = 0; v < count; ++v) {
            const Floats weight = keep(v, exp2(max(splat(-60), load<Floats>(scores + v * kLanes) - peak)), Floats{});
            total += weight;
            store(scores + v * kLanes, weight);
        }
        store(sums.peak(row), peak);
        store(sums.total(row), total);
        return decay[0];
    };
    if (range.begin <= 0 && range.end >= kPageSlots)
        return over(kPageVectors, [](int, Floats seen, Floats) { return seen; });
    return over(vectors, [=](int v, Floats seen, Floats hidden) {
        const Ints slots = lane_numbers() + v * kLanes;
        return slots >= range.begin ? (slots < range.end ? seen : hidden) : hidden;
    });
}

// Returns the factor that turns a query's mix into its output. A sink is a score without a value.
inline Floats normalizer(const Sums& sums, int row, const float* sink) {
    const Floats total = sum_lanes(load<Floats>(sums.total(row)));
    return 1 / (sink ? total + exp2(*sink * kLog2E - load<Floats>(sums.peak(row))) : total);
}

}  // namespace taut
