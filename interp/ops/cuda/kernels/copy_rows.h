// A gather and a scatter in one pass. One thread copies one vector.
#pragma once

#include "interp/ops/cuda/kernels/prelude.h"

namespace cab::kernels {

struct CopyRowsArguments {
  void* destination;  // [row, width]
  const void* source;
  const int64_t* destination_rows;
  const int64_t* source_rows;
  int64_t row_count;
  int64_t source_stride;
  int width;
};

template <class T>
void copy_rows(const CopyRowsArguments& args, const Thread& thread) {
  const int64_t offset = thread.get_global_index() * vector_size;
  const int64_t row = offset / args.width;
  if (row >= args.row_count) return;
  const int64_t column = offset - (row * args.width);
  T* destination = static_cast<T*>(args.destination) + (args.destination_rows[row] * args.width) + column;
  *reinterpret_cast<Array<T, vector_size>*>(destination) =
      load_raw<T>(args.source, (args.source_rows[row] * args.source_stride) + column);
}

}  // namespace cab::kernels
