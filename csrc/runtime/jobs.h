// Work on the pool that is no part of a plan: rounding a matrix, and measuring the machine.
#pragma once

#include "kernels.h"
#include "runtime/record.h"
#include "runtime/thread_pool.h"

namespace taut {

// The record holds the fields of a Rounding.
void round_matrix(const Kernels& kernels, ThreadPool& pool, const Record& record);

double bytes_read_per_second(const Kernels& kernels, ThreadPool& pool, std::span<const uint8_t> data, bool interleaved);
double multiply_adds_per_second(const Kernels& kernels, ThreadPool& pool, bool integer);

}  // namespace taut
