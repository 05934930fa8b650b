#include "potential/training.h"

#include "potential/reading.h"
#include "runtime/memory.h"

namespace taut {
namespace {

// Kept between jobs, which are too short to map memory for.
float* scratch_for(size_t floats) {
    thread_local Memory memory;
    memory.reserve((floats / 65536 + 1) * 65536 * sizeof(float));
    return memory.as<float>();
}

}  // namespace

void run_edge_pass(const Kernels& kernels, const Record& record) {
    const Potential potential = read_edge_model(record);
    require(!potential.wide, "training takes every channel as narrow");
    const auto pass = EdgePass(record.integer("pass", 0, int(EdgePass::tables)));
    EdgeBatch batch{};
    const size_t atoms = batch.atoms = record.integer("atoms"), moments = atoms * potential.narrow_moments;
    batch.elements = record.array<int32_t>("kinds", atoms);
    batch.counts = record.array<int32_t>("counts", atoms);
    check_indices({batch.elements, atoms}, potential.elements, "an atom is of no kind");
    check_indices({batch.counts, atoms}, kMaxExtent, "a count of edges is out of range");
    size_t edges = 0, capacity = 0;
    for (int count : std::span(batch.counts, atoms)) edges += count, capacity = std::max<size_t>(capacity, count);
    require(edges <= INT32_MAX, "a batch has too many edges");
    capacity = round_up(capacity, kLine) + kLine;
    batch.neighbours = record.array<int32_t>("neighbours", edges);
    batch.offsets = record.array<float>("offsets", 3 * edges);
    check_indices({batch.neighbours, edges}, batch.atoms, "an edge leads to no atom");

    if (pass == EdgePass::moments || pass == EdgePass::rates)
        batch.moments = record.array<float>("moments", moments);
    else
        batch.pulls = record.array<float>("pulls", moments);
    if (pass == EdgePass::forces) {
        batch.forces = record.array<float>("forces", 4 * atoms);
        batch.virials = record.array<float>("virials", 6 * atoms);
    }
    if (pass == EdgePass::rates || pass == EdgePass::tables) {
        batch.force_pulls = record.array<float>("force_pulls", 4 * atoms);
        batch.virial_pulls = record.array<float>("virial_pulls", 9 * atoms);
    }
    if (pass == EdgePass::tables) {
        batch.loss_pulls = record.array<float>("loss_pulls", moments);
        batch.table_gradients = record.array<float>("table_gradients", table_sizes(potential).narrow_table);
        batch.pair_gradients = record.array<float>("pair_gradients", table_sizes(potential).narrow_pairs);
    }
    kernels.pass_over_edges(potential, batch, pass, scratch_for(tile_scratch_floats(potential, capacity)), capacity);
}

void run_slot_function(const Kernels& kernels, const Record& record) {
    const int slots = record.integer("slots", kMomentSlots + 2);
    const auto outputs = record.array<int32_t>("outputs");
    require(outputs.size() <= kMaxExtent, "there are too many outputs");
    check_indices(outputs, slots, "an output names no slot");
    SlotFunction function{};
    function.code = read_slot_code(record, "code", slots);
    function.atoms = record.integer("atoms"), function.inputs = record.integer("inputs", 2, slots - kMomentSlots);
    function.outputs = int(outputs.size()), function.output_slots = outputs.data();
    function.values = record.array<float>("values", size_t(function.atoms) * function.inputs);
    function.results = record.array<float>("results", function.atoms * outputs.size());
    kernels.call_slot_function(function, scratch_for(size_t(slots) * kTileAtoms));
}

}  // namespace taut
