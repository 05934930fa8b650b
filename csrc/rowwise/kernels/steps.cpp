// Holds the stateless steps. Each is a kernel for one row, a function that checks its record, and an entry in kSteps.
// Twins:  taut.kernels.torch_steps.
#include <cmath>

#include "rowwise/contract.h"
#include "rowwise/kernels/unsort.h"
#include "simd/simd.h"

namespace taut {
namespace {

// Checks that the record's first `count` views have one width, and returns it.
int common_width(const Record& record, int count) {
    for (int index = 1; index < count; ++index) record.view_width(index, record.view_width(0));
    return record.view_width(0);
}

struct Norm {
    int size;
    bool centered;
    float epsilon;
    const float* weight;
    const float* bias;  // May be null.
};

void normalize(const Norm norm, const float* input, float* output) {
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

RowFunction read_normalize(const Record& record) {
    const int width = common_width(record, 2), size = record.integer("size");
    require(width % size == 0, "a norm must divide its input");
    // The runs share their weights, or else each has its own.
    const int weights = record.array<float>("weight").size() == size_t(size) ? size : width;
    const Norm norm{size, record.flag("centered"), float(record.number("epsilon")),
                    record.array<float>("weight", weights), record.optional_array<float>("bias", weights)};
    return [=](float* const* views) {
        Norm run = norm;
        for (int first = 0; first < width; first += size) {
            normalize(run, views[0] + first, views[1] + first);
            if (weights > size) run.weight += size, run.bias += run.bias ? size : 0;
        }
    };
}

// Returns numerator * sigmoid(x).
TAUT_INLINE Floats times_sigmoid(Floats numerator, Floats x) { return numerator / (1 + exp2(x * -kLog2E)); }

// Returns the normal distribution's integral to 1e-7, by Abramowitz and Stegun 7.1.26.
TAUT_INLINE Floats normal_cdf(Floats x) {
    Floats z = abs(x) * 0.70710678f, t = 1 / fma(z, splat(0.3275911f), splat(1)), series = splat(1.061405429f);
    for (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) series = fma(series, t, splat(term));
    Floats tail = 0.5f * series * t * exp2(z * z * -kLog2E);
    return x < 0 ? tail : 1 - tail;
}

TAUT_INLINE Floats silu(Floats x, float) { return times_sigmoid(x, x); }
TAUT_INLINE Floats gelu(Floats x, float) { return x * normal_cdf(x); }
TAUT_INLINE Floats gelu_tanh(Floats x, float) {
    return times_sigmoid(x, x * fma(x * x, splat(0.07135482f), splat(1.5957691f)));
}
TAUT_INLINE Floats relu(Floats x, float) { return max(Floats{}, x); }
TAUT_INLINE Floats relu2(Floats x, float) { return relu(x, 0) * relu(x, 0); }
TAUT_INLINE Floats sigmoid(Floats x, float) { return times_sigmoid(splat(1), x); }
TAUT_INLINE Floats identity(Floats x, float) { return x; }
TAUT_INLINE Floats soft_cap(Floats x, float limit) { return times_sigmoid(splat(2 * limit), x * (2 / limit)) - limit; }

template <Floats (*kFunction)(Floats x, float limit)>
void activate(float limit, const float* input, const float* gated, float* output, int size) {
    for (int at = 0; at < size; at += kLanes) {
        Floats v = kFunction(load_some(input + at, size - at), limit);
        store_some(output + at, gated ? v * load_some(gated + at, size - at) : v, size - at);
    }
}

struct Activation {
    const char* name;
    decltype(&activate<silu>) apply;
};
constexpr Activation kActivations[] = {{"silu", activate<silu>},           {"gelu", activate<gelu>},
                                       {"gelu_tanh", activate<gelu_tanh>}, {"relu", activate<relu>},
                                       {"relu2", activate<relu2>},         {"sigmoid", activate<sigmoid>},
                                       {"identity", activate<identity>},   {"tanh", activate<soft_cap>}};

RowFunction read_activate(const Record& record) {
    const bool is_gated = record.views.size() > 2;
    const int width = common_width(record, 2 + is_gated);
    const auto apply = record.choice("function", kActivations).apply;
    const float limit = float(record.number("limit"));
    return
        [=](float* const* views) { apply(limit, views[0], is_gated ? views[1] : nullptr, views[1 + is_gated], width); };
}

RowFunction read_clamped_swiglu(const Record& record) {
    const int width = common_width(record, 3);
    const float limit = float(record.number("limit")), slope = float(record.number("slope"));
    return [=](float* const* views) {
        for (int at = 0; at < width; at += kLanes) {
            Floats gate = load_some(views[0] + at, width - at), up = load_some(views[1] + at, width - at);
            gate = gate > limit ? splat(limit) : gate;  // These comparisons let a NaN through.
            up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
            store_some(views[2] + at, times_sigmoid(gate, gate * slope) * (up + 1), width - at);
        }
    };
}

RowFunction read_gate(const Record& record) {
    const int width = record.view_width(2, record.view_width(0));
    record.view_width(1, 1);
    return [=](float* const* views) {
        const Floats share = sigmoid(splat(*views[1]), 0);
        for (int at = 0; at < width; at += kLanes)
            store_some(views[2] + at, load_some(views[0] + at, width - at) * share, width - at);
    };
}

RowFunction read_scale(const Record& record) {
    const int width = common_width(record, 2);
    const float* factors = record.array<float>("factors", width);
    return [=](float* const* views) { activate<identity>(0, views[0], factors, views[1], width); };
}

void add(const float* left, const float* right, float factor, float* output, int size) {
    for (int at = 0; at < size; at += kLanes)
        store_some(output + at, fma(load_some(right + at, size - at), splat(factor), load_some(left + at, size - at)),
                   size - at);
}

RowFunction read_add(const Record& record) {
    const int width = common_width(record, 3);
    const float factor = float(record.number("factor"));
    return [=](float* const* views) { add(views[0], views[1], factor, views[2], width); };
}

RowFunction read_gather(const Record& record) {
    const size_t width = record.view_width(1);
    const int32_t* sources = record.array<int32_t>("sources", width);
    require(all_below({sources, width}, record.view_width(0)), "a source lies outside the input");
    return [=](float* const* views) {
        std::transform(sources, sources + width, views[1], [input = views[0]](int at) { return input[at]; });
    };
}

// Joins two block-diagonal factors: output[i][k] = sum over j of factors[i][j][k] * input[j][k].
struct Coupling {
    const float* factors;
    int output_blocks, input_blocks, rank;
};

void couple(const Coupling& coupling, const float* input, float* output) {
    const auto [factors, output_blocks, input_blocks, rank] = coupling;
    for (size_t i = 0; i < size_t(output_blocks); ++i)
        for (int k = 0; k < rank; k += kLanes) {
            Floats sum{};
            for (size_t j = 0; j < size_t(input_blocks); ++j) {
                const Floats factor = load_some(factors + (i * input_blocks + j) * rank + k, rank - k);
                sum = fma(factor, load_some(input + j * rank + k, rank - k), sum);
            }
            store_some(output + i * rank + k, sum, rank - k);
        }
}

RowFunction read_couple(const Record& record) {
    const int inputs = record.view_width(0), outputs = record.view_width(1), rank = record.integer("rank");
    require(inputs % rank == 0 && outputs % rank == 0, "a coupling's rank must divide both widths");
    const Coupling coupling{record.array<float>("factors", size_t(outputs / rank) * inputs), outputs / rank,
                            inputs / rank, rank};
    return [=](float* const* views) { couple(coupling, views[0], views[1]); };
}

constexpr RowStepKind kSteps[] = {
    {"normalize", read_normalize}, {"activate", read_activate}, {"add", read_add},
    {"gather", read_gather},       {"unsort", read_unsort},     {"couple", read_couple},
    {"gate", read_gate},           {"scale", read_scale},       {"clamped_swiglu", read_clamped_swiglu},
};

}  // namespace

const void* taut_kernels() {
    static constexpr RowwiseKernels kKernels{.steps = kSteps, .add = add};
    return &kKernels;
}

}  // namespace taut
