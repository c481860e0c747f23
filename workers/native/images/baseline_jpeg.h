// Our own decoder, for the usual kinds of JPEG. Its pixels are libjpeg-turbo's, and with checkpoints it reads
// only the codes of the region that is wanted.
#pragma once

#include "checkpoints.h"
#include "idct.h"

namespace shardloader {

class BaselineDecoder {
 public:
  // As `JpegDecoder::decode`, but it gives no pixels if it has any doubt, and no reason.
  Pixels decode(const JpegFrame& frame, Rect region, int reduction, CheckpointRoom& room, bool simd);

 private:
  // One component's samples for the MCUs that are decoded.
  struct Plane {
    Idct idct;
    int side;           // of a block
    int down, across;   // blocks in an MCU
    int height, width;  // of the whole image's, less the padding
    size_t stride;
    std::vector<uint8_t> samples;

    const uint8_t* row(int y) const { return samples.data() + at(y) * stride; }
  };

  void lay_out(Rect region, int reduction);
  bool read_all(Checkpoints& checkpoints);
  bool read_region(const Checkpoints& checkpoints);
  bool transform(int row);
  Pixels converted(Rect region, int reduction);

  const JpegFrame* frame_;
  bool simd_;
  Rect mcus_;
  Scan scan_;
  Plane planes_[3];
  std::vector<int16_t> blocks_;  // of one row of MCUs
  std::vector<uint8_t> widened_[2], rgb_;
};

}  // namespace shardloader
