// The instruction templates of NEON.
#include <cstring>

#include "jit/target.h"

namespace dvm::jit {
namespace {

constexpr int kCall = 0, kConstants = 1, kSteps = 2, kFirstPointer = 3, kPointers = 13, kSpare = 16, kOtherSpare = 17;
constexpr int kLoaded = 30, kMask = 31;  // vector registers

constexpr uint32_t fadd = 0x4e20d400, fsub = 0x4ea0d400, fmul = 0x6e20dc00, fdiv = 0x6e20fc00, fsqrt = 0x6ea1f800,
                   fmla = 0x4e20cc00, fcmeq = 0x4e20e400, fcmge = 0x6e20e400, fcmgt = 0x6ea0e400, add = 0x4ea08400,
                   sub = 0x6ea08400, mul = 0x4ea09c00, cmeq = 0x6ea08c00, cmgt = 0x4ea03400, and_ = 0x4e201c00,
                   orr = 0x4ea01c00, eor = 0x6e201c00, not_ = 0x6e205800, bsl = 0x6e601c00, bit = 0x6ea01c00,
                   bif = 0x6ee01c00, shl = 0x4f205400, ushr = 0x6f200400, sshr = 0x4f200400, scvtf = 0x4e21d800,
                   fcvtzs = 0x4ea1b800, fcvtn = 0x0e216800, fcvtl = 0x0e217800, shll16 = 0x2e613800,
                   shrn16 = 0x0f108400, uxtl8 = 0x2f08a400, uxtl16 = 0x2f10a400, add_x = 0x8b000000;

struct Access {
  uint32_t encoding;
  int unit;  // of its offset
};
constexpr Access ldr_q{0x3dc00000, 16}, str_q{0x3d800000, 16}, ldr_d{0xfd400000, 8}, str_d{0xfd000000, 8},
    ldr_s{0xbd400000, 4}, ldr_x{0xf9400000, 8}, str_x{0xf9000000, 8}, prfm{0xf9800000, 8}, add_to_x{0x91000000, 1},
    subs_x{0xf1000000, 1};

class Neon final : public Target {
 public:
  Neon() : Target(4, 22) {}

  size_t enter(const std::vector<uint32_t>& constants, const std::vector<Port>& ports) override {
    put_constants(constants);
    const size_t start = code.size();
    put(0x10000000 | distance_to(0) | kConstants, 4);  // adr
    pointers_ = share_pointers(ports, kPointers);
    for (size_t port = 0; port < ports.size(); ++port)
      if (pointers_[port] >= 0) access(ldr_x, kFirstPointer + pointers_[port], kCall, at_offset(port));
    return start;
  }

  void leave() override { put(0xd65f03c0, 4); }

  size_t begin_steps(int offset) override {
    access(ldr_x, kSteps, kCall, offset);
    put(0, 4);
    return code.size();
  }

  void end_steps(size_t begin) override {
    access(subs_x, kSteps, kSteps, 1), repeat_unless_zero(begin);
    const uint32_t cbz = 0xb4000000 | uint32_t(code.size() - begin + 4) / 4 << 5 | kSteps;
    std::memcpy(&code[begin - 4], &cbz, 4);
  }

  void end_rows(size_t begin) override {
    access(ldr_x, kSpare, kCall, kRowsOffset), access(subs_x, kSpare, kSpare, 1);
    access(str_x, kSpare, kCall, kRowsOffset), repeat_unless_zero(begin);
  }

  void advance(int port, int bytes) override {
    const int reg = pointer(port);
    access(add_to_x, reg, reg, bytes), put_back(port);
  }

  void advance_by(int port, int offset) override {
    const int reg = pointer(port);
    access(ldr_x, kOtherSpare, kCall, offset), emit(add_x, reg, reg, kOtherSpare), put_back(port);
  }

  void prefetch(Place line) override { access(prfm, 0, line); }

  void load(int to, Place from, Format format) override {
    const int d = named(to);
    if (!from.is_memory()) return move(d, named(from.index));
    access(format == Format::kLane ? ldr_q : format == Format::kByte ? ldr_s : ldr_d, d, from);
    if (format == Format::kBFloat16) emit(shll16, d, d);
    if (format == Format::kFloat16) emit(fcvtl, d, d);
    if (format == Format::kByte) emit(uxtl8, d, d), emit(uxtl16, d, d);
  }

  void store(Place to, int from, Format format) override {
    if (format == Format::kLane) return access(str_q, named(from), to);
    emit(format == Format::kFloat16 ? fcvtn : shrn16, kLoaded, named(from)), access(str_d, kLoaded, to);
  }

  void compute(Primitive primitive, int to, std::array<Place, 3> operands, int immediate) override {
    const int d = named(to), a = held(operands[0]), b = held(operands[1]), c = held(operands[2]);
    switch (primitive) {
      case Primitive::kAdd:
        return emit(fadd, d, a, b);
      case Primitive::kSub:
        return emit(fsub, d, a, b);
      case Primitive::kMul:
        return emit(fmul, d, a, b);
      case Primitive::kDiv:
        return emit(fdiv, d, a, b);
      case Primitive::kFma:
        return fma(d, a, b, c);
      case Primitive::kSqrt:
        return emit(fsqrt, d, a);
      case Primitive::kLarger:
        return emit(fcmgt, kMask, b, a), select(d, kMask, b, a);
      case Primitive::kSmaller:
        return emit(fcmgt, kMask, a, b), select(d, kMask, b, a);
      case Primitive::kEqual:
        return emit(fcmeq, d, a, b);
      case Primitive::kUnequal:
        return emit(fcmeq, d, a, b), emit(not_, d, d);
      case Primitive::kLess:
        return emit(fcmgt, d, b, a);
      case Primitive::kAtMost:
        return emit(fcmge, d, b, a);
      case Primitive::kIntAdd:
        return emit(add, d, a, b);
      case Primitive::kIntSub:
        return emit(sub, d, a, b);
      case Primitive::kIntMul:
        return emit(mul, d, a, b);
      case Primitive::kIntEqual:
        return emit(cmeq, d, a, b);
      case Primitive::kIntGreater:
        return emit(cmgt, d, a, b);
      case Primitive::kAnd:
        return emit(and_, d, a, b);
      case Primitive::kOr:
        return emit(orr, d, a, b);
      case Primitive::kXor:
        return emit(eor, d, a, b);
      case Primitive::kShiftLeft:
        return emit(shl, d, a, immediate);
      case Primitive::kShiftRight:
        return emit(ushr, d, a, 32 - immediate);
      case Primitive::kShiftRightSigned:
        return emit(sshr, d, a, 32 - immediate);
      case Primitive::kSelect:
        return select(d, a, b, c);
      case Primitive::kToFloat:
        return emit(scvtf, d, a);
      case Primitive::kToInt:
        return emit(fcvtzs, d, a);
      case Primitive::kAsFloat16:
        return emit(fcvtn, d, a), emit(fcvtl, d, d);
      default:
        __builtin_trap();
    }
  }

 private:
  // v8 to v15 would have to be saved.
  static int named(int reg) { return reg < 8 ? reg : reg + 8; }

  void emit(uint32_t encoding, int d, int n, int m = 0) { put(encoding | m << 16 | n << 5 | d, 4); }
  void move(int d, int n) { d == n ? void() : emit(orr, d, n, n); }
  void access(Access how, int reg, int base, int offset) {
    put(how.encoding | offset / how.unit << 10 | base << 5 | reg, 4);
  }

  void access(Access how, int reg, Place place) {
    if (place.kind == Place::kSlot) return access(how, reg, kCall, offsetof(Call, slots) + 16 * place.index);
    if (place.kind == Place::kConstant) return access(how, reg, kConstants, 16 * place.index);
    access(how, reg, pointer(place.index), place.offset);
  }

  int pointer(int port) {
    if (pointers_[port] >= 0) return kFirstPointer + pointers_[port];
    return access(ldr_x, kSpare, kCall, at_offset(port)), kSpare;
  }

  void put_back(int port) {
    if (pointers_[port] < 0) access(str_x, kSpare, kCall, at_offset(port));
  }

  uint32_t distance_to(size_t position) const { return (uint32_t(position - code.size()) >> 2 & 0x7ffff) << 5; }
  void repeat_unless_zero(size_t begin) { put(0x54000001 | distance_to(begin), 4); }

  int held(Place place) { return place.is_memory() ? (access(ldr_q, kLoaded, place), kLoaded) : named(place.index); }

  void fma(int d, int a, int b, int c) {
    const int sum = d == c || (d != a && d != b) ? d : c == kLoaded ? kLoaded : kMask;
    move(sum, c), emit(fmla, sum, a, b), move(d, sum);
  }

  void select(int d, int mask, int set, int clear) {
    if (d == clear) return emit(bit, d, set, mask);
    if (d == set) return emit(bif, d, clear, mask);
    move(d, mask), emit(bsl, d, set, clear);
  }

  std::vector<int> pointers_;
};

}  // namespace

std::unique_ptr<Target> make_neon() { return std::make_unique<Neon>(); }

}  // namespace dvm::jit
