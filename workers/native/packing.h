// Packs sequences into rows. Both functions throw std::invalid_argument if a size doesn't fit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardloader {

// Puts each size in turn into the fullest bin that has room, the earliest of equals, or else into a new one.
// Returns the number of bins. Users' saved positions depend on the result, so it never changes.
size_t best_fit(const int64_t* sizes, size_t count, int64_t capacity, int64_t* bins);

// For a row of `length` items that opens with segments of these sizes: each item's segment, counted from 1,
// and its place within that. Both are 0 after the last segment.
void number_segments(const int64_t* sizes, size_t count, size_t length, int32_t* ids, int32_t* positions);

}  // namespace shardloader
