#include "attention/cache.h"

#include <bit>

namespace taut {
namespace {

constexpr int kQueryBlockRows = 96;
constexpr int kMostSharedTokens = 16;  // More tokens than this give the threads enough blocks.

struct NamedEncoding {
    const char* name;
    Encoding encoding;
};
constexpr NamedEncoding kEncodings[] = {
    {"f16", Encoding::f16}, {"q8", Encoding::q8}, {"q4", Encoding::q4}, {"qjl", Encoding::qjl}};

void check_pages(const int32_t* lines, int first, int last, size_t page_bytes, size_t arena_bytes) {
    uint32_t largest = 0;
    for (int page = first; page < last; ++page) largest = std::max(largest, uint32_t(lines[page]));
    require(first >= last || (largest <= INT32_MAX && size_t(largest) * kLineBytes + page_bytes <= arena_bytes),
            "a page lies outside the pool");
}

// Checks the pages that a job writes and, if it `attends`, those that it reads.
void check_table(const Attention& job, size_t length, size_t arena_bytes, bool attends) {
    require(job.first_slot >= 0 && job.first_slot <= kMaxExtent, "a cached length is out of range");
    require(size_t(job.last_page()) < length, "a page table is too short");
    auto check_open = [&](int first, int last) {
        check_pages(job.table.open_lines, first, last, job.shape.open_bytes(), arena_bytes);
    };
    const int written = job.first_slot / kPageSlots, first = attends ? job.first_page() : written;
    if (!job.shape.packs()) return check_open(first, job.last_page() + 1);
    check_open(first, 1), check_open(written, job.last_page() + 1);
    const int full = (job.first_slot + job.tokens) / kPageSlots;
    check_pages(job.table.packed_lines, std::max(first, 1), full, job.shape.packed_bytes(), arena_bytes);
}

std::span<uint8_t> read_arena(const Record& record) {
    const std::span<float> floats = record.array<float>("pages");
    return {reinterpret_cast<uint8_t*>(floats.data()), floats.size_bytes()};
}

// Reads what a step and a page job have in common.
Attention read_shape(const Record& record, int rotary) {
    Attention job{};
    job.head_size = job.head_stride = record.integer("head_size", 1, kMaxHeadSize);
    job.shape = {record.choice("encoding", kEncodings).encoding, record.integer("key_width", 1, kMaxLatent),
                 record.integer("value_width", 1, kMaxLatent)};
    job.rotary = rotary, job.queries_per_token = 1;
    require(rotary % 2 == 0 && rotary <= job.head_size, "the rotated part must fit in a head");
    if (const int bits = job.shape.sketch_bits()) job.sketch = record.array<float>("sketch", job.head_size * bits);
    return job;
}

bool holds_heads(const Attention& job) {
    return job.shape.key_width == job.head_size && job.shape.value_width == job.head_size;
}

}  // namespace

Cache::Layer Cache::add_layer(const Record& record, int rotary) {
    Layer layer{read_shape(record, rotary), record.integer("heads", 1, 4096), 0, 0, tables_, observed_width_};
    Attention& job = layer.shape;
    layer.kv_heads = layer.tables = record.integer("kv_heads", 1, layer.heads);
    require(layer.heads % layer.kv_heads == 0, "KV heads must divide the query heads");
    job.queries_per_token = layer.heads / layer.kv_heads;
    job.head_stride = record.integer("head_stride", job.head_size, 1 << 16);
    job.window = record.integer("window", 0, 1 << 30);
    job.scale = float(record.number("scale"));
    job.latents.heads = 1;
    if (record.arrays.count("key_bases")) {
        const size_t rows = size_t(layer.kv_heads) * job.head_size;
        job.latents.keys = record.array<float>("key_bases", rows * job.shape.key_width);
        job.latents.values = record.array<float>("value_bases", rows * job.shape.value_width);
        job.latents.heads = record.integer("group_heads", 1, layer.kv_heads);
        require(layer.kv_heads % job.latents.heads == 0, "groups must divide the KV heads");
        require(!job.shape.packs() && (job.shape.key_width | job.shape.value_width) % 16 == 0,
                "latents stay open, and their ranks are multiples of 16");
        layer.tables /= job.latents.heads;
    } else {
        require(holds_heads(job), "pages must be as wide as a head");
    }
    require(layers_.empty() || layers_[0].shape.head_size == job.head_size, "all layers must have one head size");
    tables_ += layer.tables, observed_width_ += size_t(layer.heads) * job.head_size;
    most_queries_ = std::max(most_queries_, job.queries_per_token);
    return layers_.emplace_back(layer);
}

Cache::Tables Cache::read_tables(const Record& batch, int index, int tokens) const {
    const std::string suffix = ' ' + std::to_string(index);
    const std::span<int32_t> lines = batch.array<int32_t>("tables" + suffix);
    Tables tables{lines.data(), batch.array<int32_t>("slots" + suffix, tables_), lines.size() / 2 / tables_, {}, {}};
    require(tables.length * 2 * tables_ == lines.size(), "the page tables have the wrong size");
    if (const int32_t* facts = batch.optional_array<int32_t>("selection" + suffix, 6)) {
        SparseIndex& sparse_index =
            tables.sparse_index = {nullptr, facts[0], facts[1], facts[2], facts[3], facts[4], facts[5]};
        require(std::all_of(facts, facts + 6, [](int fact) { return fact > 0 && fact <= kMaxExtent; }) &&
                    sparse_index.tokens <= sparse_index.capacity &&
                    (sparse_index.bits == 4 || sparse_index.bits == 8 || sparse_index.bits == 16),
                "a selection is out of range");
        sparse_index.data =
            batch.array<uint8_t>("sparse_index" + suffix, tables_ * sparse_index.bytes(layers_[0].shape.head_size));
    }
    for (const Layer& layer : layers_) {
        if (!layer.shape.latents.keys) continue;
        require(!tables.sparse_index.data, "latents have no sparse index");
        tables.past_angles.resize(tables_);
        if (!layer.shape.rotary) continue;
        const auto angles = batch.array<float>("past angles " + std::to_string(layer.first_table) + suffix);
        const int32_t* slots = tables.slots + layer.first_table;
        const size_t reach = size_t(*std::max_element(slots, slots + layer.tables)) + tokens;
        require(reach <= angles.size() / layer.shape.rotary / kPageSlots * kPageSlots, "the past angles end too soon");
        tables.past_angles[layer.first_table] = angles.data();
    }
    return tables;
}

void Cache::read_batch(const Record& batch, const Batch& checked) {
    const std::span<const Sequence> sequences = checked.sequences;
    arena_ = read_arena(batch);
    observed_ = batch.optional_array<float>("observed", checked.rows * observed_width_);
    sequences_.clear(), whole_sequences_.clear(), blocks_.clear();
    const int each = std::max(1, kQueryBlockRows / most_queries_);
    scratch_floats_ = 0;
    for (int index = 0, row = 0; index < int(sequences.size()); row += sequences[index++].tokens) {
        const int tokens = sequences[index].tokens;
        const Tables& tables = sequences_.emplace_back(read_tables(batch, index, tokens));
        whole_sequences_.push_back({index, row, 0, tokens, tokens <= each});
        for (const Layer& layer : layers_) {
            Attention job = job_for(layer, whole_sequences_.back(), 0);
            for (int table = 0; table < layer.tables; ++table) {
                job.first_slot = tables.slots[layer.first_table + table];
                check_table(job, tables.length, arena_.size(), true);
                job.table.open_lines += 2 * tables.length, job.table.packed_lines += 2 * tables.length;
            }
            job.tokens = std::min(tokens, each);
            scratch_floats_ = std::max(scratch_floats_, job.scratch_floats());
        }
        // Late blocks see the most slots, so they start first.
        for (int done = (tokens - 1) / each * each; done >= 0; done -= each)
            blocks_.push_back({index, row + done, done, std::min(each, tokens - done), tokens <= each});
    }
}

Attention Cache::job_for(const Layer& layer, const QueryBlock& block, int head) const {
    const Tables& tables = sequences_[block.sequence];
    Attention job = layer.shape;
    const size_t group = head / job.latents.heads, table = layer.first_table + group;
    const int32_t* lines = tables.lines + 2 * table * tables.length;
    job.table = {arena_.data(), lines, lines + tables.length};
    job.first_slot = tables.slots[table] + block.done, job.tokens = block.tokens;
    if (job.latents.keys) {
        const size_t before = group * job.latents.heads * job.head_size;
        job.latents.keys += before * job.shape.key_width, job.latents.values += before * job.shape.value_width;
        job.latents.member = head % job.latents.heads, job.latents.past_angles = tables.past_angles[layer.first_table];
    }
    if (tables.sparse_index.data && !job.window) {
        job.sparse_index = tables.sparse_index;
        job.sparse_index.data += table * job.sparse_index.bytes(job.head_size);
    }
    return job;
}

// A few long heads would leave threads idle, so then each head's segments are shared among all of them.
bool Cache::share_out(const Layer& layer) {
    const int jobs = int(blocks_.size()) * layer.kv_heads;
    shares_.clear(), joins_.clear();
    if (threads_ == 1 || jobs >= 4 * threads_ || (blocks_.size() == 1 && jobs % threads_ == 0)) return false;
    std::vector<size_t> starts{0};
    for (int task = 0; task < jobs; ++task) {
        const Attention job = job_for(layer, blocks_[task / layer.kv_heads], task % layer.kv_heads);
        if (job.tokens > kMostSharedTokens || job.sparse_index.data) return false;
        const int parts = std::min(threads_, job.segments());
        joins_.push_back({task / layer.kv_heads, task % layer.kv_heads, {}});
        for (int part = 0; part < parts; ++part) {
            const Share share{job.segments() * part / parts, job.segments() * (part + 1) / parts, nullptr};
            shares_.push_back({joins_.back().block, joins_.back().head, share});
        }
        starts.push_back(starts.back() + job.segments() * job.segment_floats());
    }
    if (shares_.size() == joins_.size()) return false;
    shared_sums_.reserve(std::bit_ceil(starts.back() * sizeof(float)));
    for (auto* tasks : {&shares_, &joins_})
        for (Task& task : *tasks)
            task.share.sums = shared_sums_.as<float>() + starts[task.block * layer.kv_heads + task.head];
    return true;
}

void Cache::attend(ThreadPool::Region& region, const Layer& layer, const AttentionRows& all, Rows scratch) {
    auto bound = [&](const QueryBlock& block, int head) {
        Attention job = job_for(layer, block, head);
        auto from = [&](Rows rows, size_t stride) { return Rows{rows[block.first_row] + head * stride, rows.stride}; };
        const size_t outputs = job.queries_per_token * job.head_size;
        job.queries = from(all.queries, job.queries_per_token * job.head_stride);
        job.keys = from(all.keys, job.head_stride), job.values = from(all.values, job.head_stride);
        job.angles = from(all.angles, 0), job.output = from(all.output, outputs);
        if (observed_) job.observed = from({observed_ + layer.observed_before, observed_width_}, outputs);
        return job;
    };
    // A task writes its own tokens only if no other task reads them.
    const bool shared = share_out(layer), writes_first = shared || layer.tables < layer.kv_heads;
    if (writes_first || blocks_.size() > whole_sequences_.size())
        region.run(int(whole_sequences_.size()) * layer.tables, [&](int task, int worker) {
            const QueryBlock& sequence = whole_sequences_[task / layer.tables];
            if (writes_first || !sequence.whole)
                kernels_.write_tokens(bound(sequence, task % layer.tables * layer.shape.latents.heads),
                                      scratch[worker]);
        });
    if (shared) {
        for (const auto* tasks : {&shares_, &joins_})
            region.run(int(tasks->size()), [&](int index, int worker) {
                const Task& task = (*tasks)[index];
                kernels_.attend(bound(blocks_[task.block], task.head), &task.share, scratch[worker]);
            });
        return;
    }
    const int blocks = int(blocks_.size());
    region.run(blocks * layer.kv_heads, [&](int task, int worker) {
        const QueryBlock& block = blocks_[task % blocks];
        const Attention job = bound(block, task / blocks);
        if (block.whole && !writes_first) kernels_.write_tokens(job, scratch[worker]);
        kernels_.attend(job, nullptr, scratch[worker]);
    });
}

void run_page_job(Device& device, const Record& record) {
    const AttentionKernels& kernels = device.kernels<AttentionKernels>();
    const bool writes = record.kind == "write_pages";
    Attention shape = read_shape(record, record.integer("rotary", 0, kMaxHeadSize));
    require(holds_heads(shape) && (writes || !shape.sketch), "these pages do not hold whole heads");
    const size_t tables = record.integer("tables"), length = record.integer("table_length"), size = shape.head_size;
    const size_t tokens = shape.tokens = record.integer("tokens"), width = tables * size;
    const std::span<uint8_t> arena = read_arena(record);
    const int32_t* lines = record.array<int32_t>("lines", 2 * tables * length);
    const int32_t* slots = record.array<int32_t>("slots", writes ? tables : tables * tokens);
    float *keys = record.array<float>("keys", tokens * width), *values = record.array<float>("values", tokens * width);
    shape.angles = {record.array<float>("angles", tokens * shape.rotary), size_t(shape.rotary)};
    auto job_for = [&](size_t table) {
        Attention job = shape;
        job.keys = {keys + table * size, width}, job.values = {values + table * size, width};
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
    const size_t each = size_t(3) * kPageSlots * shape.shape.padded();
    const Memory scratch(writes && shape.shape.packs() ? each * sizeof(float) * device.pool.threads() : 0);
    ThreadPool::Region(device.pool).run(int(tables), [&](int table, int worker) {
        if (!writes) return kernels.read_tokens(job_for(table), slots + table * tokens);
        kernels.write_tokens(job_for(table), shape.shape.packs() ? scratch.as<float>() + worker * each : nullptr);
    });
}

}  // namespace taut
