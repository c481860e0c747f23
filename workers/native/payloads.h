// Decoders of payloads that are not protobuf messages.
#pragma once

#include "decoder.h"

namespace shardloader {

// One column: the payload as it is.
class RawDecoder : public Decoder {
 public:
  std::vector<size_t> widths() const override { return {0}; }
  void decode(Bytes payload, Column* columns) const override;
};

// MXNet's image header. Columns: the body, the labels (float32), id and id2 (uint64).
class ImageHeaderDecoder : public Decoder {
 public:
  std::vector<size_t> widths() const override { return {0, 4, 8, 8}; }
  void decode(Bytes payload, Column* columns) const override;
};

}  // namespace shardloader
