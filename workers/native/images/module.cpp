// The binding of the image kernels. stubs/_shardloader_native.pyi documents it.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "../binding.h"
#include "../crc32c.h"
#include "drawing.h"
#include "libjpeg.h"

namespace shardloader {
namespace {

using namespace nb::literals;

constexpr int64_t kLongestSide = 1 << 28;
constexpr size_t kSourceSize = 6, kViewSize = 15;

// Views, edits, out, filter, antialias, channels, fill, is_planar and table.
using Output = std::tuple<Input<int64_t, 2>, Input<double, 3>, InOut<uint8_t>, Filter, bool, int,
                          std::array<uint8_t, 4>, bool, Input<uint8_t>>;

template <typename Array>
auto* checked_span(const Array& data, int64_t start, size_t size) {
  require(start >= 0 && static_cast<size_t>(start) <= data.size() && size <= data.size() - static_cast<size_t>(start),
          "an image lies outside its memory");
  return data.data() + start;
}

Bytes span_of(const Input<uint8_t>& data, int64_t start, int64_t size) {
  return {checked_span(data, start, static_cast<size_t>(size)), static_cast<size_t>(size)};
}

int side(int64_t size, int64_t least = 1) {
  require(least <= size && size <= kLongestSide, "a size is out of range");
  return static_cast<int>(size);
}

Rect rect_of(const int64_t* v, int64_t least_corner, int64_t least_side = 1) {
  return {side(v[0], least_corner), side(v[1], least_corner), side(v[2], least_side), side(v[3], least_side)};
}

void check_items(int channels, size_t item) {
  require(channels == 1 || channels == 3 || channels == 4, "an image has 1, 3 or 4 channels");
  require(item == 1 || item == 2 || item == 4 || item == 8, "an item has 1, 2, 4 or 8 bytes");
}

Source source_of(const Input<uint8_t>& data, const int64_t* v) {
  const Source source{{span_of(data, v[0], v[1]), side(v[2]), side(v[3]), side(v[4]), v[5] != 0, v[5] == 2}, v[5] == 3};
  const RawImage& image = source.image;
  require(image.channels <= 4, "an image has at most 4 channels");
  require(source.is_jpeg || image.bytes.size / at(image.channels) / at(image.width) >= at(image.height),
          "an image is smaller than its shape");
  return source;
}

Style style_of(const Output& output) {
  const auto& [views, edits, out, filter, antialias, channels, fill, is_planar, table] = output;
  require(views.shape(1) == kViewSize && edits.shape(0) == views.shape(0) && edits.shape(2) == kEditSize,
          "wrong shapes");
  check_items(channels, 1);
  const Style style{filter, antialias, channels, {fill[0], fill[1], fill[2], fill[3]}, is_planar, bytes_of(table)};
  check_items(channels, style.item_size());
  require(table.size() % (256 * style.item_size() * at(channels)) == 0, "wrong table");
  return style;
}

Drawing drawing_of(const Output& output, const Style& style, size_t number, const Source& source) {
  const int64_t* v = std::get<0>(output).data() + kViewSize * number;
  const View view{rect_of(v + 2, 0), side(v[6]), side(v[7]), rect_of(v + 8, -kLongestSide),
                  v[12] != 0,        v[13] != 0, side(v[14])};
  require(view.reduction <= 8 && 8 % view.reduction == 0, "a reduction is 1, 2, 4 or 8");
  const auto fits = [&](int end, int size) {
    return divided(end, view.reduction) <= (source.is_jpeg ? divided(size, view.reduction) : size);
  };
  require(fits(view.crop.bottom(), source.image.height) && fits(view.crop.right(), source.image.width),
          "a crop leaves its image");
  const size_t size = at(view.window.height) * at(view.window.width) * style.item_size() * at(style.channels);
  const Input<double, 3>& edits = std::get<1>(output);
  return {view, &style, edits.data() + number * edits.shape(1) * kEditSize, edits.shape(1),
          checked_span(std::get<2>(output), v[1], size)};
}

std::pair<size_t, std::string> render(const Input<uint8_t>& data, const Input<int64_t, 2>& sources,
                                      const std::vector<Output>& outputs, const InOut<uint8_t>& checkpoints,
                                      const InOut<int64_t, 2>& rooms, Kernels kernels) {
  const size_t count = sources.shape(0);
  require(sources.shape(1) == kSourceSize && rooms.shape(0) == count && rooms.shape(1) == 3, "wrong shapes");
  std::vector<Style> styles(outputs.size());
  std::transform(outputs.begin(), outputs.end(), styles.begin(), style_of);
  std::vector<size_t> done(outputs.size());
  std::vector<Drawing> drawings;
  static thread_local Drawer drawer;  // whose buffers would otherwise be fresh pages each time
  for (size_t i = 0; i < count; ++i) {
    const Source source = source_of(data, sources.data() + kSourceSize * i);
    drawings.clear();
    for (size_t n = 0; n < outputs.size(); ++n) {
      const Input<int64_t, 2>& views = std::get<0>(outputs[n]);
      for (; done[n] < views.shape(0) && views.data()[kViewSize * done[n]] == static_cast<int64_t>(i); ++done[n]) {
        drawings.push_back(drawing_of(outputs[n], styles[n], done[n], source));
      }
    }
    int64_t* place = rooms.data() + 3 * i;
    const auto capacity = static_cast<size_t>(place[1]);
    CheckpointRoom room{checked_span(checkpoints, place[0], capacity), capacity, static_cast<size_t>(place[2])};
    if (!drawer.draw(source, drawings, room, kernels)) return {i, drawer.problem()};
    place[2] = static_cast<int64_t>(room.size);
  }
  for (size_t n = 0; n < outputs.size(); ++n)
    require(done[n] == std::get<0>(outputs[n]).shape(0), "views are out of order");
  return {count, ""};
}

void erase_boxes(const InOut<uint8_t>& out, const Input<int64_t, 2>& erasures, const Input<uint8_t, 3>& values,
                 bool is_planar) {
  const int channels = side(static_cast<int64_t>(values.shape(0)));
  const size_t item = values.shape(2);
  check_items(channels, item);
  require(erasures.shape(1) == 8 && values.shape(1) > 0, "wrong shapes");
  for (size_t i = 0; i < erasures.shape(0); ++i) {
    const int64_t* v = erasures.data() + 8 * i;
    const int height = side(v[1]), width = side(v[2]);
    uint8_t* image = checked_span(out, v[0], at(height) * at(width) * at(channels) * item);
    erase({image, height, width, channels, item, is_planar}, rect_of(v + 3, 0, 0), {values.data(), values.size()},
          static_cast<uint64_t>(v[7]));
  }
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

void checksum_halves(const Input<uint8_t>& data, const Input<int64_t>& starts, const Input<int64_t>& sizes,
                     const InOut<int64_t>& out) {
  require(sizes.size() == starts.size() && out.size() == starts.size(), "wrong shapes");
  for (size_t i = 0; i < out.size(); ++i) {
    const Bytes bytes = span_of(data, starts.data()[i], sizes.data()[i]);
    const uint64_t first = crc32c({bytes.data, bytes.size / 2}), second = crc32c(bytes.from(bytes.size / 2));
    out.data()[i] = static_cast<int64_t>(second << 32 | first);
  }
}

}  // namespace

void bind_images(nb::module_& m) {
  nb::enum_<Filter>(m, "Filter")
      .value("NEAREST", Filter::kNearest)
      .value("BILINEAR", Filter::kBilinear)
      .value("BICUBIC", Filter::kBicubic);
  nb::enum_<Kernels>(m, "Kernels")
      .value("BEST", Kernels::kBest)
      .value("PORTABLE", Kernels::kPortable)
      .value("LIBJPEG", Kernels::kLibjpeg);
  nb::enum_<Edit>(m, "Edit", nb::is_arithmetic())
      .value("NONE", Edit::kNone)
      .value("BRIGHTNESS", Edit::kBrightness)
      .value("CONTRAST", Edit::kContrast)
      .value("SATURATION", Edit::kSaturation)
      .value("HUE", Edit::kHue)
      .value("GREY", Edit::kGrey)
      .value("SOLARIZE", Edit::kSolarize)
      .value("POSTERIZE", Edit::kPosterize)
      .value("AUTO_CONTRAST", Edit::kAutoContrast)
      .value("EQUALIZE", Edit::kEqualize)
      .value("SHARPNESS", Edit::kSharpness)
      .value("BLUR", Edit::kBlur)
      .value("WARP", Edit::kWarp)
      .value("ERASE", Edit::kErase);
  m.def("edit_size", [] { return kEditSize; });
  m.def("has_jpeg_decoder", &has_jpeg_decoder);
  m.def("outline_jpegs", &outline_jpegs, "data"_a, "offsets"_a, "out"_a.noconvert(), WithoutGil());
  m.def("checksum_halves", &checksum_halves, "data"_a, "starts"_a, "sizes"_a, "out"_a.noconvert(), WithoutGil());
  m.def("render", &render, "data"_a, "sources"_a, "outputs"_a.noconvert(), "checkpoints"_a.noconvert(),
        "rooms"_a.noconvert(), "kernels"_a = Kernels::kBest, WithoutGil());
  m.def("erase", &erase_boxes, "out"_a.noconvert(), "erasures"_a, "values"_a, "is_planar"_a, WithoutGil());
}

}  // namespace shardloader
