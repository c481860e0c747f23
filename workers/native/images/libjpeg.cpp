#include "libjpeg.h"

#if SHARDLOADER_JPEG
#include <algorithm>
#include <csetjmp>
#include <cstdio>
// After <cstdio>, which they need.
#include <jpeglib.h>
#include <jerror.h>
#endif

namespace shardloader {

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

template <typename Work>
bool attempt(jpeg_decompress_struct& state, Bytes file, const JpegOutline& outline, const Work& work) {
  if (setjmp(static_cast<Failure*>(state.err)->exit)) return false;
  jpeg_create_decompress(&state);
  jpeg_mem_src(&state, file.data, file.size);
  jpeg_read_header(&state, TRUE);
  const bool matches = state.image_width == at(outline.width) && state.image_height == at(outline.height);
  if (!matches || state.num_components != outline.components) ERREXIT(&state, JERR_SOF_DUPLICATE);
  work(state);
  return true;
}

// Reads the headers and calls `work`, in which no object may have a destructor, since a failure jumps out.
// Gives the failure's message.
template <typename Work>
std::string with_headers(Bytes file, const JpegOutline& outline, const Work& work) {
  Failure failure;
  jpeg_decompress_struct state{};
  state.err = jpeg_std_error(&failure);
  failure.error_exit = fail;
  failure.emit_message = on_message;
  char message[JMSG_LENGTH_MAX] = "";
  if (!attempt(state, file, outline, work)) failure.format_message(reinterpret_cast<j_common_ptr>(&state), message);
  jpeg_destroy_decompress(&state);
  return message;
}

bool copy_codes(JHUFF_TBL* const* tables, int number, HuffmanCodes& codes) {
  if (number < 0 || number >= NUM_HUFF_TBLS || !tables[number]) return false;
  std::copy_n(tables[number]->bits, sizeof codes.counts, codes.counts);
  std::copy_n(tables[number]->huffval, sizeof codes.symbols, codes.symbols);
  return true;
}

bool copy_component(const jpeg_decompress_struct& state, const jpeg_component_info& info, JpegComponent& part) {
  const int number = info.quant_tbl_no;
  if (number < 0 || number >= NUM_QUANT_TBLS || !state.quant_tbl_ptrs[number]) return false;
  std::copy_n(state.quant_tbl_ptrs[number]->quantval, kBlockSize, part.steps);
  return copy_codes(state.dc_huff_tbl_ptrs, info.dc_tbl_no, part.dc) &&
         copy_codes(state.ac_huff_tbl_ptrs, info.ac_tbl_no, part.ac);
}

bool copy_frame(const jpeg_decompress_struct& state, JpegFrame& frame) {
  const bool is_grey = state.jpeg_color_space == JCS_GRAYSCALE;
  if (!is_grey && state.jpeg_color_space != JCS_YCbCr) return false;
  if (state.progressive_mode || state.arith_code || state.comps_in_scan != state.num_components) return false;
  if (state.Ss || state.Se != kBlockSize - 1 || state.Ah || state.Al) return false;
  frame.height = static_cast<int>(state.image_height), frame.width = static_cast<int>(state.image_width);
  frame.components = state.num_components;
  frame.down = is_grey ? 1 : state.max_v_samp_factor, frame.across = is_grey ? 1 : state.max_h_samp_factor;
  frame.restart_interval = static_cast<int>(state.restart_interval);
  frame.scan = {state.src->next_input_byte, state.src->bytes_in_buffer};
  for (int i = 0; i < frame.components; ++i) {
    const jpeg_component_info& info = state.comp_info[i];
    const bool is_usual = info.v_samp_factor == (i ? 1 : frame.down) && info.h_samp_factor == (i ? 1 : frame.across);
    if (!(is_usual || is_grey) || state.cur_comp_info[i] != &info || !copy_component(state, info, frame.parts[i]))
      return false;
  }
  const JpegComponent* chroma = frame.parts + 1;
  const bool shares_codes = is_grey || (!std::memcmp(&chroma[0].dc, &chroma[1].dc, sizeof(HuffmanCodes)) &&
                                        !std::memcmp(&chroma[0].ac, &chroma[1].ac, sizeof(HuffmanCodes)));
  return shares_codes && frame.down <= frame.across && frame.across <= 2;
}

// `pixels` has room for the region's whole rows, and one more.
Pixels read_region(jpeg_decompress_struct& state, Rect region, int reduction, uint8_t* pixels) {
  const int channels = state.num_components;
  state.out_color_space = channels == 1 ? JCS_GRAYSCALE : channels == 3 ? JCS_RGB : JCS_CMYK;
  state.scale_num = 1, state.scale_denom = static_cast<unsigned>(reduction);
  jpeg_start_decompress(&state);
  const JDIMENSION width = state.output_width, height = state.output_height;

  // Chroma is smoothed between neighbours, so a region's edge would differ without those beyond it.
  const int margin = 2 * state.max_h_samp_factor;
  auto left = static_cast<JDIMENSION>(std::max(region.left - margin, 0));
  auto columns = static_cast<JDIMENSION>(std::min(region.right() + margin, static_cast<int>(width))) - left;
  if (columns < width && width > at(8 * margin)) {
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

}  // namespace

bool has_jpeg_decoder() { return true; }

bool read_frame(Bytes file, const JpegOutline& outline, JpegFrame& frame) {
  bool is_read = false;
  with_headers(file, outline, [&](const jpeg_decompress_struct& state) { is_read = copy_frame(state, frame); });
  return is_read;
}

Pixels decode_by_libjpeg(Bytes file, const JpegOutline& outline, Rect region, int reduction,
                         std::vector<uint8_t>& buffer, std::string& problem) {
  uint8_t* pixels =
      room_for(buffer, at(region.height + 1) * at(divided(outline.width, reduction) * outline.components));
  Pixels found;
  problem = with_headers(file, outline,
                         [&](jpeg_decompress_struct& state) { found = read_region(state, region, reduction, pixels); });
  return found;
}
#else
bool has_jpeg_decoder() { return false; }

bool read_frame(Bytes, const JpegOutline&, JpegFrame&) { return false; }

Pixels decode_by_libjpeg(Bytes, const JpegOutline&, Rect, int, std::vector<uint8_t>&, std::string& problem) {
  problem = "this build has no libjpeg-turbo";
  return {};
}
#endif

}  // namespace shardloader
