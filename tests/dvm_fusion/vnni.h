// VNNI's product of bytes, for a vector of any width. The operands are in the order of Intel's manual.
#pragma once

#include <cstdint>
#include <cstring>

namespace emulated {

template <class V>
static void vpdpbusd(V& sum, V a, V b) {
  int32_t sums[sizeof(V) / 4];
  std::memcpy(sums, &sum, sizeof sum);
  for (size_t i = 0; i < sizeof(V); ++i)
    sums[i / 4] += reinterpret_cast<uint8_t*>(&a)[i] * reinterpret_cast<int8_t*>(&b)[i];
  std::memcpy(&sum, sums, sizeof sum);
}

}  // namespace emulated
