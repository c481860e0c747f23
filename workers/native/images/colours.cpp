#include "colours.h"

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace shardloader {
namespace {

// As a cast to uint8 in torch, it rounds down.
int clamped(float value) { return std::clamp(static_cast<int>(value), 0, 255); }
float real(int value) { return static_cast<float>(value); }
int grey_of(int r, int g, int b) { return static_cast<int>(real(r) * 0.2989f + real(g) * 0.587f + real(b) * 0.114f); }

template <typename Change>
void each_byte(uint8_t* __restrict bytes, size_t count, Change change) {
  for (size_t i = 0; i < count; ++i) bytes[i] = static_cast<uint8_t>(change(bytes[i]));
}

template <typename Change>
void each_pixel(uint8_t* __restrict red, uint8_t* __restrict green, uint8_t* __restrict blue, size_t count,
                Change change) {
  for (size_t i = 0; i < count; ++i) {
    int r = red[i], g = green[i], b = blue[i];
    change(r, g, b);
    red[i] = static_cast<uint8_t>(r), green[i] = static_cast<uint8_t>(g), blue[i] = static_cast<uint8_t>(b);
  }
}

float mean_grey(Planes image) {
  constexpr size_t kRun = 1 << 16;  // whose sum fits in 32 bits
  const int step = image.channels > 1;
  const uint8_t *red = image[0], *green = image[step], *blue = image[2 * step];
  uint64_t total = 0;
  for (size_t start = 0; start < image.size(); start += kRun) {
    const size_t stop = std::min(start + kRun, image.size());
    int sum = 0;
    for (size_t i = start; i < stop; ++i) sum += step ? grey_of(red[i], green[i], blue[i]) : red[i];
    total += at(sum);
  }
  return static_cast<float>(static_cast<double>(total) / static_cast<double>(image.size()));
}

// A hue has six sectors of kSector each. Turning it keeps the largest and the smallest channel.
void turn_hue(int& r, int& g, int& b, int turn) {
  constexpr int kSector = 1 << 16, kWhole = 6 * kSector;
  const int most = std::max(r, std::max(g, b)), range = most - std::min(r, std::min(g, b));
  const int rise = most == r ? g - b + 6 * range : most == g ? b - r + 2 * range : r - g + 4 * range;
  const auto wrapped = [](int hue) { return hue >= kWhole ? hue - kWhole : hue; };
  const int hue = wrapped(wrapped(static_cast<int>(real(rise * kSector) / real(std::max(range, 1)))) + turn);
  const auto channel = [&](int sectors) {
    const int from = wrapped(hue + sectors * kSector);
    const int value = most * kSector - range * std::clamp(std::min(from, 4 * kSector - from), 0, int{kSector});
    return (value + (value >> 8)) >> 16;  // torchvision scales back by 256 less a little, and rounds down
  };
  r = channel(5), g = channel(3), b = channel(1);
}

void stretch(uint8_t* bytes, size_t count) {
  uint8_t least = 255, most = 0;
  for (size_t i = 0; i < count; ++i) least = std::min(least, bytes[i]), most = std::max(most, bytes[i]);
  const float unit = real(most - least) * static_cast<float>(1.0 / 255);
  if (least < most) each_byte(bytes, count, [=](int value) { return clamped(real(value - least) / unit); });
}

void equalize(uint8_t* bytes, size_t count) {
  size_t counts[2][256] = {};  // two, so that a run of one value doesn't wait on each increment
  for (size_t i = 0; i < count; ++i) ++counts[i % 2][bytes[i]];
  const auto count_of = [&](int value) { return counts[0][value] + counts[1][value]; };
  int most = 255;
  while (!count_of(most)) --most;
  const size_t step = (count - count_of(most)) / 255;
  if (!step) return;
  uint8_t table[256];
  size_t below = step / 2;
  for (int value = 0; value < 256; below += count_of(value++))
    table[value] = static_cast<uint8_t>(std::min<size_t>(below / step, 255));
  each_byte(bytes, count, [&](int value) { return table[value]; });
}

void edit(Edit kind, float amount, Planes image) {
  const auto bytes = [&](auto change) { each_byte(image.data, at(image.colours()) * image.size(), change); };
  const auto pixels = [&](auto change) {
    if (image.channels > 1) each_pixel(image[0], image[1], image[2], image.size(), change);
  };
  const float rest = 1 - amount;
  switch (kind) {
    case Edit::kBrightness:
      return bytes([=](int value) { return clamped(real(value) * amount); });
    case Edit::kContrast:
      return bytes([=, grey = mean_grey(image) * rest](int value) { return clamped(real(value) * amount + grey); });
    case Edit::kSaturation:
      return pixels([=](int& r, int& g, int& b) {
        const float grey = real(grey_of(r, g, b)) * rest;
        r = clamped(real(r) * amount + grey), g = clamped(real(g) * amount + grey),
        b = clamped(real(b) * amount + grey);
      });
    case Edit::kHue:
      return pixels([turn = static_cast<int>((amount - std::floor(amount)) * 6 * 65536)](int& r, int& g, int& b) {
        turn_hue(r, g, b, turn);
      });
    case Edit::kGrey:
      return pixels([](int& r, int& g, int& b) { r = g = b = grey_of(r, g, b); });
    case Edit::kSolarize:
      return bytes(
          [least = static_cast<int>(std::ceil(amount))](int value) { return value < least ? value : 255 - value; });
    case Edit::kPosterize:
      return bytes([kept = 0xFF00 >> std::clamp(static_cast<int>(amount), 0, 8)](int value) { return value & kept; });
    default:
      for (int i = 0; i < image.colours(); ++i)
        (kind == Edit::kEqualize ? equalize(image[i], image.size()) : stretch(image[i], image.size()));
  }
}

}  // namespace

void edit_colours(Edit kind, float amount, Planes image, bool simd) {
  run_with(simd, [=] { edit(kind, amount, image); });
}

}  // namespace shardloader
