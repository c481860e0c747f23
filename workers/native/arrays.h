// Rearranges decoded rows. Both functions throw std::invalid_argument if sizes don't add up.
#pragma once

#include <vector>

#include "bytes.h"

namespace shardloader {

struct Output {
  uint8_t* data;
  size_t size;
};

// Lays consecutive rows out as an array of shape (rows, *shape), with `fill` (one element) after each row
// along every axis, or before it if `on_left`. `row_shapes` has shape.size() numbers per row.
void pad(Bytes values, const int64_t* row_shapes, size_t rows, const std::vector<size_t>& shape, Bytes fill,
         bool on_left, Output out);

// Joins `count` ranges: the i-th is sizes[i] bytes at starts[i] of sources[source_numbers[i]].
void gather(const std::vector<Bytes>& sources, const int64_t* source_numbers, const int64_t* starts,
            const int64_t* sizes, size_t count, Output out);

}  // namespace shardloader
