#include "drawing.h"

#include <algorithm>
#include <optional>

#include "simd.h"

namespace shardloader {
namespace {

Rect around(Rect one, Rect other) {
  if (!one.height || !other.height) return one.height ? one : other;
  const int top = std::min(one.top, other.top), left = std::min(one.left, other.left);
  return {top, left, std::max(one.bottom(), other.bottom()) - top, std::max(one.right(), other.right()) - left};
}

}  // namespace

bool Drawer::draw(const Source& source, const std::vector<Drawing>& drawings, CheckpointRoom& room, Kernels kernels) {
  const bool simd = kernels != Kernels::kPortable && cpu_has_simd();
  plans_.resize(std::max(plans_.size(), drawings.size()));
  for (size_t i = 0; i < drawings.size(); ++i) make_plan(drawings[i], plans_[i]);
  for (const int reduction : {1, 2, 4, 8}) {
    std::optional<Rect> needed;
    for (size_t i = 0; i < drawings.size(); ++i) {
      if (drawings[i].view.reduction == reduction) needed = around(needed.value_or(Rect{}), plans_[i].part);
    }
    if (!needed) continue;
    RawImage image = source.image;
    Rect region{0, 0, image.height, image.width};
    size_t stride = at(image.width) * at(image.is_planar ? 1 : image.channels);
    if (source.is_jpeg) {
      region = needed->height ? *needed : Rect{0, 0, 1, 1};  // even a view of only padding must show damage
      const Pixels pixels =
          decoder_.decode(image.bytes, {image.height, image.width, image.channels}, region, reduction, room, kernels);
      if (!pixels.data) return false;
      image = {{pixels.data, 0}, region.height, region.width, pixels.channels, false, false};
      stride = pixels.stride;
    }
    for (size_t i = 0; i < drawings.size(); ++i) {
      if (drawings[i].view.reduction != reduction) continue;
      Rect part = plans_[i].part;
      if (part.height) part.top -= region.top, part.left -= region.left;
      renderer_.render(drawings[i], plans_[i], renderer_.part_of(image, stride, part, drawings[i].style->channels),
                       simd);
    }
  }
  return true;
}

}  // namespace shardloader
