#include "jpeg.h"

#if SHARDLOADER_JPEG
#include <algorithm>
#include <csetjmp>
#include <cstdio>
// After <cstdio>, which they need.
#include <jpeglib.h>
#include <jerror.h>
#endif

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

#if SHARDLOADER_JPEG
namespace {

struct Failure : jpeg_error_mgr {
  std::jmp_buf exit;
};

[[noreturn]] void fail(j_common_ptr state) { std::longjmp(static_cast<Failure*>(state->err)->exit, 1); }

// After these warnings the library goes on, and makes up the pixels that it lacks.
void on_message(j_common_ptr state, int level) {
  const int code = state->err->msg_code;
  const bool loses_pixels = code == JWRN_HIT_MARKER || code == JWRN_JPEG_EOF || code == JWRN_HUFF_BAD_CODE ||
                            code == JWRN_MUST_RESYNC || code == JWRN_BOGUS_PROGRESSION;
  if (level < 0 && loses_pixels) fail(state);
}

// No object here has a destructor, since a failure jumps out. `pixels` has room for the region's whole rows.
Pixels read_region(jpeg_decompress_struct& state, Bytes file, const JpegOutline& outline, Rect region, int channels,
                   uint8_t* pixels) {
  jpeg_create_decompress(&state);
  jpeg_mem_src(&state, file.data, file.size);
  jpeg_read_header(&state, TRUE);
  const auto width = static_cast<JDIMENSION>(outline.width), height = static_cast<JDIMENSION>(outline.height);
  if (state.image_width != width || state.image_height != height) ERREXIT(&state, JERR_SOF_DUPLICATE);
  state.out_color_space = channels == 1 ? JCS_GRAYSCALE : channels == 3 ? JCS_RGB : JCS_CMYK;
  jpeg_start_decompress(&state);

  // Chroma is smoothed between neighbours, so a region's edge would differ without those beyond it.
  const int margin = 2 * state.max_h_samp_factor;
  auto left = static_cast<JDIMENSION>(std::max(region.left - margin, 0));
  auto columns = static_cast<JDIMENSION>(std::min(region.left + region.width + margin, outline.width)) - left;
  if (columns < width && outline.width > 8 * margin) {
    columns = std::max(columns, std::min(static_cast<JDIMENSION>(4 * margin), width - left));
    jpeg_crop_scanline(&state, &left, &columns);
  } else {
    left = 0, columns = width;
  }
  const size_t stride = size_t{columns} * static_cast<size_t>(channels);
  const auto top = static_cast<JDIMENSION>(region.top), bottom = top + static_cast<JDIMENSION>(region.height);
  if (top) jpeg_skip_scanlines(&state, top);
  while (state.output_scanline < bottom) {
    JSAMPROW rows[4];
    const JDIMENSION count = std::min<JDIMENSION>(4, bottom - state.output_scanline);
    for (JDIMENSION i = 0; i < count; ++i) rows[i] = pixels + (state.output_scanline - top + i) * stride;
    jpeg_read_scanlines(&state, rows, count);
  }
  // Lost data shows only at the end of a scan, and garbles all in between. So the rest is passed through too.
  if (bottom < height) {
    JSAMPROW spare = pixels + static_cast<size_t>(region.height) * stride;
    if (bottom < height - 1) jpeg_skip_scanlines(&state, height - 1 - bottom);
    jpeg_read_scanlines(&state, &spare, 1);
  }
  return {pixels + (static_cast<size_t>(region.left) - left) * static_cast<size_t>(channels), stride, channels};
}

bool try_region(jpeg_decompress_struct& state, Bytes file, const JpegOutline& outline, Rect region, int channels,
                uint8_t* pixels, Pixels* found) {
  if (setjmp(static_cast<Failure*>(state.err)->exit)) return false;
  *found = read_region(state, file, outline, region, channels, pixels);
  return true;
}

}  // namespace

bool has_jpeg_decoder() { return true; }

Pixels JpegDecoder::decode(Bytes file, const JpegOutline& outline, Rect region, bool wants_colour) {
  const int channels = outline.components == 1 && wants_colour ? 3 : outline.components;
  const size_t size = static_cast<size_t>(region.height + 1) * static_cast<size_t>(outline.width * channels) + kSlack;
  if (pixels_.size() < size) pixels_.resize(size);
  Failure failure;
  jpeg_decompress_struct state{};
  state.err = jpeg_std_error(&failure);
  failure.error_exit = fail;
  failure.emit_message = on_message;
  Pixels found;
  if (!try_region(state, file, outline, region, channels, pixels_.data(), &found)) {
    char message[JMSG_LENGTH_MAX];
    failure.format_message(reinterpret_cast<j_common_ptr>(&state), message);
    problem = message;
  }
  jpeg_destroy_decompress(&state);
  return found;
}
#else
bool has_jpeg_decoder() { return false; }

Pixels JpegDecoder::decode(Bytes, const JpegOutline&, Rect, bool) {
  problem = "this build has no libjpeg-turbo";
  return {};
}
#endif

}  // namespace shardloader
