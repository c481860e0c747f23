// A view of bytes, and the errors that kernels throw about them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <stdexcept>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "Loads assume a little-endian machine");
static_assert(sizeof(size_t) == 8, "Files are mapped whole, which needs 64-bit addresses");

namespace shardloader {

struct Bytes {
  const uint8_t* data = nullptr;
  size_t size = 0;

  const uint8_t* end() const { return data + size; }
  Bytes from(size_t start) const { return {data + start, size - start}; }
};

template <typename T>
inline T load(const uint8_t* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// For a caller's mistake, which Python sees as a ValueError.
inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// Damaged input. Python words the message; see workers/formats/faults.py.
struct Fault : std::exception {
  enum Kind {
    kCutOff,
    kLengthCrc,
    kDataCrc,
    kMagic,
    kPartOrder,
    kEmptyValue,
    kIndexMismatch,
    kMalformedMessage,
    kShortHeader,
    kTarHeader,
    kUnreadable,
  };

  explicit Fault(Kind what, uint64_t bytes_needed = 0) : kind(what), needed(bytes_needed) {}
  const char* what() const noexcept override { return "damaged record"; }

  Kind kind;
  uint64_t needed;      // bytes that the record claims, where that is the trouble
  uint64_t row = 0;     // which record of the scan or request
  uint64_t offset = 0;  // where that record starts in its file
};

}  // namespace shardloader
