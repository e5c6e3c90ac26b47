// One thread's share of a matmul, in Goto's way: a panel of b stays in L1, a block of a in
// L2, and a strip of the result in the processor's registers.
#include "matmul/blocks.h"

#include "math/transpose.h"
#include "vm/machine.h"

namespace dvm {
namespace {

constexpr int64_t kWidth = kLanes<Floats>, kPanel = 2 * kWidth, kLine = 16;

DVM_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

DVM_INLINE Matrix part(Matrix m, int64_t row, int64_t column) {
  return {m.data + row * m.down + column * m.along, m.down, m.along};
}

DVM_INLINE void pack(float* to, int64_t pitch, Matrix from, int64_t rows, int64_t columns) {
  if (from.along != 1 && from.down == 1) return transpose(to, pitch, from.data, from.along, rows, columns);
  for (int64_t r = 0; r < rows; ++r, to += pitch, from.data += from.down) {
    int64_t c = 0;
    if (from.along == 1)
      for (; c + kWidth <= columns; c += kWidth) store(to + c, load<Floats>(from.data + c));
    for (; c < columns; ++c) to[c] = from.data[c * from.along];
  }
}

// out = a b + addend, where the addend may be null.
template <int Rows>
void multiply_strip(const float* a, const float* b, int64_t depth, Matrix addend, Matrix out) {
  Floats sums[Rows][2] = {};
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) __builtin_prefetch(out.data + r * out.down, 1);
#pragma GCC unroll 4
  for (int64_t k = 0; k < depth; ++k) {
    const Floats left = load<Floats>(b + k * kPanel), right = load<Floats>(b + k * kPanel + kWidth);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Floats factor = splat<Floats>(a[r * kPackedPitch + k]);
      sums[r][0] = mad(factor, left, sums[r][0]);
      sums[r][1] = mad(factor, right, sums[r][1]);
    }
  }
#pragma GCC unroll 12
  for (int v = 0; v < 2 * Rows; ++v) {
    const int r = v / 2, c = v % 2 * kWidth;
    const Floats sum = sums[r][v % 2];
    store(out.data + r * out.down + c, addend.data ? sum + load<Floats>(addend.data + r * addend.down + c) : sum);
  }
}

constexpr decltype(&multiply_strip<1>) kStrips[kStripRows] = {multiply_strip<1>, multiply_strip<2>, multiply_strip<3>,
                                                              multiply_strip<4>, multiply_strip<5>, multiply_strip<6>};

// Asks for the memory of the next panel, a little with each strip of this one.
class PanelFetcher {
 public:
  PanelFetcher(Matrix b, int64_t depth, int64_t columns, int64_t strips) : next_(b.data) {
    if (columns <= 0 || (b.along != 1 && b.down != 1)) return;
    runs_ = b.along == 1 ? depth : columns, length_ = b.along == 1 ? columns : depth;
    pitch_ = b.along == 1 ? b.down : b.along;
    share_ = (runs_ + strips - 1) / strips;
  }

  DVM_INLINE void advance() {
    for (int64_t n = 0; n < share_ && runs_; ++n, --runs_, next_ += pitch_)
      for (int64_t at = 0; at < length_; at += kLine) __builtin_prefetch(next_ + at, 0, 2);
  }

 private:
  const float* next_;
  int64_t runs_ = 0, length_ = 0, pitch_ = 0, share_ = 0;
};

// `p` has packed operands, and at most one panel of columns.
void multiply_panel(const MatmulTask& p, PanelFetcher fetcher) {
  for (int64_t row = 0; row < p.rows; row += kStripRows) {
    const int64_t rows = least(kStripRows, p.rows - row);
    const Matrix addend = p.bias.data ? part(p.bias, row, 0) : p.bias, out = part(p.out, row, 0);
    const float* a = p.a.data + row * kPackedPitch;
    fetcher.advance();
    if (p.columns == kPanel) {
      kStrips[rows - 1](a, p.b.data, p.depth, addend, out);
      continue;
    }
    float edge[kStripRows * kPanel] = {};
    const Matrix staged{edge, kPanel, 1};
    if (addend.data) pack(edge, kPanel, addend, rows, p.columns);
    kStrips[rows - 1](a, p.b.data, p.depth, addend.data ? staged : addend, staged);
    pack(out.data, out.down, staged, rows, p.columns);
  }
}

// `p` has at most a block of columns and of depth.
void multiply_block(const MatmulTask& p, float* packed_a, float* packed_b) {
  const bool reuses_b = p.rows > kBlockRows;
  for (int64_t row = 0; row < p.rows; row += kBlockRows) {
    const int64_t rows = least(kBlockRows, p.rows - row), strips = (rows + kStripRows - 1) / kStripRows;
    pack(packed_a, kPackedPitch, part(p.a, row, 0), rows, p.depth);
    for (int64_t column = 0; column < p.columns; column += kPanel) {
      const int64_t columns = least(kPanel, p.columns - column), next = column + columns;
      float* const panel = packed_b + reuses_b * column * p.depth;
      if (row == 0 && columns == kPanel) {
        pack(panel, kPanel, part(p.b, 0, column), p.depth, kPanel);
      } else if (row == 0) {
        std::memset(panel, 0, p.depth * kPanel * sizeof(float));
        pack(panel, kPanel, part(p.b, 0, column), p.depth, columns);
      }
      const Matrix coming = row == 0 ? part(p.b, 0, next) : Matrix{panel + kPanel * p.depth, kPanel, 1};
      multiply_panel({{packed_a, 0, 0},
                      {panel, 0, 0},
                      p.bias.data ? part(p.bias, row, column) : p.bias,
                      part(p.out, row, column),
                      rows,
                      columns,
                      p.depth},
                     PanelFetcher(coming, p.depth, least(kPanel, p.columns - next), strips));
    }
  }
}

}  // namespace

void DVM_ISA::multiply(const MatmulTask& p, float* scratch) {
  for (int64_t column = 0; column < p.columns; column += kBlockColumns) {
    for (int64_t k = 0; k < p.depth; k += kBlockDepth) {
      const Matrix out = part(p.out, 0, column), addend = k ? out : p.bias.data ? part(p.bias, 0, column) : p.bias;
      multiply_block({part(p.a, 0, k), part(p.b, k, column), addend, out, p.rows,
                      least(kBlockColumns, p.columns - column), least(kBlockDepth, p.depth - k)},
                     scratch, scratch + kBlockRows * kPackedPitch);
    }
  }
}

}  // namespace dvm
