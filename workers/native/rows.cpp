#include "rows.h"

#include <algorithm>

namespace shardloader {
namespace {

constexpr size_t kBlock = 256, kCacheLine = 64, kMostPrefetched = 2048;

// Rows are handled so many at a time, which stay in the first-level cache while each column goes by.
size_t rows_in_block(size_t stride) { return std::clamp<size_t>((16 << 10) / stride / 16 * 16, 16, kBlock); }

// A table has more columns than the CPU's own prefetcher follows.
void prefetch_next(const uint8_t* start, size_t size, const uint8_t* end) {
  const size_t stop = std::min({2 * size, size + kMostPrefetched, static_cast<size_t>(end - start)});
  for (size_t at = size; at < stop; at += kCacheLine) __builtin_prefetch(start + at, 0, 2);
}

// A copy whose size is known when compiling is one instruction.
template <typename From, typename To>
void copy_each(size_t count, size_t width, From from, To to) {
  const auto copy_all = [=](auto size) {
#pragma GCC unroll 4
    for (size_t i = 0; i < count; ++i) std::memcpy(to(i), from(i), size);
  };
  if (width == 8) return copy_all(std::integral_constant<size_t, 8>());
  if (width == 4) return copy_all(std::integral_constant<size_t, 4>());
  if (width == 1) return copy_all(std::integral_constant<size_t, 1>());
  copy_all(width);
}

template <typename Number>
void fill_each(uint8_t* __restrict values, const uint8_t* __restrict valid, size_t count, const uint8_t* fill) {
  const auto filler = load<Number>(fill);
  for (size_t i = 0; i < count; ++i) {
    const auto mask = static_cast<Number>(-static_cast<Number>(valid[i] != 0));
    const auto value = static_cast<Number>(filler ^ ((load<Number>(values + i * sizeof(Number)) ^ filler) & mask));
    std::memcpy(values + i * sizeof(Number), &value, sizeof value);
  }
}

}  // namespace

void fill_nulls(Output values, const uint8_t* valid, size_t count, Bytes fill) {
  require(values.size == count * fill.size, "wrong output size");
  if (fill.size == 8) return fill_each<uint64_t>(values.data, valid, count, fill.data);
  if (fill.size == 4) return fill_each<uint32_t>(values.data, valid, count, fill.data);
  for (size_t i = 0; i < count; ++i) {
    if (!valid[i]) std::memcpy(values.data + i * fill.size, fill.data, fill.size);
  }
}

void find_rows(const std::vector<RowPlaces>& sources, const int64_t* source_numbers, const int64_t* rows, size_t count,
               int64_t* starts, int64_t* sizes) {
  for (size_t i = 0; i < count; ++i) {
    require(static_cast<size_t>(source_numbers[i]) < sources.size() && rows[i] >= 0, "no such row");
    const RowPlaces& source = sources[static_cast<size_t>(source_numbers[i])];
    if (source.offsets) {
      require(static_cast<size_t>(rows[i]) + 1 < source.offset_count, "no such row");
      starts[i] = source.offsets[rows[i]], sizes[i] = source.offsets[rows[i] + 1] - starts[i];
    } else {
      starts[i] = rows[i] * source.stride, sizes[i] = source.width;
    }
  }
}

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
  const size_t prefetched = std::min(stride + kCacheLine - 1, kMostPrefetched), block = rows_in_block(stride);
  const auto row_at = [&](size_t i) {
    const auto number = static_cast<size_t>(source_numbers[i]), row = static_cast<size_t>(rows[i]);
    require(number < counts.size() && row < counts[number], "no such row");
    return sources[number].data + row * stride;
  };
  const uint8_t* found[kBlock];
  size_t asked = 0;
  for (size_t start = 0; start < count; start += block) {
    const size_t size = std::min(block, count - start);
    for (size_t i = 0; i < size; ++i) found[i] = row_at(start + i);
    for (size_t n = 0; n < slices.size(); ++n) {
      // The next block's rows are asked for a few at a time, so that they arrive while this one's are copied.
      for (const size_t due = std::min(start + block + block * (n + 1) / slices.size(), count); asked < due; ++asked) {
        const uint8_t* row = row_at(asked);
        for (size_t at = 0; at < prefetched; at += kCacheLine) __builtin_prefetch(row + std::min(at, stride - 1), 0, 2);
      }
      const Slice& slice = slices[n];
      uint8_t* out = slice.data.data + start * slice.width;
      prefetch_next(out, size * slice.width, slice.data.data + slice.data.size);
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
  std::vector<size_t> widths;
  size_t stride = 0;
  for (const Bytes& column : columns) {
    require(count && column.size % count == 0, "a column has uneven rows");
    stride += widths.emplace_back(column.size / count);
  }
  require(out.size == stride * count, "wrong output size");
  if (!stride) return;
  const size_t block = rows_in_block(stride);
  std::vector<uint8_t> rows(block * stride);  // so that the output is written in order
  for (size_t start = 0; start < count; start += block) {
    const size_t size = std::min(block, count - start);
    uint8_t* to = rows.data();
    for (size_t n = 0; n < columns.size(); ++n) {
      const size_t width = widths[n];
      const uint8_t* from = columns[n].data + start * width;
      prefetch_next(from, size * width, columns[n].end());
      copy_each(
          size, width, [from, width](size_t i) { return from + i * width; },
          [to, stride](size_t i) { return to + i * stride; });
      to += width;
    }
    std::memcpy(out.data + start * stride, rows.data(), size * stride);
  }
}

}  // namespace shardloader
