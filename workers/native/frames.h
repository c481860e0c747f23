// The containers: how a file's bytes divide into records.
#pragma once

#include <vector>

#include "bytes.h"

namespace shardloader {

// Text and tar files have scanners of their own. Spans have no frames: their index gives each key's and value's place.
enum class Framing {
  kTfRecord, kRecordIo, kSingaKv, kSingaBin, kWholeFile, kOnnxSequence, kTar, kLine, kSpans, kArrayItem
};

struct Record {
  Bytes key;
  Bytes payload;
};

// Where each record starts, then the file's size. Throws a Fault unless whole frames fill the file.
std::vector<int64_t> scan_frames(Framing framing, Bytes file);

// The record that fills `frame`, with its checksum verified. A payload stored in several parts is
// joined in `joined`, and lasts until that is next used.
Record unframe(Framing framing, Bytes frame, std::vector<uint8_t>& joined);

}  // namespace shardloader
