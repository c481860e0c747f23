// Random access to the records of many indexed files.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "frames.h"

namespace shardloader {

// A file that isn't mapped, and is opened for each read.
struct FileOnDisk {
  std::string path;
  int64_t size, modified_ns;

  // False if it can't be read, or has changed.
  bool read(uint8_t* out, size_t start, size_t count) const;
};

struct IndexedFile {
  Bytes bytes;  // with no data if it is `on_disk`
  // Where each frame starts, then where the last ends. For spans, the start and size of each key and value.
  const int64_t* index = nullptr;
  size_t index_size = 0;
  const FileOnDisk* on_disk = nullptr;

  // The index comes from a cache, so these check it like any input.
  std::pair<size_t, size_t> frame(int64_t record) const;  // its start and size
  Record spans(int64_t record) const;

  [[gnu::always_inline]] void prefetch_entry(int64_t record) const {
    if (static_cast<size_t>(record) < index_size) __builtin_prefetch(index + record);
  }
};

// Joins a byte range of a file for each row.
void gather_ranges(const std::vector<IndexedFile>& files, const int64_t* file_numbers, const int64_t* starts,
                   const int64_t* sizes, size_t count, uint8_t* out, size_t room);

// The records of one request, in the order asked for. The files must outlive it.
class Records {
 public:
  Records(Framing framing, const std::vector<IndexedFile>& files, const int64_t* file_numbers,
          const int64_t* record_numbers, size_t count);

  size_t size() const { return frames_.size(); }

  // Asks the kernel to read all the records from storage now, side by side.
  void request_pages() const;

  // Calls visit(Record) on each. Checksum, parse and copy all happen while a record is in cache.
  template <typename Visit>
  void for_each(Visit visit) const {
    std::vector<uint8_t> joined;
    size_t row = 0;
    try {
      for (; row < size(); ++row) {
        if (row % kGroup == 0) prefetch_ends(row + kGroup);
        if (row + kLookAhead < size()) prefetch(frames_[row + kLookAhead]);
        visit(keys_.empty() ? unframe(framing_, frames_[row], joined) : Record{keys_[row], frames_[row]});
      }
    } catch (Fault& fault) {
      fault.row = row;
      throw;
    }
  }

 private:
  // Shuffled records are far apart, which the CPU's own prefetcher cannot foresee.
  static constexpr size_t kIndexLookAhead = 32, kGroup = 64, kLookAhead = 4, kPrefetchBytes = 512, kCacheLine = 64;

  static void prefetch(Bytes frame) {
    const size_t size = std::min(frame.size, kPrefetchBytes);
    for (size_t at = 0; at < size; at += kCacheLine) __builtin_prefetch(frame.data + at);
    if (size) __builtin_prefetch(frame.end() - 1);
  }

  // A prefetch stalls while its page's address is looked up. Many in a row have that done side by side.
  [[gnu::always_inline]] void prefetch_ends(size_t first) const {
    for (size_t row = first; row < std::min(first + kGroup, size()); ++row) {
      __builtin_prefetch(frames_[row].data, 0, 2);
      if (frames_[row].size) __builtin_prefetch(frames_[row].end() - 1, 0, 2);
    }
  }

  Framing framing_;
  std::vector<Bytes> frames_;
  std::vector<Bytes> keys_;  // for spans only
  std::unique_ptr<uint8_t[]> copies_;  // of the frames in files that aren't mapped
};

}  // namespace shardloader
