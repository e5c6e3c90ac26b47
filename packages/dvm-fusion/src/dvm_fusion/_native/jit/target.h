// A processor's instruction templates. Each call appends one to the code, with its registers and offsets filled in.
#pragma once

#include <memory>

#include "jit/loop.h"

namespace dvm::jit {

// Where a vector is.
struct Place {
  enum Kind : uint8_t { kNowhere, kRegister, kSlot, kConstant, kPort } kind = kNowhere;
  int index = 0;
  int offset = 0;  // bytes from where a port points

  static Place in(int reg) { return {kRegister, reg}; }
  bool is(int reg) const { return kind == kRegister && index == reg; }
  bool is_memory() const { return kind > kRegister; }
};

constexpr int kRowsOffset = offsetof(Call, rows);
constexpr int steps_offset(int loop) { return offsetof(Call, steps) + 8 * loop; }
constexpr int at_offset(int port) { return offsetof(Call, ports) + sizeof(Call::ports[0]) * port; }
constexpr int step_offset(int port) { return at_offset(port) + 8; }
constexpr int skip_offset(int port) { return at_offset(port) + 16; }

class Target {
 public:
  const int lanes, registers;
  std::vector<uint8_t> code;  // the constants, a vector each, and then the function

  Target(int lanes, int registers) : lanes(lanes), registers(registers) {}
  virtual ~Target() = default;

  virtual bool has_mask_registers() const { return false; }

  // Returns where the function starts. The pointers of streaming ports get what registers there are.
  virtual size_t enter(const std::vector<uint32_t>& constants, const std::vector<Port>& ports) = 0;
  virtual void leave() = 0;

  // Repeats the code in between as often as the call says at `offset`.
  virtual size_t begin_steps(int offset) = 0;
  virtual void end_steps(size_t begin) = 0;
  virtual void end_rows(size_t begin) = 0;

  virtual void advance(int port, int bytes) = 0;
  virtual void advance_by(int port, int offset) = 0;  // by what the call holds there
  virtual void prefetch(Place line) = 0;

  virtual void load(int to, Place from, Format format = Format::kLane) = 0;
  virtual void store(Place to, int from, Format format = Format::kLane) = 0;
  // At most one operand is in memory. The result may take an operand's register.
  virtual void compute(Primitive primitive, int to, std::array<Place, 3> operands, int immediate = 0) = 0;

 protected:
  void put(uint64_t value, int bytes) {
    for (int b = 0; b < bytes; ++b) code.push_back(uint8_t(value >> 8 * b));
  }

  void put_constants(const std::vector<uint32_t>& constants) {
    for (const uint32_t bits : constants)
      for (int lane = 0; lane < lanes; ++lane) put(bits, 4);
  }

  // The number of each port's pointer register, or -1.
  static std::vector<int> share_pointers(const std::vector<Port>& ports, int count) {
    std::vector<int> numbers;
    int next = 0;
    for (const Port& port : ports) numbers.push_back(port.streams && next < count ? next++ : -1);
    return numbers;
  }
};

using MakeTarget = std::unique_ptr<Target> (*)();

std::unique_ptr<Target> make_avx2();
std::unique_ptr<Target> make_avx512();
std::unique_ptr<Target> make_neon();

}  // namespace dvm::jit
