#include "rows.h"

#include <algorithm>

namespace shardloader {
namespace {

// Rows are handled so many at a time, which stay in the cache while each column goes by. With fewer, a column's
// stretch is too short for the CPU's prefetcher.
constexpr size_t kBlock = 256, kCacheLine = 64, kMostPrefetched = 512;

// A copy whose size is known when compiling is one instruction.
template <typename From, typename To>
void copy_each(size_t count, size_t width, From from, To to) {
  const auto copy_all = [=](auto size) {
    for (size_t i = 0; i < count; ++i) std::memcpy(to(i), from(i), size);
  };
  if (width == 8) return copy_all(std::integral_constant<size_t, 8>());
  if (width == 4) return copy_all(std::integral_constant<size_t, 4>());
  copy_all(width);
}

}  // namespace

void locate(const int64_t* bounds, size_t bound_count, const int64_t* values, size_t count, int64_t* out) {
  // Each halving is done for a block of values before the next, without a branch that could be mispredicted.
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t stop = std::min(start + kBlock, count);
    std::fill(out + start, out + stop, -1);
    for (auto left = static_cast<int64_t>(bound_count) + 1; left > 1; left -= left / 2) {
      for (size_t i = start; i < stop; ++i) out[i] += (left / 2) & -int64_t{bounds[out[i] + left / 2] <= values[i]};
    }
  }
}

void take_rows(const std::vector<Bytes>& sources, size_t stride, const int64_t* source_numbers, const int64_t* rows,
               size_t count, const std::vector<Slice>& slices) {
  require(stride, "rows need a size");
  for (const Slice& slice : slices) {
    require(slice.width && slice.width <= stride && slice.offset <= stride - slice.width, "a slice leaves its row");
    require(slice.data.size % slice.width == 0 && slice.data.size / slice.width == count, "wrong output size");
  }
  std::vector<size_t> counts;
  for (const Bytes& source : sources) counts.push_back(source.size / stride);
  const size_t prefetched = std::min(stride + kCacheLine - 1, kMostPrefetched);
  const uint8_t* found[kBlock];
  for (size_t start = 0; start < count; start += kBlock) {
    const size_t size = std::min(kBlock, count - start);
    for (size_t i = 0; i < size; ++i) {
      const auto number = static_cast<size_t>(source_numbers[start + i]), row = static_cast<size_t>(rows[start + i]);
      require(number < counts.size() && row < counts[number], "no such row");
      found[i] = sources[number].data + row * stride;
      for (size_t at = 0; at < prefetched; at += kCacheLine) __builtin_prefetch(found[i] + std::min(at, stride - 1));
    }
    for (const Slice& slice : slices) {
      uint8_t* out = slice.data.data + start * slice.width;
      copy_each(
          size, slice.width, [&found, offset = slice.offset](size_t i) { return found[i] + offset; },
          [out, width = slice.width](size_t i) { return out + i * width; });
    }
  }
}

void take_columns(const std::vector<Scattered>& columns, const int64_t* source_numbers, const int64_t* rows,
                  size_t count) {
  constexpr size_t kLongBlock = 16384;
  std::vector<size_t> counts(columns.empty() ? 0 : columns[0].sources.size(), SIZE_MAX);
  for (const auto& [sources, width, out] : columns) {
    require(width && out.size % width == 0 && out.size / width == count, "wrong output size");
    require(sources.size() == counts.size(), "the columns differ in their sources");
    for (size_t i = 0; i < counts.size(); ++i) counts[i] = std::min(counts[i], sources[i].size / width);
  }
  for (size_t start = 0; start < count && !columns.empty(); start += kLongBlock) {
    const size_t size = std::min(kLongBlock, count - start);
    const auto* numbers = reinterpret_cast<const uint64_t*>(source_numbers + start);
    const auto* own = reinterpret_cast<const uint64_t*>(rows + start);
    for (size_t i = 0; i < size; ++i) require(numbers[i] < counts.size() && own[i] < counts[numbers[i]], "no such row");
    for (const Scattered& column : columns) {
      const size_t width = column.width;
      copy_each(
          size, width,
          [sources = column.sources.data(), numbers, own, width](size_t i) {
            return sources[numbers[i]].data + own[i] * width;
          },
          [out = column.data.data + start * width, width](size_t i) { return out + i * width; });
    }
  }
}

void interleave(const std::vector<Bytes>& columns, size_t count, Output out) {
  size_t stride = 0;
  for (const Bytes& column : columns) {
    require(count && column.size % count == 0, "a column has uneven rows");
    stride += column.size / count;
  }
  require(out.size == stride * count, "wrong output size");
  for (size_t start = 0; start < count; start += kBlock) {
    uint8_t* to = out.data + start * stride;
    for (const Bytes& column : columns) {
      const size_t width = column.size / count;
      copy_each(
          std::min(kBlock, count - start), width,
          [from = column.data + start * width, width](size_t i) { return from + i * width; },
          [to, stride](size_t i) { return to + i * stride; });
      to += width;
    }
  }
}

}  // namespace shardloader
