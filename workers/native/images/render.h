// Crops, resizes, flips, edits and converts an image in one pass.
#pragma once

#include "edits.h"
#include "resample.h"

namespace shardloader {

// How an image lies in memory that isn't ours.
struct RawImage {
  Bytes bytes;
  int height, width, channels;
  bool is_planar, is_bgr;
};

// `crop` of the source is resized, and `window` of that is kept and flipped. The window may reach outside.
// The crop is in the source's full size, and the pixels that are read are `reduction` times as few each way.
struct View {
  Rect crop;
  int height, width;
  Rect window;
  bool flip_y, flip_x;
  int reduction;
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

// A view, the edits that follow it, and where the result goes.
struct Drawing {
  View view;
  const Style* style;
  const double* edits;
  size_t edit_count;
  uint8_t* out;
};

struct Plan {
  Weights down, across;
  Rect part;  // of the source, that the view needs. It is empty if the view is all padding.
};

void make_plan(const Drawing& drawing, Plan& plan);

// Keeps its buffers from one image to the next. Its arithmetic gives the same bytes on every CPU.
class Renderer {
 public:
  // With so many channels. `stride` is from one row to the next.
  Pixels part_of(const RawImage& image, size_t stride, Rect part, int channels);

  // `part` is the plan's.
  void render(const Drawing& drawing, const Plan& plan, Pixels part, bool simd);

 private:
  void resize(const View& view, const Style& style, const Plan& plan, Pixels part, uint8_t* out);

  bool simd_;
  Editor editor_;
  std::vector<uint8_t> converted_, tall_[2], wide_[2], row_, planes_;
};

}  // namespace shardloader
