// Finding the inputs of a graph that share memory with one that the graph writes.
#pragma once

#include <algorithm>
#include <array>
#include <tuple>

#include "python/torch.h"

namespace dvm {

// Two positions among the inputs, and the bytes from the start of the first to that of the second.
using Overlap = std::array<int64_t, 3>;

inline std::vector<Overlap> find_overlaps(const std::vector<std::optional<Extent>>& extents, const char* is_written) {
  std::vector<std::tuple<int64_t, uintptr_t, int64_t>> starts;
  for (size_t input = 0; input < extents.size(); ++input)
    if (const auto& own = extents[input]; own && own->end > own->begin)
      starts.emplace_back(own->device, own->begin, input);
  std::sort(starts.begin(), starts.end());
  std::vector<Overlap> found;
  for (auto first = starts.begin(); first != starts.end(); ++first) {
    const auto [device, begin, input] = *first;
    for (auto second = first + 1; second != starts.end(); ++second) {
      const auto [other_device, other_begin, other] = *second;
      if (other_device != device || other_begin >= extents[input]->end) break;
      if (is_written[input] || is_written[other]) found.push_back({input, other, int64_t(other_begin - begin)});
    }
  }
  std::sort(found.begin(), found.end());
  return found;
}

}  // namespace dvm
