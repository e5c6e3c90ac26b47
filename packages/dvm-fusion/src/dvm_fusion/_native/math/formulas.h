// Formulas as types, from which a superinstruction gets both its code and its name.
//
// The name is the formula, such as "add(mul(0,1),2)", and _host/superinstructions.py matches it
// against a sweep. A formula rounds as its separate ops do.
#pragma once

#include "math/ops.h"

namespace dvm {
namespace {
namespace formula {

struct Name {
  char text[96] = {};
  int length = 0;
  constexpr void add(char letter) { text[length++] = letter; }
};

template <class Formula>
constexpr Name kNameOf = [] {
  Name name;
  Formula::write(name);
  return name;
}();

template <class... Rest>
constexpr int greatest(int first, Rest... rest) {
  return ((first = rest > first ? rest : first), ...), first;
}

// Operand number N. `Likely`: it is often the same along a row.
template <int N, bool Likely>
struct Operand {
  static constexpr int kCount = N + 1, kLikely = Likely << N;
  static constexpr void write(Name& name) { name.add('0' + N); }
  template <class... V>
  static DVM_INLINE auto apply(V... operands) {
    const std::common_type_t<V...> all[] = {operands...};
    return all[N];
  }
};

template <class Op, class... Parts>
struct Call {
  static constexpr int kCount = greatest(Parts::kCount...), kLikely = (Parts::kLikely | ...);
  static constexpr void write(Name& name) {
    for (const char* letter = Op::kName; *letter; ++letter) name.add(*letter);
    name.add('(');
    ((Parts::write(name), name.add(',')), ...);
    name.text[name.length - 1] = ')';
  }
  template <class... V>
  static DVM_INLINE auto apply(V... operands) {
    return Op::apply(Parts::apply(operands...)...);
  }
};

template <int N>
using V = Operand<N, false>;
template <int N>
using U = Operand<N, true>;

#define DVM_CALL(alias, name) \
  template <class... Parts>   \
  using alias = Call<op::name, Parts...>;
DVM_CALL(Add, add)
DVM_CALL(Sub, sub)
DVM_CALL(Mul, mul)
DVM_CALL(Div, div)
DVM_CALL(Fma, fma)
DVM_CALL(Max, maximum)
DVM_CALL(Min, minimum)
DVM_CALL(Sqrt, sqrt)
DVM_CALL(Exp, exp)
DVM_CALL(ExpNonpositive, exp_nonpositive)
DVM_CALL(Sigmoid, sigmoid)
DVM_CALL(AsBFloat16, as_bfloat16)
#undef DVM_CALL

}  // namespace formula
}  // namespace
}  // namespace dvm
