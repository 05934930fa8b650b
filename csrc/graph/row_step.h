// A row step has no state, and computes each row of its output from the same row of its inputs.
#pragma once

#include <functional>

#include "runtime/record.h"

namespace taut {

constexpr size_t kMaxRowViews = 8;

// Computes one row. It gets the start of that row in each of the record's views, and must not throw.
using RowFunction = std::function<void(float* const* views)>;

// Checks a record and returns its function. The executor has checked that the views lie inside their buffers.
using ReadRowStep = RowFunction (*)(const Record&);

}  // namespace taut
