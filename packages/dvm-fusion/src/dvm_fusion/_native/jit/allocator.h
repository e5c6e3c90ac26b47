// Register allocation for straight-line code. It emits the instructions as it goes.
//
// When registers run out, the value that is needed last gives up its own. What is in memory anyway is read from there.
#pragma once

#include "jit/target.h"

namespace dvm::jit {

// One node, for one of the vectors that a step of the loop covers.
struct Operation {
  const Node* node;
  int result;                // a value, or for an accumulation the register
  std::array<int, 3> reads;  // values
  Place place;               // of a narrow input, or of a store
  Format format;
};

struct Allocation {
  int registers = 0;  // the most that results, and what could not be read from memory, needed at once
  int spills = 0;
  int slots = 0;  // past the last one used
};

// `homes` says where each value is to begin with. Registers from `registers` on and slots below `slots` stay as they
// are.
Allocation allocate(Target& target, const std::vector<Operation>& operations, std::vector<Place> homes, int registers,
                    int slots);

}  // namespace dvm::jit
