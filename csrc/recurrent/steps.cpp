// Adds the steps "convolve", "delta_rule" and "state_space" to the executor, and checks where their state lies.
#include <algorithm>
#include <limits>

#include "graph/executor.h"
#include "recurrent/contract.h"

namespace taut {
namespace {

constexpr int kTaskChannels = 512;
constexpr size_t kTaskMatrixFloats = 1 << 16;  // A task's matrices stay in L2 from one chunk to the next.

// Says where a step's state lies in a sequence's two pages, in floats.
struct Place {
    size_t carried, open, stride;
};

// Holds the pages of the sequences in the batch, for all recurrent steps of a program.
class StatePages final : public StepState {
   public:
    struct Entry {
        int row;
        Stretch whole;

        Stretch of(const Place& place) const {
            const Rows open{whole.open.data + place.open, place.stride};
            return {whole.position, whole.tokens, whole.carried + place.carried, open};
        }
    };

    explicit StatePages(const Device&) {}

    Place add_step(const Record& record, size_t carried_floats, size_t token_floats, size_t scratch_floats = 0) {
        auto read = [&](const char* name) { return size_t(record.integer(name, 0, INT32_MAX)); };
        const Place place{read("carried_offset"), read("open_offset"), read("open_stride")};
        if (place.open + token_floats > place.stride) record.fail("open_stride", "is too short");
        carried_floats_ = std::max(carried_floats_, place.carried + carried_floats);
        open_floats_ = std::max(open_floats_, (kChunk - 1) * place.stride);
        scratch_floats_ = std::max(scratch_floats_, scratch_floats);
        return place;
    }

    void read_batch(const Record& record, const Batch& batch) override {
        const std::span<float> arena = record.array<float>("pages");
        auto page = [&](int32_t line, size_t floats) {
            require(line >= 0 && size_t(line) * kLineFloats + floats <= arena.size(),
                    "a recurrent state lies outside the pool");
            return arena.data() + size_t(line) * kLineFloats;
        };
        entries.clear();
        for (int index = 0, row = 0; index < int(batch.sequences.size()); row += batch.sequences[index++].tokens) {
            const int32_t* lines = record.array<int32_t>("recurrent " + std::to_string(index), 2);
            const int position = batch.positions[row], tokens = batch.sequences[index].tokens;
            require(position >= 0 && position <= INT32_MAX - tokens, "a position is out of range");
            const Rows open{page(lines[1], open_floats_), 0};
            entries.push_back({row, {position, tokens, page(lines[0], carried_floats_), open}});
        }
    }

    size_t scratch_floats(size_t) const override { return scratch_floats_; }

    std::vector<Entry> entries;

   private:
    size_t carried_floats_ = 0, open_floats_ = 0, scratch_floats_ = 0;
};

void add_convolve(Executor& executor, const Record& record) {
    executor.require_whole_batch(record);
    const View input = executor.view(record, 0), output = executor.view(record, 1, input.width);
    const size_t channels = input.width;
    const int taps = record.integer("taps", 1, kMaxTaps);
    const Convolution convolution{input.width, taps, record.flag("silu"),
                                  record.array<float>("weight", taps * channels),
                                  record.optional_array<float>("bias", channels)};
    StatePages& pages = executor.state<StatePages>();
    const Place place = pages.add_step(record, (taps - 1) * channels, channels);
    const RecurrentKernels& kernels = executor.device().kernels<RecurrentKernels>();
    executor.add_phase([=, &executor, &pages](ThreadPool::Region& region) {
        const int each = std::clamp(round_up(input.width / (2 * region.threads()), 64), 256, kTaskChannels);
        const int parts = ceil_div(input.width, each);
        region.run(int(pages.entries.size()) * parts, [&](int task, int) {
            const auto& entry = pages.entries[task / parts];
            const int first = task % parts * each;
            kernels.convolve(convolution, entry.of(place), executor.rows_of(input, entry.row),
                             executor.rows_of(output, entry.row), first, std::min(each, input.width - first));
        });
    });
}

Scan read_scan(const Record& record) {
    Scan scan{};
    scan.heads = record.integer("heads", 1, 4096), scan.groups = record.integer("groups", 1, scan.heads);
    if (scan.heads % scan.groups) record.fail("groups", "must divide the heads");
    scan.key_size = record.integer("key_size", 1, kMaxMatrixSide);
    scan.value_size = record.integer("value_size", 1, kMaxMatrixSide);
    scan.rates = record.array<float>("rates", scan.heads);
    scan.step_bias = record.array<float>("step_bias", scan.heads);
    return scan;
}

// Says which of a record's views holds each input. The output follows them.
struct ViewOrder {
    int queries, keys, values, steps, strengths, output;
};

// Returns how many tasks share the heads of a group. Each repeats the group's scores, so fewer is cheaper.
int parts_of_group(const Scan& scan, int balanced_tasks) {
    const int heads = scan.heads / scan.groups;
    const int for_cache = ceil_div(heads, int(std::max<size_t>(1, kTaskMatrixFloats / scan.matrix_floats())));
    return std::min(heads, round_up(for_cache, ceil_div(balanced_tasks, scan.groups)));
}

void add_scan(Executor& executor, const Record& record, const Scan& scan, ViewOrder order) {
    executor.require_whole_batch(record);
    const View queries = executor.view(record, order.queries, scan.groups * scan.key_size);
    const View keys = executor.view(record, order.keys, queries.width);
    const View values = executor.view(record, order.values, scan.heads * scan.value_size);
    const View steps = executor.view(record, order.steps, scan.heads);
    const View strengths = executor.view(record, order.strengths, scan.heads);
    const View output = executor.view(record, order.output, values.width);
    StatePages& pages = executor.state<StatePages>();
    const Place place =
        pages.add_step(record, scan.heads * scan.matrix_floats(), scan.decay_at(scan.heads), scan.scratch_floats());
    const RecurrentKernels& kernels = executor.device().kernels<RecurrentKernels>();
    executor.add_phase([=, &executor, &pages](ThreadPool::Region& region) {
        const int sequences = int(pages.entries.size()), heads = scan.heads / scan.groups;
        const int parts = parts_of_group(scan, region.balanced_tasks()), tasks = scan.groups * parts;
        region.run(sequences * tasks, [&](int task, int worker) {
            const auto& entry = pages.entries[task / tasks];
            auto rows = [&](View view) { return executor.rows_of(view, entry.row); };
            const ScanRows given{rows(queries), rows(keys), rows(values), rows(steps), rows(strengths), rows(output)};
            const int first = task % tasks * heads / parts, end = (task % tasks + 1) * heads / parts;
            kernels.scan(scan, entry.of(place), given, first, end - first, executor.scratch()[worker]);
        });
        region.run(sequences, [&](int task, int) {
            const auto& entry = pages.entries[task];
            kernels.keep_keys(scan, entry.of(place), executor.rows_of(keys, entry.row));
        });
    });
}

void add_delta_rule(Executor& executor, const Record& record) {
    Scan scan = read_scan(record);
    scan.is_delta_rule = true, scan.strength = float(record.number("strength"));
    scan.most_step = std::numeric_limits<float>::max();
    add_scan(executor, record, scan, {.queries = 0, .keys = 1, .values = 2, .steps = 3, .strengths = 4, .output = 5});
}

void add_state_space(Executor& executor, const Record& record) {
    Scan scan = read_scan(record);
    scan.skip = record.array<float>("skip", scan.heads);
    scan.least_step = float(record.number("least_step")), scan.most_step = float(record.number("most_step"));
    if (!(scan.least_step <= scan.most_step)) record.fail("least_step", "exceeds most_step");
    add_scan(executor, record, scan, {.queries = 2, .keys = 1, .values = 0, .steps = 3, .strengths = 3, .output = 4});
}

const Family recurrent([](Device& device) {
    device.add<AddStep>("convolve", add_convolve);
    device.add<AddStep>("delta_rule", add_delta_rule);
    device.add<AddStep>("state_space", add_state_space);
});

}  // namespace
}  // namespace taut
