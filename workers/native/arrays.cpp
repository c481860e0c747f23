#include "arrays.h"

#include <algorithm>

namespace shardloader {
namespace {

class Padder {
 public:
  Padder(Bytes values, const std::vector<size_t>& shape, Bytes fill, bool on_left)
      : rest_(values), shape_(shape), fill_(fill), on_left_(on_left), block_sizes_(shape.size() + 1, fill.size) {
    for (size_t axis = shape.size(); axis--;) {
      require(!__builtin_mul_overflow(block_sizes_[axis + 1], shape[axis], &block_sizes_[axis]), "huge shape");
    }
    uniform_fill_ = std::all_of(fill.data, fill.end(), [&](uint8_t byte) { return byte == fill.data[0]; });
  }

  size_t slot_size() const { return block_sizes_[0]; }
  bool used_all() const { return rest_.size == 0; }

  void add_row(const int64_t* row_shape, uint8_t* slot) {
    // Trailing axes at their full size are contiguous in both layouts, so they go in one copy.
    size_t last_short_axis = 0;
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      const auto size = static_cast<size_t>(row_shape[axis]);
      require(size <= shape_[axis], "a row is larger than the padded shape");
      if (size < shape_[axis]) last_short_axis = axis;
    }
    if (slot_size()) copy_block(row_shape, 0, last_short_axis, slot);
  }

 private:
  void copy_block(const int64_t* row_shape, size_t axis, size_t last_axis, uint8_t* out) {
    const size_t step = block_sizes_[axis + 1], used = static_cast<size_t>(row_shape[axis]) * step;
    const size_t spare = block_sizes_[axis] - used;
    fill(on_left_ ? out : out + used, spare);
    if (on_left_) out += spare;
    if (axis < last_axis) {
      for (size_t at = 0; at < used; at += step) copy_block(row_shape, axis + 1, last_axis, out + at);
    } else if (used) {
      require(used <= rest_.size, "the row shapes need more values than there are");
      prefetch_as_much_again(used);
      std::memcpy(out, rest_.data, used);
      rest_ = rest_.from(used);
    }
  }

  // The values were written by another process, and the fills between copies hide that they are read in order.
  [[gnu::always_inline]] void prefetch_as_much_again(size_t size) const {
    constexpr size_t kAhead = 4096, kCacheLine = 64;
    const size_t stop = std::min(kAhead + std::min(size, kAhead), rest_.size);
    for (size_t at = kAhead; at < stop; at += kCacheLine) __builtin_prefetch(rest_.data + at);
  }

  void fill(uint8_t* out, size_t size) const {
    if (size == 0) return;
    if (uniform_fill_) {
      std::memset(out, fill_.data[0], size);
      return;
    }
    std::memcpy(out, fill_.data, fill_.size);
    for (size_t done = fill_.size; done < size; done *= 2) std::memcpy(out + done, out, std::min(done, size - done));
  }

  Bytes rest_;
  const std::vector<size_t>& shape_;
  Bytes fill_;
  bool on_left_;
  bool uniform_fill_;
  std::vector<size_t> block_sizes_;  // bytes spanned by the axes from each one onwards
};

}  // namespace

void pad(Bytes values, const int64_t* row_shapes, size_t rows, const std::vector<size_t>& shape, Bytes fill,
         bool on_left, Output out) {
  require(!shape.empty() && fill.size, "padding needs an axis and a fill value");
  Padder padder(values, shape, fill, on_left);
  size_t total = 0;
  require(!__builtin_mul_overflow(rows, padder.slot_size(), &total) && total == out.size, "wrong output size");
  for (size_t row = 0; row < rows; ++row) {
    padder.add_row(row_shapes + row * shape.size(), out.data + row * padder.slot_size());
  }
  require(padder.used_all(), "the row shapes leave values over");
}

void gather(const std::vector<Bytes>& sources, const int64_t* source_numbers, const int64_t* starts,
            const int64_t* sizes, size_t count, Output out) {
  size_t used = 0;
  for (size_t i = 0; i < count; ++i) {
    // Shuffled ranges are each a cache miss or two.
    if (const size_t next = i + 16; next < count && static_cast<size_t>(source_numbers[next]) < sources.size()) {
      const Bytes source = sources[static_cast<size_t>(source_numbers[next])];
      const auto first = static_cast<size_t>(starts[next]),
                 size = std::min<size_t>(static_cast<size_t>(sizes[next]), 128);
      for (const size_t at : {first, first + size / 2, first + size})
        __builtin_prefetch(source.data + std::min(at, source.size));
    }
    const auto number = static_cast<size_t>(source_numbers[i]);
    const auto start = static_cast<size_t>(starts[i]), size = static_cast<size_t>(sizes[i]);
    require(number < sources.size(), "no such source");
    require(start <= sources[number].size && size <= sources[number].size - start, "a range leaves its source");
    require(size <= out.size - used, "wrong output size");
    if (size) std::memcpy(out.data + used, sources[number].data + start, size);
    used += size;
  }
  require(used == out.size, "wrong output size");
}

}  // namespace shardloader
