// Gives ATen's operators results of the right shapes and dtypes, with no values.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace cab {

// Returns what `op` would return, and resizes its `out` arguments. A number that it returns is 1 or true.
torch::jit::Stack make_operator_results(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> arguments,
                                        at::Device device);

}  // namespace cab
