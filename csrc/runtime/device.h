// A device is one tier's kernels, a pool of threads, and a registry of the record kinds that the families handle.
#pragma once

#include <any>
#include <map>
#include <memory>

#include "runtime/program.h"
#include "runtime/thread_pool.h"

namespace taut {

class Device;

// A job runs one record to its end.
using Job = void (*)(Device&, const Record&);

// A program is registered under the kind of its first record. The records' arrays must outlive it.
using MakeProgram = std::unique_ptr<Program> (*)(Device&, std::span<const Record>);
constexpr char kAnyOtherKind[] = "";

// A family defines one of these as a constant. Every new device then calls its function, which adds the record kinds.
struct Family {
    explicit Family(void (*add_kinds)(Device&));
};

// Says that a library of kernels is missing or damaged, or that this CPU cannot run it.
struct LoadError : std::runtime_error {
    using std::runtime_error::runtime_error;
};

class Device {
   public:
    // `folder` holds the libraries of kernels.
    Device(const std::string& folder, const std::string& tier, int threads, ThreadPool::Team team = nullptr);

    void run_job(const Record&);
    std::unique_ptr<Program> compile(std::span<const Record>);

    // Returns a family's function table. The first call loads its library, so a program pays only for those it uses.
    template <class Table>
    const Table& kernels() const {
        return *static_cast<const Table*>(table_of(Table::kFamily));
    }

    // A handler is a Job, a MakeProgram, or a type that another layer defines, such as the executor's AddStep.
    template <class Handler>
    void add(const std::string& kind, std::type_identity_t<Handler> handler) {
        if (find<Handler>(kind)) throw std::logic_error("two handlers are registered as " + kind);
        handlers_.emplace(kind, handler);
    }

    // Returns null if no family has such a handler for this kind.
    template <class Handler>
    Handler find(const std::string& kind) const {
        for (auto [at, end] = handlers_.equal_range(kind); at != end; ++at)
            if (const Handler* handler = std::any_cast<Handler>(&at->second)) return *handler;
        return nullptr;
    }

    ThreadPool pool;

   private:
    const void* table_of(const char* family) const;

    const std::string folder_, tier_;
    mutable std::map<std::string, const void*> tables_;
    std::multimap<std::string, std::any> handlers_;
};

}  // namespace taut
