#include "potential/operator.h"

#include <cstring>

namespace taut {
namespace {

constexpr int kMaxElements = 256, kMaxWidth = 1 << 14, kMaxLayers = 64;

size_t whole_lines(size_t bytes) { return (bytes + 63) / 64 * 64; }

}  // namespace

Operator::Operator(const std::vector<Record>& records) {
    require(records.size() >= 2 && records.size() <= 1 + kMaxLayers && records[0].kind == "potential",
            "a potential is one record and then its layers");
    size_t bytes = 0;
    for (const Record& record : records)
        for (const auto& [name, array] : record.arrays) bytes += whole_lines(array.size());
    memory_.reserve(bytes);

    const Record& record = records[0];
    Potential& potential = potential_;
    read_tables(record);
    potential.slots = record.integer("slots");
    potential.invariants = read_code(record, "invariant");
    potential.adjoint = read_code(record, "adjoint");
    potential.feature_count = record.integer("features", 0, kMaxWidth);
    potential.features = keep<float>(record, "features", size_t(potential.elements) * potential.feature_count);
    potential.energies = keep<double>(record, "energies", potential.elements);
    potential.activation = record.flag("tanh") ? Activation::tanh : Activation::silu;
    const int invariants = record.integer("invariants", 1, kMaxWidth);
    read_layers(std::span(records).subspan(1), invariants + potential.feature_count, invariants);
    potential.readout = keep<float>(record, "readout", layers_.back().outputs);
}

template <class T>
const T* Operator::keep(const Record& record, const std::string& name, size_t count) {
    const T* given = record.array<T>(name, count);
    uint8_t* copy = memory_.as() + used_;
    if (count) std::memcpy(copy, given, count * sizeof(T));
    used_ += whole_lines(count * sizeof(T));
    return reinterpret_cast<const T*>(copy);
}

void Operator::read_tables(const Record& record) {
    Potential& potential = potential_;
    potential.elements = record.integer("elements", 1, kMaxElements);
    potential.modes = record.integer("modes", 0, kMaxModes);
    potential.narrow = potential.channels[0] = record.integer("narrow", 8, kMaxNarrow);
    require(2 * potential.narrow % kLine == 0, "the narrow channels must fill whole lines");
    potential.wide = record.integer("wide", 0, kMaxWideColumns - potential.modes - 1);
    potential.wide_columns = potential.wide ? round_up(potential.wide + potential.modes + 1, kLine) : 0;
    int moments = 2 + potential.narrow;
    for (int degree = 1; degree <= kMaxDegree; ++degree) {
        const int most = std::min(potential.channels[degree - 1], degree > 2 ? 1 : kMaxNarrow);
        potential.channels[degree] = record.integer("degree" + std::to_string(degree), 0, most);
        moments += potential.channels[degree] * monomial_count(degree);
    }
    potential.narrow_moments = round_up(moments, kLine);
    const double cutoff = record.number("cutoff");
    require(cutoff >= 0.1 && cutoff <= 100, "the cutoff is out of range");
    potential.cutoff = float(cutoff);
    potential.intervals = record.integer("intervals", 1, 1 << 16);

    const size_t knots = potential.knots(), narrow = 2 * potential.narrow, wide = potential.wide_columns;
    const size_t pair_rows = size_t(potential.elements) * potential.elements * (2 + potential.modes);
    potential.narrow_table =
        keep<float>(record, "narrow_table", knots * (narrow + round_up(2 * potential.modes, kLine)));
    potential.narrow_pairs = keep<float>(record, "narrow_pairs", pair_rows * narrow);
    potential.wide_table = keep<float>(record, "wide_table", knots * wide);
    potential.wide_pairs = keep<float>(record, "wide_pairs", pair_rows * wide);
}

SlotCode Operator::read_code(const Record& record, const std::string& name) {
    const size_t sums = record.array<SlotSum>(name + "_sums").size();
    const size_t terms = record.array<float>(name + "_factors").size();
    require(sums <= kMaxExtent, "the slot code is too long");
    const SlotCode code{keep<SlotSum>(record, name + "_sums", sums), int(sums),
                        keep<int32_t>(record, name + "_operands", 2 * terms),
                        keep<float>(record, name + "_factors", terms)};
    auto check = [&](int slot) { require(slot >= 0 && slot < potential_.slots, "the slot code names no slot"); };
    size_t taken = 0;
    for (const SlotSum& sum : std::span(code.sums, sums)) {
        check(sum.slot);
        require(sum.count >= 0, "a sum has fewer than no terms");
        taken += sum.count;
    }
    require(taken == terms, "the sums must take every term");
    for (int slot : std::span(code.operands, 2 * terms)) check(slot);
    return code;
}

// The slots: the fixed ones, the moments, their gradients, the network's inputs, their gradients, the slot code's own,
// and then those that are set aside here.
void Operator::read_layers(std::span<const Record> records, int inputs, int wanted) {
    Potential& potential = potential_;
    int input_slots = kMomentSlots + 2 * potential.moments();
    const int first_gradients = input_slots + inputs;
    require(first_gradients + round_up(wanted, kNetworkRows) <= potential.slots, "there are too few slots");
    auto set_aside = [&](int count) {
        potential.slots += round_up(count, kNetworkRows);
        return potential.slots - round_up(count, kNetworkRows);
    };
    for (const Record& record : records) {
        Layer layer{};
        layer.inputs = inputs, layer.wanted = wanted, layer.input_slots = input_slots;
        layer.outputs = record.integer("outputs", 1, kMaxWidth);
        layer.skips = record.flag("skips");
        require(!layer.skips || layer.outputs == inputs || layer.outputs == 2 * inputs, "this layer cannot skip");
        layer.forward = keep<float>(record, "forward", size_t(round_up(layer.outputs, kNetworkRows)) * inputs);
        layer.backward = keep<float>(record, "backward", size_t(round_up(wanted, kNetworkRows)) * layer.outputs);
        layer.bias = keep<float>(record, "bias", layer.outputs);
        layer.gain = keep<float>(record, "gain", layer.outputs);
        layer.output_slots = set_aside(layer.outputs);
        layer.slope_slots = set_aside(layer.outputs);
        // On the way back a layer's inputs are no longer needed, so their gradients take their place.
        layer.gradient_slots = layers_.empty() ? first_gradients : input_slots;
        layers_.push_back(layer);
        inputs = wanted = layer.outputs, input_slots = layer.output_slots;
    }
    potential.layers = layers_.data();
    potential.layer_count = int(layers_.size());
}

}  // namespace taut
