#include "render.h"

#include <algorithm>

#include "simd.h"

namespace shardloader {
namespace {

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

// A row's channels lie `channel_step` items apart, and its pixels `pixel_step`.
template <typename Byte>
struct Row {
  Byte* data;
  size_t pixel_step, channel_step;
};

template <size_t Size>
void look_up(const uint8_t* bytes, size_t count, size_t step, const uint8_t* table, uint8_t* __restrict out,
             size_t out_step) {
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) std::memcpy(out + i * out_step * Size, table + bytes[i * step] * Size, Size);
}

// With the channels known, compilers turn these loops into shuffles.
template <size_t Channels>
void rearrange(const uint8_t* __restrict in, size_t count, bool to_planes, size_t plane_size, uint8_t* __restrict out) {
  if (to_planes) {
    for (size_t x = 0; x < count; ++x) {
      for (size_t c = 0; c < Channels; ++c) out[c * plane_size + x] = in[x * Channels + c];
    }
    return;
  }
  for (size_t x = 0; x < count; ++x) {
    for (size_t c = 0; c < Channels; ++c) out[x * Channels + c] = in[c * plane_size + x];
  }
}

void write_row(Row<const uint8_t> in, const Style& style, size_t height, size_t width, size_t y, bool simd,
               uint8_t* image) {
  const size_t channels = at(style.channels), item = style.item_size(), step = style.is_planar ? 1 : channels;
  const Row<uint8_t> out{image + item * y * width * step, step, style.is_planar ? height * width : 1};
  if (style.table.size) {
    const auto copy = item == 1 ? look_up<1> : item == 2 ? look_up<2> : item == 4 ? look_up<4> : look_up<8>;
    for (size_t c = 0; c < channels; ++c) {
      copy(in.data + c * in.channel_step, width, in.pixel_step, style.table.data + c * 256 * item,
           out.data + c * out.channel_step * item, step);
    }
  } else if (in.pixel_step == step) {
    for (size_t c = 0; c < channels / step; ++c)
      std::memcpy(out.data + c * out.channel_step, in.data + c * in.channel_step, width * step);
  } else {
    run_with(simd, [=] {
      if (channels == 3) return rearrange<3>(in.data, width, step == 1, height * width, out.data);
      rearrange<4>(in.data, width, step == 1, height * width, out.data);
    });
  }
}

void reverse_outputs(Weights& weights) {
  std::reverse(weights.starts.begin(), weights.starts.end());
  const auto taps = static_cast<ptrdiff_t>(weights.taps);
  for (auto low = weights.values.begin(), high = weights.values.end() - taps; low < high; low += taps, high -= taps) {
    std::swap_ranges(low, low + taps, high);
  }
}

}  // namespace

void make_plan(const Drawing& drawing, Plan& plan) {
  const auto& [crop, height, width, window, flip_y, flip_x, reduction] = drawing.view;
  const Style& style = *drawing.style;
  Weights &down = plan.down, &across = plan.across;
  make_weights({crop.top, crop.height, height, window.top, window.height, reduction}, style.filter, style.antialias,
               down);
  make_weights({crop.left, crop.width, width, window.left, window.width, reduction}, style.filter, style.antialias,
               across);
  if (!down.outputs || !across.outputs) {
    down.outputs = across.outputs = down.first_output = across.first_output = 0;
    plan.part = {};
    return;
  }
  if (flip_x) {
    across.first_output = window.width - across.first_output - across.outputs;
    if (!across.is_copy) reverse_outputs(across);
  }
  plan.part = {down.first_input, across.first_input, down.inputs, across.inputs};
}

Pixels Renderer::part_of(const RawImage& image, size_t stride, Rect part, int channels) {
  const size_t has = at(image.channels), wants = at(channels);
  const size_t pixel_step = image.is_planar ? 1 : has, channel_step = image.is_planar ? at(image.height) * stride : 1;
  const uint8_t* corner = image.bytes.data + at(part.top) * stride + at(part.left) * pixel_step;
  if (has == wants && (has == 1 || !(image.is_planar || image.is_bgr))) return {corner, stride, channels};

  uint8_t* out = room_for(converted_, at(part.height) * at(part.width) * wants);
  for (size_t y = 0; y < at(part.height); ++y) {
    for (size_t x = 0; x < at(part.width); ++x, out += wants) {
      const uint8_t* in = corner + y * stride + x * pixel_step;
      uint8_t rgba[] = {*in, *in, *in, has % 2 ? uint8_t{255} : in[(has - 1) * channel_step]};
      if (has >= 3) {
        rgba[1] = in[channel_step];
        rgba[image.is_bgr ? 0 : 2] = in[2 * channel_step];
      }
      if (wants == 1) rgba[0] = grey_of(rgba);
      std::memcpy(out, rgba, sizeof rgba);
    }
  }
  return {converted_.data(), at(part.width) * wants, channels};
}

void Renderer::render(const Drawing& drawing, const Plan& plan, Pixels part, bool simd) {
  simd_ = simd;
  const Style& style = *drawing.style;
  bool has_edits = false;
  for (size_t i = 0; i < drawing.edit_count; ++i) has_edits |= drawing.edits[i * kEditSize] != 0;
  if (!has_edits) return resize(drawing.view, style, plan, part, drawing.out);

  Planes planes{nullptr, drawing.view.window.height, drawing.view.window.width, style.channels};
  planes.data = room_for(planes_, planes.size() * at(style.channels));
  Style as_planes = style;
  as_planes.is_planar = true, as_planes.table = {};
  resize(drawing.view, as_planes, plan, part, planes.data);
  for (size_t i = 0; i < drawing.edit_count; ++i) editor_.apply(drawing.edits + i * kEditSize, planes, simd);
  const size_t height = at(planes.height), width = at(planes.width);
  for (size_t y = 0; y < height; ++y)
    write_row({planes.data + y * width, 1, planes.size()}, style, height, width, y, simd, drawing.out);
}

void Renderer::resize(const View& view, const Style& style, const Plan& plan, Pixels part, uint8_t* out) {
  const Weights &down = plan.down, &across = plan.across;
  const size_t channels = at(style.channels), height = at(view.window.height), width = at(view.window.width);
  const size_t size = at(across.inputs) * channels, left = at(across.first_output) * channels,
               right = left + at(across.outputs) * channels;
  const auto fill = [&](uint8_t* row, size_t start, size_t stop) {
    for (size_t i = start; i < stop; i += channels) std::copy_n(style.fill, channels, row + i);
  };
  const auto write = [&](const uint8_t* row, int y) {
    write_row({row, channels, 1}, style, height, width, view.flip_y ? height - 1 - at(y) : at(y), simd_, out);
  };
  if (down.outputs < view.window.height) fill(room_for(row_, width * channels), 0, width * channels);
  for (int y = 0; y < view.window.height; ++y) {
    if (y < down.first_output || y >= down.first_output + down.outputs) write(row_.data(), y);
  }
  for (int i = 0; i < 2; ++i) {
    room_for(tall_[i], size + at(across.taps) * channels);
    room_for(wide_[i], width * channels);
  }
  const uint8_t* const tall[] = {tall_[0].data(), tall_[1].data()};
  uint8_t* const wide[] = {wide_[0].data() + left, wide_[1].data() + left};
  for (int y = 0; y < down.outputs; y += 2) {
    const int rows = std::min(2, down.outputs - y);
    for (int i = 0; i < rows; ++i) {
      uint8_t* target = across.is_copy && !view.flip_x ? wide[i] : tall_[i].data();
      if (down.is_copy) {
        std::memcpy(target, part.data + at(y + i) * part.stride, size);
      } else {
        blend_rows(part, down, y + i, size, simd_, target);
      }
      if (across.is_copy && view.flip_x) {
        (channels == 1 ? reverse<1> : channels == 3 ? reverse<3> : reverse<4>)(target, at(across.outputs), wide[i]);
      }
    }
    if (!across.is_copy) blend_columns(tall, across, style.channels, simd_, wide);
    for (int i = 0; i < rows; ++i) {
      fill(wide_[i].data(), 0, left);
      fill(wide_[i].data(), right, width * channels);
      write(wide_[i].data(), down.first_output + y + i);
    }
  }
}

}  // namespace shardloader
