// The steps that read and write one row: norms, activations and sums.
// Twin: taut.lm.torch_executor.
#pragma once

#include <cmath>

#include "kernels.h"
#include "simd/simd.h"

namespace taut {

inline void normalize(const Norm& given, const float* input, float* output) {
    const Norm norm = given;
    const int size = norm.size;
    Floats mean{};
    if (norm.centered) {
        for (int at = 0; at < size; at += kLanes) mean += load_some(input + at, size - at);
        mean = sum_lanes(mean) / float(size);
    }
    Floats squares{};
    for (int at = 0; at < size; at += kLanes) {
        Floats v = load_some(input + at, size - at) - mean;
        if (size - at < kLanes) v = lane_numbers() < size - at ? v : Floats{};
        squares = fma(v, v, squares);
    }
    float inverse = 1 / std::sqrt(sum_lanes(squares)[0] / float(size) + norm.epsilon);
    for (int at = 0; at < size; at += kLanes) {
        Floats v = (load_some(input + at, size - at) - mean) * inverse * load_some(norm.weight + at, size - at);
        store_some(output + at, norm.bias ? v + load_some(norm.bias + at, size - at) : v, size - at);
    }
}

// numerator * sigmoid(x)
TAUT_INLINE Floats times_sigmoid(Floats numerator, Floats x) { return numerator / (1 + exp2(x * -kLog2E)); }

// The normal distribution's integral, by Abramowitz and Stegun 7.1.26; good to 1e-7.
TAUT_INLINE Floats normal_cdf(Floats x) {
    Floats z = abs(x) * 0.70710678f, t = 1 / fma(z, splat(0.3275911f), splat(1)), series = splat(1.061405429f);
    for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
    Floats tail = 0.5f * series * t * exp2(z * z * -kLog2E);
    return x < 0 ? tail : 1 - tail;
}

inline void activate(Activation kind, float limit, const float* input, const float* gated, float* output, int size) {
    auto apply = [&](auto function) {
        for (int at = 0; at < size; at += kLanes) {
            Floats v = function(load_some(input + at, size - at));
            store_some(output + at, gated ? v * load_some(gated + at, size - at) : v, size - at);
        }
    };
    switch (kind) {
        case Activation::silu:
            return apply([](Floats x) { return times_sigmoid(x, x); });
        case Activation::gelu:
            return apply([](Floats x) { return x * normal_cdf(x); });
        case Activation::gelu_tanh:
            return apply(
                [](Floats x) { return times_sigmoid(x, x * fma(x * x, splat(0.07135482f), splat(1.5957691f))); });
        case Activation::relu:
            return apply([](Floats x) { return max(Floats{}, x); });
        case Activation::tanh:
            return apply([=](Floats x) { return times_sigmoid(splat(2 * limit), x * (2 / limit)) - limit; });
    }
}

inline void add(const float* left, const float* right, float factor, float* output, int size) {
    for (int at = 0; at < size; at += kLanes)
        store_some(output + at, fma(load_some(right + at, size - at), splat(factor), load_some(left + at, size - at)),
                   size - at);
}

}  // namespace taut
