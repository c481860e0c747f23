#include "tar.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <string_view>
#include <utility>

namespace shardloader {
namespace {

using Text = std::string_view;

constexpr size_t kBlock = 512, kChecksumAt = 148, kChecksumSize = 8, kTypeAt = 156;
constexpr uint64_t kLargestSize = uint64_t{1} << 62;

Text text_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data), bytes.size}; }
Bytes bytes_of(Text text) { return {reinterpret_cast<const uint8_t*>(text.data()), text.size()}; }
Text up_to_nul(Text text) { return text.substr(0, text.find('\0')); }

std::optional<uint64_t> number_in(Text text, int base) {
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number, base);
  if (error != std::errc{} || end != text.data() + text.size() || number > kLargestSize) return {};
  return number;
}

// Octal digits or, for 8 GiB and more, GNU's big-endian bytes after a marker.
std::optional<uint64_t> header_number(Text field) {
  if (field[0] == '\x80') {
    uint64_t number = 0;
    for (char byte : field.substr(1)) {
      if (number >= kLargestSize >> 8) return {};
      number = number << 8 | static_cast<uint8_t>(byte);
    }
    return number;
  }
  field = up_to_nul(field);
  const size_t first = field.find_first_not_of(' ');
  if (first == Text::npos) return 0;
  return number_in(field.substr(first, field.find_last_not_of(' ') + 1 - first), 8);
}

// Steps through the members that belong to samples, as the webdataset package chooses them.
class Members {
 public:
  explicit Members(Bytes bytes) : bytes_(bytes) {}

  // Reads the next one's headers, and not yet its data. False at the end.
  bool next() {
    data();
    while (read_headers()) {
      if (is_file_ && split_name()) return true;
      data();
    }
    return false;
  }

  Bytes data() {
    const Bytes padded = take((unread_ + kBlock - 1) / kBlock * kBlock);
    return {padded.data, std::exchange(unread_, 0)};
  }

  size_t start() const { return start_; }
  Text key() const { return Text(name_).substr(0, dot_); }
  Text field() const { return Text(name_).substr(dot_ + 1); }

 private:
  Bytes take(uint64_t size) {
    if (size > bytes_.size - used_) throw Fault(Fault::kCutOff, used_ + size);
    used_ += size;
    return {bytes_.data + used_ - size, size};
  }

  bool read_headers() {
    // Zeros end an archive, but another may have been joined to it.
    while (used_ < bytes_.size && is_zeros(rest(kBlock))) used_ += rest(kBlock).size();
    if (used_ == bytes_.size) return false;
    start_ = used_;
    name_.clear();
    for (std::optional<uint64_t> stated_size;;) {
      const Bytes block = take(kBlock);
      const Text header = text_of(block);
      const auto size = header_number(header.substr(124, 12));
      if (!is_tar_header(block) || !size) throw Fault(Fault::kTarHeader);
      unread_ = *size;
      const char type = header[kTypeAt];
      if (type == 'L') {
        name_ = up_to_nul(text_of(data()));
      } else if (type == 'x' || type == 'X') {
        read_pax(text_of(data()), stated_size);
      } else if (type == 'K') {
        data();
      } else {
        if (name_.empty()) name_from(header);
        is_file_ = type == '0' || type == '\0' || type == '7';
        const bool has_data = type < '1' || type > '6';
        unread_ = has_data ? stated_size.value_or(unread_) : 0;
        return true;
      }
    }
  }

  void name_from(Text header) {
    const bool is_ustar = header.substr(257, 6) == Text("ustar\0", 6);  // GNU keeps times where the prefix is
    if (const Text prefix = up_to_nul(header.substr(345, 155)); is_ustar && !prefix.empty()) {
      name_.append(prefix).push_back('/');
    }
    name_.append(up_to_nul(header.substr(0, 100)));
  }

  // Each entry is "LENGTH keyword=value\n", and LENGTH counts all of that.
  void read_pax(Text entries, std::optional<uint64_t>& size) {
    while (!up_to_nul(entries.substr(0, 1)).empty()) {
      const size_t space = entries.find(' ');
      const auto length = number_in(entries.substr(0, space), 10);
      if (space == Text::npos || !length || *length > entries.size() || *length < space + 2) {
        throw Fault(Fault::kTarHeader);
      }
      const Text entry = entries.substr(space + 1, *length - space - 2);
      if (entry.substr(0, 5) == "path=") name_ = entry.substr(5);
      if (entry.substr(0, 5) == "size=" && !(size = number_in(entry.substr(5), 10))) throw Fault(Fault::kTarHeader);
      entries.remove_prefix(*length);
    }
  }

  // A hidden file is no field. Upstream takes macOS's `d/._a.jpg` for one, which splits the real sample.
  bool split_name() {
    const Text top = Text(name_).substr(0, name_.find('/'));
    const bool is_metadata = top.size() >= 4 && top.substr(0, 2) == "__" && top.substr(top.size() - 2) == "__";
    const size_t base = name_.rfind('/') + 1;
    dot_ = name_.find('.', base);
    if (is_metadata || dot_ == std::string::npos || dot_ == base) return false;
    for (size_t i = dot_; i < name_.size(); ++i) {
      if (name_[i] >= 'A' && name_[i] <= 'Z') name_[i] = static_cast<char>(name_[i] - 'A' + 'a');
    }
    return true;
  }

  Text rest(size_t most) const { return text_of(bytes_.from(used_)).substr(0, most); }
  static bool is_zeros(Text text) { return text.find_first_not_of('\0') == Text::npos; }

  Bytes bytes_;
  size_t used_ = 0, start_ = 0, dot_ = 0;
  uint64_t unread_ = 0;
  std::string name_;
  bool is_file_ = false;
};

}  // namespace

bool is_tar_header(Bytes bytes) {
  if (bytes.size < kBlock) return false;
  // The checksum counts its own field as spaces. Some old writers summed signed bytes.
  uint32_t sum = kChecksumSize * ' ', high_bytes = 0;
  for (size_t i = 0; i < kBlock; ++i) sum += bytes.data[i], high_bytes += bytes.data[i] >> 7;
  for (size_t i = 0; i < kChecksumSize; ++i) sum -= bytes.data[kChecksumAt + i];
  const auto stated = header_number(text_of(bytes).substr(kChecksumAt, kChecksumSize));
  return stated && (*stated == sum || *stated + 256 * high_bytes == sum) && *stated > 0;
}

size_t first_sample_size(Bytes bytes) {
  Members members(bytes);
  if (!members.next()) return 0;
  const std::string key(members.key());
  while (members.next()) {
    if (members.key() != key) return members.start();
  }
  return bytes.size;
}

void MembersDecoder::decode(Bytes payload, Column* columns) const {
  for (Members members(payload); members.next();) {
    if (columns[0].row_is_empty()) columns[0].add_string(bytes_of(members.key()));
    const auto wanted = std::find(fields_.begin(), fields_.end(), members.field());
    if (wanted == fields_.end()) {
      columns[1].add_string(bytes_of(members.field()));
    } else {
      columns[2 + (wanted - fields_.begin())].add_string(members.data());
    }
  }
}

}  // namespace shardloader
