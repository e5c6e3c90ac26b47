// Attention for some queries of one head, a block of keys at a time, with an online softmax.
//
// Both products are computed transposed, with a lane for each query. The softmax then runs down the columns,
// and the scores are already the panel that the second product needs.
#include "gemm/kernels/microkernel.h"
#include "ops/kernels/masks.h"

namespace dvm {
namespace {

constexpr float kNegligible = 100;  // a score that is so far below the largest has a weight of exactly 0

// The least and the greatest element of a mask's block. NaN makes them infinite.
struct Range {
  float low, high;
};

// Finds the range of a mask's values for each vector of keys.
void find_ranges(Range* ranges, Matrix mask, int64_t queries, int64_t keys, Rows spare) {
  if (!mask.row_stride) queries = 1;
  const Rows rows = mask.has_float_rows() ? rows_of(mask) : (read_mask(spare, mask, queries, keys), spare);
  for (int64_t key = 0; key < keys; key += kNR) {
    Floats low[kNRVectors], high[kNRVectors];
    Words size[kNRVectors] = {};  // its bits tell of a NaN
    for (int v = 0; v < kNRVectors; ++v) low[v] = splat<Floats>(kInfinity), high[v] = -low[v];
    const auto scan = [&](auto fetch) __attribute__((always_inline)) {
      for (int64_t q = 0; q < queries; ++q) {
#pragma GCC unroll 4
        for (int v = 0; v < kNRVectors; ++v) {
          const Floats x = fetch(rows[q] + key, v * kWidth);
          low[v] = smaller(low[v], x), high[v] = larger(high[v], x), size[v] = kLarger(size[v], (Words)x << 1);
        }
      }
    };
    const int64_t count = keys - key;
    count >= kNR ? scan([](const float* row, int64_t c) { return load<Floats>(row + c); })
                 : scan([=](const float* row, int64_t c) {
                     return c < count ? load_bytes(row + c, 4 * least(kWidth, count - c)) : Floats{};
                   });
    for (int v = 0; v < kNRVectors && v * kWidth < count; ++v) {
      const auto is_key = lane_numbers<Floats>() < float(count - v * kWidth);
      *ranges++ = any(size[v] > 0xff000000) ? Range{-kInfinity, kInfinity}
                                            : Range{-fold_lanes(is_key ? -low[v] : -kInfinity, kLarger),
                                                    fold_lanes(is_key ? high[v] : -kInfinity, kLarger)};
    }
  }
}

// The greatest magnitude among the packed values, or NaN.
template <class Row>
float magnitude(Rows words, int64_t rows, int64_t columns) {
  Words top{};
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t c = 0; c < columns; c += kWidth) {
      const auto word = (Words)load_bytes(words[r] + c, 4 * least(kWidth, columns - c));
      top = kLarger(top, word & 0x7fffffff);
      if (Row::kKR == 2) top = kLarger(top, word << 16 & 0x7fffffff);
    }
  }
  const uint32_t raw = fold_lanes(top, kLarger);
  return load<float>(&raw);
}

template <class Row>
class Head {
 public:
  Head(const AttentionTask& task, Allocator& scratch)
      : task_(task),
        is_masked_(task.bias.data || task.keep.data || (task.mods && task.mods->needs_scaled_scores) ||
                   !(task.scale > 0 && task.scale < kInfinity)) {
    const int64_t panels = pieces(task.queries, kNR);
    queries_ = scratch.take(panels * words(task.head_size), kNR);
    results_ = scratch.take(panels * task.value_size, kNR);
    tops_ = scratch.take(panels, kNR), sums_ = scratch.take(panels, kNR);
    keys_ = scratch.take(kKeyBlock, padded(words(task.head_size)));
    values_ = scratch.take(task.value_size, words(kKeyBlock) + 16);
    scores_ = scratch.take(kKeyBlock + 1, kNR);
    mask_ = scratch.take(kKeyBlock, kNR);
  }

  void run(const AttentionTask* next) {
    for (int64_t query = 0; query < task_.queries; query += kNR) begin(panel_at(query));
    const int64_t keys = visible(task_.queries);
    for (key_ = 0; key_ < keys; key_ += kKeyBlock) {
      count_ = least(kKeyBlock, task_.keys - key_), bound_ = -1;
      if (is_hidden(task_, {task_.first_query, task_.queries}, {key_, count_})) continue;
      Row::pack_a(keys_, task_.k.from(key_, 0), count_, task_.head_size);
      Row::pack_a(values_, task_.v.from(key_, 0).transposed(), task_.value_size, count_);
      key_ + kKeyBlock < keys ? fetch_ahead(&task_, key_ + kKeyBlock) : fetch_ahead(next, 0);
      for (int64_t query = 0; query < task_.queries; query += kNR) attend_to_block(panel_at(query));
    }
    for (int64_t query = 0; query < task_.queries; query += kNR) end(panel_at(query));
  }

 private:
  struct Panel {
    int64_t query, count;  // among the head's queries
    Rows queries, results;
    float *tops, *sums;  // each query's largest score so far, and the sum of its weights
  };

  static int64_t words(int64_t k) { return pieces(k, Row::kKR); }

  Panel panel_at(int64_t query) const {
    const int64_t n = query / kNR;
    return {task_.first_query + query,
            least(kNR, task_.queries - query),
            queries_.from(n * words(task_.head_size), 0),
            results_.from(n * task_.value_size, 0),
            tops_[n],
            sums_[n]};
  }

  // The number of keys that the first so many of this task's queries can see.
  int64_t visible(int64_t queries) const {
    return task_.is_causal ? least(task_.keys, task_.first_query + queries) : task_.keys;
  }

  // Without a mask the scores stay unscaled, which saves a pass over them.
  float unit() const { return is_masked_ ? 1 : task_.scale; }

  // Prefetches the next block's keys and values. Before another task, it adds that one's queries and our results.
  void fetch_ahead(const AttentionTask* task, int64_t key) {
    Prefetcher& ahead = prefetchers_.soon;
    ahead.clear();
    if (!key) ahead.add(task_.out.from(task_.first_query, 0), task_.queries, task_.value_size, true);
    if (task) {
      const int64_t count = least(kKeyBlock, task->keys - key);
      if (!key) ahead.add(task->q.from(task->first_query, 0), task->queries, task->head_size);
      ahead.add(task->k.from(key, 0), count, task->head_size), ahead.add(task->v.from(key, 0), count, task->value_size);
    }
    // Within half of the work on this block, since a mask may spare us the rest.
    const int64_t work = pieces(task_.queries, kNR) * words(count_ * (task_.head_size + task_.value_size)) / 2;
    ahead.pace(work / (mr_for(kNRVectors) * prefetchers_.words_per_turn));
  }

  void begin(const Panel& panel) {
    clear_padding(panel.queries, panel.count, words(task_.head_size));
    Row::pack_b(panel.queries, task_.q.from(panel.query, 0), panel.count, task_.head_size);
    zero_bytes(panel.results.data, 4 * task_.value_size * kNR);
    fill_floats(panel.tops, -kInfinity, kNR), fill_floats(panel.sums, 0, kNR);
  }

  // No scaled score of this block is larger. It is NaN if an operand is not finite, which eager lets through a mask.
  float bound() {
    if (bound_ != -1) return bound_;
    if (largest_query_ == -1) {
      largest_query_ = 0;
      for (int64_t query = 0; query < task_.queries; query += kNR) {
        const Panel panel = panel_at(query);
        const float own = magnitude<Row>(panel.queries, words(task_.head_size), panel.count);
        largest_query_ = kLarger(largest_query_, own) + 0 * own;
      }
    }
    const float product = largest_query_ * magnitude<Row>(keys_, count_, words(task_.head_size)) * 2 * task_.head_size;
    bound_ = product * __builtin_fabsf(task_.scale);
    return bound_ += 0 * bound_ + 0 * magnitude<Row>(values_, task_.value_size, words(count_));
  }

  // Drops the last keys where the masks leave them a weight of exactly 0, and says which masks change a score.
  void study_masks(const Panel& panel, int64_t& count, bool& adds, bool& fills) {
    Range biases[kKeyBlock / kWidth], keeps[kKeyBlock / kWidth];
    for (int64_t v = 0; v < kKeyBlock / kWidth; ++v) biases[v] = {0, 0}, keeps[v] = {1, 1};
    const Rows spare{mask_.data, kKeyBlock};
    if (task_.bias.data) find_ranges(biases, task_.bias.from(panel.query, key_), panel.count, count, spare);
    if (task_.keep.data) find_ranges(keeps, task_.keep.from(panel.query, key_), panel.count, count, spare);
    float floor = kInfinity;
    for (int64_t q = 0; q < panel.count; ++q) floor = panel.tops[q] < floor ? panel.tops[q] : floor;
    const auto is_negligible = [&](float score) { return score == -kInfinity || score - floor < -kNegligible; };
    int64_t vectors = pieces(count, kWidth);
    for (; vectors; --vectors) {
      const Range bias = biases[vectors - 1], keep = keeps[vectors - 1];
      const bool may_hide = (!keep.high || is_negligible(bias.high)) && (keep.low || is_negligible(task_.fill));
      if (!may_hide || !(keep.high ? is_negligible(bias.high + bound()) : bound() >= 0)) break;
    }
    count = least(count, vectors * kWidth);
    for (int64_t v = 0; v < vectors; ++v) adds |= biases[v].low != 0 || biases[v].high != 0, fills |= !keeps[v].low;
  }

  template <class Change>
  DVM_INLINE void change_scores(const Panel& panel, int64_t first, int64_t count, Change change) {
    for (int64_t k = first; k < count; ++k)
      for (int64_t c = 0; c < panel.count; c += kWidth)
        store(scores_[k] + c, change(load<Floats>(scores_[k] + c), k, c));
  }

  void apply_masks(const Panel& panel, int64_t count, bool adds, bool fills) {
    const float scale = task_.scale, fill = task_.fill;
    const auto mask = [this](int64_t k, int64_t c) { return load<Floats>(mask_[k] + c); };
    const auto fetch = [&](Matrix from) {
      clear_padding(mask_, panel.count, count);
      read_mask(mask_, from.from(panel.query, key_).transposed(), count, panel.count);
    };
    if (adds) {
      fetch(task_.bias);
      change_scores(panel, 0, count, [&](Floats x, int64_t k, int64_t c) { return x * scale + mask(k, c); });
    } else if (is_masked_) {
      change_scores(panel, 0, count, [&](Floats x, int64_t, int64_t) { return x * scale; });
    }
    if (fills) {
      fetch(task_.keep);
      change_scores(panel, 0, count, [&](Floats x, int64_t k, int64_t c) { return mask(k, c) != 0 ? x : fill; });
    }
    if (!task_.is_causal) return;
    change_scores(panel, most(panel.query + 1 - key_, 0), count, [&](Floats x, int64_t k, int64_t c) {
      return lane_numbers<Floats>() < float(key_ + k - panel.query - c) ? -kInfinity : x;
    });
  }

  // Turns one vector of columns of the scores into weights, in words.
  void weigh(const Panel& panel, int64_t c, int64_t count) {
    const Rows scores = scores_.from(0, c);
    store(scores[count], splat<Floats>(-kInfinity));  // the keys come two at a time
    const Floats before = load<Floats>(panel.tops + c);
    Floats tops[2] = {before, before}, sums[2] = {};
    for (int64_t k = 0; k < count; k += 2)
      for (int i = 0; i < 2; ++i) tops[i] = larger(tops[i], load<Floats>(scores[k + i]));
    const Floats top = larger(tops[0], tops[1]), origin = finite_top(top);
    const float factor = unit() * float(vmath::kLog2E);
    for (int64_t k = 0; k < count; k += 2) {
      Floats weights[2];
      for (int i = 0; i < 2; ++i) sums[i] += weights[i] = power_of_two((load<Floats>(scores[k + i]) - origin) * factor);
      if constexpr (Row::kKR == 2) {
        store(scores[k / 2], Row::words_of(weights));
      } else {
        store(scores[k], weights[0]), store(scores[k + 1], weights[1]);
      }
    }
    const Floats correction = power_of_two((before - origin) * factor);
    store(panel.tops + c, top);
    store(panel.sums + c, load<Floats>(panel.sums + c) * correction + (sums[0] + sums[1]));
    if (!key_ || !any(correction != 1)) return;
    for (int64_t d = 0; d < task_.value_size; ++d)
      store(panel.results[d] + c, load<Floats>(panel.results[d] + c) * correction);
  }

  void attend_to_block(const Panel& panel) {
    int64_t count = least(count_, visible(panel.query - task_.first_query + panel.count) - key_);
    bool adds = false, fills = false;
    if (count > 0 && (task_.bias.data || task_.keep.data)) study_masks(panel, count, adds, fills);
    if (count <= 0 || is_hidden(task_, {panel.query, panel.count}, {key_, count})) return;
    const int64_t columns = padded(panel.count);
    macrokernel<Row>({keys_}, {panel.queries, 0}, {}, scores_, count, columns, words(task_.head_size), prefetchers_);
    apply_masks(panel, count, adds, fills);
    if (task_.mods) task_.mods->apply(scores_.data, kNR, {panel.query, panel.count}, {key_, count});
    for (int64_t c = 0; c < columns; c += kWidth) weigh(panel, c, count);
    macrokernel<Row>({values_}, {scores_, 0}, panel.results, panel.results, task_.value_size, columns, words(count),
                     prefetchers_);
  }

  void end(const Panel& panel) {
    for (int64_t c = 0; c < panel.count; c += kWidth) {
      Floats sum = load<Floats>(panel.sums + c);
      if (task_.zeroes_hidden_rows) sum = sum == 0 ? 1 : sum;
      const Floats factor = 1 / sum;
      for (int64_t d = 0; d < task_.value_size; ++d)
        store(panel.results[d] + c, load<Floats>(panel.results[d] + c) * factor);
      if (task_.log_sums.data) store(panel.sums + c, log_sum(task_, load<Floats>(panel.tops + c), unit(), sum));
    }
    write(task_.out.from(panel.query, 0).transposed(), panel.results, task_.value_size, panel.count);
    if (task_.log_sums.data) write(task_.log_sums.from(panel.query, 0).transposed(), {panel.sums, 0}, 1, panel.count);
  }

  const AttentionTask& task_;
  const bool is_masked_;
  Rows queries_, results_, tops_, sums_;  // by panel
  Rows keys_, values_;                    // of the block, packed as A
  Rows scores_, mask_;                    // of the block, for one panel
  int64_t key_ = 0, count_ = 0;           // the block
  float bound_ = -1, largest_query_ = -1;
  Prefetchers prefetchers_;
};

int64_t attention(const AttentionTask& task, const AttentionTask* next, float* memory) {
  if (task.has_few_queries()) return DVM_ISA::attention_gemv(task, memory);
  Allocator scratch{memory};
  Microkernels::with_row(*task.microkernel, [&](auto row) {
    if constexpr (row.kAccumulator == DType::kFloat32) {
      Head<decltype(row)> head(task, scratch);
      if (memory) head.run(next);
    }
  });
  return scratch.used;
}

}  // namespace

const OpKernels DVM_ISA::op_kernels{
    attention,          filled_keys, merge_attention, attention_backward, sliding_window, depthwise,        stem,
    depthwise_backward, fold,        interpolation,   adaptive_average,   winograd,       winograd_gradient};

}  // namespace dvm
