// What the VM's instructions are in the JIT's primitives.
#pragma once

#include "jit/loop.h"

namespace dvm::jit {

// These add nodes to a loop, and return the position of the result.
int constant(Loop& loop, uint32_t bits);
int input(Loop& loop, int port, bool varies);
int mask_of_bytes(Loop& loop, int bytes);
int detached(Loop& loop, int value);  // an input is read again whenever it is needed, and this is not

using Recipe = int (*)(Loop&, const int* operands);

// Null if there is none.
Recipe recipe_for(const Opcode& opcode);

void store(Loop& loop, int port, int value);

bool can_accumulate(const Opcode& reduction);
// `own_lanes` is the mask of those lanes of a row's last block that no earlier block has had.
void accumulate(Loop& loop, const Opcode& reduction, int port, int value, int own_lanes);

}  // namespace dvm::jit
