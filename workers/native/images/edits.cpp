#include "edits.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "colours.h"
#include "simd.h"

namespace shardloader {
namespace {

constexpr double kLargest = 1 << 28;

float real(int value) { return static_cast<float>(value); }
uint8_t to_byte(float value) { return static_cast<uint8_t>(std::clamp(static_cast<int>(value), 0, 255)); }

// It also turns a NaN away.
double bounded(double number, double least, double most) {
  require(least <= number && number <= most, "an edit's argument is out of range");
  return number;
}

int whole(double number, double most = kLargest) { return static_cast<int>(bounded(number, 0, most)); }

// SplitMix64.
uint64_t next_random(uint64_t& state) {
  uint64_t bits = state += 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

template <size_t Size>
void scatter(uint8_t* out, size_t step, size_t count, const uint8_t* values, size_t choices, uint64_t& state) {
  uint64_t bits = 0;
  for (size_t i = 0; i < count; ++i, bits >>= 16) {
    if (i % 4 == 0) bits = next_random(state);
    std::memcpy(out + i * step * Size, values + ((bits & 0xFFFF) * choices >> 16) * Size, Size);
  }
}

// From the middle outwards, less those too small to change a byte.
std::vector<float> gaussian(double sigma, int size) {
  std::vector<double> heights;
  for (int x = 0; x <= size / 2 && x <= 4.5 * sigma; ++x) heights.push_back(std::exp(-0.5 * (x / sigma) * (x / sigma)));
  const double total = 2 * std::accumulate(heights.begin(), heights.end(), 0.0) - 1;
  std::vector<float> weights;
  // Rounding hides the last bits of exp, which may differ by CPU.
  for (const double height : heights)
    weights.push_back(static_cast<float>(std::round(height / total * 0x1p20) / 0x1p20));
  return weights;
}

// About the first and the last, which aren't repeated.
int reflected(int index, int count) {
  if (0 <= index && index < count) return index;
  const int period = std::max(2 * count - 2, 1), place = std::abs(index) % period;
  return place < count ? place : period - place;
}

// `shifted(n)` gives the values that lie n steps away.
template <typename Shifted>
void convolve(const std::vector<float>& weights, size_t count, float* __restrict sums, Shifted shifted) {
  const auto* middle = shifted(0);
  for (size_t x = 0; x < count; ++x) sums[x] = weights[0] * static_cast<float>(middle[x]);
  for (int tap = 1; tap < static_cast<int>(weights.size()); ++tap) {
    const auto *before = shifted(-tap), *after = shifted(tap);
    const float weight = weights[at(tap)];
    for (size_t x = 0; x < count; ++x) sums[x] += weight * static_cast<float>(before[x] + after[x]);
  }
}

// A coordinate of the source, along one row of the result.
struct Line {
  double slope, start;
};

// Each pixel's place in the bordered copy, and its shares of the next column and the next row, in 1,024ths.
void find_sources(Line across, Line down, int height, int width, int* __restrict places, int* __restrict shares) {
  for (int x = 0; x < width; ++x) {
    const double left = across.slope * x + across.start, top = down.slope * x + down.start;
    const int column = static_cast<int>(left), row = static_cast<int>(top);
    const int right = static_cast<int>((left - column) * 1024), lower = static_cast<int>((top - row) * 1024);
    places[x] = std::min(std::max(row - 2, 0), height + 1) * (width + 3) + std::min(std::max(column - 2, 0), width + 1);
    shares[x] = (right & -(column >= 2)) | (lower & -(row >= 2)) << 10;
  }
}

void pick(const uint8_t* plane, int width, const int* places, uint8_t* __restrict out) {
  for (int x = 0; x < width; ++x) out[x] = plane[places[x]];
}

// The four neighbours are collected first, so that the arithmetic can be done side by side.
void interpolate(const uint8_t* plane, int width, const int* places, const int* shares, int* __restrict fours,
                 uint8_t* __restrict out) {
  const uint8_t* below = plane + width + 3;
  for (int x = 0; x < width; ++x)
    fours[x] = load<uint16_t>(plane + places[x]) | load<int16_t>(below + places[x]) * 65536;
  for (int x = 0; x < width; ++x) {
    const auto between = [](int from, int to, int share) { return from * 1024 + (to - from) * share; };
    const int four = fours[x], right = shares[x] & 1023;
    const int upper = between(four & 255, four >> 8 & 255, right),
              lower = between(four >> 16 & 255, four >> 24 & 255, right);
    out[x] = static_cast<uint8_t>((between(upper, lower, shares[x] >> 10) + (1 << 19)) >> 20);
  }
}

void erase_bytes(Planes image, const double* arguments) {
  const Rect box{whole(arguments[0]), whole(arguments[1]), whole(arguments[2]), whole(arguments[3])};
  const double key = bounded(arguments[4], -1, 0x1p53);
  const size_t choices = key < 0 ? 1 : 256, size = choices * at(image.channels);
  uint8_t values[4 * 256];
  for (size_t i = 0; i < size; ++i) values[i] = static_cast<uint8_t>(key < 0 ? at(whole(arguments[5 + i], 255)) : i);
  erase({image.data, image.height, image.width, image.channels, 1, true}, box, {values, size},
        static_cast<uint64_t>(key + 1));
}

}  // namespace

void erase(const Canvas& canvas, Rect box, Bytes values, uint64_t key) {
  require(box.bottom() <= canvas.height && box.right() <= canvas.width, "an erasure leaves its image");
  const size_t item = canvas.item_size, channels = at(canvas.channels), choices = values.size / item / channels;
  const auto write = item == 1 ? scatter<1> : item == 2 ? scatter<2> : item == 4 ? scatter<4> : scatter<8>;
  for (size_t channel = 0; channel < channels; ++channel) {
    for (int y = box.top; y < box.bottom(); ++y) {
      const size_t pixel = at(y) * at(canvas.width) + at(box.left);
      const size_t first =
          canvas.is_planar ? channel * at(canvas.height) * at(canvas.width) + pixel : pixel * channels + channel;
      write(canvas.data + first * item, canvas.is_planar ? 1 : channels, at(box.width),
            values.data + channel * choices * item, choices, key);
    }
  }
}

void Editor::apply(const double* edit, Planes image, bool simd) {
  const auto kind = static_cast<Edit>(whole(edit[0], static_cast<int>(Edit::kErase)));
  const auto amount = [&] { return static_cast<float>(bounded(edit[1], -1, 1 << 20)); };
  simd_ = simd;
  switch (kind) {
    case Edit::kNone:
      return;
    case Edit::kSharpness:
      return sharpen(image, amount());
    case Edit::kBlur:
      return blur(image, bounded(edit[1], 1e-30, kLargest), whole(edit[2]), whole(edit[3]));
    case Edit::kWarp:
      return warp(image, edit + 1);
    case Edit::kErase:
      return erase_bytes(image, edit + 1);
    default:
      return edit_colours(kind, amount(), image, simd);
  }
}

Planes Editor::copy_of(Planes image) {
  const size_t size = at(image.channels) * image.size();
  std::memcpy(room_for(copy_, size), image.data, size);
  return {copy_.data(), image.height, image.width, image.channels};
}

// Away from a smoothed image, in which each pixel counts five times and its neighbours once. Edges are kept.
void Editor::sharpen(Planes image, float factor) {
  const Planes before = copy_of(image);
  run_with(simd_, [=] {
    const size_t width = at(image.width);
    for (int channel = 0; channel < image.colours(); ++channel) {
      for (size_t y = 1; y + 1 < at(image.height); ++y) {
        const uint8_t *row = before[channel] + y * width, *above = row - width, *below = row + width;
        uint8_t* __restrict out = image[channel] + y * width;
        const auto column = [&](size_t x) { return above[x] + row[x] + below[x]; };
        for (size_t x = 1; x + 1 < width; ++x) {
          const auto sum = static_cast<uint16_t>(column(x - 1) + column(x) + column(x + 1) + 4 * row[x] + 6);
          out[x] = to_byte(real(row[x]) + real(sum / 13 - row[x]) * (1 - factor));
        }
      }
    }
  });
}

void Editor::blur(Planes image, double sigma, int across, int down) {
  const Planes before = copy_of(image);
  const std::vector<float> wide = gaussian(sigma, across), tall = gaussian(sigma, down);
  const int width = image.width, reach = static_cast<int>(wide.size()) - 1;
  float *const middle = room_for(sums_[0], at(width + 2 * reach)) + reach, *const sums = room_for(sums_[1], at(width));
  run_with(simd_, [&, width] {
    for (int channel = 0; channel < image.channels; ++channel) {
      for (int y = 0; y < image.height; ++y) {
        convolve(tall, at(width), middle,
                 [&](int by) { return before[channel] + at(reflected(y + by, image.height)) * at(width); });
        for (int x = 1; x <= reach; ++x) {
          middle[-x] = middle[reflected(-x, width)];
          middle[width - 1 + x] = middle[reflected(width - 1 + x, width)];
        }
        convolve(wide, at(width), sums, [=](int by) { return middle + by; });
        uint8_t* __restrict out = image[channel] + at(y) * at(width);
        for (int x = 0; x < width; ++x) out[x] = to_byte(sums[x] + 0.5f);
      }
    }
  });
}

// It samples a copy that has a border of the fill, so that no pixel needs a test.
void Editor::warp(Planes image, const double* arguments) {
  double matrix[6];
  for (int i = 0; i < 6; ++i) matrix[i] = bounded(arguments[i], -kLargest, kLargest);
  for (const int i : {0, 1, 3, 4}) bounded(matrix[i], -2, 2);
  const bool is_bilinear = arguments[6] != 0;
  const int height = image.height, width = image.width;
  const size_t stride = at(width + 3), size = at(height + 3) * stride;
  require(size <= INT32_MAX, "an image is too large to warp");
  uint8_t* const bordered = room_for(copy_, at(image.channels) * size);
  for (int channel = 0; channel < image.channels; ++channel) {
    uint8_t* plane = bordered + at(channel) * size;
    std::memset(plane, whole(arguments[7 + channel], 255), size);
    for (size_t y = 0; y < at(height); ++y)
      std::memcpy(plane + (y + 1) * stride + 1, image[channel] + y * at(width), at(width));
  }
  int *places = room_for(places_[0], at(width)), *shares = room_for(places_[1], at(width)),
      *fours = room_for(places_[2], at(width));
  run_with(simd_, [=] {
    const double offset = is_bilinear ? 3 + 0.5 / 1024 : 3.5;  // past the border, so that casts round down
    for (int y = 0; y < height; ++y) {
      const Line across{matrix[0], matrix[1] * y + matrix[2] + offset},
          down{matrix[3], matrix[4] * y + matrix[5] + offset};
      find_sources(across, down, height, width, places, shares);
      for (int channel = 0; channel < image.channels; ++channel) {
        const uint8_t* plane = bordered + at(channel) * size;
        uint8_t* out = image[channel] + at(y) * at(width);
        is_bilinear ? interpolate(plane, width, places, shares, fours, out) : pick(plane, width, places, out);
      }
    }
  });
}

}  // namespace shardloader
