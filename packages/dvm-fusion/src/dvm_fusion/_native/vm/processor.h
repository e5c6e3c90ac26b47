// What this processor can do. The core detects nothing itself: whoever loads it passes on what a library has found.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "jit/target.h"
#include "vm/machine.h"

namespace dvm {

struct InstructionSet {
  const char* name;
  const GemmKernels* gemm_kernels;
  const OpKernels* op_kernels;
  jit::MakeTarget make_target;  // null if the JIT does not support it
  OpcodeTable table;
};

struct Processor {
  std::set<std::string> features;                // named as by torch.cpu.get_capabilities, such as "avx512_bf16"
  int64_t l2_bytes;                              // of one core
  std::vector<InstructionSet> instruction_sets;  // those that it runs, best first; all number their opcodes alike
};

// Must be called once, before anything else. `l2_bytes` is 0 if it is unknown.
void describe_processor(std::set<std::string> features, int64_t l2_bytes);

const Processor& processor();
const InstructionSet& instruction_set_named(const std::string& name);

}  // namespace dvm
