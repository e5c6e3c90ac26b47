// Copies between a matrix of any dtype and strides, and float32 rows.
#pragma once

#include "gemm/tasks.h"
#include "simd/formats.h"
#include "simd/transpose.h"

namespace dvm {
namespace {

constexpr int64_t kWidth = kLanes<Floats>;
using Words = Vec<uint32_t>;
using Integers = Vec<int32_t>;
using Shorts = Vec<int16_t>;

DVM_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
DVM_INLINE int64_t most(int64_t a, int64_t b) { return a < b ? b : a; }
DVM_INLINE int64_t pieces(int64_t length, int64_t piece) { return (length + piece - 1) / piece; }
DVM_INLINE int64_t padded(int64_t length) { return pieces(length, kWidth) * kWidth; }

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kLarger = [](auto a, auto b) { return b > a ? b : a; };

template <class V, class Combine>
DVM_INLINE Lane<V> fold_lanes(V v, Combine combine) {
  if constexpr (kLanes<V> == 2) {
    return combine(v[0], v[1]);
  } else {
    return fold_lanes(combine(half(v, 0), half(v, 1)), combine);
  }
}

struct Rows {
  float* data;
  int64_t pitch;

  DVM_INLINE float* operator[](int64_t row) const { return data + row * pitch; }
  DVM_INLINE Rows from(int64_t row, int64_t column) const { return {data ? (*this)[row] + column : data, pitch}; }
};

DVM_INLINE Rows rows_of(Matrix matrix) { return {matrix.floats(), matrix.row_stride}; }
DVM_INLINE Matrix matrix_of(Rows rows) { return {rows.data, DType::kFloat32, rows.pitch, 1}; }

// Each lane takes the one whose number it is given. AVX2 is faster if that lies in the same half of the vector.
template <bool InHalves = false>
DVM_INLINE Floats pick_lanes(Floats x, Bits<Floats> lanes) {
#if defined(__AVX512F__)
  return _mm512_permutexvar_ps((__m512i)lanes, x);
#elif defined(__AVX2__)
  return InHalves ? _mm256_permutevar_ps(x, (__m256i)lanes) : _mm256_permutevar8x32_ps(x, (__m256i)lanes);
#else
  return Floats{x[lanes[0]], x[lanes[1]], x[lanes[2]], x[lanes[3]]};
#endif
}

// Hands out scratch memory, or only counts it if there is none.
struct Allocator {
  float* memory;
  int64_t used = 0;

  Rows take(int64_t rows, int64_t pitch) {
    const Rows taken{memory ? memory + used : nullptr, pitch};
    used += pieces(rows * pitch, 16) * 16;
    return taken;
  }
};

// These two touch nothing past so many bytes, which are at most a vector's. The other lanes read as zero.
DVM_INLINE Floats load_bytes(const void* from, int64_t bytes) {
#if defined(__AVX512F__)
  return (Floats)_mm512_maskz_loadu_epi8(bytes < 64 ? (uint64_t{1} << bytes) - 1 : ~uint64_t{0}, from);
#else
#if defined(__AVX2__)
  if (bytes % 4 == 0)
    return _mm256_maskload_ps(static_cast<const float*>(from),
                              (__m256i)(lane_numbers<Integers>() < int32_t(bytes / 4)));
#endif
  Floats v{};
  std::memcpy(&v, from, bytes);
  return v;
#endif
}

DVM_INLINE void store_bytes(void* to, Floats v, int64_t bytes) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_epi8(to, bytes < 64 ? (uint64_t{1} << bytes) - 1 : ~uint64_t{0}, (__m512i)v);
#else
  // A call of memcpy would take longer, and so does AVX2's masked store on AMD's processors.
  char lanes[kVectorBytes];
  store(lanes, v);
  int64_t at = 0;
#pragma GCC unroll 6
  for (int64_t piece = kVectorBytes; piece; piece /= 2)
    if (bytes & piece) std::memcpy(static_cast<char*>(to) + at, lanes + at, piece), at += piece;
#endif
}

// For runs that are too short to be worth a call of memcpy or memset. `source` gives the bytes from an offset on.
template <class Source>
DVM_INLINE void write_bytes(void* target, int64_t bytes, Source source) {
  char* const to = static_cast<char*>(target);
  int64_t at = 0;
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
    store(to + at, source(at, kVectorBytes));
    asm("" : "+r"(at));  // or the compiler would make that call
  }
  if (at == bytes) return;
  if (kVectorBytes < 64 && at) return store(to + bytes - kVectorBytes, source(bytes - kVectorBytes, kVectorBytes));
  store_bytes(to + at, source(at, bytes - at), bytes - at);
}

DVM_INLINE void copy_bytes(void* to, const void* from, int64_t bytes) {
  write_bytes(to, bytes, [=](int64_t at, int64_t count) __attribute__((always_inline)) {
    const char* source = static_cast<const char*>(from) + at;
    return count == kVectorBytes ? load<Floats>(source) : load_bytes(source, count);
  });
}

DVM_INLINE void fill_floats(float* to, float value, int64_t count) {
  write_bytes(to, 4 * count, [=](int64_t, int64_t) { return splat<Floats>(value); });
}

DVM_INLINE void zero_bytes(void* to, int64_t bytes) {
  write_bytes(to, bytes, [](int64_t, int64_t) { return Floats{}; });
}

template <class Run>
DVM_INLINE void with_format(DType dtype, Run run) {
  dtype == DType::kBFloat16  ? run(format::bfloat16{})
  : dtype == DType::kFloat16 ? run(format::float16{})
                             : run(format::float32{});  // which also copies int32 sums
}

template <class Run>
DVM_INLINE void with_operand_format(DType dtype, Run run) {
  dtype == DType::kInt8 ? run(format::Plain<int8_t, float>{}) : with_format(dtype, run);
}

// The next two widen bytes. GCC's own conversion would go through several narrower vectors.
template <class Byte>
DVM_INLINE Integers load_integers(const Byte* from) {
#if defined(__AVX512F__)
  const auto bytes = load<__m128i>(from);
  return (Integers)(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
#elif defined(__AVX2__)
  const auto bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  return (Integers)(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#elif defined(__aarch64__)
  const uint32x2_t bytes = vdup_n_u32(load<uint32_t>(from));
  return vmovl_s16(
      vget_low_s16(std::is_signed_v<Byte> ? vmovl_s8((int8x8_t)bytes) : (int16x8_t)vmovl_u8((uint8x8_t)bytes)));
#else
  return convert<int32_t>(load<Vec<Byte, kWidth>>(from));
#endif
}

template <class Byte>
DVM_INLINE Shorts load_shorts(const Byte* from) {
#if defined(__AVX512F__)
  const auto bytes = load<__m256i>(from);
  return (Shorts)(std::is_signed_v<Byte> ? _mm512_cvtepi8_epi16(bytes) : _mm512_cvtepu8_epi16(bytes));
#elif defined(__AVX2__)
  const auto bytes = load<__m128i>(from);
  return (Shorts)(std::is_signed_v<Byte> ? _mm256_cvtepi8_epi16(bytes) : _mm256_cvtepu8_epi16(bytes));
#elif defined(__aarch64__)
  return std::is_signed_v<Byte> ? (Shorts)vmovl_s8(load<int8x8_t>(from)) : (Shorts)vmovl_u8(load<uint8x8_t>(from));
#else
  return convert<int16_t>(load<Vec<Byte, 2 * kWidth>>(from));
#endif
}

template <class Format>
DVM_INLINE Floats load_widened(const typename Format::Stored* from) {
  if constexpr (Format::kAsIs) return load<Floats>(from);
  if constexpr (std::is_same_v<Format, format::Plain<typename Format::Stored, float>> && sizeof *from == 1)
    return convert<float>(load_integers(from));
#if defined(__aarch64__)
  if constexpr (std::is_same_v<Format, format::float16>) return vcvt_f32_f16(load<float16x4_t>(from));
  if constexpr (std::is_same_v<Format, format::bfloat16>) return (Floats)vshll_n_u16(load<uint16x4_t>(from), 16);
#endif
  float widened[kWidth];
  format::read_run<Format>(widened, from, kWidth);
  return load<Floats>(widened);
}

template <class Format>
DVM_INLINE void store_narrowed(typename Format::Stored* to, Floats values) {
  if constexpr (Format::kAsIs) return store(to, values);
  float wide[kWidth];
  store(wide, values), format::write_run<Format>(to, wide, kWidth);
}

template <class Format>
DVM_INLINE Floats load_first(const typename Format::Stored* from, int64_t count) {
  typename Format::Stored stored[kVectorBytes / sizeof *from];
  store(stored, load_bytes(from, count * sizeof *from));
  return load_widened<Format>(stored);
}

template <class Format>
DVM_INLINE void store_first(typename Format::Stored* to, const float* from, int64_t count) {
  float wide[kWidth];
  typename Format::Stored stored[kVectorBytes / sizeof *to] = {};
  store(wide, load_bytes(from, 4 * count));
  format::write_run<Format>(stored, wide, kWidth);
  store_bytes(to, load<Floats>(stored), count * sizeof *to);
}

// Half precision is transposed as float32, so many elements of each row at a time.
constexpr int64_t kTransposedRun = 128;

template <class Format>
void read_as(Rows to, Matrix from, int64_t rows, int64_t columns) {
  const auto* data = static_cast<const typename Format::Stored*>(from.data);
  if (from.column_stride == 1) {
    for (int64_t r = 0; r < rows; ++r, data += from.row_stride) {
      int64_t c = 0;
      for (; c + kWidth <= columns; c += kWidth) {
        store(to[r] + c, load_widened<Format>(data + c));
        asm("" : "+r"(c));
      }
      if (c < columns) store_bytes(to[r] + c, load_first<Format>(data + c, columns - c), 4 * (columns - c));
    }
  } else if (from.column_stride == 0) {
    for (int64_t r = 0; r < rows; ++r) fill_floats(to[r], Format::read(data[r * from.row_stride]), columns);
  } else if (from.row_stride != 1) {
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < columns; ++c) to[r][c] = Format::read(data[r * from.row_stride + c * from.column_stride]);
  } else if constexpr (Format::kAsIs) {
    transpose(to.data, to.pitch, data, from.column_stride, rows, columns);
  } else {
    float widened[kWidth * kTransposedRun];
    for (int64_t c = 0; c < columns; c += kWidth) {
      for (int64_t r = 0; r < rows; r += kTransposedRun) {
        const int64_t width = least(kWidth, columns - c), height = least(kTransposedRun, rows - r);
        read_as<Format>({widened, kTransposedRun}, from.from(r, c).transposed(), width, height);
        transpose(to[r] + c, to.pitch, widened, kTransposedRun, height, width);
      }
    }
  }
}

constexpr int64_t kFewValues = 3;  // so many are rounded faster one by one than as a part of a vector

template <class Format>
void write_as(Matrix to, Rows from, int64_t rows, int64_t columns) {
  auto* data = static_cast<typename Format::Stored*>(to.data);
  if (to.column_stride == 1 && (Format::kAsIs || columns > kFewValues)) {
    const int64_t whole = columns / kWidth * kWidth;
    for (int64_t r = 0; r < rows; ++r, data += to.row_stride) {
      if constexpr (Format::kAsIs) {
        copy_bytes(data, from[r], 4 * columns);
      } else {
        format::write_run<Format>(data, from[r], whole);
        if (whole < columns) store_first<Format>(data + whole, from[r] + whole, columns - whole);
      }
    }
  } else if (to.row_stride != 1 || to.column_stride == 1) {
    for (int64_t r = 0; r < rows; ++r)
      for (int64_t c = 0; c < columns; ++c) data[r * to.row_stride + c * to.column_stride] = Format::write(from[r][c]);
  } else if constexpr (Format::kAsIs) {
    for (int64_t c = 0; c < columns; c += kSquare)
      transpose(data + c * to.column_stride, to.column_stride, from.data + c, from.pitch, least(kSquare, columns - c),
                rows);
  } else {
    float turned[kSquare * kTransposedRun];
    for (int64_t c = 0; c < columns; c += kSquare) {
      for (int64_t r = 0; r < rows; r += kTransposedRun) {
        const int64_t width = least(kSquare, columns - c), height = least(kTransposedRun, rows - r);
        transpose(turned, kTransposedRun, from[r] + c, from.pitch, width, height);
        write_as<Format>(to.from(r, c).transposed(), {turned, kTransposedRun}, width, height);
      }
    }
  }
}

DVM_INLINE void read(Rows to, Matrix from, int64_t rows, int64_t columns) {
  if (!columns) return;  // a broadcast row then has no element to repeat
  if (from.dtype == DType::kUInt8) return read_as<format::Plain<uint8_t, float>>(to, from, rows, columns);
  with_operand_format(from.dtype, [&](auto format) { read_as<decltype(format)>(to, from, rows, columns); });
}

DVM_INLINE void write(Matrix to, Rows from, int64_t rows, int64_t columns) {
  with_format(to.dtype, [&](auto format) { write_as<decltype(format)>(to, from, rows, columns); });
}

}  // namespace
}  // namespace dvm
