#include "images.h"

#include <algorithm>

#include "resample.h"

namespace shardloader {
namespace {

size_t at(int index) { return static_cast<size_t>(index); }

// As Pillow has it.
uint8_t grey_of(const uint8_t* rgb) {
  return static_cast<uint8_t>((rgb[0] * 19595 + rgb[1] * 38470 + rgb[2] * 7471 + 0x8000) >> 16);
}

template <size_t Channels>
void reverse(const uint8_t* pixels, size_t count, uint8_t* out) {
  // A pixel of three bytes is moved as four, and the next overwrites the extra one.
  constexpr size_t kMoved = Channels == 3 ? 4 : Channels;
  for (size_t x = 0; x + 1 < count; ++x) std::memcpy(out + x * Channels, pixels + (count - 1 - x) * Channels, kMoved);
  if (count) std::memcpy(out + (count - 1) * Channels, pixels, Channels);
}

template <size_t Size>
void look_up(const uint8_t* bytes, size_t count, size_t step, const uint8_t* table, uint8_t* out, size_t out_step) {
  for (size_t i = 0; i < count; ++i) std::memcpy(out + i * out_step * Size, table + bytes[i * step] * Size, Size);
}

void reverse_outputs(Weights& weights) {
  std::reverse(weights.starts.begin(), weights.starts.end());
  const auto taps = static_cast<ptrdiff_t>(weights.taps);
  for (auto low = weights.values.begin(), high = weights.values.end() - taps; low < high; low += taps, high -= taps) {
    std::swap_ranges(low, low + taps, high);
  }
}

}  // namespace

Renderer::Renderer(const Style& style, bool may_use_simd) : style_(style), has_simd_(may_use_simd && cpu_has_simd()) {}

Rect Renderer::plan(const View& view) {
  view_ = view;
  make_weights(view.crop.height, view.height, view.window.top, view.window.height, style_, down_);
  make_weights(view.crop.width, view.width, view.window.left, view.window.width, style_, across_);
  if (!down_.outputs || !across_.outputs) {
    down_.outputs = across_.outputs = down_.first_output = across_.first_output = 0;
    return {};
  }
  if (view.flip_x) {
    across_.first_output = view.window.width - across_.first_output - across_.outputs;
    if (!across_.is_copy) reverse_outputs(across_);
  }
  return {view.crop.top + down_.first_input, view.crop.left + across_.first_input, down_.inputs, across_.inputs};
}

Pixels Renderer::part_of(const RawImage& image, Rect part) {
  const size_t width = at(image.width), has = at(image.channels), wants = at(style_.channels);
  const size_t pixel_step = image.is_planar ? 1 : has, channel_step = image.is_planar ? at(image.height) * width : 1;
  const uint8_t* corner = image.bytes.data + (at(part.top) * width + at(part.left)) * pixel_step;
  if (has == wants && (has == 1 || !(image.is_planar || image.is_bgr))) return {corner, width * has, style_.channels};

  converted_.resize(at(part.height) * at(part.width) * wants + kSlack);
  uint8_t* out = converted_.data();
  for (size_t y = 0; y < at(part.height); ++y) {
    for (size_t x = 0; x < at(part.width); ++x, out += wants) {
      const uint8_t* in = corner + (y * width + x) * pixel_step;
      uint8_t rgba[] = {*in, *in, *in, has % 2 ? uint8_t{255} : in[(has - 1) * channel_step]};
      if (has >= 3) {
        rgba[1] = in[channel_step];
        rgba[image.is_bgr ? 0 : 2] = in[2 * channel_step];
      }
      if (wants == 1) rgba[0] = grey_of(rgba);
      std::memcpy(out, rgba, sizeof rgba);
    }
  }
  return {converted_.data(), at(part.width) * wants, style_.channels};
}

void Renderer::render(Pixels part, uint8_t* out) {
  const size_t channels = at(style_.channels), width = at(view_.window.width), size = at(across_.inputs) * channels;
  const size_t left = at(across_.first_output) * channels, right = left + at(across_.outputs) * channels;
  const auto fill = [&](uint8_t* row, size_t start, size_t stop) {
    for (size_t i = start; i < stop; i += channels) std::copy_n(style_.fill, channels, row + i);
  };
  row_.resize(width * channels + kSlack);
  if (down_.outputs < view_.window.height) fill(row_.data(), 0, width * channels);
  for (int y = 0; y < view_.window.height; ++y) {
    if (y < down_.first_output || y >= down_.first_output + down_.outputs) write_row(row_.data(), y, out);
  }
  for (int i = 0; i < 2; ++i) {
    tall_[i].resize(size + at(across_.taps) * channels + kSlack);
    wide_[i].resize(width * channels + kSlack);
  }
  const uint8_t* const tall[] = {tall_[0].data(), tall_[1].data()};
  uint8_t* const wide[] = {wide_[0].data() + left, wide_[1].data() + left};
  for (int y = 0; y < down_.outputs; y += 2) {
    const int rows = std::min(2, down_.outputs - y);
    for (int i = 0; i < rows; ++i) {
      uint8_t* target = across_.is_copy && !view_.flip_x ? wide[i] : tall_[i].data();
      if (down_.is_copy) {
        std::memcpy(target, part.data + at(y + i) * part.stride, size);
      } else {
        blend_rows(part, down_, y + i, size, has_simd_, target);
      }
      if (across_.is_copy && view_.flip_x) {
        (channels == 1 ? reverse<1> : channels == 3 ? reverse<3> : reverse<4>)(target, at(across_.outputs), wide[i]);
      }
    }
    if (!across_.is_copy) blend_columns(tall, across_, style_.channels, has_simd_, wide);
    for (int i = 0; i < rows; ++i) {
      fill(wide_[i].data(), 0, left);
      fill(wide_[i].data(), right, width * channels);
      write_row(wide_[i].data(), down_.first_output + y + i, out);
    }
  }
}

void Renderer::write_row(const uint8_t* pixels, int y, uint8_t* out) {
  const size_t channels = at(style_.channels), width = at(view_.window.width), height = at(view_.window.height);
  const size_t row = view_.flip_y ? height - 1 - at(y) : at(y), item = style_.item_size();
  if (!style_.table.size && (!style_.is_planar || channels == 1)) {
    std::memcpy(out + row * width * channels, pixels, width * channels);
    return;
  }
  for (size_t channel = 0; channel < channels; ++channel) {
    uint8_t* first = out + item * (style_.is_planar ? (channel * height + row) * width : row * width * channels + channel);
    if (!style_.table.size) {
      for (size_t x = 0; x < width; ++x) first[x] = pixels[x * channels + channel];
      continue;
    }
    const auto copy = item == 1 ? look_up<1> : item == 2 ? look_up<2> : item == 4 ? look_up<4> : look_up<8>;
    copy(pixels + channel, width, channels, style_.table.data + channel * 256 * item, first,
         style_.is_planar ? 1 : channels);
  }
}

}  // namespace shardloader
