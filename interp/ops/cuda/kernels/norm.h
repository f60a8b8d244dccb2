// RMS norm and layer norm with frozen weights. One block takes one row.
#pragma once

#include "interp/ops/cuda/kernels/prelude.h"

namespace cab::kernels {

struct NormArguments {
  const void* input;  // [row, width], as are the output and both gradients
  const void* weight;
  const void* bias;  // if not null, this is a layer norm, which subtracts the mean
  void* output;      // in the backward pass, the input's gradient
  const void* grad_output;
  const void* grad_residual;  // added to the input's gradient; may be null
  int width;
  float epsilon;
  float weight_offset;  // added to each weight
};

struct NormStatistics {
  float mean;
  float scale;
};

// Calls `visit(column, offset)` for this thread's vectors of the block's row.
template <class Visit>
void visit_row(const NormArguments& args, const Thread& thread, Visit visit) {
  for (int column = thread.index * vector_size; column < args.width; column += thread.count * vector_size)
    visit(column, (int64_t{thread.block} * args.width) + column);
}

template <class T>
NormStatistics compute_statistics(const NormArguments& args, const Thread& thread) {
  float mean = 0;
  if (args.bias != nullptr) {
    visit_row(args, thread, [&](int /*column*/, int64_t offset) {
      const Vector x = load_vector<T>(args.input, offset);
      CAB_UNROLL for (int i = 0; i < vector_size; ++i) mean += x[i];
    });
    mean = reduce_block(thread, mean) / args.width;
  }
  float square_sum = 0;
  visit_row(args, thread, [&](int /*column*/, int64_t offset) {
    const Vector x = load_vector<T>(args.input, offset);
    CAB_UNROLL for (int i = 0; i < vector_size; ++i) square_sum += (x[i] - mean) * (x[i] - mean);
  });
  return {mean, 1 / sqrtf((reduce_block(thread, square_sum) / args.width) + args.epsilon)};
}

template <class T>
void norm_forward(const NormArguments& args, const Thread& thread) {
  const NormStatistics statistics = compute_statistics<T>(args, thread);
  visit_row(args, thread, [&](int column, int64_t offset) {
    const Vector x = load_vector<T>(args.input, offset);
    const Vector weight = load_vector<T>(args.weight, column);
    Vector y = args.bias != nullptr ? load_vector<T>(args.bias, column) : Vector{};
    CAB_UNROLL for (int i = 0; i < vector_size; ++i) {
      y[i] += (x[i] - statistics.mean) * statistics.scale * (weight[i] + args.weight_offset);
    }
    store_vector<T>(args.output, offset, y);
  });
}

template <class T>
void norm_backward(const NormArguments& args, const Thread& thread) {
  const NormStatistics statistics = compute_statistics<T>(args, thread);
  // Calls `visit(offset, normalized input, its gradient)`.
  const auto visit_gradients = [&](auto visit) {
    visit_row(args, thread, [&](int column, int64_t offset) {
      Vector x = load_vector<T>(args.input, offset);
      Vector grad = load_vector<T>(args.grad_output, offset);
      const Vector weight = load_vector<T>(args.weight, column);
      CAB_UNROLL for (int i = 0; i < vector_size; ++i) {
        x[i] = (x[i] - statistics.mean) * statistics.scale;
        grad[i] *= weight[i] + args.weight_offset;
      }
      visit(offset, x, grad);
    });
  };
  float projection = 0;
  float grad_mean = 0;
  visit_gradients([&](int64_t /*offset*/, const Vector& x, const Vector& grad) {
    projection += compute_dot(x, grad);
    CAB_UNROLL for (int i = 0; i < vector_size; ++i) grad_mean += grad[i];
  });
  projection = reduce_block(thread, projection) / args.width;
  grad_mean = args.bias != nullptr ? reduce_block(thread, grad_mean) / args.width : 0;
  visit_gradients([&](int64_t offset, const Vector& x, const Vector& grad) {
    Vector result = args.grad_residual != nullptr ? load_vector<T>(args.grad_residual, offset) : Vector{};
    CAB_UNROLL for (int i = 0; i < vector_size; ++i) {
      result[i] += statistics.scale * (grad[i] - grad_mean - (x[i] * projection));
    }
    store_vector<T>(args.output, offset, result);
  });
}

}  // namespace cab::kernels
