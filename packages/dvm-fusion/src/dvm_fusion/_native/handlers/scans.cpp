// Instructions whose result is a reduction of all that the sweep has met so far, one element after the other.
#include "handlers/handlers.h"
#include "handlers/reducers.h"

namespace dvm {
namespace {

// As in eager, floats accumulate in double, and of two equal extremes the later counts.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, float>, double, T>;

template <class T>
struct Sum {
  static constexpr Wide<T> kIdentity = 0;
  static DVM_INLINE Wide<T> next(Wide<T> total, T x) { return total + x; }
};

template <class T>
struct Product {
  static constexpr Wide<T> kIdentity = 1;
  static DVM_INLINE Wide<T> next(Wide<T> total, T x) { return total * x; }
};

template <class T>
struct Highest {
  static constexpr T kIdentity = reducer::max<T>::kIdentity;
  static DVM_INLINE T next(T total, T x) { return (x >= total) | (x != x) ? x : total; }
};

template <class T>
struct Lowest {
  static constexpr T kIdentity = reducer::min<T>::kIdentity;
  static DVM_INLINE T next(T total, T x) { return (x <= total) | (x != x) ? x : total; }
};

template <class T>
struct LogSumExp {
  static constexpr double kIdentity = -vmath::kInfinity;
  static DVM_INLINE double next(double total, double x) {
    if (x == total) return x + vmath::kLn2;  // two infinities have no difference
    return (x > total ? x : total) + ::log1p(::exp(-::fabs(x - total)));
  }
};

template <class Scan>
using Total = std::remove_const_t<decltype(Scan::kIdentity)>;

// Each element waits for the one before it, so several rows go side by side.
template <class Scan, int Count, class T>
DVM_INLINE void scan_rows(T* to, Rows<T> from, int64_t columns, Total<Scan>* totals) {
  Total<Scan> running[Count];
  for (int r = 0; r < Count; ++r) running[r] = totals[r];
  for (int64_t c = 0; c < columns; ++c)
#pragma GCC unroll 4
    for (int r = 0; r < Count; ++r)
      to[r * columns + c] = T(running[r] = Scan::next(running[r], from.first[r * from.pitch + c]));
  for (int r = 0; r < Count; ++r) totals[r] = running[r];
}

template <class Scan, class T>
void scan_tile(const Instruction& in, Frame& frame) {
  const Tile tile = frame.tile;
  const auto [from, pitch] = rows_of<T>(frame.registers[in.sources[0]], frame);
  T* __restrict to = claim_home<T>(frame.registers[in.result]);
  auto* __restrict totals = reinterpret_cast<Total<Scan>*>(frame.accumulators + in.operand * frame.accumulator_pitch);
  int64_t r = 0;
  if (frame.across) {
    for (totals += tile.column; r < tile.rows; ++r)
      for (int64_t c = 0; c < tile.columns; ++c)
        to[r * tile.columns + c] = T(totals[c] = Scan::next(totals[c], from[r * pitch + c]));
    return;
  }
  for (totals += tile.row; r + 4 <= tile.rows; r += 4)
    scan_rows<Scan, 4>(to + r * tile.columns, Rows<T>{from + r * pitch, pitch}, tile.columns, totals + r);
  for (; r < tile.rows; ++r)
    scan_rows<Scan, 1>(to + r * tile.columns, Rows<T>{from + r * pitch, pitch}, tile.columns, totals + r);
}

template <template <class> class Scan, class T>
void add(OpcodeTable& table, const char* name, int cost = kDivision) {
  declare<T, T>(table, name, Kind::kScan, scan_tile<Scan<T>, T>, cost).reducer.reset = [](void* totals, int64_t count) {
    for (int64_t i = 0; i < count; ++i) static_cast<Total<Scan<T>>*>(totals)[i] = Scan<T>::kIdentity;
  };
}

template <class T>
void add_all(OpcodeTable& table) {
  add<Sum, T>(table, "cumsum"), add<Product, T>(table, "cumprod");
  add<Highest, T>(table, "cummax"), add<Lowest, T>(table, "cummin");
  if constexpr (std::is_floating_point_v<T>) add<LogSumExp, T>(table, "logcumsumexp", 4 * kSlow);
}

}  // namespace

void DVM_ISA::add_scans(OpcodeTable& table) {
  add_all<float>(table), add_all<double>(table), add_all<int32_t>(table), add_all<int64_t>(table);
}

}  // namespace dvm
