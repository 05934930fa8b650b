// Runs a list of steps on a ragged batch. Prefill, decode and batches of both are this one call.
//
// The executor knows buffers, nested programs and the selection of rows. Every other step comes from the device's
// registry, where a family adds it as a ReadRowStep or an AddStep.
//
// Steps that touch a single row are fused into one phase, so a row passes through all of them while it is in L1.
// Products and attention are phases of their own. Each output is computed by one task, in a fixed order, so the
// result depends on neither the thread count nor the rest of the batch.
#pragma once

#include "graph/row_step.h"
#include "runtime/basics.h"
#include "runtime/device.h"

namespace taut {

class Executor;

// Checks a record, and adds its work to the executor with add_row_work or add_phase.
using AddStep = void (*)(Executor&, const Record&);

// A view is a range of columns in a buffer.
struct View {
    int buffer, offset, width;
};

struct Sequence {
    int tokens, long_context;
};

// Describes the call in progress. A program that only maps rows gets nothing but their number.
struct Batch {
    int rows = 0;  // After the "select" step, this counts only the wanted rows.
    std::span<const int32_t> tokens, positions, wanted;
    std::span<const Sequence> sequences;
};

// Hands out consecutive parts of the working memory. Without a start, it only counts their bytes.
struct Layout {
    uint8_t* start;
    size_t used = 0;

    template <class T>
    void take(T*& pointer, size_t count) {
        if (start) pointer = reinterpret_cast<T*>(start + used);
        used += (count * sizeof(T) + 63) / 64 * 64;
    }
};

// Holds what several steps of one program share. The executor calls these methods, in this order, before any step runs.
struct StepState {
    virtual ~StepState() = default;
    // Checks and keeps the steps' own fields of the batch's record. A program that only maps rows skips this.
    virtual void read_batch(const Record&, const Batch&) {}
    // Returns the floats of scratch that each thread needs.
    virtual size_t scratch_floats(size_t /*rows*/) const { return 0; }
    virtual void lay_out(Layout&, size_t /*rows*/) {}
};

class Executor final : public Program {
   public:
    using RowWork = std::function<void(int row, int worker)>;
    using Phase = std::function<void(ThreadPool::Region&)>;

    // The records' arrays must outlive the executor. taut.kernels.program says what each kind of record holds.
    Executor(Device& device, std::span<const Record> program);
    Executor(const Executor&) = delete;

    // A batch that has the flag "paused" runs for about its "seconds", and sets the flag if it has not finished. Given
    // again, it goes on from there. Other batches may run in between, and may move the KV cache.
    void run(const Record& batch) override;
    void map(std::span<const float> input, std::span<float> output, std::span<const float> bias,
             Memory& working) override;

    // These serve a program that maps each row of its first buffer to a row of its second, and needs nothing else.
    int inputs() const { return buffers_[0].width; }
    int outputs() const { return buffers_[1].width; }
    size_t working_bytes(int rows, int threads) { return lay_out_memory(nullptr, rows, threads); }
    void map_rows(ThreadPool::Region&, const Memory& working, const float* input, float* output, int rows);

    // An AddStep calls these.
    Device& device() const { return device_; }
    // Checks one of the record's views, and also its width unless that is negative.
    View view(const Record&, size_t index, int width = -1);
    void add_row_work(RowWork work) { open_row_work_.push_back(std::move(work)); }
    void add_phase(Phase);
    // Declares that a step reads the batch, so it cannot follow the "select" step or be part of a map.
    void require_whole_batch(const Record&);
    // Returns the programs of the "part" records that no step has claimed yet.
    std::vector<std::unique_ptr<Executor>> take_parts();
    // Returns this program's one object of a class derived from StepState, which is made from the device on first use.
    template <class State>
    State& state() {
        for (const auto& state : states_)
            if (auto* found = dynamic_cast<State*>(state.get())) return *found;
        return static_cast<State&>(*states_.emplace_back(std::make_unique<State>(device_)));
    }

    // A running step calls these.
    const Batch& batch() const { return batch_; }
    Rows rows_of(View v, int first = 0) const {
        const Rows& rows = buffers_[v.buffer].rows;
        return {rows[first] + v.offset, rows.stride};
    }
    float* at(View v, int row, int worker) const {
        return rows_of(v, buffers_[v.buffer].per_worker ? worker : row).data;
    }
    // The scratch has a row for each worker.
    Rows scratch() const { return scratch_; }

   private:
    struct Buffer {
        int width;
        bool external, per_worker;
        bool holds_all_rows = false;  // Otherwise it holds only the wanted ones.
        Rows rows{};
    };

    // Holds what a paused batch needs to go on.
    struct Sliced {
        Memory working;
        std::array<size_t, 3> sizes{};
        size_t next_phase = 0;
        int rows = 0;
        std::vector<double> row_seconds;
    };

    std::vector<View> all_views(const Record&);
    void add_step(const Record&);
    void add_row_step(const Record&, ReadRowStep);
    void add_select(const Record&);
    void close_row_phase();
    void check_maps() const;

    void read_batch(const Record&);
    // Returns the bytes that the layout takes.
    size_t lay_out_memory(uint8_t* start, size_t rows, size_t threads);
    void run_phases(ThreadPool::Region&);
    // Returns whether phases are left.
    bool run_slice(ThreadPool::Region&, double seconds);
    void add_bias(ThreadPool::Region&, const float* bias);

    Device& device_;
    std::vector<Buffer> buffers_;
    std::vector<std::unique_ptr<StepState>> states_;
    std::vector<RowWork> open_row_work_;
    std::vector<Phase> phases_;
    std::vector<std::unique_ptr<Executor>> parts_;
    bool selected_ = false, needs_batch_ = false;
    RowFunction add_bias_;

    Memory working_;
    Sliced sliced_;
    Batch batch_;
    Rows scratch_{};
};

}  // namespace taut
