#include "baseline_jpeg.h"

#include "ycbcr.h"

namespace shardloader {

Pixels BaselineDecoder::decode(const JpegFrame& frame, Rect region, int reduction, CheckpointRoom& room, bool simd) {
  // libjpeg doesn't smooth chroma that is only a sample or two wide.
  if (frame.across > 1 && frame.width <= 4 * reduction) return {};
  if (!scan_.open(frame, simd)) return {};
  frame_ = &frame, simd_ = simd;
  lay_out(region, reduction);
  Checkpoints checkpoints(frame, room);
  const bool is_read = checkpoints.are_known() ? read_region(checkpoints) : read_all(checkpoints);
  return is_read ? converted(region, reduction) : Pixels{};
}

void BaselineDecoder::lay_out(Rect region, int reduction) {
  const JpegFrame& frame = *frame_;
  const int side = 8 / reduction, tall = side * frame.down, wide = side * frame.across;
  // Chroma is smoothed between neighbours, so a region's edge needs those beyond it.
  const int above = frame.down - 1, beside = frame.across - 1;
  mcus_.top = std::max(region.top - above, 0) / tall;
  mcus_.left = std::max(region.left - beside, 0) / wide;
  mcus_.height = std::min(divided(region.bottom() + above, tall), frame.mcu_rows()) - mcus_.top;
  mcus_.width = std::min(divided(region.right() + beside, wide), frame.mcu_columns()) - mcus_.left;
  const int even_width = mcus_.width + mcus_.width % 2;
  blocks_.assign(at(even_width * frame.mcu_blocks() * kBlockSize), 0);
  for (int i = 0; i < frame.components; ++i) {
    Plane& plane = planes_[i];
    plane.down = i ? 1 : frame.down, plane.across = i ? 1 : frame.across;
    // In a reduced image, chroma of half the size both ways is reduced less, and so needs no upsampling.
    plane.side = i && frame.down == 2 && reduction > 1 ? 2 * side : side;
    plane.height = divided(frame.height * plane.down * plane.side, 8 * frame.down);
    plane.width = divided(frame.width * plane.across * plane.side, 8 * frame.across);
    plane.stride = at(even_width * plane.across * plane.side);
    plane.idct.open(frame.parts[i], plane.side, simd_);
    room_for(plane.samples, at(mcus_.height * plane.down * plane.side) * plane.stride);
  }
}

// Lost data shows only at the end of a scan, and garbles all in between. So this passes through all of it.
bool BaselineDecoder::read_all(Checkpoints& checkpoints) {
  const int columns = frame_->mcu_columns(), spacing = checkpoints.spacing();
  ScanCursor cursor;
  for (int row = 0; row < frame_->mcu_rows(); ++row) {
    const bool is_wanted = mcus_.top <= row && row < mcus_.bottom();
    const int first = is_wanted ? mcus_.left : columns, last = is_wanted ? mcus_.right() : columns;
    for (int column = 0, stop; column < columns; column = stop) {
      if (column % spacing == 0) checkpoints.save(cursor);
      stop = std::min(column / spacing * spacing + spacing, column < first ? first : column < last ? last : columns);
      const bool is_kept = first <= column && column < last;
      int16_t* blocks = is_kept ? &blocks_[at((column - first) * frame_->mcu_blocks() * kBlockSize)] : nullptr;
      if (!scan_.read(cursor, stop - column, blocks)) return false;
    }
    if (is_wanted && !transform(row)) return false;
  }
  checkpoints.finish();
  return true;
}

bool BaselineDecoder::read_region(const Checkpoints& checkpoints) {
  for (int row = mcus_.top; row < mcus_.bottom(); ++row) {
    ScanCursor cursor = checkpoints.before(row, mcus_.left);
    if (!scan_.read(cursor, mcus_.left % checkpoints.spacing(), nullptr)) return false;
    if (!scan_.read(cursor, mcus_.width, blocks_.data()) || !transform(row)) return false;
  }
  return true;
}

bool BaselineDecoder::transform(int row) {
  int16_t* first = blocks_.data();
  for (int i = 0; i < frame_->components; ++i) {
    Plane& plane = planes_[i];
    for (int block = 0; block < plane.down * plane.across; ++block, first += kBlockSize) {
      const int y = ((row - mcus_.top) * plane.down + block / plane.across) * plane.side;
      uint8_t* out = &plane.samples[at(y) * plane.stride + at(block % plane.across * plane.side)];
      const size_t step = at(frame_->mcu_blocks() * kBlockSize), out_step = at(plane.across * plane.side);
      if (!plane.idct.run(first, step, mcus_.width + mcus_.width % 2, out, out_step, plane.stride)) return false;
    }
  }
  return true;
}

Pixels BaselineDecoder::converted(Rect region, int reduction) {
  const Plane &luma = planes_[0], &chroma = planes_[1];
  const int top = region.top - mcus_.top * luma.down * luma.side,
            left = region.left - mcus_.left * luma.across * luma.side;
  if (frame_->components == 1) return Pixels{luma.row(0), luma.stride, 1}.from(top, left);

  const bool is_narrow = chroma.side < luma.across * luma.side, is_short = chroma.side < luma.down * luma.side;
  const auto how = is_short ? Upsampling::kBothWays : reduction == 8 ? Upsampling::kRepeat : Upsampling::kAcross;
  const int last_row = chroma.height - mcus_.top * chroma.side - 1;
  const size_t count = at(std::min(mcus_.width * chroma.side, chroma.width - mcus_.left * chroma.side));
  const size_t stride = 3 * at(region.width);
  uint8_t* const out = room_for(rgb_, at(region.height) * stride);
  for (int y = top; y < top + region.height; ++y) {
    const int nearer = is_short ? y / 2 : y, farther = is_short ? std::clamp(nearer + y % 2 * 2 - 1, 0, last_row) : y;
    const uint8_t* rows[2];
    for (int i = 0; i < 2; ++i) {
      rows[i] = planes_[i + 1].row(nearer);
      if (!is_narrow) continue;
      upsample(how, rows[i], planes_[i + 1].row(farther), count, simd_, room_for(widened_[i], 2 * count));
      rows[i] = widened_[i].data();
    }
    to_rgb(luma.row(y) + left, rows[0] + left, rows[1] + left, at(region.width), simd_, out + at(y - top) * stride);
  }
  return {out, stride, 3};
}

}  // namespace shardloader
