// Runs a block of atoms from moments to energies, and back to their gradients. A lane is an atom, so that
// invariants need no shuffles and a layer is a register-blocked product with broadcast weights.
// Speed:  bound by multiply-adds.
// Twin:   taut.potential.runtime.reference.
#pragma once

#include "potential/kernels/registers.h"

namespace taut {

constexpr int kProductRows = kBlockRows * kBlockVectors >= 20 ? 8 : 4;  // The CPU has 32 vector registers, or 16.
static_assert(kTileAtoms % kBlockAtoms == 0 && kNetworkRows % kProductRows == 0);

// Only the first kVectors vectors of each register are used.
template <int kVectors>
struct Network {
    const Potential& potential;
    Register* registers;

    // Leaves each atom's energy, less its element's, in `energies`.
    void run(float* energies) const {
        fill_fixed_registers<kVectors>(registers);
        execute<kVectors>(potential.invariants, registers);
        const Layer *first = potential.layers, *last = first + potential.layer_count - 1;
        for (const Layer* layer = first; layer <= last; ++layer)
            potential.uses_tanh ? forward<true>(*layer) : forward<false>(*layer);

        Floats totals[kVectors] = {};
        for (int output = 0; output < last->outputs; ++output) {
            const Floats weight = splat(potential.readout[output]);
            TAUT_UNROLL for (int v = 0; v < kVectors; ++v) {
                totals[v] = fma(weight, registers[last->output_registers + output][v], totals[v]);
                registers[last->output_registers + output][v] = weight;  // The gradient replaces the output.
            }
        }
        TAUT_UNROLL for (int v = 0; v < kVectors; ++v) store(energies + v * kLanes, totals[v]);

        for (int layer = potential.layer_count - 1, above = last->output_registers; layer >= 0; --layer) {
            backward(first[layer], registers + above);
            above = first[layer].gradient_registers;
        }
        execute<kVectors>(potential.adjoint, registers);
    }

   private:
    // Writes `count` results, rounded up to kProductRows.
    __attribute__((noinline)) static void multiply(const float* matrix, int count, int depth, const Register* inputs,
                                                   Register* results) {
        for (int first = 0; first < count; first += kProductRows) {
            const float* weights = matrix + size_t(first - first % kNetworkRows) * depth + first % kNetworkRows;
            Floats sums[kProductRows][kVectors];
            TAUT_UNROLL for (int r = 0; r < kProductRows; ++r) {
                TAUT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = Floats{};
            }
            _Pragma("GCC unroll 2") for (int k = 0; k < depth; ++k, weights += kNetworkRows) {
                prefetch(weights + 64 * kNetworkRows);
                Floats column[kVectors];
                TAUT_UNROLL for (int v = 0; v < kVectors; ++v) column[v] = inputs[k][v];
                TAUT_UNROLL for (int r = 0; r < kProductRows; ++r) {
                    const Floats weight = splat(weights[r]);
                    TAUT_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] = fma(weight, column[v], sums[r][v]);
                }
            }
            TAUT_UNROLL for (int r = 0; r < kProductRows; ++r) {
                TAUT_UNROLL for (int v = 0; v < kVectors; ++v) results[first + r][v] = sums[r][v];
            }
        }
    }

    template <bool kTanh>
    void forward(const Layer layer) const {
        const Register* inputs = registers + layer.input_registers;
        Register *outputs = registers + layer.output_registers, *slopes = registers + layer.slope_registers;
        multiply(layer.forward, layer.outputs, layer.inputs, inputs, outputs);
        for (int output = 0; output < layer.outputs; ++output) {
            const Floats bias = splat(layer.bias[output]), gain = splat(layer.gain[output]);
            const int skipped = output < layer.inputs ? output : output - layer.inputs;
            TAUT_UNROLL for (int v = 0; v < kVectors; ++v) {
                const Floats x = outputs[output][v] + bias;
                const Floats gate = 1 / (1 + exp2(x * (kTanh ? -2 * kLog2E : -kLog2E)));
                const Floats value = kTanh ? fma(gate, splat(2), splat(-1)) : x * gate;
                slopes[output][v] = gain * (kTanh ? fma(value, -value, splat(1)) : fma(value, 1 - gate, gate));
                outputs[output][v] = fma(value, gain, layer.skips ? inputs[skipped][v] : Floats{});
            }
        }
    }

    void backward(const Layer layer, const Register* above) const {
        Register *slopes = registers + layer.slope_registers, *gradients = registers + layer.gradient_registers;
        for (int output = 0; output < layer.outputs; ++output) {
            TAUT_UNROLL for (int v = 0; v < kVectors; ++v) slopes[output][v] *= above[output][v];
        }
        multiply(layer.backward, layer.wanted, layer.outputs, slopes, gradients);
        for (int copy = 0; layer.skips && copy < layer.outputs; copy += layer.inputs)
            for (int input = 0; input < layer.wanted; ++input) {
                TAUT_UNROLL for (int v = 0; v < kVectors; ++v) gradients[input][v] += above[copy + input][v];
            }
    }
};

}  // namespace taut
