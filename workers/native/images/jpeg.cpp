#include "jpeg.h"

#include "libjpeg.h"
#include "simd.h"

namespace shardloader {

JpegOutline outline_jpeg(Bytes file) {
  constexpr uint8_t kStart = 0xD8, kEnd = 0xD9, kScan = 0xDA;
  JpegOutline outline;
  if (file.size < 3 || file.data[0] != 0xFF || file.data[1] != kStart || file.data[2] != 0xFF) return outline;
  const auto number_at = [&](size_t at) { return file.data[at] << 8 | file.data[at + 1]; };
  outline.scans = -1;
  for (size_t at = 2, scans = 0; at + 1 < file.size;) {
    const auto* found = static_cast<const uint8_t*>(std::memchr(file.data + at, 0xFF, file.size - 1 - at));
    if (!found) break;
    at = static_cast<size_t>(found - file.data) + 1;
    const uint8_t marker = file.data[at];
    if (marker == kEnd) {
      outline.is_whole = scans > 0;
      outline.scans = static_cast<int>(scans);
      break;
    }
    // Stuffing, padding and restarts have no length. Skipping the others by theirs passes over any thumbnail.
    if (marker < 0xC0 || marker == 0xFF || (marker >= 0xD0 && marker <= kStart)) continue;
    if (at + 3 > file.size) break;
    const bool is_frame = marker <= 0xCF && marker % 4 + (marker == 0xC0) != 0;
    if (is_frame && !outline.height && at + 9 <= file.size) {
      outline.height = number_at(at + 4);
      outline.width = number_at(at + 6);
      outline.components = marker <= 0xC2 && file.data[at + 3] == 8 ? file.data[at + 8] : 0;
    }
    scans += marker == kScan;
    at += 1 + static_cast<size_t>(number_at(at + 1));
  }
  return outline;
}

Pixels JpegDecoder::decode(Bytes file, const JpegOutline& outline, Rect region, int reduction, CheckpointRoom& room,
                           Kernels kernels) {
  JpegFrame frame;
  if (kernels != Kernels::kLibjpeg && read_frame(file, outline, frame)) {
    const Pixels pixels = baseline_.decode(frame, region, reduction, room, kernels == Kernels::kBest && cpu_has_simd());
    if (pixels.data) return pixels;
    room.size = 0;
  }
  return decode_by_libjpeg(file, outline, region, reduction, pixels_, problem);
}

}  // namespace shardloader
