// Adds the steps "angles" and "attend" to the executor.
#include <cmath>

#include "attention/cache.h"

namespace taut {
namespace {

// Says for each row whether LongRoPE rotates it by the long frequencies.
struct LongRows final : StepState {
    explicit LongRows(const Device&) {}

    void read_batch(const Record&, const Batch& batch) override {
        is_long.clear();
        for (const Sequence& sequence : batch.sequences)
            is_long.insert(is_long.end(), sequence.tokens, sequence.long_context);
    }

    std::vector<bool> is_long;
};

void add_angles(Executor& executor, const Record& record) {
    executor.require_whole_batch(record);
    const View output = executor.view(record, 0);
    const int half = output.width / 2;
    const float* usual = record.array<float>("frequencies", half);
    const float* stretched = record.array<float>("long_frequencies", half);
    const float factor = float(record.number("factor"));
    executor.add_row_work([=, &executor, &rows = executor.state<LongRows>()](int row, int worker) {
        float* angles = executor.at(output, row, worker);
        const float* frequencies = rows.is_long[row] ? stretched : usual;
        const float position = float(executor.batch().positions[row]);
        for (int i = 0; i < half; ++i) {
            float angle = position * frequencies[i];
            angles[i] = std::cos(angle) * factor, angles[half + i] = std::sin(angle) * factor;
        }
    });
}

void add_attend(Executor& executor, const Record& record) {
    Cache& cache = executor.state<Cache>();
    const int latent = record.integer("latent", 0);
    const size_t inputs = latent ? 4 : 3;
    const bool rotates = record.views.size() > inputs + 1;
    const View angles = executor.view(record, rotates ? inputs : 0);
    const Cache::Layer layer = cache.add_layer(record, rotates ? angles.width : 0);
    if (layer.writes) executor.require_whole_batch(record);
    const int size = layer.shape.head_size, stride = layer.shape.head_stride;
    const View queries = executor.view(record, 0, (layer.heads - 1) * stride + size);
    const View keys = executor.view(record, 1, latent ? size : (layer.kv_heads - 1) * stride + size);
    const View values = executor.view(record, 2, latent ? latent : keys.width);
    const View latent_queries = latent ? executor.view(record, 3, layer.heads * latent) : queries;
    const View output = executor.view(record, inputs + rotates, layer.heads * layer.shape.value_size());
    executor.add_phase([=, &executor, &cache](ThreadPool::Region& region) {
        const AttentionRows rows{executor.rows_of(queries),        executor.rows_of(keys),   executor.rows_of(values),
                                 executor.rows_of(latent_queries), executor.rows_of(angles), executor.rows_of(output)};
        cache.attend(region, layer, rows, executor.batch().rows, executor.scratch());
    });
}

const Family attention([](Device& device) {
    device.add<AddStep>("angles", add_angles);
    device.add<AddStep>("attend", add_attend);
});

}  // namespace
}  // namespace taut
