// Inverts a small matrix in place, by Gauss-Jordan elimination with no pivoting. The threads of one block
// form a square and keep the matrix in their registers.
#pragma once

#include "interp/ops/cuda/kernels/prelude.h"

namespace cab::kernels {

struct InverseArguments {
  static constexpr int thread_side = 16;
  static constexpr int tile_side = 8;  // a thread's rows and columns, which are `thread_side` apart
  static constexpr int max_size = thread_side * tile_side;
  static constexpr int shared_count = 4 * max_size;

  float* matrix;
  int64_t row_stride;
  int size;
};

inline void invert_matrix(const InverseArguments& args, const Thread& thread) {
  constexpr int side = InverseArguments::thread_side;
  constexpr int tile_side = InverseArguments::tile_side;
  const int y = thread.index / side;
  const int x = thread.index % side;
  Array<Vector, tile_side> tile{};
  const auto visit_entries = [&](auto visit) {
    CAB_UNROLL for (int i = 0; i < tile_side; ++i) {
      CAB_UNROLL for (int j = 0; j < tile_side; ++j) {
        if (y + (i * side) < args.size && x + (j * side) < args.size)
          visit(tile[i][j], args.matrix[((y + (i * side)) * args.row_stride) + x + (j * side)]);
      }
    }
  };
  visit_entries([](float& entry, const float& stored) { entry = stored; });
  CAB_UNROLL for (int part = 0; part < tile_side; ++part) {
    for (int step = 0; step < side && (part * side) + step < args.size; ++step) {
      // Steps alternate between two buffers, so that one barrier is enough. Each thread's entries are
      // adjacent.
      float* pivot_row = thread.shared + (step % 2 * 2 * InverseArguments::max_size);
      float* pivot_column = pivot_row + InverseArguments::max_size;
      if (y == step) store_vector<float>(pivot_row, x * tile_side, tile[part]);
      if (x == step) {
        CAB_UNROLL for (int i = 0; i < tile_side; ++i) {
          pivot_column[(y * tile_side) + i] = tile[i][part];
          tile[i][part] = 0;
        }
      }
      synchronize_block();
      const float reciprocal = invert_fast(pivot_row[(step * tile_side) + part]);
      const Vector column = load_vector<float>(pivot_column, y * tile_side);
      Vector row = load_vector<float>(pivot_row, x * tile_side);
      if (x == step) row[part] = 1;
      CAB_UNROLL for (int j = 0; j < tile_side; ++j) row[j] *= reciprocal;
      CAB_UNROLL for (int i = 0; i < tile_side; ++i) add_scaled(tile[i], -column[i], row);
      if (y == step) tile[part] = row;
    }
  }
  visit_entries([](const float& entry, float& stored) { stored = entry; });
}

}  // namespace cab::kernels
