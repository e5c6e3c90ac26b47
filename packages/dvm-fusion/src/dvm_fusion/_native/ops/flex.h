// Flex attention's block mask and its two functions, as one thread applies them to the scores of a head.
#pragma once

#include "ops/ops.h"

namespace dvm {

class Flex final : public ScoreMods {
 public:
  // Throws unless the request's block mask fits its queries and keys.
  static void check(const Request& request);

  // With `joined` heads, a task's queries are one query of each of these.
  Flex(const Request& request, int64_t joined);

  void begin(const AttentionTask& task);
  int blocks_in(Span queries, Span keys) const override;
  void apply(float* scores, int64_t pitch, Span queries, Span keys) override;

 private:
  // The first and the last row of `kinds_` that these queries touch.
  std::pair<int64_t, int64_t> rows_of(Span queries) const;
  void read_row(uint8_t* kinds, int64_t head, int64_t row) const;
  void run(Fused* mod, float* scores, int64_t count);

  const Request& request_;
  const int64_t joined_, height_, width_, columns_;
  int64_t first_head_ = 0, first_row_ = 0;
  std::vector<uint8_t> kinds_;  // of the task's blocks
  int32_t batch_ = 0, head_ = 0;
  std::vector<int32_t> queries_, keys_;
};

}  // namespace dvm
