// JPEG: what its markers say, and with libjpeg-turbo, decoding just a region.
#pragma once

#include <string>

#include "images.h"

namespace shardloader {

struct JpegOutline {
  int height = 0, width = 0;
  int components = 0;  // 0 if it is no JPEG of 8 bits that libjpeg-turbo 2 reads
  int scans = 0;
  bool is_whole = false;  // it has an end marker
};

// Needs no library. All zeros unless the bytes open as a JPEG's do.
JpegOutline outline_jpeg(Bytes file);

bool has_jpeg_decoder();

class JpegDecoder {
 public:
  // `region`, with 1, 3 or 4 (CMYK) channels as the file has, or grey as 3. The pixels are a full decode's.
  // They last until the next call. On damage there are none, and `problem` says what it is.
  Pixels decode(Bytes file, const JpegOutline& outline, Rect region, bool wants_colour);

  std::string problem;

 private:
  std::vector<uint8_t> pixels_;
};

}  // namespace shardloader
