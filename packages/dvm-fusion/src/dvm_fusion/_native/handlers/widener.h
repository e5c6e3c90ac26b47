// Reading an operand that is float or bfloat16, with the same instructions for both.
//
// A pass that only converts costs as much as one that computes. So where all that read a bfloat16 load
// can do this, its register points into the tensor and is marked as narrow.
#pragma once

#include "math/simd.h"
#include "vm/machine.h"

namespace dvm {
namespace {

#if defined(__AVX512F__)  // AVX2 needs two loads and two shuffles for it, which is slower than the pass
constexpr bool kHasWidener = true;
#else
constexpr bool kHasWidener = false;
#endif
constexpr int kWidenerOverrun = kLanes<Floats>;  // narrow elements that it may read beyond those asked for

template <class T>
DVM_INLINE int64_t element_bytes(const Register& r) {
  return sizeof(T) >> r.narrow;
}

class Widener {
 public:
  DVM_INLINE explicit Widener(const Register& r) : bytes_(element_bytes<float>(r)) {}

  // A vector of the elements from `at` on.
  DVM_INLINE Floats operator()(const char* elements, int64_t at) const {
    const char* from = elements + at * bytes_;
#if defined(__AVX512F__)
    return (Floats)_mm512_maskz_permutexvar_epi16(kept_words_, order_, load<__m512i>(from));
#else
    return load<Floats>(from);
#endif
  }

 private:
  int64_t bytes_;
#if defined(__AVX512F__)
  __m512i order_ = (__m512i)(bytes_ == 2 ? lane_numbers<Vec<uint16_t>>() / 2 : lane_numbers<Vec<uint16_t>>());
  __mmask32 kept_words_ = bytes_ == 2 ? 0xaaaaaaaa : 0xffffffff;
#endif
};

}  // namespace
}  // namespace dvm
