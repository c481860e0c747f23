// The binding of the image kernels. stubs/_shardloader_native.pyi documents it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <algorithm>

#include "binding.h"
#include "jpeg.h"

namespace shardloader {
namespace {

using namespace nb::literals;

constexpr int64_t kLongestSide = 1 << 28;
enum Form : int64_t { kInterleaved, kPlanar, kPlanarBgr, kJpeg };

Bytes span_of(const Input<uint8_t>& data, int64_t start, int64_t size) {
  require(start >= 0 && size >= 0 && static_cast<size_t>(start) + static_cast<size_t>(size) <= data.size(),
          "an image lies outside the data");
  return {data.data() + start, static_cast<size_t>(size)};
}

int side(int64_t size, int64_t least = 1) {
  require(least <= size && size <= kLongestSide, "a size is out of range");
  return static_cast<int>(size);
}

View view_of(const int64_t* v, int height, int width) {
  const View view{{side(v[0], 0), side(v[1], 0), side(v[2]), side(v[3])},
                  side(v[4]),
                  side(v[5]),
                  {side(v[6], -kLongestSide), side(v[7], -kLongestSide), side(v[8]), side(v[9])},
                  v[10] != 0,
                  v[11] != 0};
  require(view.crop.top + view.crop.height <= height && view.crop.left + view.crop.width <= width,
          "a crop leaves its image");
  return view;
}

void outline_jpegs(const Input<uint8_t>& data, const Input<int64_t>& offsets, const InOut<int64_t, 2>& out) {
  require(out.shape(0) + 1 == offsets.size() && out.shape(1) == 5, "wrong output shape");
  for (size_t i = 0; i < out.shape(0); ++i) {
    const int64_t* ends = offsets.data() + i;
    const JpegOutline found = outline_jpeg(span_of(data, ends[0], ends[1] - ends[0]));
    const int64_t row[] = {found.height, found.width, found.components, found.scans, found.is_whole};
    std::copy_n(row, 5, out.data() + 5 * i);
  }
}

std::pair<size_t, std::string> render(const Input<uint8_t>& data, const Input<int64_t, 2>& sources,
                                      const Input<int64_t, 2>& views, const InOut<uint8_t>& out,
                                      const Input<int64_t>& out_starts, Filter filter, bool antialias, int channels,
                                      std::array<uint8_t, 4> fill, bool is_planar, const Input<uint8_t>& table,
                                      bool may_use_simd) {
  const size_t count = sources.shape(0);
  require(sources.shape(1) == 6 && views.shape(1) == 12 && views.shape(0) == count && out_starts.size() == count,
          "the tables differ in shape");
  require(channels == 1 || channels == 3 || channels == 4, "an image has 1, 3 or 4 channels");
  const Style style{filter, antialias, channels, {fill[0], fill[1], fill[2], fill[3]}, is_planar, bytes_of(table)};
  const size_t item = style.item_size(), pixel_size = item * static_cast<size_t>(channels);
  require((item == 1 || item == 2 || item == 4 || item == 8) && table.size() % (256 * pixel_size) == 0, "wrong table");
  Renderer renderer(style, may_use_simd);
  static thread_local JpegDecoder decoder;  // whose buffer would otherwise be fresh pages each time
  for (size_t i = 0; i < count; ++i) {
    const int64_t* source = sources.data() + 6 * i;
    const Bytes bytes = span_of(data, source[0], source[1]);
    const int height = side(source[2]), width = side(source[3]), has = side(source[4]);
    const View view = view_of(views.data() + 12 * i, height, width);
    const auto start = static_cast<size_t>(out_starts.data()[i]);
    const size_t size = static_cast<size_t>(view.window.height) * static_cast<size_t>(view.window.width) * pixel_size;
    require(has <= 4 && start <= out.size() && size <= out.size() - start, "the output is too small");

    const Rect part = renderer.plan(view);
    Pixels pixels;
    if (source[5] == kJpeg) {
      pixels = decoder.decode(bytes, {height, width, has}, part.height ? part : Rect{0, 0, 1, 1}, channels > 1);
      if (!pixels.data) return {i, decoder.problem};
      if (pixels.channels != channels) {
        const int stride = static_cast<int>(pixels.stride) / pixels.channels;
        const RawImage decoded{{pixels.data, 0}, part.height, stride, pixels.channels, false, false};
        pixels = renderer.part_of(decoded, {0, 0, part.height, part.width});
      }
    } else {
      require(bytes.size / static_cast<size_t>(has) / static_cast<size_t>(width) >= static_cast<size_t>(height),
              "an image is smaller than its shape");
      pixels = renderer.part_of({bytes, height, width, has, source[5] != kInterleaved, source[5] == kPlanarBgr}, part);
    }
    renderer.render(pixels, out.data() + start);
  }
  return {count, ""};
}

}  // namespace

void bind_images(nb::module_& m) {
  nb::enum_<Filter>(m, "Filter")
      .value("NEAREST", Filter::kNearest)
      .value("BILINEAR", Filter::kBilinear)
      .value("BICUBIC", Filter::kBicubic);
  m.def("has_jpeg_decoder", &has_jpeg_decoder);
  m.def("outline_jpegs", &outline_jpegs, "data"_a, "offsets"_a, "out"_a.noconvert(), WithoutGil());
  m.def("render", &render, "data"_a, "sources"_a, "views"_a, "out"_a.noconvert(), "out_starts"_a, "filter"_a,
        "antialias"_a, "channels"_a, "fill"_a, "is_planar"_a, "table"_a, "may_use_simd"_a = true, WithoutGil());
}

}  // namespace shardloader
