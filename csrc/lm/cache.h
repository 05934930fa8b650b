// The attention steps of a program, and the pages that a batch brings for them. The pages belong to the caller.
#pragma once

#include "lm/contract.h"
#include "runtime/memory.h"
#include "runtime/record.h"
#include "runtime/thread_pool.h"

namespace taut {

struct Sequence {
    int tokens, long_context;
};

// The buffers of one step, from the batch's first row.
struct AttentionRows {
    Rows queries, keys, values, angles, output;
};

class Cache {
   public:
    Cache(const Kernels& kernels, int threads) : kernels_(kernels), threads_(threads) {}

    struct Layer {
        Attention shape;
        int heads, kv_heads, tables, first_table;
        size_t observed_before;
    };
    Layer add_layer(const Record&, int rotary);
    bool is_empty() const { return layers_.empty(); }

    // Checks every page that the batch will touch, and returns the floats of scratch that a thread needs.
    size_t read_batch(const Record&, std::span<const Sequence>, int rows);
    void attend(ThreadPool::Region&, const Layer&, const AttentionRows&, Rows scratch);

   private:
    struct Tables {
        const int32_t *lines, *slots;  // [table][open, sealed][page], and the slots in use in each table.
        size_t length;
        Digest digest;                          // Of the first table.
        std::vector<const float*> past_angles;  // Of each layer with latents.
    };
    struct QueryBlock {
        int sequence, first_row, done, tokens;
        bool whole;
    };
    struct Task {
        int block, head;
        Share share;
    };

    Tables read_tables(const Record&, int index, int tokens) const;
    Attention job_for(const Layer&, const QueryBlock&, int head) const;
    bool share_out(const Layer&);

    const Kernels& kernels_;
    const int threads_;
    std::vector<Layer> layers_;
    int tables_ = 0, most_queries_ = 0;
    size_t observed_width_ = 0;

    // The call in progress.
    std::span<uint8_t> arena_;
    float* observed_ = nullptr;
    std::vector<Tables> sequences_;
    std::vector<QueryBlock> whole_sequences_, blocks_;
    std::vector<Task> shares_, joins_;
    Memory shared_sums_;
};

// The jobs "write_pages" and "read_pages", which move tokens between arrays and the pages of several tables.
void run_page_job(const Kernels&, ThreadPool&, const Record&);

}  // namespace taut
