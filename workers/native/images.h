// Images of 8-bit channels: cropping, resizing, flipping and converting them in one pass.
#pragma once

#include <vector>

#include "bytes.h"

namespace shardloader {

// Bytes that may be read past the end of a `Pixels` that we own, so that vector loads needn't stop short.
constexpr size_t kSlack = 64;

struct Rect {
  int top = 0, left = 0, height = 0, width = 0;
};

// Rows of interleaved channels.
struct Pixels {
  const uint8_t* data = nullptr;
  size_t stride = 0;
  int channels = 0;
};

// How an image lies in memory that isn't ours.
struct RawImage {
  Bytes bytes;
  int height, width, channels;
  bool is_planar, is_bgr;
};

enum class Filter { kNearest, kBilinear, kBicubic };

// `crop` of the source is resized, and `window` of that is kept and flipped. The window may reach outside.
struct View {
  Rect crop;
  int height, width;
  Rect window;
  bool flip_y, flip_x;
};

struct Style {
  Filter filter;
  bool antialias;
  int channels;
  uint8_t fill[4];
  bool is_planar;
  Bytes table;  // empty, or for each channel the 256 values to write in place of its bytes
  size_t item_size() const { return table.size ? table.size / 256 / static_cast<size_t>(channels) : 1; }
};

// For each output along one axis, its first input and the 14-bit weights of `taps` from there.
struct Weights {
  int first_output = 0, outputs = 0, taps = 0;
  int first_input = 0, inputs = 0;
  bool is_copy = false;
  std::vector<int> starts;  // from first_input
  std::vector<int16_t> values;
};

// Keeps its buffers from one image to the next. Its arithmetic gives the same bytes on every CPU.
class Renderer {
 public:
  Renderer(const Style& style, bool may_use_simd);

  // Gives the part of the source that the view needs, which is empty if it is all padding.
  Rect plan(const View& view);

  // The planned part of an image, with the style's channels.
  Pixels part_of(const RawImage& image, Rect part);

  // `part` starts at the corner of what `plan` gave.
  void render(Pixels part, uint8_t* out);

 private:
  void write_row(const uint8_t* pixels, int y, uint8_t* out);

  Style style_;
  bool has_simd_;
  View view_{};
  Weights down_, across_;
  std::vector<uint8_t> converted_, tall_[2], wide_[2], row_;
};

}  // namespace shardloader
