// Changes to an image's pixels that keep its size. Each follows torchvision's function for uint8 tensors.
#pragma once

#include "pixels.h"

namespace shardloader {

// The comments give each one's arguments.
enum class Edit {
  kNone,
  kBrightness,  // factor
  kContrast,    // factor
  kSaturation,  // factor
  kHue,         // share of a turn
  kGrey,
  kSolarize,   // threshold
  kPosterize,  // bits
  kAutoContrast,
  kEqualize,
  kSharpness,  // factor
  kBlur,       // sigma, and the kernel's width and height
  kWarp,       // the 2 by 3 matrix from a result's (x, y) to its source's, whether it is bilinear, and 4 fills
  kErase,      // top, left, height, width, a key for noise or else -1, and 4 fills
};

constexpr size_t kEditSize = 12;  // numbers: the kind, and then the arguments

// One channel after another. A fourth is alpha, which only blurs, warps and erasures change.
struct Planes {
  uint8_t* data;
  int height, width, channels;

  size_t size() const { return at(height) * at(width); }
  uint8_t* operator[](int channel) const { return data + at(channel) * size(); }
  int colours() const { return channels == 1 ? 1 : 3; }
};

// An image of any type and layout. The steps are in items.
struct Canvas {
  uint8_t* data;
  int height, width, channels;
  size_t item_size;
  bool is_planar;
};

// Gives each item of `box` one of its channel's `values`, chosen at random by the key.
void erase(const Canvas& canvas, Rect box, Bytes values, uint64_t key);

// Keeps its buffers from one image to the next.
class Editor {
 public:
  void apply(const double* edit, Planes image, bool simd);

 private:
  void sharpen(Planes image, float factor);
  void blur(Planes image, double sigma, int across, int down);
  void warp(Planes image, const double* arguments);
  Planes copy_of(Planes image);

  bool simd_;
  std::vector<uint8_t> copy_;
  std::vector<float> sums_[2];
  std::vector<int> places_[3];
};

}  // namespace shardloader
