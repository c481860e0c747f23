// WebDataset: a tar file whose samples are the members with the same key.
#pragma once

#include <string>
#include <vector>

#include "decoder.h"
#include "tar_members.h"

namespace shardloader {

// The length of the key that a member's name opens with, as the webdataset package has it. 0 if it is in no sample.
size_t key_size(std::string_view name);

// Finds the runs of files with the same key, and lists all the members on the way.
class TarListing {
 public:
  // As `scan_frames`, for the bytes from a run's start at `offset`. It forgets what it had listed from there on.
  std::vector<int64_t> scan(Bytes bytes, uint64_t offset);

  // Whether the runs are surely the samples: all their members are plain files, and no key has two runs.
  bool is_plain() const;

  const std::vector<TarMember>& members() const { return members_; }

 private:
  std::vector<TarMember> members_;
};

// Reads the plain files of a run. Columns: the key, the names of the fields that weren't asked for, then each of
// `fields`.
class MembersDecoder : public Decoder {
 public:
  explicit MembersDecoder(std::vector<std::string> fields) : fields_(std::move(fields)) {}

  std::vector<size_t> widths() const override { return std::vector<size_t>(fields_.size() + 2, 0); }
  void decode(Bytes payload, Column* columns) const override;

 private:
  std::vector<std::string> fields_;
};

}  // namespace shardloader
