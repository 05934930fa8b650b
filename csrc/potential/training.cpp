// Checks and runs the jobs "edges" and "registers", which training builds. Each runs on the calling thread.
#include "potential/reading.h"
#include "runtime/device.h"

namespace taut {
namespace {

// The scratch is kept between jobs, which are too short to map memory for.
float* scratch_for(size_t floats) {
    thread_local Memory memory;
    memory.reserve((floats / 65536 + 1) * 65536 * sizeof(float));
    return memory.as<float>();
}

struct NamedPass {
    const char* name;
    EdgePass pass;
};
constexpr NamedPass kPasses[] = {{"moments", EdgePass::moments},
                                 {"forces", EdgePass::forces},
                                 {"rates", EdgePass::rates},
                                 {"tables", EdgePass::tables}};

void run_edge_pass(Device& device, const Record& record) {
    const PotentialKernels& kernels = device.kernels<PotentialKernels>();
    const Potential potential = read_edge_model(record);
    require(!potential.wide, "training takes every channel as narrow");
    const EdgePass pass = record.choice("pass", kPasses).pass;
    EdgeBatch batch{};
    const size_t atoms = batch.atoms = record.integer("atoms"), moments = atoms * potential.narrow_moments;
    batch.elements = record.array<int32_t>("kinds", atoms);
    batch.counts = record.array<int32_t>("counts", atoms);
    require(all_below({batch.elements, atoms}, potential.elements), "an atom is of no kind");
    require(all_below({batch.counts, atoms}, kMaxExtent), "a count of edges is out of range");
    size_t edges = 0, capacity = 0;
    for (int count : std::span(batch.counts, atoms)) edges += count, capacity = std::max<size_t>(capacity, count);
    require(edges <= INT32_MAX, "a batch has too many edges");
    capacity = round_up(capacity, kLine) + kLine;
    batch.neighbours = record.array<int32_t>("neighbours", edges);
    batch.offsets = record.array<float>("offsets", 3 * edges);
    require(all_below({batch.neighbours, edges}, batch.atoms), "an edge leads to no atom");

    if (pass == EdgePass::moments || pass == EdgePass::rates)
        batch.moments = record.array<float>("moments", moments);
    else
        batch.grads = record.array<float>("grads", moments);
    if (pass == EdgePass::forces) {
        batch.forces = record.array<float>("forces", 4 * atoms);
        batch.virials = record.array<float>("virials", 6 * atoms);
    }
    if (pass == EdgePass::rates || pass == EdgePass::tables) {
        batch.force_grads = record.array<float>("force_grads", 4 * atoms);
        batch.virial_grads = record.array<float>("virial_grads", 9 * atoms);
    }
    if (pass == EdgePass::tables) {
        batch.loss_grads = record.array<float>("loss_grads", moments);
        batch.table_gradients = record.array<float>("table_gradients", table_sizes(potential).narrow_table);
        batch.pair_gradients = record.array<float>("pair_gradients", table_sizes(potential).narrow_pairs);
    }
    kernels.pass_over_edges(potential, batch, pass, scratch_for(tile_scratch_floats(potential, capacity)), capacity);
}

void run_register_function(Device& device, const Record& record) {
    const PotentialKernels& kernels = device.kernels<PotentialKernels>();
    const int registers = record.integer("registers", kMomentRegisters + 2);
    const auto outputs = record.array<int32_t>("outputs");
    require(outputs.size() <= kMaxExtent, "there are too many outputs");
    require(all_below(outputs, registers), "an output names no register");
    RegisterFunction function{};
    function.code = read_register_code(record, "code", registers);
    function.atoms = record.integer("atoms");
    function.inputs = record.integer("inputs", 2, registers - kMomentRegisters);
    function.outputs = int(outputs.size()), function.output_registers = outputs.data();
    function.values = record.array<float>("values", size_t(function.atoms) * function.inputs);
    function.results = record.array<float>("results", function.atoms * outputs.size());
    kernels.call_register_function(function, scratch_for(size_t(registers) * kTileAtoms));
}

const Family potential_training([](Device& device) {
    device.add<Job>("edges", run_edge_pass);
    device.add<Job>("registers", run_register_function);
});

}  // namespace
}  // namespace taut
