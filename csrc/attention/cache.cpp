#include "attention/cache.h"

#include <bit>

#include "attention/records.h"

namespace taut {
namespace {

constexpr int kQueryBlockRows = 96;
constexpr int kMostSharedTokens = 16;   // More tokens than this give the threads enough blocks.
constexpr int kLeastLatentQueries = 4;  // With fewer, a thread spends its time on reading the latents.

void read_scoring(const Record& record, int heads, Attention& job) {
    job.window = record.integer("window", 0, 1 << 30), job.chunk = record.integer("chunk", 0, 1 << 30);
    job.scale = float(record.number("scale")), job.cap = float(record.number("cap"));
    job.sinks = record.optional_array<float>("sinks", heads);
    job.growth = {float(record.number("growth_beta")), record.integer("growth_period", 1, 1 << 30),
                  record.integer("growth_offset", 0)};
}

// Latent attention has a single KV head, so its query heads are dealt out as if each thread had one of its own.
int latent_parts(int heads, int threads) {
    int parts = std::clamp(heads / kLeastLatentQueries, 1, threads);
    while (heads % parts) --parts;
    return parts;
}

}  // namespace

Cache::Layer Cache::add_layer(const Record& record, int rotary) {
    Layer layer{read_shape(record, rotary),
                record.integer("heads", 1, 4096),
                0,
                0,
                record.integer("first_table", 0),
                observed_width_,
                record.flag("writes"),
                record.flag("evicts"),
                indexed_tables_};
    Attention& job = layer.shape;
    layer.kv_heads = layer.tables = record.integer("kv_heads", 1, layer.heads);
    require(layer.heads % layer.kv_heads == 0, "KV heads must divide the query heads");
    job.head_stride = record.integer("head_stride", job.head_size, 1 << 16);
    read_scoring(record, layer.heads, job);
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
    if (job.latent) {
        require(layer.kv_heads == 1 && !job.latents.keys, "latent attention has one KV head, and no bases");
        layer.kv_heads = job.latents.heads = latent_parts(layer.heads, threads_);
    }
    job.queries_per_token = layer.heads / layer.kv_heads;
    require(layer.writes ? layer.first_table == tables_ : layer.first_table + layer.tables <= tables_,
            "a layer must write the next tables, or read earlier ones");
    if (layer.writes) tables_ += layer.tables, observed_width_ += size_t(layer.heads) * (job.head_size + job.latent);
    has_readers_ |= !layer.writes;
    if (layer.is_indexed) indexed_tables_ += layer.tables, indexed_head_size_ = job.head_size;
    most_queries_ = std::max(most_queries_, job.queries_per_token);
    return layers_.emplace_back(layer);
}

Cache::Tables Cache::read_tables(const Record& batch, int index, int tokens) const {
    const std::string suffix = ' ' + std::to_string(index);
    const std::span<int32_t> lines = batch.array<int32_t>("tables" + suffix);
    Tables tables{lines.data(), batch.array<int32_t>("slots" + suffix, tables_), lines.size() / 2 / tables_, 0, {}, {}};
    require(tables.length * 2 * tables_ == lines.size(), "the page tables have the wrong size");
    if (const int32_t* facts = batch.optional_array<int32_t>("selection" + suffix, 6)) {
        SparseIndex& sparse_index =
            tables.sparse_index = {nullptr, facts[0], facts[1], facts[2], facts[3], facts[4], facts[5]};
        require(std::all_of(facts, facts + 6, [](int fact) { return fact > 0 && fact <= kMaxExtent; }) &&
                    sparse_index.tokens <= sparse_index.capacity &&
                    (sparse_index.bits == 4 || sparse_index.bits == 8 || sparse_index.bits == 16),
                "a selection is out of range");
        for (const Layer& layer : layers_)
            require(!layer.is_indexed || (layer.shape.head_size == indexed_head_size_ && !layer.shape.latent),
                    "the keys and values of a sparse index must have one size");
        sparse_index.data =
            batch.array<uint8_t>("sparse_index" + suffix, indexed_tables_ * sparse_index.bytes(indexed_head_size_));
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

int Cache::tokens_in_block() const { return std::max(1, kQueryBlockRows / most_queries_); }

// Splits a run of tokens into blocks. Late blocks see the most slots, so they start first.
void Cache::add_blocks(std::vector<QueryBlock>& blocks, const QueryBlock& run) const {
    const int each = tokens_in_block();
    for (int at = round_up(run.tokens, each) - each; at >= 0; at -= each)
        blocks.push_back({run.sequence, run.first_row + at, run.done + at, std::min(each, run.tokens - at), run.whole});
}

void Cache::find_wanted_blocks(const Batch& batch) {
    int first = 0;
    for (const QueryBlock& sequence : whole_sequences_) {
        const int end = sequence.first_row + sequence.tokens;
        const int count = int(std::ranges::lower_bound(batch.wanted, end) - batch.wanted.begin()) - first;
        require(!count || batch.wanted[first] == end - count, "the wanted rows must be the last of their sequence");
        add_blocks(wanted_blocks_, {sequence.sequence, first, sequence.tokens - count, count, false});
        first += count;
    }
}

void Cache::read_batch(const Record& batch, const Batch& checked) {
    const std::span<const Sequence> sequences = checked.sequences;
    arena_ = read_arena(batch);
    observed_ = batch.optional_array<float>("observed", checked.rows * observed_width_);
    sequences_.clear(), whole_sequences_.clear(), blocks_.clear(), wanted_blocks_.clear();
    const int each = tokens_in_block();
    scratch_floats_ = 0, rows_ = checked.rows;
    for (int index = 0, row = 0; index < int(sequences.size()); row += sequences[index++].tokens) {
        const int tokens = sequences[index].tokens;
        Tables& tables = sequences_.emplace_back(read_tables(batch, index, tokens));
        tables.first_position = checked.positions[row];
        require(tables.first_position >= 0 && tables.first_position <= 1 << 30, "a position is out of range");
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
        add_blocks(blocks_, whole_sequences_.back());
    }
    if (has_readers_) find_wanted_blocks(checked);
}

Attention Cache::job_for(const Layer& layer, const QueryBlock& block, int head) const {
    const Tables& tables = sequences_[block.sequence];
    Attention job = layer.shape;
    const size_t group = head / job.latents.heads, table = layer.first_table + group;
    const int32_t* lines = tables.lines + 2 * table * tables.length;
    job.table = {arena_.data(), lines, lines + tables.length};
    job.first_slot = tables.slots[table] + block.done, job.tokens = block.tokens;
    job.first_position = tables.first_position + block.done;
    if (job.sinks) job.sinks += head * job.queries_per_token;
    if (job.latents.keys) {
        const size_t before = group * job.latents.heads * job.head_size;
        job.latents.keys += before * job.shape.key_width, job.latents.values += before * job.shape.value_width;
        job.latents.member = head % job.latents.heads, job.latents.past_angles = tables.past_angles[layer.first_table];
    }
    if (tables.sparse_index.data && layer.is_indexed) {
        job.sparse_index = tables.sparse_index;
        job.sparse_index.data += (layer.first_indexed + group) * job.sparse_index.bytes(job.head_size);
    }
    return job;
}

// A few long heads would leave threads idle, so then each head's segments are shared among all of them.
bool Cache::share_out(const Layer& layer, std::span<const QueryBlock> blocks, int balanced_tasks) {
    const int jobs = int(blocks.size()) * layer.kv_heads;
    shares_.clear(), joins_.clear();
    if (threads_ == 1 || jobs >= 4 * threads_ || (blocks.size() == 1 && jobs % balanced_tasks == 0)) return false;
    std::vector<size_t> starts{0};
    for (int task = 0; task < jobs; ++task) {
        const Attention job = job_for(layer, blocks[task / layer.kv_heads], task % layer.kv_heads);
        if (job.tokens > kMostSharedTokens || job.sparse_index.data) return false;
        const int parts = std::min(std::max(threads_, ceil_div(balanced_tasks, jobs)), job.segments());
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

void Cache::attend(ThreadPool::Region& region, const Layer& layer, const AttentionRows& all, int rows, Rows scratch) {
    const std::vector<QueryBlock>& blocks = rows == rows_ ? blocks_ : wanted_blocks_;
    auto bound = [&](const QueryBlock& block, int head) {
        Attention job = job_for(layer, block, head);
        auto from = [&](Rows rows, size_t stride) { return Rows{rows[block.first_row] + head * stride, rows.stride}; };
        const size_t queries = job.queries_per_token, kv_stride = job.latent ? 0 : job.head_stride;
        job.queries = from(all.queries, queries * job.head_stride);
        job.latent_queries = from(all.latent_queries, queries * job.latent);
        job.keys = from(all.keys, kv_stride), job.values = from(all.values, kv_stride);
        job.angles = from(all.angles, 0), job.output = from(all.output, queries * job.value_size());
        if (observed_ && layer.writes)
            job.observed =
                from({observed_ + layer.observed_before, observed_width_}, queries * (job.head_size + job.latent));
        return job;
    };
    // A task writes its own tokens only if no other task reads them.
    const bool shared = share_out(layer, blocks, region.balanced_tasks());
    const bool writes_first = shared || layer.tables < layer.kv_heads;
    if (layer.writes && (writes_first || blocks.size() > whole_sequences_.size()))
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
                kernels_.attend(bound(blocks[task.block], task.head), &task.share, scratch[worker]);
            });
        return;
    }
    const int count = int(blocks.size());
    region.run(count * layer.kv_heads, [&](int task, int worker) {
        const QueryBlock& block = blocks[task % count];
        const Attention job = bound(block, task / count);
        if (layer.writes && block.whole && !writes_first) kernels_.write_tokens(job, scratch[worker]);
        kernels_.attend(job, nullptr, scratch[worker]);
    });
}

}  // namespace taut
