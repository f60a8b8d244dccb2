// The primitives that a kernel may use. NVRTC compiles the headers of this directory at run time, with no
// other header. The host compiler reads them too: the library for the argument structs, and the tests to run
// the kernels on a CPU.
//
// A kernel is a function of an argument struct and a `Thread`.
#pragma once

#ifdef __CUDACC_RTC__
#define CAB_UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
#else
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstdint>
#define CAB_UNROLL
#endif

namespace cab::kernels {

constexpr int warp_size = 32;
// The number of elements in a vector access. Rows must be aligned to it.
constexpr int vector_size = 8;

template <class T, int Size>
struct alignas(sizeof(T) * Size % 16 == 0 ? 16 : alignof(T)) Array {
  T items[Size];  // NOLINT(modernize-avoid-c-arrays): NVRTC has no <array>
  T& operator[](int index) { return items[index]; }
  const T& operator[](int index) const { return items[index]; }
};
using Vector = Array<float, vector_size>;

#ifdef __CUDACC_RTC__
struct BFloat16 {
  unsigned short x;
  BFloat16() = default;
  BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(x) : "f"(value));
#else
    const uint32_t bits = __float_as_uint(value);
    x = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
  operator float() const { return __uint_as_float(uint32_t{x} << 16); }
};

struct Half {
  unsigned short x;
  Half() = default;
  Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(x) : "f"(value)); }
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x));
    return value;
  }
};

inline void synchronize_block() { __syncthreads(); }
inline float shuffle_xor(float value, int mask) { return __shfl_xor_sync(~0U, value, mask); }
inline float exp_fast(float x) { return __expf(x); }
inline float invert_fast(float x) { return __fdividef(1, x); }

#define CAB_MMA(type)                                              \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])     \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))
inline void multiply_fragments(BFloat16, Array<float, 4>& sum, Array<uint32_t, 4> left,
                               Array<uint32_t, 2> right) {
  CAB_MMA("bf16");
}
inline void multiply_fragments(Half, Array<float, 4>& sum, Array<uint32_t, 4> left,
                               Array<uint32_t, 2> right) {
  CAB_MMA("f16");
}
#else
using c10::BFloat16;
using c10::Half;

// The tests' emulator defines these. All threads of the block, or of the warp, must make the call.
void synchronize_block();
float shuffle_xor(float value, int mask);
// PTX's mma.m16n8k16, on a tag of the element type: `sum` [16, 8] += `left` [16, 16] * `right` [16, 8].
template <class T>
void multiply_fragments(T type, Array<float, 4>& sum, Array<uint32_t, 4> left, Array<uint32_t, 2> right);

inline float exp_fast(float x) { return std::exp(x); }
inline float invert_fast(float x) { return 1 / x; }
#endif

struct Thread {
  int block;
  int index;  // within the block
  int count;  // of threads in the block, a multiple of `warp_size`
  float* shared;

  [[nodiscard]] int64_t get_global_index() const { return (int64_t{block} * count) + index; }
};

template <class T>
T min_of(T a, T b) {
  return a < b ? a : b;
}
template <class T>
T max_of(T a, T b) {
  return a > b ? a : b;
}

template <class T, int Size = vector_size>
Array<T, Size> load_raw(const void* base, int64_t offset) {
  return *reinterpret_cast<const Array<T, Size>*>(static_cast<const T*>(base) + offset);
}

template <class To, class From, int Size>
Array<To, Size> convert_array(const Array<From, Size>& values) {
  Array<To, Size> converted;
  CAB_UNROLL for (int i = 0; i < Size; ++i) converted[i] = static_cast<float>(values[i]);
  return converted;
}

// `base` points to elements of type T, and `offset` counts them.
template <class T, int Size = vector_size>
Array<float, Size> load_vector(const void* base, int64_t offset) {
  return convert_array<float>(load_raw<T, Size>(base, offset));
}

template <class T, int Size>
void store_vector(void* base, int64_t offset, const Array<float, Size>& values) {
  *reinterpret_cast<Array<T, Size>*>(static_cast<T*>(base) + offset) = convert_array<T>(values);
}

inline float compute_dot(const Vector& a, const Vector& b) {
  float sum = 0;
  CAB_UNROLL for (int i = 0; i < vector_size; ++i) sum += a[i] * b[i];
  return sum;
}

inline void add_scaled(Vector& sum, float factor, const Vector& values) {
  CAB_UNROLL for (int i = 0; i < vector_size; ++i) sum[i] += factor * values[i];
}

struct Add {
  float operator()(float a, float b) const { return a + b; }
};
struct Max {
  float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces over each aligned group of `LaneCount` lanes. Every lane gets its group's result.
template <int LaneCount, class Operation = Add>
float reduce_lanes(float value, Operation operation = {}) {
  CAB_UNROLL for (int mask = LaneCount / 2; mask > 0; mask /= 2) value =
      operation(value, shuffle_xor(value, mask));
  return value;
}

// Every thread gets the result. Uses one float of shared memory for each warp.
template <class Operation = Add>
float reduce_block(const Thread& thread, float value, Operation operation = {}) {
  value = reduce_lanes<warp_size>(value, operation);
  if (thread.count == warp_size) return value;
  synchronize_block();
  if (thread.index % warp_size == 0) thread.shared[thread.index / warp_size] = value;
  synchronize_block();
  value = thread.shared[0];
  for (int warp = 1; warp < thread.count / warp_size; ++warp) value = operation(value, thread.shared[warp]);
  return value;
}

}  // namespace cab::kernels
