// Mapped files whose failures can be survived.
//
// Reading a mapped page raises SIGBUS if the storage fails, or if the file has shrunk. Neither NumPy nor Python can be
// interrupted safely, so our handler marks the mapping as failed, puts zeros in its place and lets the read go on.
// Whoever reads a mapping must therefore ask afterwards whether it has failed.
//
// Only one thread at a time may call these functions, which the GIL sees to. Any may call `try_reading`.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "bytes.h"

namespace shardloader {

// For reading only. Null, with errno set, if it can't be mapped.
const uint8_t* map_file(int descriptor, size_t size);
void unmap_file(const uint8_t* start);

// Puts our handler first, as others may have installed theirs since. It passes on the signals that aren't ours.
void catch_mapping_failures();

// False for memory that is in no file's mapping.
bool has_failed(const uint8_t* within);

// For others' mappings, which can't be replaced. False if one fails: `read` is then left at once, so it must hold nothing
// that needs destroying.
bool try_reading(const std::function<void()>& read);

// Remembers a failure in any of some mappings, even after they are unmapped. A mapping has one watch at most.
class Watch {
 public:
  static constexpr int64_t kSound = -1;

  void add(const uint8_t* within, int64_t tag);
  int64_t failed() const { return *failed_; }  // the mapping's tag

 private:
  std::shared_ptr<std::atomic<int64_t>> failed_ = std::make_shared<std::atomic<int64_t>>(kSound);
};

}  // namespace shardloader
