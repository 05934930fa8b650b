// Adds the jobs "write_pages" and "read_pages", which move tokens between arrays and the pages of several tables.
#include "attention/records.h"
#include "runtime/device.h"
#include "runtime/memory.h"

namespace taut {
namespace {

void run_page_job(Device& device, const Record& record) {
    const AttentionKernels& kernels = device.kernels<AttentionKernels>();
    const bool writes = record.kind == "write_pages";
    Attention shape = read_shape(record, record.integer("rotary", 0, kMaxHeadSize));
    require(holds_heads(shape) && (writes || !shape.sketch), "these pages do not hold whole heads");
    const size_t tables = record.integer("tables"), length = record.integer("table_length"), size = shape.head_size;
    const size_t tokens = shape.tokens = record.integer("tokens"), width = tables * size;
    const size_t value_size = shape.value_size(), value_width = tables * value_size;
    const std::span<uint8_t> arena = read_arena(record);
    const int32_t* lines = record.array<int32_t>("lines", 2 * tables * length);
    const int32_t* slots = record.array<int32_t>("slots", writes ? tables : tables * tokens);
    float* keys = record.array<float>("keys", tokens * width);
    float* values = record.array<float>("values", tokens * value_width);
    shape.angles = {record.array<float>("angles", tokens * shape.rotary), size_t(shape.rotary)};
    auto job_for = [&](size_t table) {
        Attention job = shape;
        job.keys = {keys + table * size, width}, job.values = {values + table * value_size, value_width};
        job.table = {arena.data(), lines + 2 * table * length, lines + (2 * table + 1) * length};
        job.first_slot = writes ? slots[table] : 0;
        return job;
    };
    for (size_t table = 0; table < tables; ++table) {
        const Attention job = job_for(table);
        if (writes) check_table(job, length, arena.size(), false);
        for (size_t token = 0; !writes && token < tokens; ++token) {
            const int slot = slots[table * tokens + token], page = slot / kPageSlots;
            require(slot >= 0 && size_t(page) < length, "a page table is too short");
            if (job.shape.packs() && job.table.packed_lines[page] >= 0)
                check_pages(job.table.packed_lines, page, page + 1, job.shape.packed_bytes(), arena.size());
            else
                check_pages(job.table.open_lines, page, page + 1, job.shape.open_bytes(), arena.size());
        }
    }
    const size_t each = size_t(3) * kPageSlots * std::max(shape.shape.padded(), shape.shape.padded_keys());
    const Memory scratch(writes && shape.shape.packs() ? each * sizeof(float) * device.pool.threads() : 0);
    ThreadPool::Region(device.pool).run(int(tables), [&](int table, int worker) {
        if (!writes) return kernels.read_tokens(job_for(table), slots + table * tokens);
        kernels.write_tokens(job_for(table), shape.shape.packs() ? scratch.as<float>() + worker * each : nullptr);
    });
}

const Family page_jobs([](Device& device) {
    device.add<Job>("write_pages", run_page_job);
    device.add<Job>("read_pages", run_page_job);
});

}  // namespace
}  // namespace taut
