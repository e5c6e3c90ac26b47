// The state of the virtual machine, shared by the driver and each instruction set's handlers.
//
// An instruction works on a whole tile, so that dispatch is paid once per few hundred elements.
// A register is a pointer: to its own buffer, or straight into a tensor when the tile's rows lie
// there in order and need no conversion.
#pragma once

#include <cstddef>
#include <cstdint>

#include "simd/inline.h"

namespace dvm {

constexpr int kBlock = 32;      // handlers step by this many lanes on every instruction set
constexpr int kTile = 2048;     // the most elements in a tile, unless a kernel without reductions is tuned
constexpr int kPiece = 1024;    // the most columns in a tile of a kernel with reductions
constexpr int kFoldedRows = 8;  // see reducers.h
constexpr int kMaxSources = 3;
constexpr int kMaxPrefetches = 8;

// What an instruction costs, in additions, roughly.
constexpr int kCheap = 1, kDivision = 4, kSeries = 10, kSlow = 40;

// Booleans are 32-bit masks.
enum class Type : char { kNone = '-', kFloat = 'f', kDouble = 'd', kInt = 'i', kLong = 'l', kBool = 'b' };

// clang-format off
enum class DType : int8_t {
  kBool, kUInt8, kInt8, kInt16, kInt32, kInt64, kFloat16, kBFloat16, kFloat32, kFloat64,
  kFloat8E4M3, kFloat8E5M2,  // only as the weights of a matmul
};
// clang-format on
constexpr int kKernelDTypes = 10, kDTypes = 12;

// What an instruction's `operand` field means, and where the instruction may stand.
enum class Kind : int8_t {
  kCompute,   // none
  kConstant,  // the bits of the value
  kScalar,    // a scalar argument
  kIndex,     // an access, whose element offsets are the result
  kLoad,      // an access
  kStore,     // an access
  kSpread,    // none; brings a row register into a sweep
  kKeep,      // a slot that holds the tile for a later sweep
  kRecall,    // such a slot
  kReduce,    // an accumulator, numbered by the decoder
  kScan,      // the same
};

enum class Fault : int8_t { kNone, kIndexOutOfRange, kDivisionByZero, kOutOfMemory };

struct Failure {
  Fault fault = Fault::kNone;
  int64_t index = 0, size = 0;
};

struct Instruction;
struct Frame;
using Handler = void (*)(const Instruction&, Frame&);

constexpr int kAccumulatorBytes = 16;

// A reduction's handler adds a tile to one accumulator per row. These do the rest. A scan has only the first.
struct Reducer {
  void (*reset)(void* accumulators, int64_t count);
  void (*merge)(void* accumulators, const void* later, int64_t count);
  void (*finish)(void* values, const void* accumulators, int64_t count);
};

struct Opcode {
  const char* name;
  Kind kind;
  Type result;
  Type sources[kMaxSources];
  int cost;
  bool leaves_memory_idle;  // it is bound by arithmetic, so it can fetch ahead for free
  Handler handler;
  DType dtype;  // of the tensor that is loaded or stored
  Reducer reducer;

  DVM_INLINE int source_count() const {
    int count = 0;
    while (count < kMaxSources && sources[count] != Type::kNone) ++count;
    return count;
  }
};

struct OpcodeTable {
  static constexpr int kCapacity = 384;
  Opcode opcodes[kCapacity];
  int count;
};

struct Instruction {
  Handler handler;
  uint16_t result;
  uint16_t sources[kMaxSources];
  bool forwarded;  // the result may be written where the next instruction, a store or keep, wants it
  bool recurs;     // a load that ignores an axis, so that the next tile may find its register filled
  int64_t operand;
  const Opcode* opcode;
  int16_t prefetch_count;
  int16_t prefetches[kMaxPrefetches];  // accesses whose next tile it fetches while it works
};

struct Register {
  const void* data;
  int64_t step;  // lanes from one block to the next: kBlock, or 0 if all lanes of a row are equal
  int64_t skip;  // further lanes from one row to the next; 0 unless there are several, of a block or more
  void* home;
  // What a load left here, so that a weight that every row reads is converted once.
  const Instruction* loader;
  int64_t loaded_from, loaded_rows, loaded_columns;
};

// One access, as the current tile sees it. Offsets count elements.
struct Cursor {
  void* data;
  int64_t span;    // elements from the tensor's first to past its last
  int64_t origin;  // of row 0, column 0
  int64_t row_stride, column_stride;
  int64_t ahead;  // from a tile to the one worth prefetching; 0 for none
  int64_t element_bytes;
  bool updated;  // the tensor is both read and written
};

// Registers hold rows * columns elements, row after row. Where blocks do not divide a run of
// elements, the last block is moved back to end with it.
struct Tile {
  int64_t row, column, rows, columns;
  int64_t count;
  int64_t reach;  // lanes that a handler may touch: `count`, and what pads a short last row to a block
};

union Scalar {
  double real;
  int64_t integer;
};

struct Frame {
  Tile tile;
  bool across;  // the band of parallel points runs along the columns, not down the rows
  Register* registers;
  Cursor* cursors;
  const Scalar* scalars;
  char* accumulators;  // accumulator_pitch bytes for each reduction
  int64_t accumulator_pitch;
  char* kept;  // this tile's place in slot 0
  int64_t kept_pitch;
  void* spare;  // one more register's worth of memory
  Failure failure;
};

// Unnamed, so that the linker never swaps one instruction set's function for another's.
namespace {

inline Tile make_tile(int64_t row, int64_t column, int64_t rows, int64_t columns) {
  return {row, column, rows, columns, rows * columns, rows * columns + (columns < kBlock ? kBlock - columns : 0)};
}

inline int64_t tile_origin(const Cursor& cursor, const Tile& tile) {
  return cursor.origin + tile.row * cursor.row_stride + tile.column * cursor.column_stride;
}

inline bool within(int64_t offset, int64_t span) { return uint64_t(offset) < uint64_t(span); }

inline bool covers(int64_t first, int64_t down, int64_t along, int64_t span) {
  return within(first, span) && within(first + down, span) && within(first + along, span) &&
         within(first + down + along, span);
}

inline bool in_order(const Cursor& cursor, const Tile& tile) {
  return cursor.column_stride == 1 && (tile.rows == 1 || cursor.row_stride == tile.columns);
}

inline void* kept_tile(const Instruction& in, const Frame& frame) { return frame.kept + in.operand * frame.kept_pitch; }

template <class T>
inline T* claim_home(Register& r) {
  r.data = r.home;
  r.step = kBlock;
  r.skip = 0;
  r.loader = nullptr;
  return static_cast<T*>(r.home);
}

}  // namespace

struct GemmKernels;
struct OpKernels;

#define DVM_DECLARE_INSTRUCTION_SET(name) \
  namespace name {                        \
  void add_arithmetic(OpcodeTable&);      \
  void add_memory(OpcodeTable&);          \
  void add_random(OpcodeTable&);          \
  void add_reductions(OpcodeTable&);      \
  void add_scans(OpcodeTable&);           \
  extern const GemmKernels gemm_kernels;  \
  extern const OpKernels op_kernels;      \
  }
DVM_DECLARE_INSTRUCTION_SET(baseline)
DVM_DECLARE_INSTRUCTION_SET(avx2)
DVM_DECLARE_INSTRUCTION_SET(avx512)

}  // namespace dvm
