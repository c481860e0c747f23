// Builds one column in Arrow's layout: values, and 64-bit offsets that divide them into rows.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "copy.h"

namespace shardloader {

// Fills memory that the caller lends, and moves to the heap if that proves too small.
class Buffer {
 public:
  void borrow(uint8_t* data, size_t capacity) {
    data_ = data;
    capacity_ = capacity;
  }

  // Room for `size` more bytes. They count once they are committed.
  uint8_t* reserve(size_t size) {
    if (size > capacity_ - size_) grow(size_ + size);
    return data_ + size_;
  }
  void commit(size_t size) { size_ += size; }

  void append(Bytes bytes) {
    if (bytes.size == 0) return;
    copy_streaming(reserve(bytes.size), bytes);
    commit(bytes.size);
  }

  void truncate(size_t size) { size_ = size; }
  size_t size() const { return size_; }
  const uint8_t* data() const { return data_; }

  // Heap memory, for the caller to free; null while the contents are in the lent memory.
  uint8_t* release_heap() { return heap_.release(); }

 private:
  struct Free {
    void operator()(uint8_t* memory) const { std::free(memory); }
  };

  void grow(size_t needed) {
    const size_t capacity = std::max({needed, 2 * capacity_, size_t{256}});
    auto* grown = static_cast<uint8_t*>(std::realloc(heap_.get(), capacity));
    if (!grown) throw std::bad_alloc();
    if (!heap_.release() && size_) std::memcpy(grown, data_, size_);
    heap_.reset(grown);
    data_ = grown;
    capacity_ = capacity;
  }

  uint8_t* data_ = nullptr;
  size_t size_ = 0, capacity_ = 0;
  std::unique_ptr<uint8_t, Free> heap_;
};

// A row is a list of items. An item is a number of `width` bytes or, with width 0, a byte string.
struct Column {
  explicit Column(size_t item_width) : width(item_width) {}

  template <typename T>
  void add_number(T number) {
    std::memcpy(values.reserve(sizeof number), &number, sizeof number);
    values.commit(sizeof number);
  }

  void add_string(Bytes string) {
    values.append(string);
    string_offsets.push_back(static_cast<int64_t>(values.size()));
  }

  bool row_is_empty() const { return width ? values.size() == row_start_ : items() == offsets.back(); }

  void clear_row() {
    values.truncate(row_start_);
    if (!width) string_offsets.resize(static_cast<size_t>(offsets.back()) + 1);
  }

  void end_row() {
    offsets.push_back(items());
    row_start_ = values.size();
  }

  size_t width;
  Buffer values;
  std::vector<int64_t> offsets{0};         // in items
  std::vector<int64_t> string_offsets{0};  // in bytes

 private:
  int64_t items() const {
    // Widths are powers of two, and a division here would cost more than parsing a small field.
    return static_cast<int64_t>(width ? values.size() >> __builtin_ctzll(width) : string_offsets.size() - 1);
  }

  size_t row_start_ = 0;
};

}  // namespace shardloader
