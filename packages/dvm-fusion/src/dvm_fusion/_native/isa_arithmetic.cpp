// Instructions that compute one register from others.
#include "handlers.h"
#include "ops.h"

namespace dvm {
namespace {

template <class... T>
constexpr int kWidest = ((sizeof(T) == 8) || ...) ? 8 : 4;

class Prefetcher {
 public:
  DVM_INLINE Prefetcher(const Instruction& in, const Frame& frame) {
    for (int p = 0; p < kMaxPrefetches && in.prefetches[p] >= 0; ++p) {
      const Cursor& cursor = frame.cursors[in.prefetches[p]];
      if (!cursor.ahead) continue;
      next_[p] = uintptr_t(cursor.data) + (corner(cursor, frame.tile) + cursor.ahead) * cursor.element_bytes;
      steps_[p] = kBlock * cursor.element_bytes;
    }
  }

  DVM_INLINE void next_block() {
    for (int p = 0; p < kMaxPrefetches; ++p) {
      if (!steps_[p]) continue;
      __builtin_prefetch(reinterpret_cast<const void*>(next_[p]));
      __builtin_prefetch(reinterpret_cast<const void*>(next_[p] + 64));
      next_[p] += steps_[p];
    }
  }

 private:
  uintptr_t next_[kMaxPrefetches] = {};
  int64_t steps_[kMaxPrefetches] = {};
};

template <class Op, bool Unrolled, class Out, class... In, size_t... K>
DVM_INLINE void map_tile(const Instruction& in, Frame& frame, std::index_sequence<K...>) {
  constexpr int lanes = kVectorBytes / kWidest<Out, In...>;
  Register* registers = frame.registers;
  const char* from[] = {static_cast<const char*>(registers[in.sources[K]].data)...};
  const int64_t steps[] = {registers[in.sources[K]].step * int64_t(sizeof(In))...};
  Out* to;
  Out* end;
  if ((steps[K] | ...)) {
    to = claim_destination<Out>(in, frame);
    end = to + frame.tile.count;
  } else {
    to = claim_home<Out>(registers[in.result]);
    end = to + kBlock;
    registers[in.result].step = 0;
  }
  const auto compute = [&](int lane) __attribute__((always_inline)) {
    return Op::apply(load<Vec<In, lanes>>(from[K] + lane * sizeof(In))...);
  };
  Prefetcher prefetcher(in, frame);
  do {
    prefetcher.next_block();
    if constexpr (Unrolled) {
      // Storing last lets the compiler interleave the vectors' dependency chains.
      Vec<Out, lanes> block[kBlock / lanes];
#pragma GCC unroll 16
      for (int v = 0; v < kBlock / lanes; ++v) block[v] = compute(v * lanes);
#pragma GCC unroll 16
      for (int v = 0; v < kBlock / lanes; ++v) store(to + v * lanes, block[v]);
    } else {
#pragma GCC unroll 1
      for (int lane = 0; lane < kBlock; lane += lanes) store(to + lane, compute(lane));
    }
    ((from[K] += steps[K]), ...);
    to += kBlock;
  } while (to < end);
}

constexpr int kCheap = 1, kDivision = 4, kSeries = 10, kSlow = 40;

template <class Op, int Cost, class Out, class... In>
void add(OpcodeTable& table, const char* name) {
  const Handler handler = [](const Instruction& in, Frame& frame) {
    constexpr bool unrolled = Cost < kSeries || (Cost == kSeries && kWidest<Held<In>...> == 4);
    map_tile<Op, unrolled, Held<Out>, Held<In>...>(in, frame, std::index_sequence_for<In...>{});
  };
  declare<Out, In...>(table, name, Kind::kCompute, handler, Cost);
}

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
  map_tile<op::copy, true, T, T>(in, frame, std::index_sequence<0>{});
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
  const auto* from = static_cast<const int64_t*>(source.data);
  if (!source.step) return set_uniform(frame.registers[in.result], checked(*from));
  int64_t* to = claim_home<int64_t>(frame.registers[in.result]);
  for (int64_t i = 0; i < frame.tile.count; ++i) to[i] = checked(from[i]);
}

template <class T>
void add_for_integers(OpcodeTable& table) {
  add_for_numbers<T>(table);
  add_for_bits<T>(table);
  BINARY(shift_left, kCheap), BINARY(shift_right, kCheap), BINARY(int_div, kSlow), BINARY(int_pow, kSlow);
  declare<T, T>(table, "check_divisor", Kind::kCompute, check_divisor<T>, kDivision);
}

// Superinstructions: "first>second" feeds one op's result to another without storing it. They
// round as the separate ops do.
template <class First, class Second>
struct Chain {
  template <class V>
  static DVM_INLINE V apply(V a, V b, V c) {
    return Second::apply(First::apply(a, b), c);
  }
  template <class V>
  static DVM_INLINE V apply(V a, V b) {
    return Second::apply(First::apply(a, b));
  }
};

template <class First, class Second>
struct UnaryChain {
  template <class V>
  static DVM_INLINE V apply(V a, V b) {
    return Second::apply(First::apply(a), b);
  }
};

template <class Second>
struct TwoProducts {
  template <class V>
  static DVM_INLINE V apply(V a, V b, V c, V d) {
    return Second::apply(a * b, c * d);
  }
};

struct ReverseSub {
  template <class V>
  static DVM_INLINE V apply(V a, V b) {
    return b - a;
  }
};

void add_superinstructions(OpcodeTable& table) {
  using T = float;
#define CHAINS(first)                                                            \
  add<Chain<op::first, op::add>, kCheap, T, T, T, T>(table, #first ">add");      \
  add<Chain<op::first, op::sub>, kCheap, T, T, T, T>(table, #first ">sub");      \
  add<Chain<op::first, ReverseSub>, kCheap, T, T, T, T>(table, #first ">rsub");  \
  add<Chain<op::first, op::mul>, kCheap, T, T, T, T>(table, #first ">mul")
  CHAINS(add);
  CHAINS(sub);
  CHAINS(mul);
  CHAINS(maximum);
  CHAINS(div);
  add<Chain<op::mul, op::div>, kDivision, T, T, T, T>(table, "mul>div");
  add<UnaryChain<op::sqrt, op::add>, kDivision, T, T, T>(table, "sqrt>add");
  add<UnaryChain<op::sigmoid, op::mul>, kSeries, T, T, T>(table, "sigmoid>mul");
  add<Chain<op::sub, op::exp>, kSeries, T, T, T>(table, "sub>exp");
  add<TwoProducts<op::add>, kCheap, T, T, T, T, T>(table, "mul,mul>add");
  add<TwoProducts<op::sub>, kCheap, T, T, T, T, T>(table, "mul,mul>sub");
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
  add_superinstructions(table);
}

}  // namespace dvm
