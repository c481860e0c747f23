// Decodes any protobuf message into columns, following a table made from its descriptor.
// The table is a tree of nodes, one for each message on the way to a wanted field; see
// workers/decoders/message_table.py.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "decoder.h"

namespace shardloader {

// How a value is stored and how wide it is in its column.
enum class Encoding { kBool, kVarint32, kVarint64, kZigzag32, kZigzag64, kFixed32, kFixed64, kDelimited };

constexpr int kNone = -1;

// What to do with one field of a message. With none of column, child or map, it is only skipped.
struct Rule {
  uint32_t number;
  Encoding encoding;
  bool repeated;
  int column;  // receives the values
  int child;   // the node that decodes the nested message
  int map;
  int oneof;
};

struct Node {
  std::vector<Rule> rules;
  std::vector<int> columns;  // all those filled at or below this node
};

// A map with string keys.
struct Map {
  std::vector<std::pair<std::string, int>> entries;  // key, and the node that decodes its entry
  int other_keys;                                    // the column that receives the keys not listed
};

struct Oneof {
  int chosen;                // the column that receives the number of the field that is set
  std::vector<int> columns;  // all those filled by its fields
};

class MessageDecoder : public Decoder {
 public:
  // Node 0 is the root. Throws std::invalid_argument if the table is inconsistent.
  MessageDecoder(std::vector<size_t> widths, std::vector<Node> nodes, std::vector<Map> maps,
                 std::vector<Oneof> oneofs);
  MessageDecoder(const MessageDecoder&) = delete;

  std::vector<size_t> widths() const override { return widths_; }
  void decode(Bytes payload, Column* columns) const override { decode_node(0, payload, columns); }

 private:
  void check_table() const;
  void decode_node(int node, Bytes message, Column* columns) const;
  void decode_entry(int map, Bytes entry, Column* columns) const;
  void choose(const Rule& rule, Column* columns) const;

  std::vector<size_t> widths_;
  std::vector<Node> nodes_;
  std::vector<Map> maps_;
  std::vector<Oneof> oneofs_;
  std::vector<std::unordered_map<std::string_view, int>> entry_nodes_;  // views of maps_
};

}  // namespace shardloader
