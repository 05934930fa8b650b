// Runs a plan on a ragged batch. Prefill, decode and batches of both are this one call.
//
// Steps that touch a single row are fused into one phase, so a row passes through all of them while it is in L1.
// Products and attention are phases of their own. Each output is computed by one task, in a fixed order, so the
// result depends on neither the thread count nor the rest of the batch.
#pragma once

#include <functional>

#include "linear/checked.h"
#include "lm/cache.h"
#include "lm/experts.h"
#include "runtime/memory.h"
#include "runtime/program.h"

namespace taut {

class Executor final : public Program {
   public:
    // The records' arrays must outlive the executor. taut.kernels.program says what each kind of record holds.
    Executor(const Kernels& kernels, ThreadPool& pool, std::span<const Record> program);
    Executor(const Executor&) = delete;

    void run(const Record& batch) override;
    void map(std::span<const float> input, std::span<float> output, std::span<const float> bias,
             Memory& working) override;

    // For a program that maps each row of its first buffer to a row of its second, and needs nothing else.
    void check_maps() const;
    int inputs() const { return buffers_[0].width; }
    int outputs() const { return buffers_[1].width; }
    size_t working_bytes(int rows, int threads) { return lay_out_memory(nullptr, rows, threads, 0); }
    void map_rows(ThreadPool::Region&, const Memory& working, const float* input, float* output, int rows);

   private:
    struct Buffer {
        int width;
        bool external, per_worker;
        bool holds_all_rows = false;  // Otherwise only the wanted ones.
        Rows rows{};
    };
    struct View {
        int buffer, offset, width;
    };
    // Where an operand lies among those of its step, for each row of the batch.
    struct Slot {
        size_t bytes_before, groups_before;
    };
    struct Target {
        CheckedMatrix weights;
        View input, output;
        Slot slot;
    };
    using RowStep = std::function<void(int row, int worker)>;
    using Phase = std::function<void(ThreadPool::Region&)>;

    void add_matrix(const Record&);
    void add_embed(const Record&);
    void add_angles(const Record&);
    void add_normalize(const Record&);
    void add_activate(const Record&);
    void add_add(const Record&);
    void add_gather(const Record&);
    void add_couple(const Record&);
    void add_project(const Record&);
    void add_attend(const Record&);
    void add_experts(const Record&);
    void add_select(const Record&);
    void add_phase(Phase);
    void close_row_phase();
    View view(const Record&, size_t index, int width = -1);
    const CheckedMatrix& weights(const Record&, size_t index) const;

    void read_batch(const Record&);
    // Returns the bytes that it takes.
    size_t lay_out_memory(uint8_t* start, size_t rows, size_t threads, size_t attention_floats);
    void run_phases(ThreadPool::Region&);
    void multiply(ThreadPool::Region&, const std::vector<Target>&);

    Rows rows_of(View v, int first = 0) const {
        const Rows& rows = buffers_[v.buffer].rows;
        return {rows[first] + v.offset, rows.stride};
    }
    float* at(View v, int row, int worker) const {
        return rows_of(v, buffers_[v.buffer].per_worker ? worker : row).data;
    }
    Operand operand(Slot slot) const {
        const size_t rows = rows_, groups = rows * slot.groups_before;
        return {operands_.data + rows * slot.bytes_before, operands_.scales + groups, operands_.sums + groups, rows_};
    }
    float* scratch(int worker) const { return scratch_ + worker * scratch_floats_; }

    const Kernels& kernels_;
    ThreadPool& pool_;
    std::vector<Buffer> buffers_;
    std::vector<CheckedMatrix> weights_;
    std::vector<RowStep> open_row_steps_;
    std::vector<Phase> phases_;
    std::vector<std::unique_ptr<Executor>> parts_;  // Those that no step has claimed yet.
    bool selected_ = false, needs_batch_ = false;
    int token_limit_ = INT32_MAX, position_limit_ = INT32_MAX;
    int widest_input_ = 0;
    Slot operand_row_{};  // The room that the widest step needs.

    Memory working_;
    Cache cache_;
    ExpertMemory expert_memory_;

    // The call in progress.
    int rows_ = 0;
    std::span<const int32_t> tokens_, positions_, wanted_;
    std::span<const Sequence> sequences_;
    std::vector<bool> long_rows_;
    Operand operands_{};
    float* scratch_ = nullptr;
    size_t scratch_floats_ = 0;
};

}  // namespace taut
