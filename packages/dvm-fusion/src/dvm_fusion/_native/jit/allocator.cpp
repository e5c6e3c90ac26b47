#include "jit/allocator.h"

#include <algorithm>
#include <climits>
#include <utility>

namespace dvm::jit {
namespace {

constexpr int kNever = INT_MAX;
constexpr int kSpillCost = 4;  // how much sooner than a value that needs a store one that needs none may be wanted

class Allocator {
 public:
  Allocator(Target& target, std::vector<Place> homes, int registers, int slots)
      : target_(target), homes_(std::move(homes)), held_(registers, -1), first_slot_(slots) {
    result_.slots = slots;
  }

  Allocation run(const std::vector<Operation>& operations) {
    std::vector<std::array<int, 3>> later(operations.size());
    for (int at = int(operations.size()) - 1; at >= 0; --at) {
      const std::array<int, 3>& reads = operations[at].reads;
      for (int k = 0; k < 3; ++k) later[at][k] = reads[k] < 0 ? kNever : next_use_[reads[k]];
      for (const int value : reads)
        if (value >= 0) next_use_[value] = at;
    }
    for (; now_ < int(operations.size()); ++now_) lay(operations[now_], later[now_]);
    return result_;
  }

 private:
  Place place_of(int value) const { return registers_[value] < 0 ? homes_[value] : Place::in(registers_[value]); }
  int free_register() const {
    const auto found = std::find(held_.begin(), held_.end(), -1);
    return found == held_.end() ? -1 : int(found - held_.begin());
  }

  void lay(const Operation& operation, const std::array<int, 3>& later) {
    const Node& node = *operation.node;
    const std::array<int, 3>& reads = operation.reads;
    const int folded = node.primitive == Primitive::kStore ? -1 : operand_to_fold(reads, later);
    std::array<Place, 3> operands;
    for (int k = 0; k < 3 && reads[k] >= 0; ++k) {
      if (k != folded && place_of(reads[k]).is_memory()) {
        const int reg = take_register(reads);
        target_.load(reg, homes_[reads[k]]), hold(reads[k], reg);
      }
      operands[k] = place_of(reads[k]);
    }
    int reg = -1;
    for (int k = 0; k < 3 && reads[k] >= 0; ++k) {
      if ((next_use_[reads[k]] = later[k]) != kNever || registers_[reads[k]] < 0) continue;
      held_[reg = registers_[reads[k]]] = -1, registers_[reads[k]] = -1;
    }
    if (node.primitive == Primitive::kStore) {
      target_.store(operation.place, operands[0].index, operation.format);
    } else if (node.primitive == Primitive::kAccumulate) {
      target_.compute(node.combine, operation.result, {Place::in(operation.result), operands[0]});
    } else {
      hold(operation.result, reg = reg < 0 ? take_register(reads) : reg);
      node.primitive == Primitive::kInput ? target_.load(reg, operation.place, operation.format)
                                          : target_.compute(node.primitive, reg, operands, node.immediate);
    }
    release_slots(reads);
    int needed = 1;  // to load an operand into
    for (const int value : held_) needed += value >= 0 && homes_[value].kind == Place::kNowhere;
    result_.registers = std::max(result_.registers, needed);
  }

  // One in memory that is not needed again, or for which there is no room. -1 for none.
  int operand_to_fold(const std::array<int, 3>& reads, const std::array<int, 3>& later) const {
    int best = -1;
    for (int k = 0; k < 3 && reads[k] >= 0; ++k) {
      if (!place_of(reads[k]).is_memory() || std::count(reads.begin(), reads.end(), reads[k]) > 1) continue;
      if (best < 0 || later[k] >= later[best]) best = k;
    }
    return best >= 0 && (later[best] == kNever || free_register() < 0) ? best : -1;
  }

  void hold(int value, int reg) { held_[reg] = value, registers_[value] = reg; }

  int take_register(const std::array<int, 3>& busy) {
    if (const int reg = free_register(); reg >= 0) return reg;
    int victim = -1;
    int64_t farthest = -1;
    for (const int value : held_) {
      const int64_t distance = int64_t(next_use_[value] - now_) * (homes_[value].is_memory() ? kSpillCost : 1);
      if (distance > farthest && !std::count(busy.begin(), busy.end(), value)) victim = value, farthest = distance;
    }
    if (!homes_[victim].is_memory()) {
      if (free_slots_.empty()) free_slots_.push_back(result_.slots++);
      homes_[victim] = {Place::kSlot, free_slots_.back()}, free_slots_.pop_back();
      target_.store(homes_[victim], registers_[victim]), ++result_.spills;
    }
    return std::exchange(registers_[victim], -1);
  }

  void release_slots(const std::array<int, 3>& reads) {
    for (const int value : reads) {
      if (value < 0 || next_use_[value] != kNever) continue;
      Place& home = homes_[value];
      if (home.kind == Place::kSlot && home.index >= first_slot_) free_slots_.push_back(home.index), home = {};
    }
  }

  Target& target_;
  std::vector<Place> homes_;  // by value, as are the next two
  std::vector<int> registers_ = std::vector<int>(homes_.size(), -1);
  std::vector<int> next_use_ = std::vector<int>(homes_.size(), kNever);
  std::vector<int> held_;  // by register
  const int first_slot_;
  std::vector<int> free_slots_;
  int now_ = 0;
  Allocation result_;
};

}  // namespace

Allocation allocate(Target& target, const std::vector<Operation>& operations, std::vector<Place> homes, int registers,
                    int slots) {
  return Allocator(target, std::move(homes), registers, slots).run(operations);
}

}  // namespace dvm::jit
