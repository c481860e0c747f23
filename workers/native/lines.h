// Text with a record on each line that isn't blank. Lines end in LF, CRLF or CR.
#pragma once

#include <vector>

#include "bytes.h"

namespace shardloader {

// Takes a file a piece at a time and keeps none of it, so that an endless line costs no memory.
class LineScanner {
 public:
  // Adds where each record starts, past blanks and byte-order marks, and the number of its line.
  void scan(Bytes piece, std::vector<int64_t>& starts, std::vector<int64_t>& lines);

 private:
  int64_t scanned_ = 0, line_ = 1;
  int mark_bytes_ = 0;  // how much of a byte-order mark has just been passed
  bool is_in_record_ = false, follows_return_ = false;
};

// Without its ending.
Bytes first_line(Bytes text);

}  // namespace shardloader
