// Runs a program's attention steps on the pages that a batch brings. The pages belong to the caller.
#pragma once

#include "attention/contract.h"
#include "graph/executor.h"

namespace taut {

// Holds the buffers of one step, from the batch's first row.
struct AttentionRows {
    Rows queries, keys, values, latent_queries, angles, output;
};

class Cache final : public StepState {
   public:
    explicit Cache(const Device& device)
        : kernels_(device.kernels<AttentionKernels>()), threads_(device.pool.threads()) {}

    struct Layer {
        Attention shape;
        int heads, kv_heads, tables, first_table;
        size_t observed_before;
        bool writes;        // Otherwise it reads the tables of an earlier layer.
        bool is_indexed;    // A sequence's sparse index holds some of its tokens.
        int first_indexed;  // The index has only the tables of such layers, and counts them anew.
    };
    Layer add_layer(const Record&, int rotary);

    // Checks every page that the batch will touch.
    void read_batch(const Record&, const Batch&) override;
    size_t scratch_floats(size_t) const override { return scratch_floats_; }
    // A layer that writes nothing may follow the selection, and then gets only the wanted rows.
    void attend(ThreadPool::Region&, const Layer&, const AttentionRows&, int rows, Rows scratch);

   private:
    struct Tables {
        const int32_t *lines, *slots;  // [table][open, packed][page], and the slots in use in each table.
        size_t length;
        int first_position;
        SparseIndex sparse_index;               // Points at the first table's index.
        std::vector<const float*> past_angles;  // Each layer with latents has an entry.
    };
    struct QueryBlock {
        int sequence, first_row, done, tokens;
        bool whole;
    };
    struct Task {
        int block, head;
        Share share;
    };

    void add_blocks(std::vector<QueryBlock>&, const QueryBlock& run) const;
    void find_wanted_blocks(const Batch&);
    int tokens_in_block() const;
    Tables read_tables(const Record&, int index, int tokens) const;
    Attention job_for(const Layer&, const QueryBlock&, int head) const;
    bool share_out(const Layer&, std::span<const QueryBlock>, int balanced_tasks);

    const AttentionKernels& kernels_;
    const int threads_;
    std::vector<Layer> layers_;
    int tables_ = 0, most_queries_ = 0, indexed_tables_ = 0, indexed_head_size_ = 0;
    bool has_readers_ = false;
    size_t observed_width_ = 0;

    // These describe the call in progress.
    std::span<uint8_t> arena_;
    float* observed_ = nullptr;
    size_t scratch_floats_ = 0;
    int rows_ = 0;
    std::vector<Tables> sequences_;
    std::vector<QueryBlock> whole_sequences_, blocks_, wanted_blocks_;
    std::vector<Task> shares_, joins_;
    Memory shared_sums_;
};

}  // namespace taut
