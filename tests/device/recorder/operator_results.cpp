// A structured operator's composite kernel has already allocated its outputs. The other operators that get
// large operands have a rule here, and the rest run on the CPU, on constants.
#include "operator_results.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>

#include <algorithm>
#include <ranges>

#include "../stand_in/private_device.h"

namespace cab {
namespace {

using torch::jit::Stack;

// Null if the operator allocates this result.
const c10::IValue* find_aliased_argument(const c10::FunctionSchema& schema, const c10::Argument& result,
                                         at::ArrayRef<c10::IValue> arguments) {
  for (const auto& [parameter, argument] : std::views::zip(schema.arguments(), arguments)) {
    if (result.alias_info() != nullptr && parameter.alias_info() != nullptr &&
        *result.alias_info() == *parameter.alias_info()) {
      return &argument;
    }
  }
  return nullptr;
}

std::vector<int64_t> broadcast_input_sizes(const c10::FunctionSchema& schema,
                                           at::ArrayRef<c10::IValue> arguments) {
  std::vector<int64_t> sizes;
  for (const auto& [parameter, argument] : std::views::zip(schema.arguments(), arguments)) {
    if (!parameter.is_out() && argument.isTensor() && argument.toTensor().defined())
      sizes = at::infer_size(sizes, argument.toTensor().sizes());
  }
  return sizes;
}

// None if `op` has no rule.
std::optional<c10::IValue> apply_shape_rule(const c10::OperatorHandle& op,
                                            at::ArrayRef<c10::IValue> arguments, at::Device device) {
  const c10::FunctionSchema& schema = op.schema();
  if (schema.name() == "aten::_local_scalar_dense")
    return at::ones({}, arguments[0].toTensor().scalar_type()).item();
  if (schema.name() == "aten::equal") return true;
  if (schema.name() == "aten::index_select" && schema.overload_name().empty()) {
    const at::Tensor& self = arguments[0].toTensor();
    std::vector<int64_t> sizes = self.sizes().vec();
    sizes.at(at::maybe_wrap_dim(arguments[1].toInt(), self.dim())) = arguments[2].toTensor().numel();
    return at::empty(sizes, self.options());
  }
  if (schema.name() == "aten::where" && schema.overload_name() == "self") {
    const at::ScalarType dtype = at::result_type(arguments[1].toTensor(), arguments[2].toTensor());
    return at::empty(broadcast_input_sizes(schema, arguments), at::device(device).dtype(dtype));
  }
  if (schema.name() == "aten::linalg_solve_triangular" && schema.overload_name().empty()) {
    const at::Tensor& right_side = arguments[1].toTensor();
    const at::IntArrayRef matrix_sizes = arguments[0].toTensor().sizes();
    std::vector<int64_t> sizes(matrix_sizes.begin(), matrix_sizes.end() - 2);
    sizes.append_range(std::array{right_side.size(-1), right_side.size(-2)});
    // LAPACK's results are column-major.
    return at::empty(at::infer_size(sizes, right_side.mT().sizes()), right_side.options()).mT();
  }
  if (op.hasTag(at::Tag::pointwise) && schema.returns().size() == 1 && schema.arguments().back().is_out())
    return arguments.back().toTensor().resize_(broadcast_input_sizes(schema, arguments));
  return std::nullopt;
}

c10::IValue make_host_constant(const c10::IValue& value, int fill_value) {
  if (value.isDevice()) return at::Device(at::kCPU);
  if (value.isTensor() && value.toTensor().defined() && !value.toTensor().is_cpu())
    return at::full(value.toTensor().sizes(), fill_value, value.toTensor().scalar_type());
  if (!value.isList()) return value;
  const c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, make_host_constant(list.get(i), fill_value));
  return list;
}

Stack infer_on_cpu(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> arguments, at::Device device) {
  // 0 is a valid index, and 1 gives a mask its largest result.
  const int fill_value = is_synchronizing_operator(op) ? 1 : 0;
  Stack stack;
  for (const c10::IValue& argument : arguments) stack.push_back(make_host_constant(argument, fill_value));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  for (auto&& [declaration, result] : std::views::zip(op.schema().returns(), stack)) {
    if (!result.isTensor() || !result.toTensor().defined()) continue;
    const at::Tensor host = result.toTensor();
    const c10::IValue* aliased = find_aliased_argument(op.schema(), declaration, arguments);
    result = aliased != nullptr
                 ? aliased->toTensor().resize_(host.sizes())
                 : at::empty_strided(host.sizes(), host.strides(), host.options().device(device));
  }
  return stack;
}

}  // namespace

Stack make_operator_results(const c10::OperatorHandle& op, at::ArrayRef<c10::IValue> arguments,
                            at::Device device) {
  const c10::FunctionSchema& schema = op.schema();
  Stack results;
  for (const c10::Argument& declaration : schema.returns()) {
    const c10::IValue* aliased = find_aliased_argument(schema, declaration, arguments);
    // An empty output may be one that the kernel resizes.
    if (aliased == nullptr || (aliased->toTensor().numel() == 0 && schema.arguments().back().is_out())) break;
    results.push_back(*aliased);
  }
  if (results.size() == schema.returns().size()) return results;
  if (std::optional<c10::IValue> result = apply_shape_rule(op, arguments, device))
    return {std::move(*result)};
  return infer_on_cpu(op, arguments, device);
}

}  // namespace cab
