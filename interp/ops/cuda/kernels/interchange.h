// Subspace interchanges of many training jobs in one launch: base + (source - base) B^T B, where each job has
// consecutive rows and its own basis B [rank, width].
#pragma once

#include "interp/ops/cuda/kernels/prelude.h"

namespace cab::kernels {

struct InterchangeJob {
  const float* basis;
  int row_end;
  int rank_end;  // the sum of the ranks of this job and the earlier ones
};

struct InterchangeArguments {
  static constexpr int max_job_count = 64;
  static constexpr int max_rank = 64;

  const void* base;  // [row, width], as are `source`, `grad_output` and `output`
  const void* source;
  const void* grad_output;
  void* output;        // in the backward pass, the source's gradient
  float* coordinates;  // [row, max_rank], of source - base
  float* grad_coordinates;
  float* grad_bases;  // [sum of ranks, width]
  int width;
  Array<InterchangeJob, max_job_count> jobs;
};

template <class T>
Vector load_difference(const InterchangeArguments& args, int64_t offset) {
  Vector difference = load_vector<T>(args.source, offset);
  add_scaled(difference, -1, load_vector<T>(args.base, offset));
  return difference;
}

// One block takes one row. The backward pass projects `grad_output` instead of the difference.
template <class T>
void project_rows(const InterchangeArguments& args, const Thread& thread) {
  int job = 0;
  while (args.jobs[job].row_end <= thread.block) ++job;
  const float* basis = args.jobs[job].basis;
  const int rank = args.jobs[job].rank_end - (job > 0 ? args.jobs[job - 1].rank_end : 0);
  const bool is_backward = args.grad_output != nullptr;
  const int64_t row_offset = int64_t{thread.block} * args.width;
  float* coordinates = (is_backward ? args.grad_coordinates : args.coordinates) +
                       (int64_t{thread.block} * InterchangeArguments::max_rank);

  const int lane = thread.index % warp_size;
  for (int axis = thread.index / warp_size; axis < rank; axis += thread.count / warp_size) {
    float sum = 0;
    for (int column = lane * vector_size; column < args.width; column += warp_size * vector_size) {
      sum += compute_dot(is_backward ? load_vector<T>(args.grad_output, row_offset + column)
                                     : load_difference<T>(args, row_offset + column),
                         load_vector<float>(basis, (int64_t{axis} * args.width) + column));
    }
    sum = reduce_lanes<warp_size>(sum);
    if (lane == 0) thread.shared[axis] = coordinates[axis] = sum;
  }
  synchronize_block();
  for (int column = thread.index * vector_size; column < args.width; column += thread.count * vector_size) {
    Vector result = is_backward ? Vector{} : load_vector<T>(args.base, row_offset + column);
    for (int axis = 0; axis < rank; ++axis)
      add_scaled(result, thread.shared[axis],
                 load_vector<float>(basis, (int64_t{axis} * args.width) + column));
    store_vector<T>(args.output, row_offset + column, result);
  }
}

// One block takes one basis vector.
template <class T>
void accumulate_basis_gradients(const InterchangeArguments& args, const Thread& thread) {
  int job = 0;
  while (args.jobs[job].rank_end <= thread.block) ++job;
  const InterchangeJob previous = job > 0 ? args.jobs[job - 1] : InterchangeJob{};
  const int axis = thread.block - previous.rank_end;
  for (int column = thread.index * vector_size; column < args.width; column += thread.count * vector_size) {
    Vector sum{};
    for (int64_t row = previous.row_end; row < args.jobs[job].row_end; ++row) {
      const int64_t index = (row * InterchangeArguments::max_rank) + axis;
      add_scaled(sum, args.coordinates[index], load_vector<T>(args.grad_output, (row * args.width) + column));
      add_scaled(sum, args.grad_coordinates[index], load_difference<T>(args, (row * args.width) + column));
    }
    store_vector<float>(args.grad_bases, (int64_t{thread.block} * args.width) + column, sum);
  }
}

}  // namespace cab::kernels
