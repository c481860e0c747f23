#include "packing.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <stdexcept>
#include <utility>

namespace shardloader {

size_t best_fit(const int64_t* sizes, size_t count, int64_t capacity, int64_t* bins) {
  std::set<std::pair<int64_t, int64_t>> rooms;  // what each bin has left, then its number
  for (size_t i = 0; i < count; ++i) {
    if (sizes[i] < 0 || sizes[i] > capacity) throw std::invalid_argument("a size fits no bin");
    auto fullest = rooms.lower_bound({sizes[i], 0});
    if (fullest == rooms.end()) fullest = rooms.emplace_hint(fullest, capacity, rooms.size());
    const auto next = std::next(fullest);
    auto bin = rooms.extract(fullest);
    bin.value().first -= sizes[i];
    bins[i] = bin.value().second;
    rooms.insert(next, std::move(bin));
  }
  return rooms.size();
}

void number_segments(const int64_t* sizes, size_t count, size_t length, int32_t* ids, int32_t* positions) {
  size_t used = 0;
  for (size_t i = 0; i < count; ++i) {
    const auto size = static_cast<size_t>(sizes[i]);
    if (size > length - used) throw std::invalid_argument("the segments overflow their row");
    std::fill_n(ids + used, size, static_cast<int32_t>(i + 1));
    std::iota(positions + used, positions + used + size, 0);
    used += size;
  }
  std::fill(ids + used, ids + length, 0);
  std::fill(positions + used, positions + length, 0);
}

}  // namespace shardloader
