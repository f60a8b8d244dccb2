// What ATen's operators cost on a GPU, from the shapes of their operands.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "timeline.h"

namespace cab {

// An element that a zero stride repeats counts once, and an undefined tensor has none.
double count_bytes(const at::Tensor& x);

double get_matmul_flops_per_second(at::ScalarType dtype);

// `results` are the operator's return values, with their final shapes.
KernelCost compute_operator_cost(const c10::FunctionSchema& schema, at::ArrayRef<c10::IValue> arguments,
                                 at::ArrayRef<c10::IValue> results);

}  // namespace cab
