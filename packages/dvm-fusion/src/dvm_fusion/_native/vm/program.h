// A kernel's bytecode, decoded and validated. _targets/host/bytecode.py writes it and describes the layout.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "vm/errors.h"
#include "vm/processor.h"

namespace dvm {

constexpr int kMaxAxes = 12;

// Where a register or an access lives: once per launch, once per parallel point, or once per element.
enum class Scope : int8_t { kUniform, kRow, kSweep };

struct AxisInfo {
  int size;  // here and below, a size is a position among the launch's sizes
  bool reduced;
};

struct TensorInfo {
  DType dtype;
  bool written;
  std::vector<int> shape;
  bool read = false;
};

// Adds size * axis to the index along a dimension, or just size if the axis is -1.
struct Term {
  int dimension, axis, size;
};

struct AccessInfo {
  int tensor;  // -1: a plain index
  Scope scope;
  bool clipped;  // it may leave its tensor, and then reads zeros
  bool loaded = false, stored = false;
  std::vector<Term> terms;
};

struct RegisterInfo {
  Type type;
  Scope scope;
  int lender = -1;        // the register whose buffer it uses, if it has none
  bool buffered = false;  // a sweep is likely to fill its buffer
};

struct Section {
  std::vector<Instruction> instructions;
  std::vector<Instruction> scheduled;         // what the VM runs in a sweep's place
  std::vector<int> reductions, accumulating;  // positions in `instructions`; the second has the scans too
  std::vector<int> accesses;
  int cost = 0;
};

class Chain;

struct Program {
  int size_count;
  std::vector<Type> scalars;
  std::vector<AxisInfo> axes;
  std::vector<TensorInfo> tensors;
  std::vector<AccessInfo> accesses;
  std::vector<RegisterInfo> registers;
  Section prologue;             // uniform, once per thread
  std::vector<Section> rows;    // before each sweep, and one after the last
  std::vector<Section> sweeps;  // each visits every element
  Section epilogue;             // uniform, once after all threads have finished
  int kept_slots = 0, kept_width = 0;
  int accumulators = 0;
  bool has_reduced_axes = false;
  bool scatters = false, scans = false;
  std::vector<std::shared_ptr<const Chain>> chains;

  // Such a kernel meets the points of its reduced axes in row-major order.
  bool is_ordered() const { return has_reduced_axes && (scatters || scans); }
  // A scatter with no such axes does not say which of its points may write the same element.
  bool is_serial() const { return scatters && !has_reduced_axes; }
};

const char* dtype_name(DType dtype);
int dtype_bytes(DType dtype);
inline int type_bytes(Type type) { return type == Type::kDouble || type == Type::kLong ? 8 : 4; }

enum class Use { kJit, kPlain, kWithLibrary };

Program decode(const InstructionSet& set, const int64_t* words, size_t count, Use use = Use::kJit);

}  // namespace dvm
