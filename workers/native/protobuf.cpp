#include "protobuf.h"

#include <stdexcept>

#include "varints.h"
#include "wire.h"

namespace shardloader {
namespace {

template <typename T>
const T& item(const std::vector<T>& items, int number) {
  return items[static_cast<size_t>(number)];
}

size_t width_of(Encoding encoding) {
  switch (encoding) {
    case Encoding::kBool:
      return 1;
    case Encoding::kVarint32:
    case Encoding::kZigzag32:
    case Encoding::kFixed32:
      return 4;
    case Encoding::kDelimited:
      return 0;
    default:
      return 8;
  }
}

uint32_t wire_type_of(Encoding encoding) {
  switch (encoding) {
    case Encoding::kFixed32:
      return wire::kFixed32;
    case Encoding::kFixed64:
      return wire::kFixed64;
    case Encoding::kDelimited:
      return wire::kDelimited;
    default:
      return wire::kVarint;
  }
}

// A field with the wrong wire type counts as unknown, as it does in the protobuf runtime.
const Rule* find_rule(const Node& node, wire::Tag tag) {
  for (const Rule& rule : node.rules) {
    if (rule.number != tag.number) continue;
    const bool packed = rule.repeated && tag.type == wire::kDelimited;
    return packed || tag.type == wire_type_of(rule.encoding) ? &rule : nullptr;
  }
  return nullptr;
}

void clear_rows(const std::vector<int>& numbers, Column* columns) {
  for (int number : numbers) columns[number].clear_row();
}

template <typename T>
T unzigzag(T value) {
  return (value >> 1) ^ (T{0} - (value & 1));
}

template <typename Convert>
void add_varints(wire::Reader& in, bool packed, Column& column, bool is_plain, Convert convert) {
  if (!packed) return column.add_number(convert(in.varint()));
  constexpr size_t kWidth = sizeof(convert(0));
  const Bytes rest = is_plain ? add_short_varints(in.delimited(), column) : in.delimited();
  for (wire::PackedVarints varints(rest); !varints.done();) {
    const size_t size = varints.open_window() * kWidth;
    uint8_t* out = column.values.reserve(size);
    varints.read_window([&](uint64_t varint) {
      const auto number = convert(varint);
      std::memcpy(out, &number, kWidth);
      out += kWidth;
    });
    column.values.commit(size);
  }
}

void add_values(Encoding encoding, wire::Reader& in, bool packed, Column& column) {
  switch (encoding) {
    case Encoding::kBool:
      return add_varints(in, packed, column, false, [](uint64_t v) { return static_cast<uint8_t>(v != 0); });
    case Encoding::kVarint32:
      return add_varints(in, packed, column, true, [](uint64_t v) { return static_cast<uint32_t>(v); });
    case Encoding::kVarint64:
      return add_varints(in, packed, column, true, [](uint64_t v) { return v; });
    case Encoding::kZigzag32:
      return add_varints(in, packed, column, false, [](uint64_t v) { return unzigzag(static_cast<uint32_t>(v)); });
    case Encoding::kZigzag64:
      return add_varints(in, packed, column, false, [](uint64_t v) { return unzigzag(v); });
    case Encoding::kFixed32:
    case Encoding::kFixed64: {
      const Bytes numbers = packed ? in.delimited() : in.take(column.width);
      if (numbers.size & (column.width - 1)) wire::malformed();
      return column.values.append(numbers);
    }
    case Encoding::kDelimited:
      return column.add_string(in.delimited());
  }
}

void require(bool holds) {
  if (!holds) throw std::invalid_argument("inconsistent message table");
}

}  // namespace

MessageDecoder::MessageDecoder(std::vector<size_t> widths, std::vector<Node> nodes, std::vector<Map> maps,
                               std::vector<Oneof> oneofs)
    : widths_(std::move(widths)), nodes_(std::move(nodes)), maps_(std::move(maps)), oneofs_(std::move(oneofs)) {
  check_table();
  for (const Map& map : maps_) entry_nodes_.emplace_back(map.entries.begin(), map.entries.end());
}

void MessageDecoder::check_table() const {
  const auto within = [](int number, const auto& items) { return static_cast<size_t>(number) < items.size(); };
  const auto has_width = [&](int column, size_t width) {
    return within(column, widths_) && item(widths_, column) == width;
  };
  require(!nodes_.empty());
  for (size_t width : widths_) require(width == 0 || width == 1 || width == 4 || width == 8);
  for (const Oneof& oneof : oneofs_) {
    require(has_width(oneof.chosen, 4));
    for (int column : oneof.columns) require(within(column, widths_));
  }
  for (int number = 0; within(number, nodes_); ++number) {
    // Children come after their parents, so the table bounds the recursion whatever the input.
    const auto is_below = [&](int node) { return node > number && within(node, nodes_); };
    for (int column : item(nodes_, number).columns) require(within(column, widths_));
    for (const Rule& rule : item(nodes_, number).rules) {
      require(rule.column == kNone || has_width(rule.column, width_of(rule.encoding)));
      require(rule.oneof == kNone || within(rule.oneof, oneofs_));
      require(rule.child == kNone || is_below(rule.child));
      if (rule.map == kNone) continue;
      require(within(rule.map, maps_));
      const Map& map = item(maps_, rule.map);
      require(map.other_keys == kNone || has_width(map.other_keys, 0));
      for (const auto& entry : map.entries) require(is_below(entry.second));
    }
  }
}

void MessageDecoder::decode_node(int node, Bytes message, Column* columns) const {
  for (wire::Reader in(message); !in.done();) {
    const wire::Tag tag = in.tag();
    const Rule* rule = find_rule(item(nodes_, node), tag);
    if (!rule) {
      in.skip(tag);
      continue;
    }
    if (rule->oneof != kNone) choose(*rule, columns);
    if (rule->child != kNone) {
      decode_node(rule->child, in.delimited(), columns);
    } else if (rule->map != kNone) {
      decode_entry(rule->map, in.delimited(), columns);
    } else if (rule->column != kNone) {
      Column& column = columns[rule->column];
      if (!rule->repeated) column.clear_row();
      add_values(rule->encoding, in, tag.type == wire::kDelimited, column);
    } else {
      in.skip(tag);
    }
  }
}

void MessageDecoder::decode_entry(int map, Bytes entry, Column* columns) const {
  // The key may follow the value, so it is found first.
  Bytes key{entry.data, 0};
  for (wire::Reader in(entry); !in.done();) {
    const wire::Tag tag = in.tag();
    if (tag.number == 1 && tag.type == wire::kDelimited) {
      key = in.delimited();
    } else {
      in.skip(tag);
    }
  }
  const auto& wanted = item(entry_nodes_, map);
  const auto found = wanted.find({reinterpret_cast<const char*>(key.data), key.size});
  if (found != wanted.end()) {
    clear_rows(item(nodes_, found->second).columns, columns);  // the last entry for a key wins
    decode_node(found->second, entry, columns);
  } else if (const int other_keys = item(maps_, map).other_keys; other_keys != kNone) {
    columns[other_keys].add_string(key);
  }
}

// Setting one field of a oneof discards another; setting the same one again merges.
void MessageDecoder::choose(const Rule& rule, Column* columns) const {
  const Oneof& oneof = item(oneofs_, rule.oneof);
  Column& chosen = columns[oneof.chosen];
  if (!chosen.row_is_empty()) {
    if (load<uint32_t>(chosen.values.data() + chosen.values.size() - 4) == rule.number) return;
    chosen.clear_row();
    clear_rows(oneof.columns, columns);
  }
  chosen.add_number(rule.number);
}

}  // namespace shardloader
