// Elementary functions on vectors, inline and within 4 ULP.
//
// Each reduces its argument to a short interval and sums a Taylor series there; the exp and erf of
// floats use the fits of tools/fit_polynomials.py. Rarer float functions apply the textbook formula in
// double. Lanes outside a method's range go to libm one by one, so a lane's result never depends on
// its neighbours.
#pragma once

#include <math.h>

#include "simd/simd.h"

namespace dvm {
namespace {
namespace vmath {

constexpr double kLn2 = 0.693147180559945309417;
constexpr double kLog2E = 1.442695040888963407360;
constexpr double kLog10E = 0.434294481903251827651;
constexpr double kPi = 3.141592653589793238463;
constexpr double kSqrtHalf = 0.707106781186547524401;
constexpr double kInfinity = __builtin_inf();

// The constant that suits a vector's precision.
template <class V, class T>
constexpr T pick(T single, T wide) {
  return kIsSingle<V> ? single : wide;
}

template <class V>
constexpr int kMantissa = pick<V>(23, 52);
template <class V>
constexpr int kBias = pick<V>(127, 1023);
// Adding this rounds a small number to an integer, which is then in the low bits of the sum.
template <class V>
constexpr Lane<V> kRounder = pick<V>(0x1.8p23, 0x1.8p52);
// ln 2 in two parts. The first is short enough to multiply any exponent exactly.
template <class V>
constexpr double kLn2High = pick<V>(0x1.62e4p-1, 0x1.62e42feep-1);
template <class V>
constexpr double kLn2Low = pick<V>(kLn2 - 0x1.62e4p-1, 0x1.a39ef35793c76p-33);

template <class V>
DVM_INLINE Bits<V> sign_bit(V x) {
  return bits(x) & bits(splat<V>(-0.0));
}

template <class V>
DVM_INLINE V abs(V x) {
  return (V)(bits(x) & ~bits(splat<V>(-0.0)));
}

template <class V>
DVM_INLINE V with_sign_of(V magnitude, V x) {
  return (V)(bits(magnitude) | sign_bit(x));
}

template <class V>
DVM_INLINE V round(V x) {
  const V whole_from = splat<V>(int64_t{1} << kMantissa<V>), size = abs(x);
  return blend(size < whole_from, with_sign_of(size + whole_from - whole_from, x), x);
}

template <class V>
DVM_INLINE V floor(V x) {
  const V nearest = round(x);
  return blend(nearest > x, with_sign_of(nearest - 1, x), nearest);
}

template <class V>
DVM_INLINE V trunc(V x) {
  return with_sign_of(floor(abs(x)), x);
}

constexpr double inverse_factorial(int n) { return n < 2 ? 1 : inverse_factorial(n - 1) / n; }
constexpr double exp_term(int k) { return inverse_factorial(k); }
constexpr double sin_term(int k) { return (k % 2 ? -1 : 1) * inverse_factorial(2 * k + 1); }
constexpr double cos_term(int k) { return (k % 2 ? -1 : 1) * inverse_factorial(2 * k); }
constexpr double atan_term(int k) { return (k % 2 ? -1.0 : 1.0) / (2 * k + 1); }
constexpr double log_term(int k) { return 2.0 / (2 * k + 1); }

// term(First) + term(First + 1) x + ... + term(Last) x^(Last - First)
template <double (*term)(int), int First, int Last, class V>
DVM_INLINE V series(V x) {
  constexpr double coefficient = term(First);
  if constexpr (First == Last) {
    return splat<V>(coefficient);
  } else {
    return mad(series<term, First + 1, Last>(x), x, coefficient);
  }
}

template <class V, class... Higher>
DVM_INLINE V polynomial(V x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return splat<V>(lowest);
  } else {
    return mad(polynomial(x, higher...), x, lowest);
  }
}

template <class V, class Function, class... Arguments>
DVM_INLINE V with_libm_where(Bits<V> hard, V easy, Function function, Arguments... arguments) {
  if (__builtin_expect(!any(hard), 1)) return easy;
  V result = easy;
  for (int i = 0; i < kLanes<V>; ++i)
    if (hard[i]) result[i] = function(double(arguments[i])...);
  return result;
}

// Applies a function of doubles to floats and rounds the result.
template <class Function, class... More>
DVM_INLINE Floats in_double(Function function, Floats x, More... more) {
  HalfOf<Floats> halves[2];
  for (int h = 0; h < 2; ++h)
    halves[h] = convert<float>(function(convert<double>(half(x, h)), convert<double>(half(more, h))...));
  return load<Floats>(halves);
}

template <class V>
constexpr int kExpDegree = pick<V>(7, 13);

// x - n ln 2
template <class V>
DVM_INLINE V without_ln2(V x, V n) {
  return mad(n, -kLn2Low<V>, mad(n, -kLn2High<V>, x));
}

// p 2^n, where `shifted` is n + kRounder + 2 kBias. Two steps reach subnormals and overflow.
template <class V>
DVM_INLINE V scale(V p, V shifted) {
  const auto n = (UnsignedBits<V>)shifted, first = n >> 1 << kMantissa<V>;
  return p * (V)first * (V)((n << kMantissa<V>)-first);
}

// factor e^r, for |r| <= ln 2 / 2. The factor is a power of two, and Sign is 1, or -1 for e^-r.
template <int Sign, class V>
DVM_INLINE V small_exp(V r, Lane<V> factor) {
  if constexpr (kIsSingle<V>) {
    const float even = factor, odd = Sign * factor;
    return polynomial(r, even, odd * 9.999997070e-01f, even * 4.999914912e-01f, odd * 1.666763657e-01f,
                      even * 4.189798560e-02f, odd * 8.290313250e-03f);
  } else {
    return series<exp_term, 0, kExpDegree<V>>(r * Sign) * factor;
  }
}

// Raises x to -n ln 2. Each caller picks the n at which its power of two becomes exactly 0 or infinity,
// because a result that underflows is slow, and attention masks make many.
template <class V>
DVM_INLINE V at_least_halvings(V x, int n) {
  return larger(x, splat<V>(-n * kLn2));
}

template <class V>
DVM_INLINE V exp(V x) {
  constexpr Lane<V> shift = kRounder<V> + 2 * kBias<V>;
  x = at_least_halvings(smaller(x, splat<V>(pick<V>(89, 710))), 2 * kBias<V>);
  const V shifted = mad(x, kLog2E, shift);
  return scale(small_exp<1>(without_ln2(x, shifted - shift), 1), shifted);
}

// The same bits as `exp`, for x <= 0 or NaN: one step then reaches the subnormals.
template <class V>
DVM_INLINE V exp_nonpositive(V x) {
  constexpr Lane<V> shift = kRounder<V> + kBias<V> + 64;
  x = at_least_halvings(x, kBias<V> + 64);
  const V shifted = mad(x, kLog2E, shift);
  return small_exp<1>(without_ln2(x, shifted - shift), 0x1p-64) * (V)((UnsignedBits<V>)shifted << kMantissa<V>);
}

template <class V>
DVM_INLINE V exp2(V x) {
  constexpr Lane<V> shift = kRounder<V> + 2 * kBias<V>;
  x = larger(smaller(x, splat<V>(kBias<V> + 2)), splat<V>(-2 * kBias<V>));
  const V shifted = x + shift;
  return scale(series<exp_term, 0, kExpDegree<V>>((x - (shifted - shift)) * Lane<V>(kLn2)), shifted);
}

// (e^x - 1) / 2^Halvings, for an x whose exponential is a normal number after those halvings.
template <int Halvings, class V>
DVM_INLINE V expm1_in_range(V x) {
  constexpr Lane<V> shift = kRounder<V> + kBias<V> - Halvings;
  const V shifted = mad(x, kLog2E, shift), r = without_ln2(x, shifted - shift);
  const V power = (V)((UnsignedBits<V>)shifted << kMantissa<V>);
  return mad(power, mad(r * r, series<exp_term, 2, kExpDegree<V>>(r), r), power - Lane<V>(1.0 / (1 << Halvings)));
}

template <class V>
DVM_INLINE V expm1(V x) {
  const V bounded = larger(smaller(x, splat<V>(pick<V>(89, 710))), splat<V>(-40));
  return blend(abs(x) < Lane<V>(0x1p-60), x, expm1_in_range<1>(bounded) * 2);
}

template <class V>
DVM_INLINE V tanh(V x) {
  const V size = abs(x), t = expm1_in_range<0>(smaller(size + size, splat<V>(40)));
  return with_sign_of(t / (t + 2), x);
}

// 1 / (e^-x + 1), with both sides scaled down so that e^-x cannot overflow.
template <class V>
DVM_INLINE V sigmoid(V x) {
  constexpr Lane<V> unit = 0x1p-64, shift = kRounder<V> + kBias<V> - 64;
  x = at_least_halvings(smaller(x, splat<V>(40)), kBias<V> + 65);
  const V shifted = mad(x, -kLog2E, shift), power = (V)((UnsignedBits<V>)shifted << kMantissa<V>);
  return unit / mad(small_exp<-1>(without_ln2(x, shift - shifted), 1), power, unit);
}

// With x = m 2^e and m between sqrt(1/2) and sqrt(2), returns combine(e, ln m).
template <class V, class Combine>
DVM_INLINE V logarithm(V x, Combine combine) {
  using Unsigned = UnsignedBits<V>;
  constexpr int mantissa = kMantissa<V>;
  const auto subnormal = x < Lane<V>(pick<V>(0x1p-126, 0x1p-1022));
  const V normal = blend(subnormal, x * Lane<V>(int64_t{1} << mantissa), x);
  const Unsigned one = (Unsigned)splat<V>(1);
  const Unsigned biased = ((Unsigned)normal + (one - (Unsigned)splat<V>(kSqrtHalf))) >> mantissa;
  const V f = (V)((Unsigned)normal - (biased << mantissa) + one) - 1;
  const V e = (V)(biased | (Unsigned)splat<V>(kRounder<V>)) -
              blend(subnormal, splat<V>(kRounder<V> + kBias<V> + mantissa), splat<V>(kRounder<V> + kBias<V>));
  // ln(1 + f) = 2 atanh(s), and 2 s = f - s f keeps the leading term exact.
  const V s = f / (f + 2), z = s * s;
  const V result = combine(e, mad(s, mad(z, series<log_term, 1, pick<V>(4, 10)>(z), -f), f));
  const V irregular = blend(x == 0, splat<V>(-kInfinity), blend(x > 0, x, splat<V>(__builtin_nan(""))));
  return blend((x > 0) & (x < Lane<V>(kInfinity)), result, irregular);
}

template <class V>
DVM_INLINE V log(V x) {
  return logarithm(x, [](V e, V ln_m) { return mad(e, kLn2High<V>, mad(e, kLn2Low<V>, ln_m)); });
}

template <class V>
DVM_INLINE V log2(V x) {
  return logarithm(x, [](V e, V ln_m) { return mad(ln_m, kLog2E, e); });
}

template <class V>
DVM_INLINE V log1p(V x) {
  const V u = x + 1, plain = log(u);
  const V corrected = blend((u > 0) & (u < Lane<V>(kInfinity)), plain + (x - (u - 1)) / u, plain);
  return blend(u == 1, x, corrected);
}

// sin(x + Quarters pi / 2), for |x| < 2^20.
template <int Quarters, class V>
DVM_INLINE V shifted_sine(V x) {
  const V shifted = mad(x, 2 / kPi, kRounder<V>), n = shifted - kRounder<V>;
  // pi / 2 in parts of 33 bits, whose products with n are exact. Floats need double for that.
  const auto reduce = [](Doubles angle, Doubles turns) {
    angle = mad(turns, -0x1.0b4611a6p-34, mad(turns, -0x1.921fb544p0, angle));
    return kIsSingle<V> ? angle : mad(turns, -0x1.3198a2e037073p-69, angle);
  };
  V r;
  if constexpr (kIsSingle<V>) {
    r = in_double(reduce, x, n);
  } else {
    r = reduce(x, n);
  }
  const V z = r * r;
  const V sine = mad(z * r, series<sin_term, 1, pick<V>(5, 8)>(z), r);
  const V cosine = series<cos_term, 0, pick<V>(5, 8)>(z);
  const auto quadrant = (UnsignedBits<V>)shifted + Quarters;
  const V magnitude = (quadrant & 1) != 0 ? cosine : sine;
  return (V)((UnsignedBits<V>)magnitude ^ (quadrant >> 1 << (8 * sizeof(Lane<V>) - 1)));
}

template <class V>
DVM_INLINE V sin(V x) {
  const V easy = x == 0 ? x : shifted_sine<0>(x);
  return with_libm_where(abs(x) >= Lane<V>(0x1p20), easy, [](double a) { return ::sin(a); }, x);
}

template <class V>
DVM_INLINE V cos(V x) {
  return with_libm_where(abs(x) >= Lane<V>(0x1p20), shifted_sine<1>(x), [](double a) { return ::cos(a); }, x);
}

// For floats.
template <class V>
DVM_INLINE V erf(V x) {
  const V size = abs(x);
  const V near = mad(size,
                     polynomial(x * x, 1.283791657e-01f, -3.761262582e-01f, 1.128358513e-01f, -2.685381125e-02f,
                                5.188326228e-03f, -8.010179465e-04f, 7.853810130e-05f),
                     size);
  const V log2_rest =
      polynomial(smaller(size, splat<V>(4)) - 1, -2.668416726e+00f, -3.807222510e+00f, -1.216387213e+00f,
                 -5.976299220e-02f, 1.406533233e-02f, -2.472234250e-03f, 2.225114270e-04f);
  constexpr float shift = kRounder<V> + kBias<V>;
  const V shifted = log2_rest + shift, r = (log2_rest - (shifted - shift)) * float(kLn2);
  const V far = mad(series<exp_term, 0, 6>(r), -(V)((UnsignedBits<V>)shifted << 23), 1);
  return with_sign_of(blend(size < 1, near, far), x);
}

// Formulas on doubles that are good to float precision, for arguments that came from floats.
namespace for_floats {

DVM_INLINE Doubles atan(Doubles x) {
  const Doubles size = abs(x), one = splat<Doubles>(1);
  const auto high = size > 2.414213562373095, middle = size > 0.414213562373095;  // tan 3pi/8, tan pi/8
  const Doubles r = (high ? -one : middle ? size - 1 : size) / (high ? size : middle ? size + 1 : one);
  const Doubles base = high ? splat<Doubles>(kPi / 2) : middle ? splat<Doubles>(kPi / 4) : Doubles{};
  return with_sign_of(mad(r, series<atan_term, 0, 11>(r * r), base), x);
}

DVM_INLINE Doubles atan2(Doubles y, Doubles x) {
  const Doubles ratio = y / x, angle = atan(ratio);
  const Doubles easy = bits(x) < 0 ? angle + with_sign_of(splat<Doubles>(kPi), y) : angle;
  return with_libm_where(ratio != ratio, easy, [](double a, double b) { return ::atan2(a, b); }, y, x);
}

DVM_INLINE Doubles pow(Doubles x, Doubles y) {
  const Doubles exponent = y * log(abs(x)), magnitude = exp(exponent);
  const auto odd = round(y * 0.5) != y * 0.5;
  const auto hard = (exponent != exponent) | ((bits(x) < 0) & (round(y) != y));
  return with_libm_where(
      hard, odd ? with_sign_of(magnitude, x) : magnitude, [](double a, double b) { return ::pow(a, b); }, x, y);
}

DVM_INLINE Doubles fmod(Doubles x, Doubles y) {
  const Doubles times = trunc(x / y);  // below 2^24, its product with y is exact
  const auto hard = ~((abs(times) < 0x1p24) & (abs(y) < kInfinity));
  return with_libm_where(
      hard, with_sign_of(abs(x - times * y), x), [](double a, double b) { return ::fmod(a, b); }, x, y);
}

DVM_INLINE Doubles hypot(Doubles x, Doubles y) {
  return (abs(x) == kInfinity) | (abs(y) == kInfinity) ? splat<Doubles>(kInfinity) : root(x * x + y * y);
}

DVM_INLINE Doubles sinh(Doubles x) {
  const Doubles t = expm1(smaller(abs(x), splat<Doubles>(100)));
  return with_sign_of((t + t / (t + 1)) * 0.5, x);
}

DVM_INLINE Doubles cosh(Doubles x) {
  const Doubles e = exp(abs(x));
  return (e + 1 / e) * 0.5;
}

DVM_INLINE Doubles asinh(Doubles x) {
  const Doubles size = abs(x), square = smaller(x * x, splat<Doubles>(1e300));
  return with_sign_of(log1p(size + square / (root(square + 1) + 1)), x);
}

DVM_INLINE Doubles tan(Doubles x) { return sin(x) / cos(x); }
DVM_INLINE Doubles asin(Doubles x) { return atan(x / root((1 - x) * (1 + x))); }
DVM_INLINE Doubles acos(Doubles x) { return atan(root((1 - x) / (1 + x))) * 2; }
DVM_INLINE Doubles acosh(Doubles x) { return log(x + root(x - 1) * root(x + 1)); }
DVM_INLINE Doubles atanh(Doubles x) { return with_sign_of(log1p(2 * abs(x) / (1 - abs(x))) * 0.5, x); }
DVM_INLINE Doubles log10(Doubles x) { return log(x) * kLog10E; }
DVM_INLINE Doubles erfc(Doubles x) {
  return each_lane([](double a) { return ::erfc(a); }, x);
}

}  // namespace for_floats
}  // namespace vmath
}  // namespace
}  // namespace dvm
