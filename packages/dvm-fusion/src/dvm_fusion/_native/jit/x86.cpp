// The instruction templates of AVX2 and AVX-512, for the System V calling convention.
#include <algorithm>
#include <cstring>

#include "jit/target.h"

namespace dvm::jit {
namespace {

constexpr int kRax = 0, kRcx = 1, kRdi = 7;  // for a moment's use, the steps that are left, and the call
constexpr int kPointers[] = {6, 2, 8, 9, 10, 11, 3, 5, 12, 13, 14, 15};
constexpr int kFreePointers = 6;  // the others must be saved
constexpr int kMask = 1;          // AVX-512 compares into k1

struct Encoding {
  enum Prefix : uint8_t { kNone, k66, kF3 } prefix;
  enum Map : uint8_t { k0F = 1, k0F38, k0F3A } map;
  uint8_t opcode;
  bool is_wide = false;
  bool is_masked = false;  // it writes only the lanes that k1 names
};

constexpr Encoding ps(uint8_t opcode) { return {Encoding::kNone, Encoding::k0F, opcode}; }
constexpr Encoding ints(uint8_t opcode) { return {Encoding::k66, Encoding::k0F, opcode}; }
constexpr Encoding extended(uint8_t opcode) { return {Encoding::k66, Encoding::k0F38, opcode}; }
constexpr Encoding with_byte(uint8_t opcode, bool is_wide = false) {
  return {Encoding::k66, Encoding::k0F3A, opcode, is_wide};
}
constexpr Encoding masked(Encoding encoding) { return encoding.is_masked = true, encoding; }

constexpr Encoding vmovups = ps(0x10), vmovups_to = ps(0x11), vcmpps = ps(0xc2), vshift = ints(0x72),
                   vfmadd132ps = extended(0x98), vfmadd213ps = extended(0xa8), vfmadd231ps = extended(0xb8),
                   vblendvps = with_byte(0x4a), vpternlogd = with_byte(0x25), vcvtph2ps = extended(0x13),
                   vcvtps2ph = with_byte(0x1d), vpmovzxbd = extended(0x31), vpmovzxwd = extended(0x33),
                   vbroadcasti128 = extended(0x5a), vpshufb = extended(0x00), vpermq = with_byte(0x00, true),
                   vpmovm2d{Encoding::kF3, Encoding::k0F38, 0x38}, vcvttps2dq{Encoding::kF3, Encoding::k0F, 0x5b},
                   vpaddd = ints(0xfe), vorps = ps(0x56), vptestmd = extended(0x27),
                   vpermw{Encoding::k66, Encoding::k0F38, 0x8d, true};
constexpr int kLeft = 6, kRight = 2, kRightSigned = 4;  // which shift

// For vpshufb: eight bfloat16s into their lanes, and the upper halves of lanes side by side.
enum { kWidening, kNarrowing };
constexpr int8_t kShuffles[2][32] = {{-1, -1, 0, 1, -1, -1, 2,  3,  -1, -1, 4,  5,  -1, -1, 6,  7,
                                      -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15},
                                     {2, 3, 6, 7, 10, 11, 14, 15, -1, -1, -1, -1, -1, -1, -1, -1,
                                      2, 3, 6, 7, 10, 11, 14, 15, -1, -1, -1, -1, -1, -1, -1, -1}};

// The constants of AVX-512's own templates. The last is for vpermw: the upper halves of lanes side by side.
enum { kLowestKeptBit, kBelowHalf, kHalf, kQuietBit, kUpperHalves };

class X86 final : public Target {
 public:
  explicit X86(bool is_512) : Target(is_512 ? 16 : 8, is_512 ? 31 : 15), is_512_(is_512) {}

  bool has_mask_registers() const override { return is_512_; }

  size_t enter(const std::vector<uint32_t>& constants, const std::vector<Port>& ports) override {
    put_constants(constants);
    first_own_ = int(constants.size());
    if (is_512_) {
      put_constants({0x10000, 0x7fff, 0x8000, 0x400000});
      for (int word = 0; word < 32; ++word) put(2 * word + 1, 2);
    } else {
      for (const auto& shuffle : kShuffles) code.insert(code.end(), shuffle, shuffle + 32);
    }
    const size_t start = code.size();
    put(0xfa1e0ff3, 4);  // endbr64
    pointers_ = share_pointers(ports, std::size(kPointers));
    for (size_t port = 0; port < ports.size(); ++port) {
      const int number = pointers_[port];
      if (number >= kFreePointers) stack(0x50, kPointers[number]), saved_.push_back(kPointers[number]);
      if (number >= 0) scalar(0x8b, kPointers[number], in_call(at_offset(port)));
    }
    return start;
  }

  void leave() override {
    for (auto reg = saved_.rbegin(); reg != saved_.rend(); ++reg) stack(0x58, *reg);
    put(0xc377f8c5, 4);  // vzeroupper, ret
  }

  size_t begin_steps(int offset) override {
    scalar(0x8b, kRcx, in_call(offset));
    scalar(0x85, kRcx, {kRcx});  // test
    put(0x840f, 6);              // jz
    return code.size();
  }

  void end_steps(size_t begin) override {
    count_down({kRcx}, begin);
    const int32_t length = int32_t(code.size() - begin);
    std::memcpy(&code[begin - 4], &length, 4);
  }

  void end_rows(size_t begin) override { count_down(in_call(kRowsOffset), begin); }

  void advance(int port, int bytes) override { scalar(0x81, 0, pointer(port)), put(bytes, 4); }

  void advance_by(int port, int offset) override {
    const Operand to = pointer(port);
    if (!to.is_memory) return scalar(0x03, to.reg, in_call(offset));
    scalar(0x8b, kRax, in_call(offset)), scalar(0x01, kRax, to);
  }

  void prefetch(Place line) override {
    const Operand at = operand(line);
    put(0x40 | at.reg >> 3, 1), put(0x180f, 2), modrm(1, at, 0);  // prefetcht0
  }

  void load(int to, Place from, Format format) override {
    if (from.is(to)) return;
    if (format == Format::kLane) return emit(vmovups, to, 0, from);
    if (format == Format::kFloat16) return emit(vcvtph2ps, to, 0, from);
    if (format == Format::kByte) return emit(vpmovzxbd, to, 0, from);
    if (is_512_) return emit(vpmovzxwd, to, 0, from), emit(vshift, kLeft, to, Place::in(to), 16);
    emit(vbroadcasti128, to, 0, from), emit(vpshufb, to, to, own(kWidening));
  }

  void store(Place to, int from, Format format) override {
    if (format == Format::kLane) return emit(vmovups_to, from, 0, to);
    if (format == Format::kFloat16) return emit(vcvtps2ph, from, 0, to, 0);
    if (is_512_) {
      binary(vpermw, spare(), own(kUpperHalves), Place::in(from));
    } else {
      emit(vpshufb, spare(), from, own(kNarrowing)), emit(vpermq, spare(), 0, Place::in(spare()), 8);
    }
    emit(vmovups_to, spare(), 0, to, -1, true);
  }

  void compute(Primitive primitive, int to, std::array<Place, 3> operands, int immediate) override {
    const auto [a, b, c] = operands;
    switch (primitive) {
      case Primitive::kAdd:
        return commuting(ps(0x58), to, a, b);
      case Primitive::kSub:
        return binary(ps(0x5c), to, a, b);
      case Primitive::kMul:
        return commuting(ps(0x59), to, a, b);
      case Primitive::kDiv:
        return binary(ps(0x5e), to, a, b);
      case Primitive::kFma:
        return fma(to, a, b, c);
      case Primitive::kSqrt:
        return emit(ps(0x51), to, 0, a);
      case Primitive::kLarger:
        return binary(ps(0x5f), to, b, a);
      case Primitive::kSmaller:
        return binary(ps(0x5d), to, b, a);
      case Primitive::kEqual:
        return compare(vcmpps, to, a, b, 0x00);
      case Primitive::kUnequal:
        return compare(vcmpps, to, a, b, 0x04);
      case Primitive::kLess:
        return a.is_memory() ? compare(vcmpps, to, b, a, 0x1e) : compare(vcmpps, to, a, b, 0x11);
      case Primitive::kAtMost:
        return a.is_memory() ? compare(vcmpps, to, b, a, 0x1d) : compare(vcmpps, to, a, b, 0x12);
      case Primitive::kIntAdd:
        return commuting(vpaddd, to, a, b);
      case Primitive::kIntSub:
        return binary(ints(0xfa), to, a, b);
      case Primitive::kIntMul:
        return commuting(extended(0x40), to, a, b);
      case Primitive::kIntEqual:
        return compare(ints(0x76), to, a, b);
      case Primitive::kIntGreater:
        return compare(ints(0x66), to, a, b);
      case Primitive::kAnd:
        return commuting(ps(0x54), to, a, b);
      case Primitive::kOr:
        return commuting(vorps, to, a, b);
      case Primitive::kXor:
        return commuting(ps(0x57), to, a, b);
      case Primitive::kShiftLeft:
        return emit(vshift, kLeft, to, Place::in(held(a)), immediate);
      case Primitive::kShiftRight:
        return emit(vshift, kRight, to, Place::in(held(a)), immediate);
      case Primitive::kShiftRightSigned:
        return emit(vshift, kRightSigned, to, Place::in(held(a)), immediate);
      case Primitive::kSelect:
        return is_512_ ? select_bits(to, operands) : blend(to, a, b, c);
      case Primitive::kToFloat:
        return emit(ps(0x5b), to, 0, a);
      case Primitive::kToInt:
        return emit(vcvttps2dq, to, 0, a);
      case Primitive::kAsFloat16:
        return emit(vcvtps2ph, held(a), 0, Place::in(to), 0), emit(vcvtph2ps, to, 0, Place::in(to));
      case Primitive::kRoundBFloat16:
        return round_bfloat16(to, a);
      default:
        __builtin_trap();
    }
  }

 private:
  struct Operand {
    int reg;  // or an address's base
    bool is_memory = false;
    int offset = 0;
    bool is_in_code = false;
  };

  static Operand in_call(int offset) { return {kRdi, true, offset}; }
  int spare() const { return registers; }
  // The templates' constants follow the loop's.
  Place own(int constant) const { return {Place::kConstant, first_own_ + constant}; }

  Operand pointer(int port) const {
    return pointers_[port] < 0 ? in_call(at_offset(port)) : Operand{kPointers[pointers_[port]]};
  }

  Operand operand(Place place) {
    if (place.kind == Place::kRegister) return {place.index};
    if (place.kind == Place::kSlot) return in_call(offsetof(Call, slots) + place.index * 4 * lanes);
    if (place.kind == Place::kConstant) return {0, true, place.index * 4 * lanes, true};
    const Operand base = pointer(place.index);
    if (base.is_memory) scalar(0x8b, kRax, base);
    return {base.is_memory ? kRax : base.reg, true, place.offset};
  }

  // A short offset counts in units that differ among AVX-512's instructions, so those take none.
  void modrm(int reg, Operand rm, int bytes_after, bool may_be_short = true) {
    const int fields = (reg & 7) << 3 | (rm.reg & 7);
    if (!rm.is_memory) return put(0xc0 | fields, 1);
    if (rm.is_in_code) return put(fields | 5, 1), put(rm.offset - int64_t(code.size() + 4 + bytes_after), 4);
    const bool is_short = may_be_short && rm.offset < 128;
    put((is_short ? 0x40 : 0x80) | fields, 1);
    if ((rm.reg & 7) == 4) put(0x24, 1);
    put(rm.offset, is_short ? 1 : 4);
  }

  void scalar(int opcode, int reg, Operand rm) {
    put(0x48 | reg >> 3 << 2 | rm.reg >> 3, 1), put(opcode, 1), modrm(reg, rm, 0);
  }

  void stack(int opcode, int reg) { put(0x40 | reg >> 3, 1), put(opcode | (reg & 7), 1); }

  void count_down(Operand counter, size_t begin) {
    scalar(0xff, 1, counter);
    put(0x850f, 2), put(int64_t(begin) - int64_t(code.size() + 4), 4);  // jnz
  }

  void emit(Encoding encoding, int reg, int source, Place place, int byte = -1, bool is_half = false) {
    const Operand rm = operand(place);
    const auto clear = [](int number, int bit) { return ~number >> bit & 1; };
    const int third = encoding.is_wide << 7 | (~source & 15) << 3 | encoding.prefix;
    const int second = clear(reg, 3) << 7 | clear(rm.reg, 4) << 6 | clear(rm.reg, 3) << 5 | encoding.map;
    if (is_512_) {
      put(0x62, 1), put(second | clear(reg, 4) << 4, 1), put(third | 4, 1);
      put((is_half ? 0x20 : 0x40) | clear(source, 4) << 3 | encoding.is_masked * kMask, 1);
    } else {
      put(0xc4, 1), put(second, 1), put(third | !is_half << 2, 1);
    }
    put(encoding.opcode, 1), modrm(reg, rm, byte >= 0, !is_512_);
    if (byte >= 0) put(byte, 1);
  }

  int held(Place place) { return place.is_memory() ? (load(spare(), place, Format::kLane), spare()) : place.index; }

  void binary(Encoding encoding, int to, Place a, Place b, int byte = -1) { emit(encoding, to, held(a), b, byte); }

  void commuting(Encoding encoding, int to, Place a, Place b) {
    a.is_memory() ? binary(encoding, to, b, a) : binary(encoding, to, a, b);
  }

  void compare(Encoding encoding, int to, Place a, Place b, int predicate = -1) {
    binary(encoding, is_512_ ? kMask : to, a, b, predicate);
    if (is_512_) emit(vpmovm2d, to, 0, Place::in(kMask));
  }

  // These instructions overwrite an operand. Returns its position.
  int overwritten(int to, std::array<Place, 3>& operands) {
    int which = 2;
    for (int k = 0; k < 3; ++k) {
      if (operands[k].is(to)) return k;
      if (operands[k].is_memory()) which = k;
    }
    load(to, operands[which], Format::kLane), operands[which] = Place::in(to);
    return which;
  }

  void fma(int to, Place a, Place b, Place c) {
    std::array<Place, 3> operands{a, b, c};
    const int which = overwritten(to, operands);
    if (which == 2) return commuting(vfmadd231ps, to, operands[0], operands[1]);
    const Place factor = operands[1 - which];
    factor.is_memory() ? binary(vfmadd132ps, to, c, factor) : binary(vfmadd213ps, to, factor, c);
  }

  void blend(int to, Place mask, Place set, Place clear) {
    const int byte = held(mask) << 4;
    binary(vblendvps, to, clear, set, byte);
  }

  void select_bits(int to, std::array<Place, 3> operands) {
    const int first = overwritten(to, operands);
    int second = (first + 1) % 3, third = (first + 2) % 3;
    if (operands[second].is_memory()) std::swap(second, third);
    int columns[3];  // of the truth table
    columns[first] = 0xf0, columns[second] = 0xcc, columns[third] = 0xaa;
    binary(vpternlogd, to, operands[second], operands[third], (columns[0] & columns[1]) | (~columns[0] & columns[2]));
  }

  // Five operations, where the other primitives would take eight.
  void round_bfloat16(int to, Place from) {
    if (from.is_memory()) load(to, from, Format::kLane), from = Place::in(to);
    const int x = from.index, result = x == to ? spare() : to;
    emit(vpaddd, result, x, own(kBelowHalf));
    emit(vptestmd, kMask, x, own(kLowestKeptBit)), emit(masked(vpaddd), result, x, own(kHalf));
    emit(vcmpps, kMask, x, from, 0x04), emit(masked(vorps), result, x, own(kQuietBit));
    load(to, Place::in(result), Format::kLane);
  }

  const bool is_512_;
  int first_own_ = 0;
  std::vector<int> pointers_, saved_;
};

}  // namespace

std::unique_ptr<Target> make_avx2() { return std::make_unique<X86>(false); }
std::unique_ptr<Target> make_avx512() { return std::make_unique<X86>(true); }

}  // namespace dvm::jit
