#include "vm/chain.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <optional>
#include <utility>

#include "jit/recipes.h"

namespace dvm {
namespace {

using jit::Format;

constexpr int kMaxVariants = 32;

std::optional<Format> format_of(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return Format::kLane;
  if (dtype == DType::kBFloat16) return Format::kBFloat16;
  if (dtype == DType::kFloat16) return Format::kFloat16;
  return dtype == DType::kBool || dtype == DType::kUInt8 ? std::optional(Format::kByte) : std::nullopt;
}

std::optional<uint32_t> constant_in(const Program& program, int reg) {
  for (const Instruction& in : program.prologue.instructions) {
    if (in.opcode->kind != Kind::kConstant || in.result != reg) continue;
    double real;
    std::memcpy(&real, &in.operand, sizeof real);
    const float single = float(real);
    uint32_t bits = uint32_t(in.operand);
    if (in.opcode->result == Type::kFloat) std::memcpy(&bits, &single, sizeof bits);
    return bits;
  }
  return std::nullopt;
}

}  // namespace

bool Chain::computes(const Instruction& in) { return jit::recipe_for(*in.opcode); }

bool Chain::widens(const Instruction& in) {
  const Opcode& opcode = *in.opcode;
  return opcode.kind == Kind::kLoad && !opcode.source_count() && !in.recurs &&
         format_of(opcode.dtype).value_or(Format::kLane) != Format::kLane;
}

bool Chain::takes(const Instruction& in) {
  const Opcode& opcode = *in.opcode;
  const bool is_sink = opcode.kind == Kind::kStore || opcode.kind == Kind::kKeep || opcode.kind == Kind::kReduce;
  return is_sink && opcode.source_count() == 1 && type_bytes(opcode.sources[0]) == 4;
}

Chain::Chain(Program& program, std::vector<Instruction> members, const std::vector<int>& results,
             jit::MakeTarget make_target)
    : members_(std::move(members)), make_target_(make_target) {
  std::vector<bool> is_known(program.registers.size());
  int accumulators = jit::most_accumulators(make_target);
  for (const Instruction& in : members_) {
    const Opcode& opcode = *in.opcode;
    for (int k = 0; k < opcode.source_count(); ++k) {
      const int reg = in.sources[k];
      if (is_known[reg]) continue;
      const std::optional<uint32_t> bits = constant_in(program, reg);
      bits ? constants_.push_back({reg, *bits}) : inputs_.push_back({reg, nullptr, Format::kLane});
      is_known[reg] = true;
    }
    if (takes(in)) {
      Output output{in.sources[0], int(program.registers.size()), in, Format::kLane, true, false};
      output.sink.sources[0] = uint16_t(output.reg);
      program.registers.push_back({opcode.sources[0], Scope::kSweep});
      if (opcode.kind == Kind::kStore) {
        output.format = format_of(opcode.dtype).value_or(Format::kByte);
        output.may_be_direct = output.format != Format::kByte;
        output.overwrites = program.tensors[program.accesses[in.operand].tensor].read;
      } else if (opcode.kind == Kind::kReduce) {
        accumulates_ |= output.may_be_direct = jit::can_accumulate(opcode) && accumulators-- > 0;
      }
      outputs_.push_back(output);
      continue;
    }
    is_known[in.result] = true;
    if (widens(in)) inputs_.push_back({in.result, &in, *format_of(opcode.dtype)});
  }
  for (const int reg : results) outputs_.push_back({reg, reg, {}, Format::kLane, false, false});
}

Chain::~Chain() {
  for (const Variant* variant = variants_; variant;) delete std::exchange(variant, variant->next);
}

bool Chain::is_busy() const {
  return std::any_of(members_.begin(), members_.end(), [](const Instruction& in) { return in.opcode->cost > kCheap; });
}

void Chain::prefetch(const Program& program, int access) {
  const std::optional<Format> format = format_of(program.tensors[program.accesses[access].tensor].dtype);
  if (format && prefetched_.size() < kMaxPrefetched) prefetched_.push_back({access, *format});
}

std::vector<int> Chain::reads() const {
  std::vector<int> registers;
  for (const Input& input : inputs_)
    if (!input.load) registers.push_back(input.reg);
  return registers;
}

std::vector<int> Chain::writes(bool likely) const {
  std::vector<int> registers;
  for (const Output& output : outputs_)
    if (output.may_be_direct != likely) registers.push_back(output.reg);
  for (const Instruction& in : members_) {
    const auto is_result = [&](const Output& output) { return output.reg == in.result; };
    if (!likely && !takes(in) && std::none_of(outputs_.begin(), outputs_.end(), is_result))
      registers.push_back(in.result);
  }
  return registers;
}

int Chain::compiled_loops() const {
  int count = 0;
  for (const Variant* variant = variants_; variant; variant = variant->next) count += bool(variant->function);
  return count;
}

jit::Loop Chain::loop_for(const Case& tile) const {
  const int first_output = int(inputs_.size()), first_prefetched = first_output + int(outputs_.size());
  const int mask = first_prefetched + int(prefetched_.size());
  const auto is_direct = [&](int port) { return tile.direct >> port & 1; };
  jit::Loop loop;
  loop.steps_down = tile.steps_down;
  loop.has_mask_registers = make_target_()->has_mask_registers();
  loop.ports.resize(mask + 1);
  std::map<int, int> nodes;  // by register
  for (const auto& [reg, bits] : constants_) nodes[reg] = jit::constant(loop, bits);
  // An input joins the loop where it is first needed, which keeps it out of the registers until then.
  const auto node_of = [&](int reg) {
    if (const auto found = nodes.find(reg); found != nodes.end()) return found->second;
    int port = 0;
    while (inputs_[port].reg != reg) ++port;
    const bool streams = loop.ports[port].streams = !(tile.still >> port & 1);
    const int node = jit::input(loop, port, streams);
    if (is_direct(port)) loop.ports[port].format = inputs_[port].format;
    const bool are_bytes = is_direct(port) && inputs_[port].load->opcode->result == Type::kBool;
    return nodes[reg] = are_bytes ? jit::mask_of_bytes(loop, node) : node;
  };
  const int own_lanes = accumulates_ && !tile.steps_down ? jit::input(loop, mask, true) : 0;
  // An input may lie in a tensor that is overwritten, so such stores come last.
  std::vector<std::pair<int, int>> last;
  std::vector<bool> is_done(outputs_.size());
  const auto put_out = [&](int reg) {
    for (int port = first_output; port < first_prefetched; ++port) {
      const Output& output = outputs_[port - first_output];
      if (is_done[port - first_output] || (reg >= 0 && output.value != reg)) continue;
      is_done[port - first_output] = true;
      const int value = node_of(output.value);
      if (is_direct(port)) loop.ports[port].format = output.format;
      if (is_direct(port) && output.sink.opcode->kind == Kind::kReduce) {
        jit::accumulate(loop, *output.sink.opcode, port, value, own_lanes);
      } else if (is_direct(port) && output.overwrites) {
        last.push_back({port, jit::detached(loop, value)});
      } else {
        jit::store(loop, port, value);
      }
    }
  };
  for (const Instruction& in : members_) {
    const jit::Recipe recipe = jit::recipe_for(*in.opcode);
    if (!recipe) continue;
    int operands[kMaxSources];
    for (int k = 0; k < in.opcode->source_count(); ++k) operands[k] = node_of(in.sources[k]);
    nodes[in.result] = recipe(loop, operands);
    put_out(in.result);
  }
  put_out(-1);
  for (const auto& [port, value] : last) jit::store(loop, port, value);
  for (int port = first_prefetched; port < mask; ++port) {
    const Format format = prefetched_[port - first_prefetched].format;
    if (is_direct(port)) loop.ports[port] = {format, true, false, -1, format == Format::kLane ? 2 : 1};
  }
  return loop;
}

// Without a lock, which a fork could leave shut. Two threads may compile the same, and the later drops its own.
const jit::Function* Chain::function_for(const Case& tile) const {
  std::unique_ptr<Variant> made;
  for (const Variant* first = variants_.load(std::memory_order_acquire);;) {
    int count = 0;
    for (const Variant* variant = first; variant; variant = variant->next, ++count)
      if (variant->suits == tile) return variant->function ? &variant->function : nullptr;
    if (count >= kMaxVariants) return nullptr;
    try {
      if (!made) made.reset(new Variant{tile, {loop_for(tile), make_target_}, nullptr});
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
    made->next = first;
    if (variants_.compare_exchange_strong(first, made.get())) first = made.release();
  }
}

// One tile's way through a chain.
class Chain::Visit {
 public:
  Visit(const Chain& chain, Frame& frame)
      : chain_(chain), frame_(frame), tile_(frame.tile), has_long_rows_(tile_.columns >= kBlock) {
    accumulates_ = chain.accumulates_ && has_long_rows_;
    case_.steps_down = accumulates_ && frame.across;
  }

  void run() {
    for (const Input& input : chain_.inputs_) open(input);
    // By themselves, the instructions work on one block for each row of equal elements, and on one of equal rows.
    if (!streams_ || (!descends_ && tile_.rows > kFoldedRows)) return run_plainly();
    for (const Output& output : chain_.outputs_) open(output);
    for (const Prefetched& prefetched : chain_.prefetched_) open(prefetched);
    const jit::Function* function = chain_.function_for(case_);
    if (!function) return run_plainly();
    case_.steps_down ? run_down(*function) : run_along(*function);
    for_each_output([&](int port, const Output& output) {
      if (output.sink.opcode && !is_direct(port)) output.sink.handler(output.sink, frame_);
    });
  }

 private:
  // In bytes. A port that does not stream has nothing along its rows.
  struct Stream {
    const char* first;
    int64_t along, down;
  };

  void run_plainly() {
    for (const Instruction& in : chain_.members_) in.handler(in, frame_);
  }

  template <class Body>
  void for_each_output(Body body) {
    int port = int(chain_.inputs_.size());
    for (const Output& output : chain_.outputs_) body(port++, output);
  }

  bool is_direct(int port) const { return case_.direct >> port & 1; }

  void add(const void* first, int64_t along, int64_t down, bool direct) {
    case_.direct |= uint64_t(direct) << count_;
    descends_ |= down != 0;
    are_rows_apart_ |= down != along * tile_.columns;
    ports_[count_++] = {static_cast<const char*>(first), along, down};
  }

  bool open_tensor(const Cursor& cursor) {
    const bool suits = has_long_rows_ ? cursor.column_stride == 1 : in_order(cursor, tile_) && tile_.count >= kBlock;
    const int64_t first = tile_origin(cursor, tile_), bytes = cursor.element_bytes;
    const int64_t pitch = tile_.rows > 1 ? cursor.row_stride : tile_.columns;
    if (!suits || !covers(first, (tile_.rows - 1) * pitch, tile_.columns - 1, cursor.span)) return false;
    return add(static_cast<char*>(cursor.data) + first * bytes, bytes, pitch * bytes, true), true;
  }

  void open(const Input& input) {
    if (input.load && open_tensor(frame_.cursors[input.load->operand])) return void(streams_ = true);
    if (input.load) input.load->handler(*input.load, frame_);
    const Register& r = frame_.registers[input.reg];
    streams_ |= r.step != 0;
    case_.still |= uint64_t(!r.step && !(case_.steps_down && r.skip)) << count_;
    add(r.data, r.step ? 4 : 0, ((r.step ? tile_.columns : 0) + r.skip) * 4, false);
  }

  void open(const Output& output) {
    const Kind kind = output.may_be_direct ? output.sink.opcode->kind : Kind::kCompute;
    if (kind == Kind::kKeep) return add(kept_tile(output.sink, frame_), 4, tile_.columns * 4, true);
    // A block that is moved back is computed twice, which an update in place would notice.
    if (kind == Kind::kStore && !(output.overwrites && tile_.columns % kBlock) &&
        open_tensor(frame_.cursors[output.sink.operand]))
      return;
    const float* home = claim_home<float>(frame_.registers[output.reg]);
    if (kind != Kind::kReduce || !accumulates_) return add(home, 4, tile_.columns * 4, false);
    case_.steps_down ? add(home, 4, 0, true) : add(home, 0, kBlock * 4, true);
  }

  void open(const Prefetched& prefetched) {
    const Cursor& cursor = frame_.cursors[prefetched.access];
    const int64_t bytes = cursor.element_bytes, ahead = (tile_origin(cursor, tile_) + cursor.ahead) * bytes;
    add(reinterpret_cast<const void*>(uintptr_t(cursor.data) + ahead), bytes, tile_.columns * bytes,
        cursor.ahead && !case_.steps_down);
  }

  // The running results have become a tile with fewer columns or rows, which the reduction takes as any other.
  void finish_reductions(const Tile& shorter) {
    frame_.tile = shorter;
    for_each_output([&](int port, const Output& output) {
      if (is_direct(port) && output.sink.opcode->kind == Kind::kReduce) output.sink.handler(output.sink, frame_);
    });
    frame_.tile = tile_;
  }

  void run_along(const jit::Function& function) {
    static constexpr auto kLastLanes = [] {
      std::array<int32_t, 2 * kBlock> mask{};
      for (int lane = kBlock; lane < 2 * kBlock; ++lane) mask[lane] = -1;
      return mask;
    }();
    const int64_t length = are_rows_apart_ ? tile_.columns : std::max<int64_t>(tile_.count, kBlock);
    const int64_t blocks = length / kBlock, rest = length % kBlock, pairs = function.takes_pairs() ? blocks / 2 : 0;
    call_.rows = are_rows_apart_ ? tile_.rows : 1;
    call_.steps[0] = pairs, call_.steps[1] = blocks - 2 * pairs, call_.steps[2] = rest != 0;
    for (int port = 0; port < count_; ++port) {
      const auto [first, along, down] = ports_[port];
      call_.ports[port] = {first, (rest - kBlock) * along, down - length * along};
    }
    call_.ports[count_] = {&kLastLanes[rest], 0, 0};
    function(call_);
    if (accumulates_) finish_reductions(make_tile(tile_.row, tile_.column, tile_.rows, kBlock));
  }

  // The loop's rows are then the tile's blocks of columns.
  void run_down(const jit::Function& function) {
    for (int64_t row = 0; row < tile_.rows; row += kFoldedRows) {
      const int64_t steps = call_.steps[1] = std::min<int64_t>(kFoldedRows, tile_.rows - row);
      const auto run_blocks = [&](int64_t column, int64_t blocks) {
        for (int port = 0; port < count_; ++port) {
          const auto [first, along, down] = ports_[port];
          call_.ports[port] = {first + row * down + column * along, down, kBlock * along - steps * down};
        }
        call_.rows = blocks, function(call_);
      };
      run_blocks(0, tile_.columns / kBlock);
      if (tile_.columns % kBlock) run_blocks(tile_.columns - kBlock, 1);
      finish_reductions(make_tile(tile_.row + row, tile_.column, 1, tile_.columns));
    }
  }

  const Chain& chain_;
  Frame& frame_;
  const Tile tile_;
  const bool has_long_rows_;
  bool accumulates_, streams_ = false, descends_ = false, are_rows_apart_ = false;
  Case case_;
  int count_ = 0;
  Stream ports_[jit::kMaxPorts];
  jit::Call call_;
};

Instruction Chain::instruction() const {
  Instruction in{};
  in.handler = [](const Instruction& self, Frame& frame) {
    Visit(*reinterpret_cast<const Chain*>(self.operand), frame).run();
  };
  in.operand = reinterpret_cast<int64_t>(this);
  return in;
}

}  // namespace dvm
