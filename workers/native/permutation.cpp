#include "permutation.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace shardloader {
namespace {

// Feistel networks on very few bits are far from uniform, so small sizes use a larger domain.
constexpr int kFewestBits = 8;

// SplitMix64's finaliser.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

}  // namespace

void permute(int64_t* positions, size_t count, uint64_t size, const RoundKeys& keys) {
  auto* values = reinterpret_cast<uint64_t*>(positions);
  if (size > INT64_MAX || std::any_of(values, values + count, [&](uint64_t value) { return value >= size; })) {
    throw std::out_of_range("a position is outside the permutation");
  }
  int bits = kFewestBits;
  while ((uint64_t{1} << bits) < size) ++bits;
  const int low_bits = bits / 2;
  const uint64_t low_mask = (uint64_t{1} << low_bits) - 1, high_mask = (uint64_t{1} << (bits - low_bits)) - 1;

  // A value that lands past the end goes through again. Each pair of rounds runs over all values
  // before the next, so that their chains of multiplications overlap.
  std::vector<size_t> walking(count);
  std::iota(walking.begin(), walking.end(), size_t{0});
  while (!walking.empty()) {
    for (size_t round = 0; round < keys.size(); round += 2) {
      for (size_t i : walking) {
        const uint64_t high = ((values[i] >> low_bits) ^ mix((values[i] & low_mask) + keys[round])) & high_mask;
        const uint64_t low = (values[i] ^ mix(high + keys[round + 1])) & low_mask;
        values[i] = high << low_bits | low;
      }
    }
    walking.erase(std::remove_if(walking.begin(), walking.end(), [&](size_t i) { return values[i] < size; }),
                  walking.end());
  }
}

}  // namespace shardloader
