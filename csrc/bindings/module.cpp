// Defines taut.kernels._native. This is the only code that sees Python.
#include <nanobind/eval.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>

#include "os/cpu.h"
#include "os/os.h"
#include "runtime/device.h"
#include "runtime/tiers.h"

namespace nb = nanobind;
using namespace taut;

namespace {

// Keeps the Python buffers that native code points into alive and unmoved.
class Loans {
   public:
    Loans() = default;
    Loans(const Loans&) = delete;
    ~Loans() {
        for (Py_buffer& buffer : buffers_) PyBuffer_Release(&buffer);
    }

    std::span<uint8_t> borrow(nb::handle object, int flags = PyBUF_SIMPLE) {
        Py_buffer& buffer = buffers_.emplace_back();
        if (PyObject_GetBuffer(object.ptr(), &buffer, flags)) {
            buffers_.pop_back();
            throw nb::python_error();
        }
        return {static_cast<uint8_t*>(buffer.buf), size_t(buffer.len)};
    }

    // Reads a taut.kernels.program.Record.
    Record read(nb::handle object) {
        Record record;
        record.kind = nb::cast<std::string>(object.attr("kind"));
        record.views = nb::cast<decltype(record.views)>(object.attr("views"));
        record.matrices = nb::cast<decltype(record.matrices)>(object.attr("matrices"));
        record.numbers = nb::cast<decltype(record.numbers)>(object.attr("numbers"));
        record.names = nb::cast<decltype(record.names)>(object.attr("names"));
        for (auto [field, flags] : {std::pair{"arrays", PyBUF_SIMPLE}, std::pair{"results", PyBUF_WRITABLE}})
            for (auto [name, array] : nb::cast<nb::dict>(object.attr(field)))
                record.arrays[nb::cast<std::string>(name)] = borrow(array, flags);
        return record;
    }

    std::vector<Record> read_all(nb::handle objects) {
        std::vector<Record> records;
        for (nb::handle object : objects) records.push_back(read(object));
        return records;
    }

   private:
    std::deque<Py_buffer> buffers_;
};

// Releases the GIL, and takes it back now and then so that signal handlers run during a long call.
class Unlocked : Interruption {
   public:
    static inline PyObject* empty_function = nullptr;

    Unlocked() : state_(PyEval_SaveThread()) {}
    ~Unlocked() override { lock(); }

   private:
    bool should_stop() override {
        lock();
        // Entering a Python function also raises an exception that another thread has sent to this one.
        PyObject* result = PyErr_CheckSignals() ? nullptr : PyObject_CallNoArgs(empty_function);
        Py_XDECREF(result);
        state_ = PyEval_SaveThread();
        return !result;
    }

    void lock() {
        try {
            PyEval_RestoreThread(state_);
        } catch (...) {
            // Python is exiting and ends this daemon thread by unwinding it, which would abort the process.
            os::sleep_forever();
        }
    }

    PyThreadState* state_;
};

// Raises whatever a signal handler raised meanwhile.
template <class Work>
auto without_gil(const Work& work) {
    // The interrupted call holds the pool, so this one would wait for ever.
    if (Interruption::active()) throw std::runtime_error("a signal handler cannot run taut's kernels while they work");
    try {
        Unlocked unlocked;
        return work();
    } catch (const Interrupted&) {
        throw nb::python_error();
    }
}

template <class Float>
using Floats = nb::ndarray<Float, nb::c_contig, nb::device::cpu>;

struct BoundDevice : Device {
    Memory working;  // Whichever program is mapping rows uses this.
    BoundDevice(const std::string& folder, const std::string& tier, int threads, uintptr_t team)
        : Device(folder, tier, threads, reinterpret_cast<ThreadPool::Team>(team)) {}
};

struct BoundProgram {
    Loans loans;
    std::unique_ptr<Program> program;
    Memory& working;
    BoundProgram(BoundDevice& device, nb::list records)
        : program(device.compile(loans.read_all(records))), working(device.working) {}
};

}  // namespace

NB_MODULE(_native, module) {
    nb::set_leak_warnings(false);  // Daemon threads may hold a model when Python exits.
    Unlocked::empty_function = nb::eval("lambda: None", nb::dict()).release().ptr();
    nb::exception<LoadError>(module, "LoadError", nb::module_::import_("taut.errors").attr("TautError"));
    module.def("supported_tiers", supported_tiers);
    module.def("cpu_runs", os::cpu_runs);
    module.def("watch_signal", os::watch_signal);
    module.def("end_after", os::end_after);

    nb::class_<BoundDevice>(module, "Device")
        .def(nb::init<const std::string&, const std::string&, int, uintptr_t>())
        .def("run_job", [](BoundDevice& device, nb::handle job) {
            Loans loans;
            Record record = loans.read(job);
            without_gil([&] { device.run_job(record); });
        });

    nb::class_<BoundProgram>(module, "Program")
        .def(nb::init<BoundDevice&, nb::list>(), nb::keep_alive<1, 2>())
        .def(
            "map",
            [](BoundProgram& bound, Floats<const float> input, Floats<float> output, Floats<const float> bias) {
                without_gil([&] {
                    bound.program->map({input.data(), input.size()}, {output.data(), output.size()},
                                       {bias.data(), bias.is_valid() ? bias.size() : 0}, bound.working);
                });
            },
            nb::arg().noconvert(), nb::arg().noconvert(), nb::arg().noconvert().none())
        .def("run", [](BoundProgram& bound, nb::handle batch) {
            Loans loans;
            Record record = loans.read(batch);
            without_gil([&] { bound.program->run(record); });
        });
}
