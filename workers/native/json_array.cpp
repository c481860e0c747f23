#include "json_array.h"

namespace shardloader {

bool JsonArrayScanner::scan(Bytes piece, std::vector<int64_t>& starts, std::vector<int64_t>& lines) {
  for (size_t at = 0; at < piece.size; ++at) {
    const uint8_t byte = piece.data[at];
    line += byte == '\r' || (byte == '\n' && !follows_return_);
    follows_return_ = byte == '\r';
    if (is_in_string_) {
      is_in_string_ = is_escaped_ || byte != '"';
      is_escaped_ = !is_escaped_ && byte == '\\';
    } else if (state == kWithin) {
      is_in_string_ = byte == '"';
      depth_ += (byte == '{') - (byte == '}');
      if (depth_ == 0) state = kBetween;
    } else if (byte == '{' && (state == kFirst || state == kNext)) {
      starts.push_back(scanned_ + static_cast<int64_t>(at));
      lines.push_back(line);
      state = kWithin;
      depth_ = 1;
    } else if (!take_between(byte)) {
      return false;
    }
  }
  scanned_ += static_cast<int64_t>(piece.size);
  return true;
}

bool JsonArrayScanner::take_between(uint8_t byte) {
  const bool is_mark = state == kBefore && (byte == 0xEF || byte == 0xBB || byte == 0xBF);
  if (is_mark || byte == ' ' || byte == '\t' || byte == '\n' || byte == '\r') return true;
  if (byte == '[' && state == kBefore) {
    state = kFirst;
  } else if (byte == ',' && state == kBetween) {
    state = kNext;
  } else if (byte == ']' && state != kBefore && state != kAfter) {
    state = kAfter;
  } else {
    return false;
  }
  return true;
}

Bytes array_item(Bytes text) {
  while (text.size && text.data[text.size - 1] != '}') --text.size;
  return text;
}

}  // namespace shardloader
