// A plan as the runtime holds it. _loader.py describes one, in records with the names of these fields.
//
// Sizes, strides and scalars are positions in a table of numbers, which Evaluate steps fill.
#pragma once

#include <functional>

#include "ops/ops.h"
#include "runtime/kernel.h"

namespace dvm {

using Positions = std::vector<int>;

// What the host does for a plan, such as a call of ATen. It reads its arguments from the context.
class Context;
using Callback = std::function<host::Object(Context&)>;

struct Value {
  enum Kind { kExternal, kBuffer, kView } kind;
  int dtype;  // -1 for one that only the host knows
  Positions shape, strides;
  int base, offset;  // of a view
};

// Reads symbols, and works out the numbers that follow from them if they have changed.
struct Evaluate {
  struct Source {
    int number, value;
    host::Attribute attribute;
    int dimension;
  };
  struct Result {
    int number;
    Formula formula;
    Callback otherwise;  // for where the formula gives nothing
  };
  std::vector<Source> sources;
  std::vector<Result> results;
};

// Replaces a tensor by a copy if the host gave it other strides than its views were worked out for.
struct Conform {
  int value;
  Callback copy;
};

struct LaunchKernel {
  std::shared_ptr<Kernel> kernel;
  Positions operands, sizes, scalars, symbols;
  Positions links;    // inside a contraction; see gemm/fused.h
  Callback diverted;  // runs in its place while the kernel is diverted
};

// Kernels that need nothing of each other, as one launch.
struct HorizontalFusion {
  std::vector<LaunchKernel> launches;
};

constexpr size_t kSuppliedToMods = 5;  // scores, and for each its batch, head, query and key

struct Contract {
  enum Part { kPrologue, kScoreMod, kMaskMod, kEpilogue, kParts };

  std::string name;  // in the profiler
  Prepare prepare;
  Description settings;
  Tuning tuning;
  Positions operands, results;  // -1 for one that is absent
  Positions dtypes;             // of both
  const InstructionSet* set;    // null: the library always runs it
  const Microkernel* microkernel;
  Callback library;    // runs it where there is no `set`, or where the check below fails
  int unless_finite;   // the position of an operand that our kernel needs to be finite, or -1
  Callback may_round;  // gives the request's field of that name for this call; may be empty
  // A mod's operands follow the tensors that the attention supplies.
  std::optional<LaunchKernel> parts[kParts];
  std::optional<StageOperands> stage;
};

// The next steps are convolutions and poolings, which may run together over bands of rows; see bands.h.
struct Bands {
  // For each of a layer's tensors, the number of its slab, or -1 if it is whole.
  struct Layer {
    int images, result;
    Positions epilogue;
  };
  std::vector<Layer> layers;
  int slabs;
};

struct Call {
  Callback function;
  int result;
};

struct Free {
  Positions values;
};

using Step = std::variant<Evaluate, Conform, LaunchKernel, HorizontalFusion, Contract, Bands, Call, Free>;

struct Plan {
  explicit Plan(const Description& description);  // checks every position

  int inputs;
  std::vector<Number> numbers;  // the constants are known
  std::vector<Value> values;
  std::vector<Step> steps;  // the first is an Evaluate
  Callback result;
  Positions arena_order;  // v where the buffer v begins to live in the arena, and ~v where it ends
  int64_t arena_limit;
};

}  // namespace dvm
