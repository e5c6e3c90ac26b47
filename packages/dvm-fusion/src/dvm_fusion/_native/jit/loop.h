// A loop for the JIT: straight-line code on 32-bit lanes, between ports in memory.
//
// Its function runs `rows` times through three inner loops: over pairs of blocks, over single blocks, and over a
// last block that is moved back to end with the row.
#pragma once

#include <array>
#include <vector>

#include "vm/machine.h"

namespace dvm::jit {

// Each becomes a template of a few machine instructions. Comparisons give masks.
enum class Primitive : uint8_t {
  kConstant,    // the immediate's bits
  kInput,       // from the port that the immediate names
  kStore,       // to that port
  kAccumulate,  // into the running results of that port, with `combine`
  kAdd,
  kSub,
  kMul,
  kDiv,
  kFma,
  kSqrt,
  kLarger,  // the first operand if they are equal or either is NaN
  kSmaller,
  kEqual,
  kUnequal,
  kLess,
  kAtMost,
  kIntAdd,
  kIntSub,
  kIntMul,
  kIntEqual,
  kIntGreater,
  kAnd,
  kOr,
  kXor,
  kShiftLeft,  // by the immediate
  kShiftRight,
  kShiftRightSigned,
  kSelect,  // mask, if set, if clear
  kToFloat,
  kToInt,
  kAsFloat16,
  kRoundBFloat16,  // `rounded_bits` of the format, where the target has mask registers
};

enum class Blocks : uint8_t { kAll, kWhole, kLast };

struct Node {
  Primitive primitive;
  std::array<int, 3> args{-1, -1, -1};
  uint32_t immediate = 0;
  bool varies = false;  // from one step of the inner loop to the next
  Primitive combine = Primitive::kAdd;
  Blocks blocks = Blocks::kAll;  // in which a store or an accumulation happens

  bool is_sink() const { return primitive == Primitive::kStore || primitive == Primitive::kAccumulate; }
};

// A bfloat16 is a lane's upper half, and is stored without rounding. Bytes are only loaded, without a sign.
enum class Format : uint8_t { kLane, kBFloat16, kFloat16, kByte };

constexpr int bytes_of(Format format) { return format == Format::kLane ? 4 : format == Format::kByte ? 1 : 2; }

struct Port {
  Format format = Format::kLane;
  bool streams = false;  // it moves on with each block
  bool skips = false;    // it moves on with each row
  int identity = -1;     // a constant, if it takes a block of running results at the end of each row
  int prefetched_lines = 0;
};

struct Loop {
  std::vector<Node> nodes{{Primitive::kConstant}};  // operands first, and zero before all
  std::vector<Port> ports;
  bool steps_down = false;          // a block is followed by the one `step` bytes further, and only single blocks run
  bool has_mask_registers = false;  // of the target
};

constexpr int kMaxPorts = 64, kSlots = 192, kSlotBytes = 64;

// The argument of a loop's function.
struct Call {
  int64_t rows;
  int64_t steps[3];  // of each inner loop
  struct {
    const void* at;
    int64_t step;  // bytes to move before the last block, unless the loop steps down
    int64_t skip;  // bytes to move after each row
  } ports[kMaxPorts];
  alignas(kSlotBytes) char slots[kSlots * kSlotBytes];  // for what finds no register
};

}  // namespace dvm::jit
