// A run of a sweep's instructions as one loop of machine code, which keeps their values in registers.
//
// The code depends on how a tile lies in memory, so the JIT compiles it when such a tile first comes.
#pragma once

#include <atomic>

#include "jit/function.h"
#include "vm/program.h"

namespace dvm {

class Chain {
 public:
  static constexpr int kMaxPrefetched = 6;

  static bool computes(const Instruction& in);
  static bool widens(const Instruction& in);  // a load that it can do in passing
  static bool takes(const Instruction& in);   // a store, keep or reduction

  // `members` are of those three kinds, and other instructions read the `results`. It adds registers to the program.
  Chain(Program& program, std::vector<Instruction> members, const std::vector<int>& results,
        jit::MakeTarget make_target);
  Chain(const Chain&) = delete;
  ~Chain();

  bool fits() const { return inputs_.size() + outputs_.size() + kMaxPrefetched < jit::kMaxPorts; }
  bool is_busy() const;  // with arithmetic, so that it can fetch ahead for free
  void prefetch(const Program& program, int access);
  Instruction instruction() const;

  const std::vector<Instruction>& members() const { return members_; }
  std::vector<int> reads() const;
  // The registers that it is likely to fill, and those that only an awkward tile needs.
  std::vector<int> writes(bool likely) const;
  int compiled_loops() const;

 private:
  struct Input {
    int reg;
    const Instruction* load;  // null if the register is filled before
    jit::Format format;
  };

  // If the loop cannot do what a sink does, it fills `reg`, and the sink then takes that.
  struct Output {
    int value, reg;
    Instruction sink;  // none for a result
    jit::Format format;
    bool may_be_direct, overwrites;
  };

  struct Prefetched {
    int access;
    jit::Format format;
  };

  // With a bit for each port. A direct one points into its tensor, or takes running results.
  struct Case {
    uint64_t direct = 0, still = 0;
    bool steps_down = false;
    bool operator==(const Case& other) const {
      return direct == other.direct && still == other.still && steps_down == other.steps_down;
    }
  };

  struct Variant {
    Case suits;
    jit::Function function;
    const Variant* next;
  };

  class Visit;

  jit::Loop loop_for(const Case& tile) const;
  const jit::Function* function_for(const Case& tile) const;

  const std::vector<Instruction> members_;
  // The ports are numbered in this order, and the mask of a row's last block follows them.
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::vector<Prefetched> prefetched_;
  std::vector<std::pair<int, uint32_t>> constants_;  // registers, and their bits
  bool accumulates_ = false;
  const jit::MakeTarget make_target_;
  mutable std::atomic<const Variant*> variants_{nullptr};
};

}  // namespace dvm
