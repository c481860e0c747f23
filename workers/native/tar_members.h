// Steps through a tar file's members, in the ustar, GNU or pax format.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bytes.h"

namespace shardloader {

bool is_tar_header(Bytes bytes);

struct TarMember {
  // kContinued is the rest of a file from another volume. kOther has no contents, as a folder, pipe or label hasn't.
  enum Kind { kFile, kSparse, kHardLink, kSymbolicLink, kContinued, kOther };

  Kind kind = kOther;
  std::string name, link;
  uint64_t start = 0, stop = 0;            // of its headers, data and padding
  uint64_t data_start = 0, data_size = 0;  // as stored
  uint64_t sparse_size = 0;                // with its holes
  std::vector<uint64_t> regions;           // where each stored part of a sparse file belongs, and its size
};

class TarMembers {
 public:
  explicit TarMembers(Bytes bytes) : bytes_(bytes) {}

  // Reads the next one's headers, and not yet its data. False at the end.
  bool next();

  // Takes its data, which completes `member`.
  Bytes data();

  TarMember member;

 private:
  using Text = std::string_view;

  Bytes take(uint64_t size);
  Text take_padded(uint64_t size);
  void read_pax(Text entries);
  void read_last_header(Text header);
  void read_gnu_regions(Text header);
  Text without_regions(Text data);

  Bytes bytes_;
  size_t used_ = 0;
  std::optional<uint64_t> stated_size_;
  bool is_unread_ = false, has_regions_in_data_ = false;
};

}  // namespace shardloader
