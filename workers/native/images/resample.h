// The inner loops of resizing: Pillow's filters in fixed point, with AVX2 where the CPU has it.
#pragma once

#include "pixels.h"

namespace shardloader {

enum class Filter { kNearest, kBilinear, kBicubic };

// One axis of a view. `size` pixels from `start` are resized to `resized`, of which `count` from `first` are
// kept. The pixels that are read have been made `reduction` times as few.
struct Axis {
  int start, size, resized, first, count, reduction;
};

// For each output along one axis, its first input and the 14-bit weights of `taps` from there.
struct Weights {
  int first_output = 0, outputs = 0, taps = 0;
  int first_input = 0, inputs = 0;
  bool is_copy = false;
  std::vector<int> starts;  // from first_input
  std::vector<int16_t> values;
};

// For the outputs that are kept, less any outside the resized axis.
void make_weights(const Axis& axis, Filter filter, bool antialias, Weights& weights);

// One output row of `size` bytes from the rows above and below it.
void blend_rows(Pixels source, const Weights& down, int output, size_t size, bool simd, uint8_t* out);

// Two rows at once. Both they and their outputs have kSlack after them.
void blend_columns(const uint8_t* const rows[2], const Weights& across, int channels, bool simd, uint8_t* const out[2]);

}  // namespace shardloader
