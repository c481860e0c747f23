// WebDataset: a tar file whose samples are runs of members with the same key.
#pragma once

#include <string>
#include <vector>

#include "decoder.h"

namespace shardloader {

bool is_tar_header(Bytes bytes);

// The length of the first sample, up to the next one's headers. 0 if the bytes hold no sample.
size_t first_sample_size(Bytes bytes);

// Columns: the key, the names of the fields that weren't asked for, then each of `fields`.
class MembersDecoder : public Decoder {
 public:
  explicit MembersDecoder(std::vector<std::string> fields) : fields_(std::move(fields)) {}

  std::vector<size_t> widths() const override { return std::vector<size_t>(fields_.size() + 2, 0); }
  void decode(Bytes payload, Column* columns) const override;

 private:
  std::vector<std::string> fields_;
};

}  // namespace shardloader
