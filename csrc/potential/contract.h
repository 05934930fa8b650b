// What the DPA4C kernels of a tier take. docs/potential-internals.md has the method, and taut.potential.operator
// builds these arrays. Kernels trust their arguments; operator.cpp and their callers check them.
#pragma once

#include "runtime/basics.h"

namespace taut {

constexpr int kTileAtoms = 48;   // Atoms that pass through the network together; a multiple of every tier's block.
constexpr int kLine = 16;        // Floats in a cache line. Every row of a table is a whole number of lines.
constexpr int kSplineKnots = 6;  // Knots that a quintic B-spline reads.
constexpr int kNetworkRows = 8;  // Outputs stored side by side in a layer.
constexpr int kMaxDegree = 4;
constexpr int kMaxModes = 32;
constexpr int kMaxNarrow = 128, kMaxAngular = 16;
constexpr int kMaxWideColumns = 160;
constexpr float kCoincident = 0.01f;  // Angstrom.

constexpr int monomial_count(int degree) { return (degree + 1) * (degree + 2) / 2; }

// A register holds one number for each atom of a tile. The first few have fixed meanings, and the moments follow them.
enum FixedRegister : int { kOneRegister, kInverseNormRegisters, kMomentRegisters = kInverseNormRegisters + 2 };

// Straight-line code over registers: each sum takes the next `count` terms.
struct RegisterSum {
    int32_t target, count;
};
struct RegisterCode {
    const RegisterSum* sums;
    int sum_count;
    const int32_t* operands;  // Two registers a term.
    const float* factors;     // One a term.
};

struct Layer {
    int inputs, outputs;
    int wanted;                       // Leading inputs whose gradient is needed.
    bool skips;                       // Output o also receives input o % inputs.
    const float *forward, *backward;  // [block of kNetworkRows results][depth][kNetworkRows]
    const float *bias, *gain;
    int input_registers, output_registers, slope_registers, gradient_registers;  // The gradient is that of the inputs.
};

// For a pair of elements: the shortest distance that the model was trained on, and a repulsive core inside that.
struct Guard {
    float closest, radius;
    float strength, inverse_screening;  // Of the ZBL potential.
};

// "Narrow" channels feed the angular moments; the "wide" ones beyond them feed degree 0 alone.
struct Potential {
    int elements, narrow, wide, modes;
    int channels[kMaxDegree + 1];  // By degree; 0 above the top one.
    float cutoff;
    int intervals;

    // [line of columns][knot][kLine]. Narrow: each channel twice, then each mode twice. Wide: channels, modes, one.
    const float *narrow_table, *wide_table;
    // [centre][neighbour][gain, a row for each mode, shift][columns], with the columns of the tables.
    const float *narrow_pairs, *wide_pairs;
    int narrow_moments, wide_columns;  // Whole lines.

    RegisterCode invariants, adjoint;
    int registers, feature_count;
    const float* features;  // [element][feature]: the network's last inputs.
    const Layer* layers;
    int layer_count;
    bool uses_tanh;  // Otherwise the activation is SiLU.
    const float* readout;
    const double* energies;  // Added to each atom's, by element.

    const Guard* guards;       // [centre][neighbour]; optional.
    const float* guard_reach;  // By centre: the largest `closest`.

    int moments() const { return narrow_moments + wide_columns; }
    int knots() const { return intervals + kSplineKnots - 1; }
};

// An atom or one of its images. An element below zero hides it.
struct Site {
    double x, y, z, element;
};

enum class Fault : int32_t { none, coincident, not_finite, too_dense };

struct Totals {
    double energy = 0;
    double virial[6] = {};  // xx, yy, zz, xy, xz, yz
    Fault fault = Fault::none;
    int site = 0, other = 0;  // Where the first fault is.

    // The first edge that is shorter than any that the model was trained on; the distance is zero if there is none.
    int novel_site = 0, novel_other = 0;
    float novel_distance = 0;

    void report(Fault kind, int at, int with = 0) {
        if (fault == Fault::none) fault = kind, site = at, other = with;
    }
};

struct Tile {
    const Site* sites;
    Site* forces;          // Added to; the fourth number is scratch.
    double* energies;      // Optional, by site; added to.
    double* site_virials;  // Optional, nine a site; added to. An edge's virial goes to its far end.
    int32_t index_mask;    // Of the bits of a listed neighbour that number its site.
    int atoms = 0;
    int32_t centres[kTileAtoms], counts[kTileAtoms];
    const int32_t* listed[kTileAtoms];  // Supersets of the neighbours within the cutoff.

    // Edges that the scratch must have room for.
    size_t capacity() const {
        size_t edges = kLine;
        for (int atom = 0; atom < atoms; ++atom) edges += round_up(counts[atom], kLine);
        return edges;
    }
};

constexpr int kEdgeScratchFloats = 5 + 4 + 5 + kSplineKnots + 1 + kLine;
inline size_t tile_scratch_floats(const Potential& potential, size_t capacity) {
    return size_t(potential.registers + potential.moments()) * kTileAtoms +
           capacity * (kEdgeScratchFloats + 2 * potential.narrow);
}

enum class EdgePass : int32_t { moments, forces, rates, tables };

// The edges of a training batch, and the arrays of each pass over them. A "grad" is a gradient; results are added to.
struct EdgeBatch {
    int atoms;
    const int32_t *elements, *counts, *neighbours;
    const float* offsets;
    float* moments;                           // Or their rates.
    const float *grads, *loss_grads;          // Of the energy and of the loss, in the moments.
    float *forces, *virials;                  // Four and six an atom.
    const float *force_grads, *virial_grads;  // Four and nine an atom.
    float *table_gradients, *pair_gradients;
};

// Register code as a function from a row of inputs, which fill the registers from kMomentRegisters, to a row of
// results.
struct RegisterFunction {
    RegisterCode code;
    int atoms, inputs, outputs;
    const int32_t* output_registers;
    const float* values;
    float* results;
};

// Coordinates of `count` points, padded with NaN to a whole line.
struct Points {
    const float *x, *y, *z;
    int count;
};

struct PotentialKernels {
    static constexpr char kFamily[] = "potential";

    // Adds a tile's energies, forces and virials. `scratch` has room for `capacity` edges, a whole number of lines.
    void (*evaluate_tile)(const Potential&, const Tile&, float* scratch, size_t capacity, Totals&);
    // Lists the other points within `reach` of one, and returns their number. `found` has a line to spare.
    int (*list_neighbours)(const Points&, int centre, float reach, int32_t* found);
    // Runs one pass of training. `scratch` is that of a tile with one atom.
    void (*pass_over_edges)(const Potential&, const EdgeBatch&, EdgePass, float* scratch, size_t capacity);
    // `scratch` holds kTileAtoms floats for each register.
    void (*call_register_function)(const RegisterFunction&, float* scratch);
};

}  // namespace taut
