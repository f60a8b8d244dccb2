// SiLU and GELU, optionally gated. One thread takes one vector of the output.
#pragma once

#include "interp/ops/cuda/kernels/prelude.h"

namespace cab::kernels {

struct ActivationArguments {
  const void* input;  // [row, width], or [row, 2 * width] if gated: the gates, then their factors
  void* output;       // [row, width]; in the backward pass, the input's gradient
  const void* grad_output;
  int64_t row_count;
  int width;
  bool is_gated;
  // The activation is x * sigmoid(linear * x + cubic * x^3), or the exact GELU if `linear` is 0.
  float linear;
  float cubic;
};

// The activation is x * value.
struct ActivationFactor {
  float value;
  float derivative;
};

inline ActivationFactor compute_factor(const ActivationArguments& args, float x) {
  if (args.linear == 0) return {0.5F * erfcf(x * -0.70710678F), 0.39894228F * expf(-0.5F * x * x)};
  const float square = args.cubic * x * x;
  const float sigmoid = invert_fast(1 + exp_fast(-x * (args.linear + square)));
  return {sigmoid, sigmoid * (1 - sigmoid) * (args.linear + (3 * square))};
}

// Calls `visit(input offset, output offset)` unless the thread is past the end.
template <class Visit>
void visit_vector(const ActivationArguments& args, const Thread& thread, Visit visit) {
  const int64_t offset = thread.get_global_index() * vector_size;
  const int64_t row = offset / args.width;
  if (row < args.row_count) visit(args.is_gated ? offset + (row * args.width) : offset, offset);
}

template <class T>
void activation_forward(const ActivationArguments& args, const Thread& thread) {
  visit_vector(args, thread, [&](int64_t input_offset, int64_t output_offset) {
    Vector x = load_vector<T>(args.input, input_offset);
    const Vector factor = args.is_gated ? load_vector<T>(args.input, input_offset + args.width) : Vector{};
    CAB_UNROLL for (int i = 0; i < vector_size; ++i) {
      x[i] *= compute_factor(args, x[i]).value * (args.is_gated ? factor[i] : 1);
    }
    store_vector<T>(args.output, output_offset, x);
  });
}

template <class T>
void activation_backward(const ActivationArguments& args, const Thread& thread) {
  visit_vector(args, thread, [&](int64_t input_offset, int64_t output_offset) {
    const Vector x = load_vector<T>(args.input, input_offset);
    const Vector grad = load_vector<T>(args.grad_output, output_offset);
    const Vector factor = args.is_gated ? load_vector<T>(args.input, input_offset + args.width) : Vector{};
    Vector grad_x;
    Vector grad_factor;
    CAB_UNROLL for (int i = 0; i < vector_size; ++i) {
      const ActivationFactor gate = compute_factor(args, x[i]);
      grad_x[i] = grad[i] * (gate.value + (x[i] * gate.derivative)) * (args.is_gated ? factor[i] : 1);
      grad_factor[i] = grad[i] * x[i] * gate.value;
    }
    store_vector<T>(args.output, input_offset, grad_x);
    if (args.is_gated) store_vector<T>(args.output, input_offset + args.width, grad_factor);
  });
}

}  // namespace cab::kernels
