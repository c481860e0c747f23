#include "tar_members.h"

#include <algorithm>
#include <charconv>

namespace shardloader {
namespace {

using Text = std::string_view;

constexpr size_t kBlock = 512, kChecksumAt = 148, kChecksumSize = 8, kTypeAt = 156;
constexpr uint64_t kLargestSize = uint64_t{1} << 62;

Text text_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data), bytes.size}; }
Text up_to_nul(Text text) { return text.substr(0, text.find('\0')); }
uint64_t padded(uint64_t size) { return (size + kBlock - 1) / kBlock * kBlock; }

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

uint64_t required(std::optional<uint64_t> number) {
  if (!number) throw Fault(Fault::kTarHeader);
  return *number;
}

// Removes a decimal number, and any separator after it, from the front of the text.
uint64_t take_decimal(Text& text, char separator) {
  const Text digits = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(digits.size() + 1, text.size()));
  return required(number_in(digits, 10));
}

TarMember::Kind kind_of(char type) {
  switch (type) {
    case '\0':
    case '0':
    case '7':
      return TarMember::kFile;
    case '1':
      return TarMember::kHardLink;
    case '2':
      return TarMember::kSymbolicLink;
    case 'S':
      return TarMember::kSparse;
    case 'M':
      return TarMember::kContinued;
    default:
      return TarMember::kOther;
  }
}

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

bool TarMembers::next() {
  if (is_unread_) data();
  // Zeros end an archive, but another may have been joined to it.
  for (; used_ < bytes_.size; used_ = std::min(used_ + kBlock, bytes_.size)) {
    if (text_of(bytes_.from(used_)).substr(0, kBlock).find_first_not_of('\0') != Text::npos) break;
  }
  if (used_ == bytes_.size) return false;
  member.kind = TarMember::kOther;
  member.start = used_;
  member.name.clear();
  member.link.clear();
  member.regions.clear();
  member.sparse_size = 0;
  stated_size_.reset();
  has_regions_in_data_ = false;
  for (;;) {
    const Bytes block = take(kBlock);
    if (!is_tar_header(block)) throw Fault(Fault::kTarHeader);
    const Text header = text_of(block);
    const uint64_t size = required(header_number(header.substr(124, 12)));
    const char type = header[kTypeAt];
    if (type == 'L') {
      member.name = up_to_nul(take_padded(size));
    } else if (type == 'K') {
      member.link = up_to_nul(take_padded(size));
    } else if (type == 'x' || type == 'X') {
      read_pax(take_padded(size));
    } else {
      const bool has_data = type < '1' || type > '6';
      member.data_size = has_data ? stated_size_.value_or(size) : 0;
      read_last_header(header);
      return is_unread_ = true;
    }
  }
}

Bytes TarMembers::data() {
  Text data = take_padded(member.data_size);
  if (has_regions_in_data_) data = without_regions(data);
  is_unread_ = false;
  const auto* first = reinterpret_cast<const uint8_t*>(data.data());
  member.data_start = static_cast<uint64_t>(first - bytes_.data);
  member.data_size = data.size();
  member.stop = used_;
  return {first, data.size()};
}

Bytes TarMembers::take(uint64_t size) {
  if (size > bytes_.size - used_) throw Fault(Fault::kCutOff, used_ + size);
  used_ += size;
  return {bytes_.data + used_ - size, size};
}

Text TarMembers::take_padded(uint64_t size) { return text_of(take(padded(size))).substr(0, size); }

void TarMembers::read_last_header(Text header) {
  if (member.name.empty()) {
    const bool is_ustar = header.substr(257, 6) == Text("ustar\0", 6);  // GNU keeps times where the prefix is
    if (const Text prefix = up_to_nul(header.substr(345, 155)); is_ustar && !prefix.empty()) {
      member.name.append(prefix).push_back('/');
    }
    member.name.append(up_to_nul(header.substr(0, 100)));
  }
  if (member.link.empty() && header[157]) member.link = up_to_nul(header.substr(157, 100));
  const char type = header[kTypeAt];
  if (member.kind != TarMember::kSparse) member.kind = kind_of(type);
  if (type == 'S') read_gnu_regions(header);
  // In pax, only a global header tells the rest of a file from a whole one.
  if (type == 'g' && text_of(bytes_.from(used_)).substr(0, member.data_size).find(" GNU.volume.offset=") != Text::npos) {
    member.kind = TarMember::kContinued;
  }
}

// Each entry is "LENGTH keyword=value\n", and LENGTH counts all of that.
void TarMembers::read_pax(Text entries) {
  std::optional<Text> sparse_name;
  while (!up_to_nul(entries.substr(0, 1)).empty()) {
    const size_t space = entries.find(' ');
    const uint64_t length = required(number_in(entries.substr(0, space), 10));
    if (space == Text::npos || length > entries.size() || length < space + 2) throw Fault(Fault::kTarHeader);
    const Text entry = entries.substr(space + 1, length - space - 2), keyword = entry.substr(0, entry.find('='));
    Text value = entry.substr(std::min(keyword.size() + 1, entry.size()));
    entries.remove_prefix(length);
    if (keyword == "path") {
      member.name = value;
    } else if (keyword == "linkpath") {
      member.link = value;
    } else if (keyword == "size") {
      stated_size_ = required(number_in(value, 10));
    } else if (keyword == "GNU.sparse.name") {
      sparse_name = value;
    } else if (keyword == "GNU.sparse.size" || keyword == "GNU.sparse.realsize") {
      member.kind = TarMember::kSparse;
      member.sparse_size = required(number_in(value, 10));
    } else if (keyword == "GNU.sparse.offset" || keyword == "GNU.sparse.numbytes" || keyword == "GNU.sparse.map") {
      while (!value.empty()) member.regions.push_back(take_decimal(value, ','));
    } else if (keyword == "GNU.sparse.major") {
      has_regions_in_data_ = value != "0";
    }
  }
  if (sparse_name) member.name = *sparse_name;
}

// The header lists four, and each block that follows 21. The byte after a list says whether there is another block.
void TarMembers::read_gnu_regions(Text header) {
  constexpr size_t kNumber = 12, kRegion = 2 * kNumber;
  member.sparse_size = required(header_number(header.substr(483, kNumber)));
  for (Text list = header.substr(386, 4 * kRegion + 1);; list = text_of(take(kBlock)).substr(0, 21 * kRegion + 1)) {
    for (size_t at = 0; at + kRegion < list.size() && list[at]; at += kRegion) {
      member.regions.push_back(required(header_number(list.substr(at, kNumber))));
      member.regions.push_back(required(header_number(list.substr(at + kNumber, kNumber))));
    }
    if (!list.back()) return;
  }
}

// In version 1.0 the data opens with the count of the regions, and their numbers. Each has a line, and zeros follow.
Text TarMembers::without_regions(Text data) {
  Text rest = data;
  for (uint64_t left = 2 * take_decimal(rest, '\n'); left; --left) member.regions.push_back(take_decimal(rest, '\n'));
  return data.substr(std::min<uint64_t>(padded(data.size() - rest.size()), data.size()));
}

}  // namespace shardloader
