// What the headers say of a JPEG that our own decoder reads: one Huffman-coded scan, in grey or YCbCr.
#pragma once

#include "pixels.h"

namespace shardloader {

constexpr int kBlockSize = 64;

// Where each coefficient lies in its block, in the order that they are coded.
constexpr uint8_t kZigzag[kBlockSize] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,
                                         12, 19, 26, 33, 40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28,
                                         35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23, 30, 37, 44, 51,
                                         58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

struct HuffmanCodes {
  uint8_t counts[17];  // of the codes of each length
  uint8_t symbols[256];
};

struct JpegComponent {
  uint16_t steps[kBlockSize];  // of its quantisation
  HuffmanCodes dc, ac;
};

// An MCU has `down` by `across` blocks of luma, and then one for each chroma component.
struct JpegFrame {
  int height, width, components;
  int down, across;
  int restart_interval;  // in MCUs, or 0
  JpegComponent parts[3];
  Bytes scan;  // from its first coded byte to the end of the file

  int mcu_rows() const { return divided(height, 8 * down); }
  int mcu_columns() const { return divided(width, 8 * across); }
  int luma_blocks() const { return down * across; }
  int mcu_blocks() const { return luma_blocks() + components - 1; }
};

}  // namespace shardloader
