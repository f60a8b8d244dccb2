// Rotary position embeddings, in place. One thread takes `Size` pairs of one head.
#pragma once

#include "interp/ops/cuda/kernels/prelude.h"

namespace cab::kernels {

struct RopeArguments {
  void* data;            // [row, row_stride], whose first `head_count` heads are rotated
  const float* cos_sin;  // [row, 2 * pair_count]: the cosines, then the sines
  int64_t row_count;
  int64_t row_stride;
  int head_count;
  int head_dim;
  int pair_count;  // a multiple of `Size`; pair i is units i and pair_count + i
  float sign;      // -1 in the backward pass
};

template <class T, int Size>
void rotate_pairs(const RopeArguments& args, const Thread& thread) {
  const int threads_per_head = args.pair_count / Size;
  const int threads_per_row = args.head_count * threads_per_head;
  const int64_t row = thread.get_global_index() / threads_per_row;
  if (row >= args.row_count) return;
  const int index = static_cast<int>(thread.get_global_index() - (row * threads_per_row));
  const int pair = index % threads_per_head * Size;
  const int64_t offset = (row * args.row_stride) + (index / threads_per_head * args.head_dim) + pair;
  const auto cosine = load_vector<float, Size>(args.cos_sin, (2 * row * args.pair_count) + pair);
  const auto sine = load_vector<float, Size>(args.cos_sin, (((2 * row) + 1) * args.pair_count) + pair);
  auto low = load_vector<T, Size>(args.data, offset);
  auto high = load_vector<T, Size>(args.data, offset + args.pair_count);
  CAB_UNROLL for (int i = 0; i < Size; ++i) {
    const float rotated = (low[i] * cosine[i]) - (high[i] * sine[i] * args.sign);
    high[i] = (high[i] * cosine[i]) + (low[i] * sine[i] * args.sign);
    low[i] = rotated;
  }
  store_vector<T>(args.data, offset, low);
  store_vector<T>(args.data, offset + args.pair_count, high);
}

}  // namespace cab::kernels
