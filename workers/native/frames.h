// The containers: how a file's bytes divide into records.
#pragma once

#include <vector>

#include "bytes.h"

namespace shardloader {

enum class Framing { kTfRecord, kRecordIo, kSingaKv, kSingaBin, kWholeFile, kOnnxSequence };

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
