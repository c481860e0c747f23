// The inner loops of resizing: Pillow's filters in fixed point, with AVX2 where the CPU has it.
#pragma once

#include "images.h"

namespace shardloader {

bool cpu_has_simd();

// For outputs `first` to `first + count` of an axis resized from `from` to `to`, less any outside it.
void make_weights(int from, int to, int first, int count, const Style& style, Weights& weights);

// One output row of `size` bytes from the rows above and below it.
void blend_rows(Pixels source, const Weights& down, int output, size_t size, bool simd, uint8_t* out);

// Two rows at once. Both they and their outputs have kSlack after them.
void blend_columns(const uint8_t* const rows[2], const Weights& across, int channels, bool simd, uint8_t* const out[2]);

}  // namespace shardloader
