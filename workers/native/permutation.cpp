#include "permutation.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace shardloader {
namespace {

// Feistel networks on very few bits are far from uniform, so small sizes use a larger domain.
constexpr int kFewestBits = 8;
constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

// SplitMix64's finaliser.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

class Domain {
 public:
  explicit Domain(uint64_t size) {
    int bits = kFewestBits;
    while ((uint64_t{1} << bits) < size) ++bits;
    low_bits_ = bits / 2;
    low_mask_ = (uint64_t{1} << low_bits_) - 1;
    high_mask_ = (uint64_t{1} << (bits - low_bits_)) - 1;
  }

  uint64_t two_rounds(uint64_t value, uint64_t first_key, uint64_t second_key) const {
    const uint64_t high = ((value >> low_bits_) ^ mix((value & low_mask_) + first_key)) & high_mask_;
    return high << low_bits_ | ((value ^ mix(high + second_key)) & low_mask_);
  }

 private:
  int low_bits_;
  uint64_t low_mask_, high_mask_;
};

void require_within(uint64_t value, uint64_t size) {
  if (size > INT64_MAX || value >= size) throw std::out_of_range("a position is outside the permutation");
}

}  // namespace

void permute_each(int64_t* positions, const int64_t* sizes, const uint64_t* keys, size_t count) {
  auto* values = reinterpret_cast<uint64_t*>(positions);
  for (size_t i = 0; i < count; ++i) {
    const auto size = static_cast<uint64_t>(sizes[i]);
    require_within(values[i], size);
    const Domain domain(size);
    RoundKeys own;
    for (size_t round = 0; round < own.size(); ++round) own[round] = mix(keys[i] + (round + 1) * kGolden);
    do {
      for (size_t round = 0; round < own.size(); round += 2) {
        values[i] = domain.two_rounds(values[i], own[round], own[round + 1]);
      }
    } while (values[i] >= size);
  }
}

void permute(int64_t* positions, size_t count, uint64_t size, const RoundKeys& keys) {
  if (count == 0) return;
  auto* values = reinterpret_cast<uint64_t*>(positions);
  require_within(*std::max_element(values, values + count), size);
  const Domain domain(size);

  // A value that lands past the end goes through again. Each pair of rounds runs over all values
  // before the next, so that their chains of multiplications overlap.
  std::vector<size_t> walking(count);
  std::iota(walking.begin(), walking.end(), size_t{0});
  while (!walking.empty()) {
    for (size_t round = 0; round < keys.size(); round += 2) {
      for (size_t i : walking) values[i] = domain.two_rounds(values[i], keys[round], keys[round + 1]);
    }
    walking.erase(std::remove_if(walking.begin(), walking.end(), [&](size_t i) { return values[i] < size; }),
                  walking.end());
  }
}

}  // namespace shardloader
