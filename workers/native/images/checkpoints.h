// Cursors of a JPEG's scan, saved at even steps along each row of MCUs, so that a crop can start near itself.
#pragma once

#include <algorithm>

#include "huffman.h"

namespace shardloader {

// A file's room for them. `size` is 0 until a decode has been through the whole scan, and found it sound.
struct CheckpointRoom {
  uint8_t* data = nullptr;
  size_t capacity = 0, size = 0;
};

// Each is 64 bits: 28 for its place in the scan, and 12 for each DC value. Caches hold them, so a change here
// needs a new _VERSION in workers/codecs/images/checkpoints.py.
class Checkpoints {
 public:
  Checkpoints(const JpegFrame& frame, CheckpointRoom& room) : room_(room), columns_(frame.mcu_columns()) {
    const size_t most = std::min(room.capacity / 8 / at(frame.mcu_rows()), at(columns_));
    spacing_ = most ? divided(columns_, static_cast<int>(most)) : columns_;
    per_row_ = divided(columns_, spacing_);
    size_ = most ? 8 * at(per_row_) * at(frame.mcu_rows()) : 0;
  }

  bool are_known() const { return size_ && room_.size == size_; }
  int spacing() const { return spacing_; }

  // The last one at or before an MCU.
  ScanCursor before(int row, int column) const {
    const auto saved = load<uint64_t>(place(row, column));
    ScanCursor cursor{saved >> 36, row * columns_ + column / spacing_ * spacing_};
    for (int i = 0; i < 3; ++i)
      cursor.dc[i] = static_cast<int16_t>(static_cast<int>(saved >> 12 * i & 0xFFF) - kMostDc);
    return cursor;
  }

  void save(const ScanCursor& cursor) {
    uint64_t saved = cursor.bit << 36;
    if (cursor.bit >> 28) size_ = 0;
    for (int i = 0; i < 3; ++i) {
      if (cursor.dc[i] < -kMostDc || cursor.dc[i] >= kMostDc) size_ = 0;
      saved |= static_cast<uint64_t>(cursor.dc[i] + kMostDc) << 12 * i;
    }
    if (size_) std::memcpy(place(cursor.mcu / columns_, cursor.mcu % columns_), &saved, 8);
  }

  void finish() { room_.size = size_; }

 private:
  static constexpr int kMostDc = 2048;

  uint8_t* place(int row, int column) const { return room_.data + 8 * at(row * per_row_ + column / spacing_); }

  CheckpointRoom& room_;
  int columns_, spacing_, per_row_;
  size_t size_;  // 0 if they don't fit
};

}  // namespace shardloader
