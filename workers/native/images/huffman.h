// Reads the coefficients of a JPEG's scan, from any MCU at which a cursor was saved.
#pragma once

#include "jpeg_frame.h"

namespace shardloader {

// All the state that there is at the start of an MCU.
struct ScanCursor {
  size_t bit = 0;
  int mcu = 0;
  int16_t dc[3] = {};
};

// A symbol is a code, and then the bits of a value. Its entry holds:
//   bits 0-7:   how many bits those are in all
//   bits 8-15:  how far it moves along the block, which is 64 for the block's end
//   bits 16-31: what to add to all its bits to get the value
class HuffmanTable {
 public:
  static constexpr int kDcBits = 9, kAcBits = 11;
  static constexpr uint32_t kLongCode = 128 << 8;  // which leaves the loop as the end of a block does

  bool build(const HuffmanCodes& codes, bool is_dc);

  // For the first kDcBits or kAcBits that are left.
  uint32_t operator[](uint64_t index) const { return entries_[index]; }

  // For a symbol whose entry is kLongCode. It is 0 if there is no such code.
  uint32_t long_entry(uint64_t bits) const;

 private:
  uint32_t entry(uint32_t code, int length, uint8_t symbol, bool is_positive) const;

  uint32_t entries_[1 << kAcBits];
  uint32_t ends_[17];  // past the last code of each length
  int firsts_[17];     // added to a code, it gives its symbol's number
  HuffmanCodes codes_;
  bool is_dc_, is_built_ = false;
};

// Any doubt about the data is a failure, so that libjpeg-turbo alone says what is damage.
class Scan {
 public:
  bool open(const JpegFrame& frame, bool simd);

  // Moves on by some MCUs. Unless `blocks` is null, it writes their coefficients there, over zeros.
  bool read(ScanCursor& cursor, int mcus, int16_t* blocks) const;

 private:
  bool unstuff(Bytes coded);

  template <bool Keeps>
  bool read_run(ScanCursor& cursor, int mcus, int16_t* blocks) const;

  const JpegFrame* frame_;
  bool simd_;
  HuffmanTable tables_[4];  // luma's DC and AC, and then chroma's
  std::vector<uint8_t> data_;
  size_t size_;
  std::vector<size_t> restarts_;  // where in the data each interval after the first begins
};

}  // namespace shardloader
