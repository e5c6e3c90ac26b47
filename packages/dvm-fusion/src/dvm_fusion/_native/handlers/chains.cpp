// Superinstructions: several float ops in one pass over the tile.
#include "handlers/mapping.h"
#include "math/formulas.h"

namespace dvm {
namespace {

using namespace formula;

template <class Formula, int Cost, size_t... K>
void chain(OpcodeTable& table, std::index_sequence<K...>) {
  using Loop = Mapping<Formula, Cost, Formula::kLikely, float, decltype(float(K))...>;
  Opcode& opcode = declare<float, decltype(float(K))...>(table, kNameOf<Formula>.text, Kind::kCompute, Loop::handle,
                                                         Cost + sizeof...(K) / 2);
  opcode.leaves_memory_idle = Cost > kCheap, opcode.widens = Loop::kWidens;
}

template <class Formula, int Cost = kCheap>
void chain(OpcodeTable& table) {
  chain<Formula, Cost>(table, std::make_index_sequence<Formula::kCount>{});
}

template <class First>
void chain_pairs(OpcodeTable& table) {
  chain<Add<First, U<2>>>(table);
  chain<Sub<First, U<2>>>(table);
  chain<Sub<U<2>, First>>(table);
  chain<Mul<First, U<2>>>(table);
}

using Sum = Add<V<0>, U<1>>;
using Difference = Sub<V<0>, U<1>>;
using Scaled = Mul<V<0>, U<1>>;
using Gated = Mul<Sigmoid<V<0>>, V<0>>;

}  // namespace

void DVM_ISA::add_chains(OpcodeTable& table) {
  chain_pairs<Sum>(table), chain_pairs<Difference>(table), chain_pairs<Scaled>(table);
  chain<Add<Div<V<0>, U<1>>, U<2>>, kDivision>(table);
  chain<Mul<Div<V<0>, U<1>>, U<2>>, kDivision>(table);
  chain<Div<Scaled, V<2>>, kDivision>(table);
  chain<Add<Scaled, Mul<V<2>, U<3>>>>(table);
  chain<Sub<Scaled, Mul<V<2>, U<3>>>>(table);
  chain<Mul<Sub<U<2>, Scaled>, V<3>>>(table);

  // Norms
  chain<Add<Mul<Difference, U<2>>, U<3>>>(table);
  chain<Add<Mul<Mul<Difference, U<2>>, V<3>>, V<4>>>(table);
  chain<Max<Add<Mul<Difference, U<2>>, U<3>>, U<4>>>(table);
  chain<Mul<AsBFloat16<Scaled>, V<2>>>(table);
  chain<Sub<Difference, Mul<V<2>, U<3>>>>(table);

  // Activations
  chain<Max<Sum, U<2>>>(table);
  chain<Max<Add<Mul<U<0>, U<1>>, U<2>>, U<3>>>(table);
  chain<Min<Max<V<0>, U<1>>, U<2>>>(table);
  chain<Mul<Max<V<0>, U<1>>, U<2>>>(table);
  chain<Gated, kSeries>(table);
  chain<Mul<Gated, V<1>>, kSeries>(table);
  chain<Mul<Sigmoid<V<0>>, V<1>>, kSeries>(table);
  chain<Mul<Add<Mul<Mul<V<0>, V<0>>, U<1>>, U<2>>, V<0>>>(table);
  chain<Exp<Difference>, kSeries>(table);
  chain<ExpNonpositive<Difference>, kSeries>(table);

  // Optimizers
  chain<Add<Mul<Scaled, V<0>>, Mul<V<2>, U<3>>>>(table);
  chain<Fma<Scaled, V<0>, Mul<V<2>, U<3>>>>(table);
  chain<Fma<Sub<V<0>, V<1>>, U<2>, V<1>>>(table);
  chain<Add<Sqrt<V<0>>, U<1>>, kDivision>(table);
  chain<Add<Div<Sqrt<V<0>>, U<1>>, U<2>>, kDivision>(table);
  chain<Add<Div<Scaled, V<2>>, V<3>>, kDivision>(table);
  chain<Sub<V<4>, Div<Scaled, Add<Sqrt<V<2>>, U<3>>>>, kDivision>(table);
}

}  // namespace dvm
