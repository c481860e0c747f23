// Protobuf's wire format.
#pragma once

#include <algorithm>

#include "bytes.h"

namespace shardloader::wire {

enum Type : uint32_t { kVarint, kFixed64, kDelimited, kGroupStart, kGroupEnd, kFixed32 };

constexpr int kLongestVarint = 10;

[[noreturn]] inline void malformed() { throw Fault(Fault::kMalformedMessage); }

struct Tag {
  uint32_t number;
  uint32_t type;
};

class Reader {
 public:
  explicit Reader(Bytes bytes) : at_(bytes.data), end_(bytes.end()) {}

  bool done() const { return at_ == end_; }

  uint64_t varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 7 * kLongestVarint && !done(); shift += 7) {
      const uint8_t byte = *at_++;
      value |= uint64_t{byte & 0x7Fu} << shift;
      if (byte < 0x80) return value;
    }
    malformed();
  }

  Tag tag() {
    const uint64_t value = varint();
    if (value < 8 || value > UINT32_MAX) malformed();
    return {static_cast<uint32_t>(value >> 3), static_cast<uint32_t>(value & 7)};
  }

  Bytes take(uint64_t size) {
    if (size > static_cast<size_t>(end_ - at_)) malformed();
    at_ += size;
    return {at_ - size, size};
  }

  Bytes delimited() { return take(varint()); }

  void skip(Tag field, int depth = 0) {
    constexpr int kDeepestGroup = 100;  // the protobuf runtime's limit
    switch (field.type) {
      case kVarint:
        varint();
        return;
      case kFixed64:
        take(8);
        return;
      case kDelimited:
        delimited();
        return;
      case kFixed32:
        take(4);
        return;
      case kGroupStart:
        if (depth == kDeepestGroup) malformed();
        for (;;) {
          const Tag inner = tag();
          if (inner.type == kGroupEnd && inner.number == field.number) return;
          skip(inner, depth + 1);
        }
      default:
        malformed();
    }
  }

 private:
  const uint8_t* at_;
  const uint8_t* end_;
};

// Bit i is set if byte i of these eight ends a varint.
inline uint64_t varint_ends(const uint8_t* at) {
  return ((~load<uint64_t>(at) & 0x8080808080808080) * 0x0002040810204081) >> 56;
}

// The value of a varint of one to eight bytes. Reads eight.
inline uint64_t short_varint(const uint8_t* at, size_t size) {
  uint64_t bits = load<uint64_t>(at) & (0x7F7F7F7F7F7F7F7F >> (64 - 8 * size));
  bits = (bits & 0x007F007F007F007F) | ((bits & 0x7F007F007F007F00) >> 1);
  bits = (bits & 0x00003FFF00003FFF) | ((bits & 0x3FFF00003FFF0000) >> 2);
  return (bits & 0x000000000FFFFFFF) | ((bits & 0x0FFFFFFF00000000) >> 4);
}

// Reads packed varints a window at a time. Finding all their ends first spares a branch per byte,
// which the CPU cannot predict when values differ in length, as token ids do.
class PackedVarints {
 public:
  static constexpr size_t kWindow = 64;

  explicit PackedVarints(Bytes packed) : rest_(packed) {}

  bool done() const { return rest_.size == 0; }

  // Finds the varints that end in the next window, and returns how many there are.
  size_t open_window() {
    window_ = rest_.data;
    if (rest_.size < sizeof tail_) {
      std::memset(tail_, 0x80, sizeof tail_);
      window_ = static_cast<uint8_t*>(std::memcpy(tail_, rest_.data, rest_.size));
    }
    ends_ = 0;
    for (size_t i = 0; i < kWindow; i += 8) ends_ |= varint_ends(window_ + i) << i;
    if (!ends_) malformed();
    rest_ = rest_.from(kWindow - static_cast<size_t>(__builtin_clzll(ends_)));
    return static_cast<size_t>(__builtin_popcountll(ends_));
  }

  template <typename Visit>
  void read_window(Visit visit) const {
    const uint8_t* window = window_;
    size_t start = 0;
    for (uint64_t ends = ends_; ends; ends &= ends - 1) {
      const size_t stop = static_cast<size_t>(__builtin_ctzll(ends)) + 1, size = stop - start;
      visit(size <= 8 ? short_varint(window + start, size) : Reader({window + start, size}).varint());
      start = stop;
    }
  }

 private:
  Bytes rest_;
  const uint8_t* window_ = nullptr;
  uint64_t ends_ = 0;
  uint8_t tail_[kWindow + 8];  // the last bytes, with room to read past them
};

}  // namespace shardloader::wire
