// Random bits from a key and a position: Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011).
//
// One counter gives four words. A group of 64 positions takes 16 counters, and has all their first words first, so
// that whole vectors come out in order.
#include "handlers/handlers.h"

namespace dvm {
namespace {

constexpr int kCounters = 16, kGroup = 4 * kCounters;

using Words = Vec<uint32_t>;

struct Product {
  Words high, low;
};

DVM_INLINE Product times(Words x, uint32_t factor) {
  using Pairs = Vec<uint64_t>;
  const auto of_even_lanes = [&](Pairs pairs) {
#if defined(__AVX512F__)
    return (Pairs)_mm512_mul_epu32((__m512i)pairs, (__m512i)splat<Pairs>(factor));
#elif defined(__AVX2__)
    return (Pairs)_mm256_mul_epu32((__m256i)pairs, (__m256i)splat<Pairs>(factor));
#else
    return (pairs & 0xffffffff) * factor;
#endif
  };
  const Pairs even = of_even_lanes((Pairs)x), odd = of_even_lanes((Pairs)x >> 32);
  const auto is_odd = (lane_numbers<Words>() & 1) != 0;
  return {is_odd ? (Words)odd : (Words)(even >> 32), is_odd ? (Words)(odd << 32) : (Words)even};
}

void draw_group(int32_t* to, uint64_t key, uint64_t group) {
  constexpr int count = kCounters / kLanes<Words>;
  const uint64_t first = group * kCounters;
  Words x[count][4];
  for (int v = 0; v < count; ++v) {
    x[v][0] = lane_numbers<Words>() + uint32_t(first + v * kLanes<Words>), x[v][1] = splat<Words>(first >> 32);
    x[v][2] = x[v][3] = Words{};
  }
  uint32_t low = uint32_t(key), high = uint32_t(key >> 32);
#pragma GCC unroll 10
  for (int round = 0; round < 10; ++round, low += 0x9e3779b9, high += 0xbb67ae85) {
#pragma GCC unroll 4
    for (Words* words : x) {
      const Product a = times(words[0], 0xd2511f53), b = times(words[2], 0xcd9e8d57);
      words[0] = b.high ^ (words[1] ^ low), words[1] = b.low, words[2] = a.high ^ (words[3] ^ high), words[3] = a.low;
    }
  }
  for (int v = 0; v < count; ++v)
    for (int word = 0; word < 4; ++word) store(to + word * kCounters + v * kLanes<Words>, x[v][word]);
}

class Generator {
 public:
  void draw(int32_t* to, uint64_t key, uint64_t position, int64_t count) {
    for (int64_t taken; count; to += taken, position += taken, count -= taken) {
      const int64_t skipped = position % kGroup;
      taken = count < kGroup - skipped ? count : kGroup - skipped;
      if (taken == kGroup) {
        draw_group(to, key, position / kGroup);
        continue;
      }
      if (key != key_ || position / kGroup != group_) draw_group(words_, key_ = key, group_ = position / kGroup);
      std::memcpy(to, words_ + skipped, taken * sizeof *to);
    }
  }

 private:
  uint64_t key_ = 0, group_ = -1;  // of the last group that was needed in part
  int32_t words_[kGroup];
};

void random_tile(const Instruction& in, Frame& frame) {
  const Tile tile = frame.tile;
  const Register& keys = frame.registers[in.sources[0]];
  auto [key, key_pitch] = rows_as_held<int64_t>(keys, tile);
  auto [positions, pitch] = rows_of<int64_t>(frame.registers[in.sources[1]], frame);
  int32_t* to = claim_home<int32_t>(frame.registers[in.result]);
  Generator generator;
  for (int64_t r = 0; r < tile.rows; ++r, key += key_pitch, positions += pitch, to += tile.columns) {
    int64_t gaps = keys.step;
    for (int64_t c = 0; c < tile.columns; ++c) gaps |= positions[c] - c - *positions;
    if (!gaps) generator.draw(to, *key, *positions, tile.columns);
    for (int64_t c = 0; gaps && c < tile.columns; ++c) generator.draw(to + c, key[keys.step ? c : 0], positions[c], 1);
  }
}

}  // namespace

void DVM_ISA::add_random(OpcodeTable& table) {
  declare<int32_t, int64_t, int64_t>(table, "philox", Kind::kCompute, random_tile, 3 * kSeries);
}

}  // namespace dvm
