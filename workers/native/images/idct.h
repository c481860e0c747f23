// The inverse DCT, with the integers and the rounding of libjpeg's accurate one, at its four sizes.
#pragma once

#include "jpeg_frame.h"

namespace shardloader {

class Idct {
 public:
  // A block gives `side` by `side` samples, where that is 8, 4, 2 or 1.
  void open(const JpegComponent& part, int side, bool simd);

  // An even number of blocks, which it leaves as zeros. They lie `step` coefficients apart, and their
  // samples go `out_step` bytes apart. It gives false for numbers so large that no encoder would write them,
  // since libjpeg-turbo's versions for different CPUs overflow on those in different ways.
  bool run(int16_t* blocks, size_t step, int count, uint8_t* out, size_t out_step, size_t stride) const;

 private:
  alignas(32) int16_t steps_[kBlockSize], limits_[kBlockSize];
  int side_;
  bool simd_;
};

}  // namespace shardloader
