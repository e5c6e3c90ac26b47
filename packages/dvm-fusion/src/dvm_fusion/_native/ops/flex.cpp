#include "ops/flex.h"

namespace dvm {
namespace {

// The operands from here on: how many partial blocks each row has, and their columns. Then the same of full ones.
constexpr int kLists = 5;

const int32_t* integers(const Tensor& tensor) { return static_cast<const int32_t*>(tensor.data); }

// The queries in a block, or else the keys.
int64_t block_size(const Request& request, int axis) {
  return request.settings["blocks"].at(axis).integer(1, INT64_MAX / 2);
}

}  // namespace

void Flex::check(const Request& request) {
  const Tensor &q = request.operands[0], &k = request.operands[1];
  if (std::max({q.size(4), q.size(3), q.size(2), k.size(2)}) > kLongestFlex)
    refuse_request("flex attention takes at most " + std::to_string(kLongestFlex) + " queries or keys");
  const int64_t rows = ceil_div(q.size(2), block_size(request, 0));
  block_size(request, 1);
  for (const int list : {kLists, kLists + 2}) {
    const Tensor &counts = request.operands[list], &columns = request.operands[list + 1];
    if (!counts.is_given && !columns.is_given && list != kLists) continue;
    if (!counts.is_given || !columns.is_given || counts.dtype != DType::kInt32 || columns.dtype != DType::kInt32 ||
        counts.size(1) < rows || columns.size(2) < rows)
      refuse_request("the block mask does not cover the queries");
    // One that was made for a larger batch, or more heads, serves the first of them.
    const auto at_least = [](int64_t size, int64_t wanted) { return std::max(size, wanted); };
    counts.expect({at_least(counts.size(3), q.size(4)), at_least(counts.size(2), q.size(3)), counts.size(1)}, true,
                  "a block mask");
    columns.expect(
        {at_least(columns.size(4), q.size(4)), at_least(columns.size(3), q.size(3)), columns.size(2), columns.size(1)},
        true, "a block mask");
  }
}

Flex::Flex(const Request& request, int64_t joined)
    : ScoreMods(request.mods[0]),
      request_(request),
      joined_(joined),
      height_(block_size(request, 0)),
      width_(block_size(request, 1)),
      columns_(ceil_div(request.operands[1].size(2), width_)),
      queries_(kModPoints),
      keys_(kModPoints) {}

void Flex::read_row(uint8_t* kinds, int64_t head, int64_t row) const {
  for (const int list : {kLists + 2, kLists}) {
    const Tensor &counts = request_.operands[list], &columns = request_.operands[list + 1];
    if (!counts.is_given) continue;
    const int64_t count =
        integers(counts)[batch_ * counts.stride(3) + head * counts.stride(2) + row * counts.stride(1)];
    const int64_t start = batch_ * columns.stride(4) + head * columns.stride(3) + row * columns.stride(2);
    for (int64_t at = 0; at < std::min(count, columns.size(1)); ++at)
      if (const int64_t column = integers(columns)[start + at * columns.stride(1)]; column >= 0 && column < columns_)
        kinds[column] = list == kLists ? kPartial : kFull;
  }
}

void Flex::begin(const AttentionTask& task) {
  batch_ = task.batch_number, head_ = first_head_ = task.head_number, first_row_ = task.first_query / height_;
  const int64_t rows = rows_of({task.first_query, task.queries}).second + 1;
  kinds_.assign(rows * columns_, kEmpty);
  for (int64_t row = 0; row < rows; ++row)
    read_row(kinds_.data() + row * columns_, first_head_ + (joined_ > 1) * row, joined_ > 1 ? 0 : first_row_ + row);
}

std::pair<int64_t, int64_t> Flex::rows_of(Span queries) const {
  const int64_t height = joined_ > 1 ? 1 : height_;
  return {queries.first / height - first_row_, (queries.end() - 1) / height - first_row_};
}

int Flex::blocks_in(Span queries, Span keys) const {
  int found = 0;
  for (auto [row, last] = rows_of(queries); row <= last; ++row)
    for (int64_t column = keys.first / width_; column * width_ < keys.end(); ++column)
      found |= kinds_[row * columns_ + column];
  return found;
}

void Flex::run(Fused* mod, float* scores, int64_t count) {
  if (mod) mod->run_on({scores, &batch_, &head_, queries_.data(), keys_.data()}, count);
}

void Flex::apply(float* scores, int64_t pitch, Span queries, Span keys) {
  const int blocks = blocks_in(queries, keys);
  Fused *const score_mod = request_.mods[0], *const mask_mod = blocks & kPartial ? request_.mods[1] : nullptr;
  if (joined_ > 1) head_ = first_head_ + queries.first;
  const auto is_read = [&](int tensor) {
    return (score_mod && score_mod->reads(tensor)) || (mask_mod && mask_mod->reads(tensor));
  };
  // The padding repeats the last query, which no function can find out of range.
  if (is_read(3)) {
    const int64_t count = keys.count * pitch;
    for (int64_t q = 0; q < pitch; ++q) queries_[q] = joined_ > 1 ? 0 : queries.first + std::min(q, queries.count - 1);
    for (int64_t done = pitch; done < count; done *= 2)
      std::copy_n(queries_.begin(), std::min(done, count - done), queries_.begin() + done);
  }
  if (is_read(4))
    for (int64_t k = 0; k < keys.count; ++k) std::fill_n(keys_.begin() + k * pitch, pitch, int32_t(keys.first + k));
  run(score_mod, scores, keys.count * pitch), run(mask_mod, scores, keys.count * pitch);
  if (!(blocks & kEmpty)) return;
  for (int64_t q = 0; q < queries.count; ++q) {
    const uint8_t* const kinds = kinds_.data() + rows_of({queries.first + q, 1}).first * columns_;
    for (int64_t key = keys.first, column = key / width_; key < keys.end(); key = ++column * width_) {
      if (kinds[column] != kEmpty) continue;
      for (; key < std::min(keys.end(), (column + 1) * width_); ++key)
        scores[(key - keys.first) * pitch + q] = -__builtin_inff();
    }
  }
}

}  // namespace dvm
