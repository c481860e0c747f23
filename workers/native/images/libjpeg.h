// What libjpeg-turbo does for us: it reads all headers, and decodes whatever our own decoder doesn't.
#pragma once

#include "jpeg.h"

namespace shardloader {

bool has_jpeg_decoder();

// False unless the headers are sound, match the outline, and are of a kind that a `JpegFrame` describes.
bool read_frame(Bytes file, const JpegOutline& outline, JpegFrame& frame);

// As `JpegDecoder::decode`.
Pixels decode_by_libjpeg(Bytes file, const JpegOutline& outline, Rect region, int reduction,
                         std::vector<uint8_t>& buffer, std::string& problem);

}  // namespace shardloader
