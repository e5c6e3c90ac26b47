#include "vm/processor.h"

#include <algorithm>

#include "vm/errors.h"

namespace dvm {
namespace {

constexpr int64_t kUsualL2Bytes = 512 << 10;

Processor* described;  // never freed, because kernels may outlive static destructors

}  // namespace

void describe_processor(std::set<std::string> features, int64_t l2_bytes) {
  described = new Processor{std::move(features), l2_bytes > 0 ? l2_bytes : kUsualL2Bytes, {}};
  std::vector<InstructionSet>& sets = described->instruction_sets;
#define DVM_OFFER(isa, name, make_target)                                                                             \
  sets.push_back({name, &isa::gemm_kernels, &isa::op_kernels, make_target, {}});                                      \
  for (const auto add : {isa::add_arithmetic, isa::add_memory, isa::add_random, isa::add_reductions, isa::add_scans}) \
    add(sets.back().table);
#if defined(__x86_64__)
  const auto has = [](std::initializer_list<const char*> names) {
    return std::all_of(names.begin(), names.end(), [](const char* name) { return described->features.count(name); });
  };
  if (has({"avx2", "fma3", "f16c", "avx512_f", "avx512_dq", "avx512_bw", "avx512_vl"})) {
    DVM_OFFER(avx512, "avx512", jit::make_avx512)
  }
  if (has({"avx2", "fma3", "f16c"})) {
    DVM_OFFER(avx2, "avx2", jit::make_avx2)
  }
#endif
#if defined(__aarch64__)
  DVM_OFFER(baseline, "neon", jit::make_neon)  // every aarch64 processor has it
#else
  DVM_OFFER(baseline, "baseline", nullptr)
#endif
}

const Processor& processor() { return *described; }

const InstructionSet& instruction_set_named(const std::string& name) {
  for (const InstructionSet& set : described->instruction_sets)
    if (set.name == name) return set;
  throw Error{Error::kValueError, "this processor has no instruction set '" + name + "'"};
}

}  // namespace dvm
