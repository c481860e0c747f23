// Images of 8-bit channels in memory.
#pragma once

#include <vector>

#include "../bytes.h"

namespace shardloader {

// Bytes that may be read past the end of a `Pixels` that we own, so that vector loads needn't stop short.
constexpr size_t kSlack = 64;

inline size_t at(int index) { return static_cast<size_t>(index); }

// Rounding up.
inline int divided(int number, int by) { return (number + by - 1) / by; }

struct Rect {
  int top = 0, left = 0, height = 0, width = 0;

  int bottom() const { return top + height; }
  int right() const { return left + width; }
};

// Rows of interleaved channels.
struct Pixels {
  const uint8_t* data = nullptr;
  size_t stride = 0;
  int channels = 0;

  Pixels from(int top, int left) const { return {data + at(top) * stride + at(left) * at(channels), stride, channels}; }
};

// It never shrinks, since growing again would write zeros.
template <typename T>
T* room_for(std::vector<T>& buffer, size_t count) {
  if (buffer.size() < count + kSlack) buffer.resize(count + kSlack);
  return buffer.data();
}

}  // namespace shardloader
