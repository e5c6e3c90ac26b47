// For inner_loops.py: times each micro-kernel on operands in L1, and prints its share of the rate of a loop that has
// its multiply-adds and nothing else.
#include <algorithm>
#include <chrono>
#include <cstdio>

#include "gemm/kernels/microkernel.h"

namespace dvm {
namespace {

constexpr int64_t kMR = mr_for(kNRVectors), kWords = 6144 / kNR, kSums = kMR * kNRVectors;
alignas(64) float a[kMR * kWords], b[kWords * kNR], out[kMR * kNR];

template <class Run>
double least_seconds(Run run) {
  double best = 1;
  for (int round = 0; round < 300; ++round) {
    const auto start = std::chrono::steady_clock::now();
    run();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

template <class Row>
void measure(const char* name) {
  constexpr int64_t kTiles = 200;
  Prefetchers none;
  none.words_per_turn = kWords;
  // With a pitch of 0, each tile has the same operands. A compiler that knew this would compute one row for all.
  const volatile int64_t pitch = 0;
  const double whole = least_seconds([&] {
    tall_tiles<Row, NoDestination, kNRVectors>({a, pitch}, {{b, kNR}, 0}, {}, {out, pitch}, {}, kTiles * kMR, kNR,
                                               kWords, none);
  });
  const double bare = least_seconds([] {
    Floats sums[kSums];
    const Floats factor = load<Floats>(b);
#pragma GCC unroll 24
    for (int s = 0; s < kSums; ++s) sums[s] = load<Floats>(out + s * kWidth);
    for (int64_t step = 0; step < kTiles * kWords; ++step)
#pragma GCC unroll 24
      for (int s = 0; s < kSums; ++s) sums[s] = Row::multiply_add(sums[s], factor, factor);
#pragma GCC unroll 24
    for (int s = 0; s < kSums; ++s) store(out + s * kWidth, sums[s]);
  });
  std::printf("%s %f\n", name, bare / whole), std::fflush(stdout);
}

}  // namespace
}  // namespace dvm

int main() {
  using namespace dvm;
  measure<Float32>("Float32");
#if defined(__AVX512F__)
  measure<Vnni>("Vnni"), measure<BFloat16>("BFloat16");
#endif
}
