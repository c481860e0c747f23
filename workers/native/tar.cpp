#include "tar.h"

#include <algorithm>
#include <unordered_set>

namespace shardloader {
namespace {

using Text = std::string_view;

Bytes bytes_of(Text text) { return {reinterpret_cast<const uint8_t*>(text.data()), text.size()}; }
Text key_of(const TarMember& member) { return Text(member.name).substr(0, key_size(member.name)); }

}  // namespace

// A hidden file is no field. Upstream takes macOS's `d/._a.jpg` for one, which splits the real sample.
size_t key_size(Text name) {
  const Text top = name.substr(0, name.find('/'));
  const bool is_metadata = top.size() >= 4 && top.substr(0, 2) == "__" && top.substr(top.size() - 2) == "__";
  const size_t base = name.rfind('/') + 1, dot = name.find('.', base);
  return is_metadata || dot == Text::npos || dot == base ? 0 : dot;
}

std::vector<int64_t> TarListing::scan(Bytes bytes, uint64_t offset) {
  while (!members_.empty() && members_.back().start >= offset) members_.pop_back();
  std::vector<int64_t> starts{0};
  std::string run_key;
  try {
    for (TarMembers each(bytes); each.next();) {
      const bool has_contents = each.member.kind == TarMember::kFile || each.member.kind == TarMember::kSparse;
      if (const Text key = key_of(each.member); has_contents && !key.empty() && key != run_key) {
        if (!run_key.empty()) starts.push_back(static_cast<int64_t>(each.member.start));
        run_key = key;
      }
      each.data();
      TarMember& listed = members_.emplace_back(each.member);
      listed.start += offset, listed.stop += offset, listed.data_start += offset;
    }
  } catch (Fault& fault) {
    fault.row = starts.size() - 1;
    fault.offset = static_cast<uint64_t>(starts.back());
    if (fault.kind == Fault::kCutOff) fault.needed -= fault.offset;
    throw;
  }
  if (run_key.empty()) starts.clear();
  starts.push_back(static_cast<int64_t>(bytes.size));
  return starts;
}

bool TarListing::is_plain() const {
  std::unordered_set<Text> keys(members_.size());
  Text run_key;
  for (const TarMember& member : members_) {
    if (member.kind == TarMember::kContinued) return false;
    const Text key = key_of(member);
    if (member.kind == TarMember::kOther || key.empty()) continue;
    if (member.kind != TarMember::kFile || (key != run_key && !keys.insert(key).second)) return false;
    run_key = key;
  }
  return true;
}

void MembersDecoder::decode(Bytes payload, Column* columns) const {
  for (TarMembers each(payload); each.next();) {
    const Text key = key_of(each.member);
    if (each.member.kind != TarMember::kFile || key.empty()) continue;
    if (columns[0].row_is_empty()) columns[0].add_string(bytes_of(key));
    std::string& name = each.member.name;
    for (size_t i = key.size(); i < name.size(); ++i) {
      if (name[i] >= 'A' && name[i] <= 'Z') name[i] = static_cast<char>(name[i] - 'A' + 'a');
    }
    const Text field = Text(name).substr(key.size() + 1);
    const auto wanted = std::find(fields_.begin(), fields_.end(), field);
    if (wanted == fields_.end()) {
      columns[1].add_string(bytes_of(field));
    } else {
      columns[2 + (wanted - fields_.begin())].add_string(each.data());
    }
  }
}

}  // namespace shardloader
