// Finds and picks rows of one size. These throw std::invalid_argument if sizes don't add up.
#pragma once

#include <vector>

#include "arrays.h"

namespace shardloader {

// For each value, the last of the ascending `bounds` that is not above it; -1 if none.
void locate(const int64_t* bounds, size_t bound_count, const int64_t* values, size_t count, int64_t* out);

// Puts `fill` in the place of each of the values that isn't valid.
void fill_nulls(Output values, const uint8_t* valid, size_t count, Bytes fill);

// Row i lies between two `offsets` if there are any, and otherwise has `width` bytes at i * stride.
struct RowPlaces {
  int64_t width, stride;
  const int64_t* offsets;
  size_t offset_count;
};

// Where row rows[i] of sources[source_numbers[i]] lies, for each i.
void find_rows(const std::vector<RowPlaces>& sources, const int64_t* source_numbers, const int64_t* rows, size_t count,
               int64_t* starts, int64_t* sizes);

// `width` bytes at `offset` in each row. `data` has them for one row after another.
struct Slice {
  size_t offset, width;
  Output data;
};

// Fills each slice from row rows[i] of sources[source_numbers[i]], for each i. Rows are `stride` bytes apart.
void take_rows(const std::vector<Bytes>& sources, size_t stride, const int64_t* source_numbers, const int64_t* rows,
               size_t count, const std::vector<Slice>& slices);

// One column, whose rows of `width` bytes are divided among `sources`.
struct Scattered {
  std::vector<Bytes> sources;
  size_t width;
  Output data;
};

// Likewise, for columns that each have sources of their own.
void take_columns(const std::vector<Scattered>& columns, const int64_t* source_numbers, const int64_t* rows,
                  size_t count);

// Lays columns side by side: `count` rows, each with an equal share of every column in turn.
void interleave(const std::vector<Bytes>& columns, size_t count, Output out);

}  // namespace shardloader
