#include "vm/program.h"

#include <algorithm>

#include "vm/schedule.h"

namespace dvm {
namespace {

constexpr int64_t kMagic = 0x44564d01;  // "DVM" and the format's version
constexpr int kMaxCount = 1 << 14;

void require(bool condition, const char* what) {
  if (!condition) throw Error{Error::kValueError, std::string("invalid bytecode: ") + what};
}

// Handlers trust their operands, so whatever could take one outside its memory is refused here.
class Decoder {
 public:
  Decoder(const OpcodeTable& table, const int64_t* words, size_t count)
      : table_(table), next_(words), end_(words + count) {}

  Program run() {
    require(word() == kMagic, "unknown format");
    program_.size_count = below(kMaxCount, "too many sizes");
    read_list(program_.scalars, kMaxCount, [&] { return type(); });
    read_list(program_.axes, kMaxAxes + 1, [&] { return AxisInfo{size(), flag()}; });
    for (const AxisInfo& axis : program_.axes) program_.has_reduced_axes |= axis.reduced;
    read_list(program_.tensors, kMaxCount, [&] { return tensor(); });
    read_list(program_.accesses, kMaxCount, [&] { return access(); });
    read_list(program_.registers, kMaxCount, [&] { return RegisterInfo{type(), scope()}; });
    written_ = defined_ = std::vector<bool>(program_.registers.size());

    const int sweeps = below(kMaxCount, "too many sweeps");
    require(sweeps == 1 || (sweeps > 1 && program_.has_reduced_axes), "wrong number of sweeps");
    program_.prologue = section(Scope::kUniform, false);
    for (int i = 0; i < sweeps; ++i) {
      program_.rows.push_back(section(Scope::kRow, false));
      program_.sweeps.push_back(section(Scope::kSweep, true));
    }
    program_.rows.push_back(section(Scope::kRow, true));
    program_.epilogue = section(Scope::kUniform, true);
    require(next_ == end_, "words after the end");
    return std::move(program_);
  }

 private:
  int64_t word() {
    require(next_ != end_, "cut short");
    return *next_++;
  }

  int below(size_t limit, const char* what) {
    const int64_t value = word();
    require(uint64_t(value) < limit, what);
    return int(value);
  }

  int below_or_none(size_t limit, const char* what) { return below(limit + 1, what) - 1; }
  bool flag() { return below(2, "a flag is neither 0 nor 1"); }
  int size() { return below(program_.size_count, "no such size"); }
  Scope scope() { return Scope(below(3, "no such scope")); }

  Type type() {
    const int64_t letter = word();
    require(letter == 'f' || letter == 'd' || letter == 'i' || letter == 'l' || letter == 'b', "no such type");
    return Type(letter);
  }

  template <class T, class Read>
  void read_list(std::vector<T>& list, size_t limit, Read read) {
    for (int count = below(limit, "a list is too long"); count; --count) list.push_back(read());
  }

  TensorInfo tensor() {
    TensorInfo info{DType(below(kKernelDTypes, "no such dtype")), false, {}};
    read_list(info.shape, kMaxAxes + 1, [&] { return size(); });
    return info;
  }

  AccessInfo access() {
    AccessInfo info{below_or_none(program_.tensors.size(), "no such tensor"), scope(), flag(), false, false, {}};
    const TensorInfo* tensor = info.tensor < 0 ? nullptr : &program_.tensors[info.tensor];
    const size_t rank = tensor ? tensor->shape.size() : 1;
    read_list(info.terms, kMaxCount, [&] {
      const Term term{below(rank, "no such dimension"), below_or_none(program_.axes.size(), "no such axis"), size()};
      require(term.axis < 0 || info.scope == Scope::kSweep ||
                  (info.scope == Scope::kRow && !program_.axes[term.axis].reduced),
              "an access uses an axis outside its scope");
      return term;
    });
    return info;
  }

  Section section(Scope scope, bool may_store) {
    Section section;
    read_list(section.instructions, kMaxCount, [&] { return instruction(scope, may_store, section); });
    require(scope != Scope::kRow || program_.has_reduced_axes || section.instructions.empty(),
            "row code without a reduced axis");
    for (size_t i = 0; i < section.instructions.size(); ++i) {
      const Instruction& in = section.instructions[i];
      if (in.opcode->reducer.reset) section.accumulating.push_back(int(i));
      // What a sweep reduces or keeps is whole only once it has ended.
      if (in.opcode->kind == Kind::kReduce) define(in.result), section.reductions.push_back(int(i));
      if (in.opcode->kind == Kind::kKeep) kept_ready_ = int(in.operand) + 1;
    }
    for (size_t r = 0; r < defined_.size(); ++r)
      if (program_.registers[r].scope == Scope::kSweep) defined_[r] = false;
    return section;
  }

  bool uses_every_axis(const AccessInfo& access) const {
    uint32_t used = 0;
    for (const Term& term : access.terms) used |= term.axis < 0 ? 0 : 1 << term.axis;
    return used == (1u << program_.axes.size()) - 1;
  }

  void define(int r) {
    require(!written_[r], "a register is written twice");
    defined_[r] = written_[r] = true;
  }

  Instruction instruction(Scope scope, bool may_store, Section& section) {
    const Opcode& opcode = table_.opcodes[below(table_.count, "no such opcode")];
    Instruction in{opcode.handler, 0, {}, false, false, 0, &opcode, 0, {}};
    section.cost += opcode.cost;
    const auto typed_register = [&](Type type) {
      const int r = below(program_.registers.size(), "no such register");
      require(program_.registers[r].type == type, "a register has the wrong type");
      return uint16_t(r);
    };
    const bool has_result = opcode.result != Type::kNone;
    if (has_result) in.result = typed_register(opcode.result);
    for (int k = 0; k < opcode.source_count(); ++k) {
      const int r = in.sources[k] = typed_register(opcode.sources[k]);
      const Scope home = program_.registers[r].scope;
      require(defined_[r], "a register is read before it is written");
      require(opcode.kind == Kind::kSpread ? home == Scope::kRow : home == scope || home == Scope::kUniform,
              "a register is read outside its scope");
    }
    if (has_result) {
      const bool reduces = opcode.kind == Kind::kReduce;
      require(program_.registers[in.result].scope == (reduces ? Scope::kRow : scope),
              "a register is written outside its scope");
      if (!reduces) define(in.result);
    }
    in.operand = operand(opcode, scope, may_store, section);
    in.recurs = opcode.kind == Kind::kLoad && !opcode.source_count() && !uses_every_axis(program_.accesses[in.operand]);
    return in;
  }

  int64_t operand(const Opcode& opcode, Scope scope, bool may_store, Section& section) {
    switch (opcode.kind) {
      case Kind::kCompute:
        return 0;
      case Kind::kConstant:
        return word();
      case Kind::kScalar: {
        const int which = below(program_.scalars.size(), "no such scalar");
        require(program_.scalars[which] == opcode.result, "a scalar has the wrong type");
        return which;
      }
      case Kind::kIndex:
      case Kind::kLoad:
      case Kind::kStore:
        require(may_store || opcode.kind != Kind::kStore, "a store in code that runs more than once");
        return use_access(opcode, scope, section);
      default:
        require(scope == Scope::kSweep && program_.has_reduced_axes, "a sweep instruction outside a reduction");
        program_.scans |= opcode.kind == Kind::kScan;
        if (opcode.reducer.reset) return program_.accumulators++;
        if (opcode.kind == Kind::kRecall) {
          program_.kept_width = std::max(program_.kept_width, type_bytes(opcode.result));
          return below(kept_ready_, "a slot is recalled before it is kept");
        }
        if (opcode.kind == Kind::kKeep) {
          program_.kept_width = std::max(program_.kept_width, type_bytes(opcode.sources[0]));
          return program_.kept_slots++;
        }
        return 0;
    }
  }

  int use_access(const Opcode& opcode, Scope scope, Section& section) {
    const int which = below(program_.accesses.size(), "no such access");
    AccessInfo& access = program_.accesses[which];
    require(access.scope == scope, "an access is used outside its scope");
    if (opcode.kind != Kind::kIndex) {
      require(access.tensor >= 0 && program_.tensors[access.tensor].dtype == opcode.dtype,
              "a tensor is accessed with the wrong dtype");
      if (opcode.kind == Kind::kLoad) access.loaded = program_.tensors[access.tensor].read = true;
    }
    if (opcode.kind == Kind::kStore) {
      const bool scatters = opcode.sources[1] != Type::kNone;
      require(access.clipped == scatters, "only a scatter may leave its tensor");
      program_.scatters |= scatters;
      access.stored = program_.tensors[access.tensor].written = true;
    }
    if (std::find(section.accesses.begin(), section.accesses.end(), which) == section.accesses.end())
      section.accesses.push_back(which);
    return which;
  }

  const OpcodeTable& table_;
  const int64_t* next_;
  const int64_t* end_;
  Program program_;
  std::vector<bool> written_, defined_;  // a sweep's registers are defined only until it ends
  int kept_ready_ = 0;
};

constexpr struct {
  const char* name;
  int bytes;
} kDTypeFacts[kDTypes] = {{"bool", 1},    {"uint8", 1},   {"int8", 1},          {"int16", 2},
                          {"int32", 4},   {"int64", 8},   {"float16", 2},       {"bfloat16", 2},
                          {"float32", 4}, {"float64", 8}, {"float8_e4m3fn", 1}, {"float8_e5m2", 1}};

}  // namespace

Program decode(const InstructionSet& set, const int64_t* words, size_t count, Use use) {
  Program program = Decoder(set.table, words, count).run();
  schedule(program, use == Use::kPlain ? nullptr : set.make_target, use != Use::kWithLibrary);
  return program;
}

const char* dtype_name(DType dtype) { return kDTypeFacts[int(dtype)].name; }
int dtype_bytes(DType dtype) { return kDTypeFacts[int(dtype)].bytes; }

}  // namespace dvm
