#include "jit/function.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "jit/allocator.h"

namespace dvm::jit {
namespace {

constexpr int kInterleaved = 4;  // vectors whose dependency chains run side by side, if the registers allow it
constexpr int kOperationsPerSpill = 3;
constexpr int kShortBody = 8;  // nodes; the loop's own instructions then count
constexpr int kFewestRegisters = 5;
constexpr size_t kMostNodes = 4000;  // keeps every offset and branch within what an instruction can encode

// The pages are never writable and executable at once. Null if the system refuses.
void* executable_copy(const std::vector<uint8_t>& code) {
  void* pages = mmap(nullptr, code.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  std::memcpy(pages, code.data(), code.size());
  if (mprotect(pages, code.size(), PROT_READ | PROT_EXEC)) return munmap(pages, code.size()), nullptr;
  __builtin___clear_cache(static_cast<char*>(pages), static_cast<char*>(pages) + code.size());
  return pages;
}

// What does not vary is computed before each row, and waits in a slot or, if there are enough, in a register.
class Compiler {
 public:
  Compiler(const Loop& loop, Target& target)
      : loop_(loop), nodes_(loop.nodes), target_(target), block_(kBlock / target.lanes), registers_(target.registers) {
    for (const Port& port : loop.ports) accumulators_.push_back(port.identity < 0 ? -1 : registers_ -= block_);
    for (size_t n = 0; n < nodes_.size(); ++n) {
      if (nodes_[n].primitive == Primitive::kConstant) {
        homes_[n] = {Place::kConstant, int(constants_.size())};
        constants_.push_back(nodes_[n].immediate);
      }
    }
    const std::vector<bool> live = live_nodes(Blocks::kAll);
    for (size_t n = 0; n < nodes_.size(); ++n) {
      if (!live[n] || !nodes_[n].varies) continue;
      ++length_;
      for (const int arg : nodes_[n].args) {
        if (arg < 0 || nodes_[arg].varies) continue;
        if (!homes_[arg].is_memory()) homes_[arg] = {Place::kSlot, slots_++};
        ++uses_[arg];
      }
    }
  }

  bool takes_pairs() const { return !loop_.steps_down && (block_ < kInterleaved || length_ <= kShortBody); }
  bool fits() const { return most_slots_ <= kSlots; }

  // Returns where the function starts.
  size_t run() {
    const size_t start = target_.enter(constants_, loop_.ports);
    const std::vector<int> pinned = pin(choose_interleaving());
    const auto load_pinned = [&](Place::Kind kind) {
      for (const int n : pinned)
        if (homes_[n].kind == kind) target_.load(pins_[n], homes_[n]);
    };
    load_pinned(Place::kConstant);
    const size_t row = target_.code.size();
    start_row();
    load_pinned(Place::kSlot);
    for_each_accumulator(
        [&](int port, int v) { target_.load(accumulators_[port] + v, homes_[loop_.ports[port].identity]); });
    if (takes_pairs()) steps(0, 2, Blocks::kWhole);
    steps(1, 1, Blocks::kWhole);
    if (!loop_.steps_down) steps(2, 1, Blocks::kLast);
    for_each_accumulator([&](int port, int v) { target_.store(vector_of(port, v), accumulators_[port] + v); });
    for (size_t port = 0; port < loop_.ports.size(); ++port)
      if (loop_.ports[port].skips) target_.advance_by(port, skip_offset(port));
    target_.end_rows(row);
    target_.leave();
    return start;
  }

 private:
  std::vector<bool> live_nodes(Blocks blocks) const {
    std::vector<bool> live(nodes_.size());
    for (int n = int(nodes_.size()) - 1; n >= 0; --n) {
      const Node& node = nodes_[n];
      if (node.is_sink()) live[n] = blocks == Blocks::kAll || node.blocks == Blocks::kAll || node.blocks == blocks;
      for (const int arg : node.args)
        if (live[n] && arg >= 0) live[arg] = true;
    }
    return live;
  }

  Place vector_of(int port, int v) const {
    return {Place::kPort, port, v * target_.lanes * bytes_of(loop_.ports[port].format)};
  }

  template <class Visit>
  void for_each_accumulator(Visit visit) {
    for (size_t port = 0; port < loop_.ports.size(); ++port)
      for (int v = 0; v < block_ && accumulators_[port] >= 0; ++v) visit(port, v);
  }

  // The value of node n in vector v has the number v * nodes + n.
  int value(int n, int v) const { return n < 0 || !nodes_[n].varies ? n : v * int(nodes_.size()) + n; }

  void add(std::vector<Operation>& operations, std::vector<Place>& homes, int n, int v) const {
    const Node& node = nodes_[n];
    Operation operation{&node, value(n, v), {}, {}, Format::kLane};
    for (int k = 0; k < 3; ++k) operation.reads[k] = value(node.args[k], v);
    if (node.primitive == Primitive::kAccumulate) operation.result = accumulators_[node.immediate] + v % block_;
    if (node.primitive == Primitive::kInput || node.primitive == Primitive::kStore)
      operation.place = vector_of(node.immediate, v), operation.format = loop_.ports[node.immediate].format;
    if (node.primitive == Primitive::kInput && operation.format == Format::kLane) {
      homes[operation.result] = operation.place;
    } else {
      operations.push_back(operation);
    }
  }

  Allocation lay(const std::vector<Operation>& operations, std::vector<Place> homes) {
    const Allocation allocation = allocate(target_, operations, std::move(homes), registers_, slots_);
    most_slots_ = std::max(most_slots_, allocation.slots);
    return allocation;
  }

  void start_row() {
    static const Node save{Primitive::kStore};
    const std::vector<bool> live = live_nodes(Blocks::kAll);
    std::vector<Operation> operations;
    std::vector<Place> homes(nodes_.size());
    for (int n = 0; n < int(nodes_.size()); ++n) {
      if (nodes_[n].primitive == Primitive::kConstant) {
        homes[n] = homes_[n];
      } else if (live[n] && !nodes_[n].varies) {
        add(operations, homes, n, 0);
        if (uses_[n]) operations.push_back({&save, -1, {n, -1, -1}, homes_[n], Format::kLane});
      }
    }
    lay(operations, std::move(homes));
  }

  Allocation body(int vectors, Blocks blocks) {
    const std::vector<bool> live = live_nodes(blocks);
    std::vector<Operation> operations;
    std::vector<Place> homes = homes_;
    for (size_t n = 0; n < nodes_.size(); ++n)
      if (pins_[n] >= 0) homes[n] = Place::in(pins_[n]);
    homes.resize(vectors * nodes_.size());
    for (int first = 0; first < vectors; first += interleaved_)
      for (int n = 0; n < int(nodes_.size()); ++n)
        for (int v = first; v < std::min(first + interleaved_, vectors) && live[n] && nodes_[n].varies; ++v)
          add(operations, homes, n, v);
    return lay(operations, std::move(homes));
  }

  // By trial. Returns how many registers that takes.
  int choose_interleaving() {
    for (const size_t size = target_.code.size();; interleaved_ /= 2) {
      const int vectors = std::min(interleaved_, block_ << takes_pairs());
      const Allocation trial = body(vectors, Blocks::kWhole);
      target_.code.resize(size), most_slots_ = 0;
      if (interleaved_ == 1 || trial.spills * kOperationsPerSpill <= length_ * vectors) return trial.registers;
    }
  }

  // Gives the registers that are left to the most used of what does not vary.
  std::vector<int> pin(int needed) {
    std::vector<int> pinned;
    for (int n = 0; n < int(nodes_.size()); ++n)
      if (uses_[n]) pinned.push_back(n);
    std::stable_sort(pinned.begin(), pinned.end(), [&](int a, int b) { return uses_[a] > uses_[b]; });
    pinned.resize(std::clamp<int>(registers_ - std::max(needed, kFewestRegisters), 0, pinned.size()));
    for (const int n : pinned) pins_[n] = --registers_;
    return pinned;
  }

  void steps(int which, int count, Blocks blocks) {
    const auto for_each_stream = [&](auto visit) {
      for (int port = 0; port < int(loop_.ports.size()); ++port)
        if (loop_.ports[port].streams) visit(port, loop_.ports[port]);
    };
    const size_t begin = target_.begin_steps(steps_offset(which));
    for_each_stream([&](int port, const Port& stream) {
      if (blocks == Blocks::kLast) target_.advance_by(port, step_offset(port));
      for (int line = 0; line < stream.prefetched_lines * count; ++line)
        target_.prefetch({Place::kPort, port, 64 * line});
    });
    body(count * block_, blocks);
    for_each_stream([&](int port, const Port& stream) {
      loop_.steps_down ? target_.advance_by(port, step_offset(port))
                       : target_.advance(port, count * kBlock * bytes_of(stream.format));
    });
    target_.end_steps(begin);
  }

  const Loop& loop_;
  const std::vector<Node>& nodes_;
  Target& target_;
  const int block_;  // vectors
  int registers_;    // that are neither accumulators nor pinned
  int interleaved_ = kInterleaved, length_ = 0, slots_ = 0, most_slots_ = 0;
  std::vector<uint32_t> constants_;
  std::vector<int> accumulators_;                                 // the first register, by port
  std::vector<Place> homes_ = std::vector<Place>(nodes_.size());  // by node, as are the next two
  std::vector<int> uses_ = std::vector<int>(nodes_.size());
  std::vector<int> pins_ = std::vector<int>(nodes_.size(), -1);
};

}  // namespace

bool has_executable_memory() {
  static const bool has = [] {
    void* pages = executable_copy({0});
    return pages && !munmap(pages, 1);
  }();
  return has;
}

int most_accumulators(MakeTarget make_target) {
  const std::unique_ptr<Target> target = make_target();
  return (target->registers - kFewestRegisters) / (kBlock / target->lanes);
}

Function::Function(const Loop& loop, MakeTarget make_target) {
  if (loop.nodes.size() > kMostNodes) return;
  const std::unique_ptr<Target> target = make_target();
  Compiler compiler(loop, *target);
  const size_t start = compiler.run();
  if (!compiler.fits() || !(pages_ = executable_copy(target->code))) return;
  bytes_ = target->code.size(), takes_pairs_ = compiler.takes_pairs();
  entry_ = reinterpret_cast<void (*)(Call*)>(static_cast<char*>(pages_) + start);
}

Function::~Function() {
  if (pages_) munmap(pages_, bytes_);
}

}  // namespace dvm::jit
