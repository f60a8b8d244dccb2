// A row's log-probability of its target, its argmax and the gradient of its logits. One block takes one row.
#pragma once

#include "interp/ops/cuda/kernels/prelude.h"

namespace cab::kernels {

struct CrossEntropyArguments {
  const float* logits;  // [row, row_stride]
  const int64_t* targets;
  float* log_probabilities;
  int64_t* argmax;
  void* grad_logits;   // of the log-probability, [row, row_stride]; may be null
  int64_t row_stride;  // a multiple of `vector_size`
  int class_count;     // at most 2^24
};

template <class T>
void compute_cross_entropy(const CrossEntropyArguments& args, const Thread& thread) {
  const int64_t row_offset = thread.block * args.row_stride;
  const auto visit_logits = [&](auto visit) {
    for (int column = thread.index * vector_size; column < args.class_count;
         column += thread.count * vector_size) {
      Vector logits = load_vector<float>(args.logits, row_offset + column);
      CAB_UNROLL for (int i = 0; i < vector_size; ++i) {
        if (column + i >= args.class_count) logits[i] = -INFINITY;
      }
      visit(column, logits);
    }
  };
  const int target = static_cast<int>(args.targets[thread.block]);

  // The sum leaves out the target, whose gradient would otherwise cancel where it is nearly certain.
  float maximum = -3e38F;
  float sum = 0;
  int argmax = 0;
  visit_logits([&](int column, const Vector& logits) {
    const float previous = maximum;
    CAB_UNROLL for (int i = 0; i < vector_size; ++i) {
      if (logits[i] > maximum) argmax = column + i;
      maximum = fmaxf(maximum, logits[i]);
    }
    sum *= exp_fast(previous - maximum);
    CAB_UNROLL for (int i = 0; i < vector_size; ++i) {
      if (column + i != target) sum += exp_fast(logits[i] - maximum);
    }
  });
  const float row_maximum = reduce_block(thread, maximum, Max{});
  const float other_sum = reduce_block(thread, sum * exp_fast(maximum - row_maximum));
  const float first =
      -reduce_block(thread, maximum == row_maximum ? -static_cast<float>(argmax) : -3e38F, Max{});
  const float target_logit = args.logits[row_offset + target] - row_maximum;
  const float total = other_sum + expf(target_logit);
  if (thread.index == 0) {
    args.log_probabilities[thread.block] = target_logit - logf(total);
    args.argmax[thread.block] = static_cast<int64_t>(first);
  }
  if (args.grad_logits == nullptr) return;

  const float scale = 1 / total;
  visit_logits([&](int column, Vector logits) {
    CAB_UNROLL for (int i = 0; i < vector_size; ++i) {
      logits[i] = scale * (column + i == target ? other_sum : -exp_fast(logits[i] - row_maximum));
    }
    store_vector<T>(args.grad_logits, row_offset + column, logits);
  });
}

}  // namespace cab::kernels
