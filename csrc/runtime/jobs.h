// Work on the pool that is no part of a plan: the heavy parts of fitting, and measuring the machine.
#pragma once

#include "kernels.h"
#include "runtime/record.h"
#include "runtime/thread_pool.h"

namespace taut {

// A "rounding", a "moment" or a "transform", as taut.fit builds them, or a job of potential/training.h.
void run_job(const Kernels& kernels, ThreadPool& pool, const Record& record);

double bytes_read_per_second(const Kernels& kernels, ThreadPool& pool, std::span<const uint8_t> data, bool interleaved);
double multiply_adds_per_second(const Kernels& kernels, ThreadPool& pool, bool integer);

}  // namespace taut
