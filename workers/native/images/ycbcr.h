// From a JPEG's planes to RGB, with libjpeg's rounding.
#pragma once

#include "pixels.h"

namespace shardloader {

// How a row of chroma is made twice as wide.
enum class Upsampling { kRepeat, kAcross, kBothWays };

// `nearer` and `farther` are the two closest rows, and the first and last samples are their own neighbours.
void upsample(Upsampling how, const uint8_t* nearer, const uint8_t* farther, size_t count, bool simd, uint8_t* out);

// The rows have kSlack after them.
void to_rgb(const uint8_t* luma, const uint8_t* blue, const uint8_t* red, size_t count, bool simd, uint8_t* out);

}  // namespace shardloader
