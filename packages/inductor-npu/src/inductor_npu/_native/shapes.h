// Integer arithmetic as Python defines it: quotients round down, and remainders follow the divisor.
#pragma once

#include <math.h>

#include <cstdint>

namespace dvm {
namespace {

inline int64_t floor_mod(int64_t a, int64_t b) {
  const int64_t rest = b == 0 || b == -1 ? 0 : a % b;
  return rest && (rest < 0) != (b < 0) ? rest + b : rest;
}

inline int64_t floor_div(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? -a : (a - floor_mod(a, b)) / b; }

inline int64_t natural_power(int64_t base, int64_t exponent) {
  return exponent <= 0 ? 1 : natural_power(base * base, exponent / 2) * (exponent % 2 ? base : 1);
}

template <class A, class B>
auto greatest(A a, B b) {
  return b > a ? b : a;
}

template <class A, class B>
auto least(A a, B b) {
  return b < a ? b : a;
}

template <class T>
T magnitude_of(T a) {
  return a < 0 ? -a : a;
}

}  // namespace
}  // namespace dvm
