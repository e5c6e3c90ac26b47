#include "vm/schedule.h"

#include <algorithm>

#include "vm/chain.h"

namespace dvm {
namespace {

constexpr size_t kMaxChainPorts = 32;  // before its results are counted

struct Step {
  Instruction instruction;
  Chain* chain = nullptr;

  std::vector<int> reads() const {
    if (chain) return chain->reads();
    return {instruction.sources, instruction.sources + instruction.opcode->source_count()};
  }
};

bool fills_register(const Instruction& in) {
  return in.opcode->result != Type::kNone && in.opcode->kind != Kind::kReduce;
}

// An instruction that cannot join the open chain goes before it, or ends it if it needs one of its results.
class Chainer {
 public:
  Chainer(Program& program, const Section& sweep, jit::MakeTarget make_target)
      : program_(program), sweep_(sweep.instructions), make_target_(make_target) {
    for (const Instruction& in : sweep_)
      for (int k = 0; k < in.opcode->source_count(); ++k) ++readers_[in.sources[k]];
  }

  std::vector<Step> run() {
    for (const Instruction& in : sweep_) {
      const bool follows =
          std::any_of(in.sources, in.sources + in.opcode->source_count(), [&](int reg) { return is_member_[reg]; });
      if (Chain::computes(in) || Chain::widens(in) || (follows && Chain::takes(in))) {
        join(in);
        continue;
      }
      const bool overwrites =
          in.opcode->kind == Kind::kStore && program_.tensors[program_.accesses[in.operand].tensor].read;
      if (follows || overwrites) close();
      steps_.push_back({in});
    }
    close();
    return std::move(steps_);
  }

 private:
  void join(const Instruction& in) {
    members_.push_back(in);
    ports_ += !Chain::computes(in);
    for (int k = 0; k < in.opcode->source_count(); ++k) {
      const int reg = in.sources[k];
      ports_ += !inner_readers_[reg]++ && !is_member_[reg] && program_.registers[reg].scope != Scope::kUniform;
    }
    if (fills_register(in)) is_member_[in.result] = true;
    if (ports_ >= kMaxChainPorts) close();
  }

  void close() {
    std::vector<Instruction> members;
    std::vector<int> results;
    bool is_worthwhile = false;
    for (const Instruction& in : members_) {
      const bool is_read_outside = fills_register(in) && inner_readers_[in.result] < readers_[in.result];
      if (Chain::widens(in) && (is_read_outside || !readers_[in.result])) {
        steps_.push_back({in});
        continue;
      }
      members.push_back(in);
      if (is_read_outside) results.push_back(in.result);
      is_worthwhile |= !Chain::takes(in);
    }
    const auto chain = is_worthwhile ? std::make_shared<Chain>(program_, members, results, make_target_) : nullptr;
    if (chain && chain->fits()) {
      program_.chains.push_back(chain), steps_.push_back({chain->instruction(), chain.get()});
    } else {
      for (const Instruction& in : members) steps_.push_back({in});
    }
    for (const Instruction& in : members_) {
      is_member_[in.result] = false;
      for (const int reg : in.sources) inner_readers_[reg] = 0;
    }
    members_.clear(), ports_ = 0;
  }

  Program& program_;
  const std::vector<Instruction>& sweep_;
  const jit::MakeTarget make_target_;
  std::vector<Step> steps_;
  std::vector<Instruction> members_;
  size_t ports_ = 0;
  std::vector<int> readers_ = std::vector<int>(program_.registers.size() + 1), inner_readers_ = readers_;
  std::vector<bool> is_member_ = std::vector<bool>(readers_.size());
};

void forward_results(std::vector<Step>& steps) {
  for (size_t at = 0; at + 1 < steps.size(); ++at) {
    Instruction& in = steps[at].instruction;
    const Instruction& next = steps[at + 1].instruction;
    if (steps[at].chain || steps[at + 1].chain || in.opcode->kind != Kind::kCompute) continue;
    const Opcode& taker = *next.opcode;
    const bool copies = taker.kind == Kind::kKeep ||
                        (taker.kind == Kind::kStore && dtype_bytes(taker.dtype) == type_bytes(in.opcode->result));
    in.forwarded = copies && taker.source_count() == 1 && next.sources[0] == in.result;
  }
}

// A register takes over the buffer of one that is no longer needed, so that a tile's values stay in L1.
void assign_buffers(Program& program, const std::vector<Step>& steps, bool shares) {
  std::vector<RegisterInfo>& registers = program.registers;
  std::vector<size_t> last_read(registers.size());
  for (size_t at = 0; at < steps.size(); ++at)
    for (const int reg : steps[at].reads()) last_read[reg] = at;
  std::vector<bool> is_lent(registers.size());
  std::vector<int> unused[2];  // by width
  const auto pool_of = [&](int reg) -> std::vector<int>& { return unused[type_bytes(registers[reg].type) == 8]; };
  for (size_t at = 0; at < steps.size(); ++at) {
    const auto& [in, chain] = steps[at];
    std::vector<int> touched = steps[at].reads();
    const auto define = [&](int reg, bool is_filled, bool is_private) {
      std::vector<int>& pool = pool_of(reg);
      if (shares && !is_private && !pool.empty()) registers[reg].lender = pool.back(), pool.pop_back();
      registers[registers[reg].lender < 0 ? reg : registers[reg].lender].buffered |= is_filled;
      is_lent[reg] = !is_private, touched.push_back(reg);
    };
    if (chain) {
      for (const bool likely : {true, false})
        for (const int reg : chain->writes(likely)) define(reg, likely, false);
    } else if (const Opcode& opcode = *in.opcode; fills_register(in)) {
      const bool points = opcode.kind == Kind::kLoad && dtype_bytes(opcode.dtype) == type_bytes(opcode.result);
      define(in.result, !points && !in.forwarded, in.recurs);
    }
    for (auto reg = touched.rbegin(); reg != touched.rend(); ++reg) {
      if (!is_lent[*reg] || last_read[*reg] > at) continue;
      is_lent[*reg] = false, pool_of(*reg).push_back(registers[*reg].lender < 0 ? *reg : registers[*reg].lender);
    }
  }
}

// Left alone, an instruction that touches memory would wait for it while all others leave it idle.
// So the slow instructions fetch ahead for the accesses, a cache line at a time.
void assign_prefetches(const Program& program, std::vector<std::vector<Step>>& sweeps) {
  std::vector<Step*> hosts;
  for (std::vector<Step>& steps : sweeps)
    for (Step& step : steps)
      if (step.chain ? step.chain->is_busy() : step.instruction.opcode->leaves_memory_idle) hosts.push_back(&step);
  size_t next = 0;
  for (size_t a = 0; a < program.accesses.size() && next < hosts.size() * kMaxPrefetches; ++a) {
    const AccessInfo& access = program.accesses[a];
    if (access.scope != Scope::kSweep || !(access.loaded || access.stored)) continue;
    auto& [in, chain] = *hosts[next++ % hosts.size()];
    chain ? chain->prefetch(program, int(a)) : void(in.prefetches[in.prefetch_count++] = int16_t(a));
  }
}

}  // namespace

void schedule(Program& program, jit::MakeTarget make_target, bool shares_buffers) {
  const bool uses_jit = make_target && jit::has_executable_memory();
  std::vector<std::vector<Step>> sweeps;
  for (Section& sweep : program.sweeps) {
    std::vector<Step>& steps = sweeps.emplace_back();
    if (uses_jit) {
      steps = Chainer(program, sweep, make_target).run();
    } else {
      for (const Instruction& in : sweep.instructions) steps.push_back({in});
    }
    forward_results(steps);
    assign_buffers(program, steps, shares_buffers);
    for (const Step& step : steps)
      if (step.chain) sweep.cost -= int(step.chain->members().size()) / 2;
  }
  assign_prefetches(program, sweeps);
  for (size_t s = 0; s < sweeps.size(); ++s)
    for (const Step& step : sweeps[s]) program.sweeps[s].scheduled.push_back(step.instruction);
}

}  // namespace dvm
