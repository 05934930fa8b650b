// Turns a program's records into the executor's phases, checking every size on the way.
#include <algorithm>

#include "graph/executor.h"

namespace taut {

Executor::Executor(Device& device, std::span<const Record> program) : device_(device) {
    for (size_t index = 0; index < program.size(); ++index) {
        const Record& record = program[index];
        if (record.kind == "part") {
            const auto own = program.subspan(index + 1, record.integer("records", 1, int(program.size() - index - 1)));
            require(std::ranges::count(own, "part", &Record::kind) == 0, "a part has no parts");
            parts_.emplace_back(std::make_unique<Executor>(device, own))->check_maps();
            index += own.size();
        } else if (record.kind == "buffer") {
            buffers_.push_back({record.integer("width"), record.flag("external"), record.flag("per_worker")});
            require(!buffers_.back().external || !buffers_.back().per_worker, "an external buffer holds every row");
        } else {
            add_step(record);
        }
    }
    close_row_phase();
}

void Executor::add_step(const Record& record) {
    if (record.kind == "select") return add_select(record);
    if (const AddStep add = device_.find<AddStep>(record.kind)) return add(*this, record);
    if (const ReadRowStep read = device_.find<ReadRowStep>(record.kind)) return add_row_step(record, read);
    record.fail("this kind", "is unknown");
}

void Executor::add_row_step(const Record& record, ReadRowStep read) {
    if (record.views.size() > kMaxRowViews) record.fail("views", "are too many");
    const std::vector<View> views = all_views(record);
    add_row_work([this, views, function = read(record)](int row, int worker) {
        float* starts[kMaxRowViews];
        for (size_t index = 0; index < views.size(); ++index) starts[index] = at(views[index], row, worker);
        function(starts);
    });
}

// From this step on, only the wanted rows are computed.
void Executor::add_select(const Record& record) {
    require_whole_batch(record);
    add_phase([this, live = all_views(record)](ThreadPool::Region&) {
        const std::span<const int32_t> wanted = batch_.wanted;
        batch_.rows = int(wanted.size());
        for (View v : live)
            for (int row = 0; row < batch_.rows; ++row)
                if (wanted[row] != row) std::copy_n(rows_of(v)[wanted[row]], v.width, rows_of(v)[row]);
    });
    selected_ = true;
}

View Executor::view(const Record& record, size_t index, int width) {
    width = record.view_width(index, width);
    const int number = record.views[index][0], offset = record.views[index][1];
    if (number < 0 || size_t(number) >= buffers_.size()) record.fail("a view", "names no buffer");
    Buffer& buffer = buffers_[number];
    if (offset < 0 || width < 1 || width > buffer.width - offset) record.fail("a view", "leaves its buffer");
    buffer.holds_all_rows |= !selected_;
    return {number, offset, width};
}

std::vector<View> Executor::all_views(const Record& record) {
    std::vector<View> views;
    for (size_t index = 0; index < record.views.size(); ++index) views.push_back(view(record, index));
    return views;
}

void Executor::require_whole_batch(const Record& record) {
    if (selected_) record.fail("this step", "needs every row, so it cannot follow the selection");
    needs_batch_ = true;
}

std::vector<std::unique_ptr<Executor>> Executor::take_parts() {
    needs_batch_ = true;  // A map may run inside a task, where a step cannot allocate memory for its parts.
    return std::exchange(parts_, {});
}

void Executor::add_phase(Phase phase) {
    close_row_phase();
    phases_.push_back(std::move(phase));
}

void Executor::close_row_phase() {
    if (open_row_work_.empty()) return;
    phases_.push_back([steps = std::exchange(open_row_work_, {}), this](ThreadPool::Region& region) {
        region.run_ranges(batch_.rows, {.least = 4, .most = 32}, [&](int first, int last, int worker) {
            for (int row = first; row < last; ++row)
                for (const RowWork& step : steps) step(row, worker);
        });
    });
}

namespace {

std::unique_ptr<Program> make_executor(Device& device, std::span<const Record> records) {
    return std::make_unique<Executor>(device, records);
}

const Family graph([](Device& device) { device.add<MakeProgram>(kAnyOtherKind, make_executor); });

}  // namespace
}  // namespace taut
