// A JSON file that is one array, whose objects are the records.
#pragma once

#include <vector>

#include "bytes.h"

namespace shardloader {

// Takes a file a piece at a time. It checks what lies between the objects, and leaves the rest to their parser.
class JsonArrayScanner {
 public:
  enum State { kBefore, kFirst, kWithin, kBetween, kNext, kAfter };

  // Adds where each object starts, and the number of its line. False if it has stopped at a byte that is out of place.
  bool scan(Bytes piece, std::vector<int64_t>& starts, std::vector<int64_t>& lines);

  State state = kBefore;
  int64_t line = 1;

 private:
  bool take_between(uint8_t byte);

  int64_t scanned_ = 0, depth_ = 0;
  bool is_in_string_ = false, is_escaped_ = false, follows_return_ = false;
};

// Without the comma, bracket and blanks that follow it.
Bytes array_item(Bytes text);

}  // namespace shardloader
