// JPEG: what its markers say, and decoding just a region.
#pragma once

#include <string>

#include "baseline_jpeg.h"

namespace shardloader {

struct JpegOutline {
  int height = 0, width = 0;
  int components = 0;  // 0 if it is no JPEG of 8 bits that libjpeg-turbo 2 reads
  int scans = 0;
  bool is_whole = false;  // it has an end marker
};

// Needs no library. All zeros unless the bytes open as a JPEG's do.
JpegOutline outline_jpeg(Bytes file);

// Tests compare the three. kLibjpeg is kBest, but without our own decoder.
enum class Kernels { kBest, kPortable, kLibjpeg };

class JpegDecoder {
 public:
  // `region` of the image at 1, 1/2, 1/4 or 1/8 of its size, with 1, 3 or 4 (CMYK) channels as the file has.
  // The pixels are a full decode's, and last until the next call. On damage there are none, and `problem` says
  // what it is.
  Pixels decode(Bytes file, const JpegOutline& outline, Rect region, int reduction, CheckpointRoom& room,
                Kernels kernels);

  std::string problem;

 private:
  BaselineDecoder baseline_;
  std::vector<uint8_t> pixels_;
};

}  // namespace shardloader
