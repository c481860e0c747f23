// A keyed permutation of 0..size-1 that needs no table. Users' saved positions depend on every
// detail of it, so it never changes. docs/epochs.md defines it.
#pragma once

#include <array>

#include "bytes.h"

namespace shardloader {

using RoundKeys = std::array<uint64_t, 8>;

// Replaces each position by its image. Throws std::out_of_range if one is not below `size`.
void permute(int64_t* positions, size_t count, uint64_t size, const RoundKeys& keys);

// Likewise, where each position has a size of its own, and a key that its round keys are derived from.
void permute_each(int64_t* positions, const int64_t* sizes, const uint64_t* keys, size_t count);

}  // namespace shardloader
