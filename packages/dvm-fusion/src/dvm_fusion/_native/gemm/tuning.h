// Choices that were measured to be faster for a step than those of the cost models. Tuning in _ir/plan.py defines them.
#pragma once

#include "vm/description.h"

namespace dvm {

struct Tuning {
  enum Algorithm { kAnyAlgorithm, kDirect, kSmallTiles, kLargeTiles } algorithm{};
  enum Layout { kAnyLayout, kAsGiven, kTransposed } layout{};
  enum Cut { kAnyCut, kByRows, kByColumns } cut{};
  enum Threads { kAnyThreads, kOneThread, kAllThreads } threads{};
  double blocks = 1, tasks = 1;
  int64_t measured_elements = 0, measured_threads = 0;

  Tuning() = default;
  explicit Tuning(const Description& in)
      : algorithm(Algorithm(position(in["algorithm"], {"", "direct", "winograd 2", "winograd 4"}))),
        layout(Layout(position(in["layout"], {"", "as given", "transposed"}))),
        cut(Cut(position(in["cut"], {"", "rows", "columns"}))),
        threads(Threads(position(in["threads"], {"", "one", "all"}))),
        blocks(factor(in["blocks"])),
        tasks(factor(in["tasks"])),
        measured_elements(in["measured_elements"].integer(0, INT64_MAX / 2)),
        measured_threads(in["measured_threads"].integer(1)) {}

  // What still holds for a result of so many elements. The algorithm ignores the threads, since it bears on the bits.
  Tuning suiting(double elements, int64_t available_threads) const {
    Tuning left;
    if (elements > 2.0 * measured_elements || 2 * elements < measured_elements) return left;
    left.algorithm = algorithm;
    return available_threads == measured_threads ? *this : left;
  }

 private:
  static int position(const Description& item, std::initializer_list<const char*> names) {
    const auto found = std::find(names.begin(), names.end(), item.text());
    return require_of_plan(found != names.end(), "a tuning has an unknown choice"), int(found - names.begin());
  }

  static double factor(const Description& item) {
    return require_of_plan(item.real() >= 0.125 && item.real() <= 4, "a tuning's factor is out of range"), item.real();
  }
};

}  // namespace dvm
