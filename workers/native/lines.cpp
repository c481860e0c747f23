#include "lines.h"

#include <algorithm>

namespace shardloader {
namespace {

size_t line_length(Bytes text) {
  // In stretches, or each line of a file with no LF would search all the rest for one.
  constexpr size_t kStretch = 4096;
  for (size_t start = 0; start < text.size; start += kStretch) {
    const uint8_t* first = text.data + start;
    const size_t size = std::min(kStretch, text.size - start);
    const auto* feed = static_cast<const uint8_t*>(std::memchr(first, '\n', size));
    const size_t before_feed = feed ? static_cast<size_t>(feed - first) : size;
    const auto* end = static_cast<const uint8_t*>(std::memchr(first, '\r', before_feed));
    if (end || feed) return static_cast<size_t>((end ? end : feed) - text.data);
  }
  return text.size;
}

bool is_blank(uint8_t byte) { return byte == ' ' || byte == '\t'; }

}  // namespace

void LineScanner::scan(Bytes piece, std::vector<int64_t>& starts, std::vector<int64_t>& lines) {
  constexpr uint8_t kMark[] = {0xEF, 0xBB, 0xBF};
  for (size_t at = 0; at < piece.size;) {
    if (is_in_record_) {
      at += line_length(piece.from(at));
      is_in_record_ = at == piece.size;
      continue;
    }
    const uint8_t byte = piece.data[at];
    if (byte == kMark[mark_bytes_]) {
      mark_bytes_ = (mark_bytes_ + 1) % 3;
    } else if (mark_bytes_ || !(is_blank(byte) || byte == '\n' || byte == '\r')) {
      starts.push_back(scanned_ + static_cast<int64_t>(at) - mark_bytes_);
      lines.push_back(line_);
      mark_bytes_ = 0;
      is_in_record_ = true;
      follows_return_ = false;
      continue;
    }
    line_ += byte == '\r' || (byte == '\n' && !follows_return_);
    follows_return_ = byte == '\r';
    ++at;
  }
  scanned_ += static_cast<int64_t>(piece.size);
}

Bytes first_line(Bytes text) { return {text.data, line_length(text)}; }

}  // namespace shardloader
