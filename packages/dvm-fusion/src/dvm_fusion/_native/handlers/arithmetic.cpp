// Instructions that compute one register from others.
#include "handlers/mapping.h"

namespace dvm {
namespace {

#define UNARY(name, cost) add<op::name, cost, T, T>(table, #name)
#define BINARY(name, cost) add<op::name, cost, T, T, T>(table, #name)
#define COMPARISON(name) add<op::name, kCheap, Bool, T, T>(table, #name)

template <class T>
void add_for_any_type(OpcodeTable& table) {
  UNARY(copy, kCheap);
  add<op::where, kCheap, T, Bool, T, T>(table, "where");
}

template <class T>
void add_for_bits(OpcodeTable& table) {
  UNARY(bit_not, kCheap);
  BINARY(bit_and, kCheap), BINARY(bit_or, kCheap), BINARY(bit_xor, kCheap);
}

template <class T>
void add_for_numbers(OpcodeTable& table) {
  add_for_any_type<T>(table);
  UNARY(neg, kCheap), UNARY(abs, kCheap);
  BINARY(add, kCheap), BINARY(sub, kCheap), BINARY(mul, kCheap), BINARY(maximum, kCheap), BINARY(minimum, kCheap);
  COMPARISON(eq), COMPARISON(ne), COMPARISON(lt), COMPARISON(le);
  if constexpr (!std::is_same_v<T, float>) add<op::to_float32, kCheap, float, T>(table, "to_float32");
  if constexpr (!std::is_same_v<T, double>) add<op::to_float64, kCheap, double, T>(table, "to_float64");
  if constexpr (!std::is_same_v<T, int32_t>) add<op::to_int32, kCheap, int32_t, T>(table, "to_int32");
  if constexpr (!std::is_same_v<T, int64_t>) add<op::to_int64, kCheap, int64_t, T>(table, "to_int64");
}

template <class T>
void add_for_floats(OpcodeTable& table) {
  add_for_numbers<T>(table);
  add<op::fma, kCheap, T, T, T, T>(table, "fma");
  BINARY(copysign, kCheap), BINARY(div, kDivision), UNARY(sqrt, kDivision);
  UNARY(round, kDivision), UNARY(floor, kDivision), UNARY(ceil, kDivision), UNARY(trunc, kDivision);
  UNARY(exp, kSeries), UNARY(exp2, kSeries), UNARY(expm1, kSeries), UNARY(tanh, kSeries), UNARY(sigmoid, kSeries);
  UNARY(log, kSeries), UNARY(log2, kSeries), UNARY(log1p, kSeries), UNARY(erf, kSeries);
  UNARY(exp_nonpositive, kSeries);
  UNARY(sin, kSlow), UNARY(cos, kSlow), UNARY(tan, kSlow), UNARY(asin, kSlow), UNARY(acos, kSlow), UNARY(atan, kSlow);
  UNARY(sinh, kSlow), UNARY(cosh, kSlow), UNARY(asinh, kSlow), UNARY(acosh, kSlow), UNARY(atanh, kSlow);
  UNARY(log10, kSlow), UNARY(erfc, kSlow);
  BINARY(pow, kSlow), BINARY(atan2, kSlow), BINARY(hypot, kSlow), BINARY(fmod, kSlow);
}

// The checks look at the tile's own elements alone: padding lanes hold anything.
template <class T>
void check_divisor(const Instruction& in, Frame& frame) {
  const T* divisors = expanded<T>(frame.registers[in.sources[0]], frame);
  for (int64_t i = 0; i < frame.tile.count; ++i)
    if (divisors[i] == 0) frame.failure = {Fault::kDivisionByZero};
  Mapping<op::copy, kCheap, T, T>::handle(in, frame);
}

// check_index(index, size, lowest) is the index, counted from the end if it is negative.
void check_index(const Instruction& in, Frame& frame) {
  const Register& source = frame.registers[in.sources[0]];
  const int64_t size = *static_cast<const int64_t*>(frame.registers[in.sources[1]].data);
  const int64_t lowest = *static_cast<const int64_t*>(frame.registers[in.sources[2]].data);
  const auto checked = [&](int64_t index) {
    if (index >= lowest && index < size) return index < 0 ? index + size : index;
    if (frame.failure.fault == Fault::kNone) frame.failure = {Fault::kIndexOutOfRange, index, size};
    return int64_t{0};
  };
  Register& result = frame.registers[in.result];
  if (const auto* held = static_cast<const int64_t*>(source.data); !source.step) {
    if (!source.skip) return set_uniform(result, checked(*held));
    return set_by_row<int64_t>(result, frame.tile, [&](int64_t row) { return checked(held[row * source.skip]); });
  }
  const bool repeats = repeats_a_row(source, frame.tile);
  const int64_t* from = repeats ? static_cast<const int64_t*>(source.data) : expanded<int64_t>(source, frame);
  int64_t* __restrict to = claim_home<int64_t>(result);
  const int64_t count = repeats ? frame.tile.columns : frame.tile.count;
  result.skip = repeats ? source.skip : 0;
  int64_t signs = 0;  // no branch, so that it is vectorised
  for (int64_t i = 0; i < count; ++i) to[i] = from[i], signs |= from[i] | (size - 1 - from[i]);
  for (int64_t i = 0; signs < 0 && i < count; ++i) to[i] = checked(from[i]);
}

template <class T>
void add_for_integers(OpcodeTable& table) {
  add_for_numbers<T>(table);
  add_for_bits<T>(table);
  BINARY(shift_left, kCheap), BINARY(shift_right, kCheap), BINARY(int_div, kSlow), BINARY(int_pow, kSlow);
  declare<T, T>(table, "check_divisor", Kind::kCompute, check_divisor<T>, kDivision);
}

}  // namespace

void DVM_ISA::add_arithmetic(OpcodeTable& table) {
  add_for_floats<float>(table);
  add_for_floats<double>(table);
  add_for_integers<int32_t>(table);
  add_for_integers<int64_t>(table);
  add_for_any_type<Bool>(table);
  add_for_bits<Bool>(table);
  add<op::as_float16, kCheap, float, float>(table, "as_float16");
  add<op::as_bfloat16, kCheap, float, float>(table, "as_bfloat16");
  add<op::as_int16, kCheap, int32_t, int32_t>(table, "as_int16");
  add<op::as_int8, kCheap, int32_t, int32_t>(table, "as_int8");
  add<op::as_uint8, kCheap, int32_t, int32_t>(table, "as_uint8");
  declare<int64_t, int64_t, int64_t, int64_t>(table, "check_index", Kind::kCompute, check_index, kDivision);
}

}  // namespace dvm
