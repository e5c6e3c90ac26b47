// The elementwise primitives on vectors, under the names that the loop IR gives them.
#pragma once

#include "simd/formats.h"
#include "simd/vmath.h"

namespace dvm {
namespace {
namespace op {

// Truth values have 32 bits whatever was compared.
template <class M>
DVM_INLINE Vec<int32_t, kLanes<M>> truth(M mask) {
  return convert<int32_t>(mask);
}

template <class V>
DVM_INLINE V nan_if_nan(V result, V x) {
  if constexpr (kIsFloat<V>) {
    return (V)(bits(result) | (x != x));
  } else {
    return result;
  }
}

template <class V>
DVM_INLINE V magnitude(V x) {
  if constexpr (kIsFloat<V>) {
    return vmath::abs(x);
  } else {
    return blend(x < 0, -x, x);
  }
}

template <class V>
DVM_INLINE Bits<V> shift_fits(V count) {
  return (UnsignedBits<V>)count < 8 * sizeof(Lane<V>);
}

template <class V>
constexpr Lane<V> kTopBit = 8 * sizeof(Lane<V>) - 1;

template <class T>
inline T integer_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  T result = 1;
  for (; exponent; exponent >>= 1, base *= base)
    if (exponent & 1) result *= base;
  return result;
}

// Integer division never traps here: the lowering checks divisors with `check_divisor`.
template <class T>
inline T quotient(T a, T b) {
  return b == 0 ? 0 : b == -1 ? -a : a / b;
}

#define DVM_OP(name, parameters, ...)           \
  struct name {                                 \
    static constexpr const char* kName = #name; \
    template <class V>                          \
    static DVM_INLINE auto apply parameters {   \
      return __VA_ARGS__;                       \
    }                                           \
  };
#define DVM_UNARY(name, ...) DVM_OP(name, (V a), __VA_ARGS__)
#define DVM_BINARY(name, ...) DVM_OP(name, (V a, V b), __VA_ARGS__)

DVM_BINARY(add, a + b)
DVM_BINARY(sub, a - b)
DVM_BINARY(mul, a* b)
DVM_BINARY(div, a / b)
DVM_OP(fma, (V a, V b, V c), fused(a, b, c))
DVM_UNARY(copy, a)
DVM_UNARY(neg, -a)
DVM_UNARY(abs, magnitude(a))
DVM_BINARY(maximum, nan_if_nan(larger(a, b), b))
DVM_BINARY(minimum, nan_if_nan(smaller(a, b), b))
DVM_BINARY(copysign, vmath::with_sign_of(vmath::abs(a), b))
DVM_UNARY(round, vmath::round(a))
DVM_UNARY(floor, vmath::floor(a))
DVM_UNARY(ceil, -vmath::floor(-a))
DVM_UNARY(trunc, vmath::trunc(a))
DVM_UNARY(sqrt, root(a))
DVM_UNARY(exp, vmath::exp(a))
DVM_UNARY(exp_nonpositive, vmath::exp_nonpositive(a))
DVM_UNARY(exp2, vmath::exp2(a))
DVM_UNARY(expm1, vmath::expm1(a))
DVM_UNARY(log, vmath::log(a))
DVM_UNARY(log2, vmath::log2(a))
DVM_UNARY(log1p, vmath::log1p(a))
DVM_UNARY(sin, vmath::sin(a))
DVM_UNARY(cos, vmath::cos(a))
DVM_UNARY(tanh, vmath::tanh(a))
DVM_UNARY(sigmoid, vmath::sigmoid(a))
DVM_BINARY(eq, truth(a == b))
DVM_BINARY(ne, truth(a != b))
DVM_BINARY(lt, truth(a < b))
DVM_BINARY(le, truth(a <= b))
DVM_BINARY(bit_and, a& b)
DVM_BINARY(bit_or, a | b)
DVM_BINARY(bit_xor, a ^ b)
DVM_UNARY(bit_not, ~a)
DVM_BINARY(shift_left, (V)((UnsignedBits<V>)a << (UnsignedBits<V>)(b & kTopBit<V>)) & shift_fits(b))
DVM_BINARY(shift_right, a >> (shift_fits(b) ? b : splat<V>(kTopBit<V>)))
DVM_BINARY(int_pow, each_lane(integer_power<Lane<V>>, a, b))
DVM_BINARY(int_div, each_lane(quotient<Lane<V>>, a, b))
DVM_OP(where, (Vec<int32_t, kLanes<V>> condition, V a, V b), V(convert<Lane<Bits<V>>>(condition) < 0 ? a : b))
DVM_UNARY(to_float32, convert<float>(a))
DVM_UNARY(to_float64, convert<double>(a))
DVM_UNARY(to_int32, convert<int32_t>(a))
DVM_UNARY(to_int64, convert<int64_t>(a))
DVM_UNARY(as_float16, format::narrow<format::float16>(a))
DVM_UNARY(as_bfloat16, format::narrow<format::bfloat16>(a))
DVM_UNARY(as_int16, a << 16 >> 16)
DVM_UNARY(as_int8, a << 24 >> 24)
DVM_UNARY(as_uint8, a & 0xff)

// Vector code for floats, libm for doubles.
#define DVM_FLOATS_OR_LIBM(name, on_floats)                             \
  struct name {                                                         \
    static constexpr const char* kName = #name;                         \
    template <class... V>                                               \
    static DVM_INLINE auto apply(V... a) {                              \
      if constexpr ((kIsSingle<V> && ...)) {                            \
        return on_floats;                                               \
      } else {                                                          \
        return each_lane([](auto... x) { return ::name(x...); }, a...); \
      }                                                                 \
    }                                                                   \
  };
#define DVM_IN_DOUBLE(name) \
  DVM_FLOATS_OR_LIBM(name, vmath::in_double([](auto... x) { return vmath::for_floats::name(x...); }, a...))

DVM_FLOATS_OR_LIBM(erf, vmath::erf(a...))
DVM_IN_DOUBLE(erfc)
DVM_IN_DOUBLE(log10)
DVM_IN_DOUBLE(tan)
DVM_IN_DOUBLE(asin)
DVM_IN_DOUBLE(acos)
DVM_IN_DOUBLE(atan)
DVM_IN_DOUBLE(sinh)
DVM_IN_DOUBLE(cosh)
DVM_IN_DOUBLE(asinh)
DVM_IN_DOUBLE(acosh)
DVM_IN_DOUBLE(atanh)
DVM_IN_DOUBLE(atan2)
DVM_IN_DOUBLE(hypot)
DVM_IN_DOUBLE(pow)
DVM_IN_DOUBLE(fmod)

}  // namespace op
}  // namespace
}  // namespace dvm
