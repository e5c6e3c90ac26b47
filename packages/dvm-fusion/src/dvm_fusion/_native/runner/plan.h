// A plan as the runner holds it. _loader.py describes one with tuples, in the order of these fields.
//
// Sizes, strides and scalars are positions in a table of numbers, which Evaluate steps fill.
#pragma once

#include <variant>

#include "contractions/contraction.h"
#include "runner/kernel.h"

namespace dvm {

using Positions = std::vector<int>;

struct Value {
  enum Kind { kExternal, kBuffer, kView } kind;
  int dtype;  // -1 for one that only torch knows
  Positions shape, strides;
  int base, offset;  // of a view
};

// How to build an argument of a call, or the plan's result.
struct Argument {
  enum Kind { kConstant, kValue, kNumber, kTuple } kind;
  Owned object;  // the constant, or what a tuple is passed through; None for nothing
  int position;
  std::vector<Argument> items;
};

// Reads symbols, and calls Python for the numbers that follow from them if they have changed.
struct Evaluate {
  struct Source {
    int number, value;
    Owned method, dimension;  // None if the value is the number itself
  };
  std::vector<Source> sources;
  Positions known;  // the symbols of earlier steps
  Owned function;   // from the known symbols and then the new ones to a tuple
  Positions results;
};

// Replaces a tensor by a copy if torch gave it other strides than its views were worked out for.
struct Conform {
  int value;
  Owned copy;  // takes the tensor, a shape and strides
};

struct LaunchKernel {
  std::shared_ptr<Kernel> kernel;
  Owned diverted;  // takes the tensors and then the symbols
  Positions operands, sizes, scalars, symbols;
};

// Kernels that need nothing of each other.
struct LaunchStack {
  std::vector<LaunchKernel> launches;
};

constexpr size_t kSuppliedToMods = 5;  // scores, and for each its batch, head, query and key

struct Contract {
  Owned name;  // in the profiler
  Prepare prepare;
  std::vector<double> settings;
  Positions operands, results;  // -1 for one that is absent
  Positions dtypes;             // of both
  const InstructionSet* set;    // null: always the library
  bool has_pairs;
  Owned library;  // for a short matmul: takes perhaps a bias, a, b, and the result as `out`; or None
  int shortest;
  std::optional<LaunchKernel> prologue, epilogue;
  std::optional<LaunchKernel> mods[2];  // their operands follow the tensors that the attention supplies
};

struct CallPython {
  Owned function;
  Argument arguments, keywords;
  int result;
};

struct Free {
  Positions values;
};

using Step = std::variant<Evaluate, Conform, LaunchKernel, LaunchStack, Contract, CallPython, Free>;

struct Plan {
  int inputs, numbers;
  std::vector<Value> values;
  std::vector<Step> steps;  // the first is an Evaluate
  Argument result;
  Positions arena_order;  // v where the buffer v begins to live in the arena, and ~v where it ends
  int64_t arena_limit;
};

// Checks every position. `kernel_of` unwraps a _vm.Kernel.
Plan decode_plan(PyObject* description, std::shared_ptr<Kernel> (*kernel_of)(PyObject*));

}  // namespace dvm
