// Finds the rows of CSV and TSV, and what their columns hold. pyarrow parses the values, by the same rules.
#pragma once

#include <string>
#include <vector>

#include "bytes.h"

namespace shardloader {

struct CsvDialect {
  uint8_t separator;
  bool has_quotes;
};

struct CsvRow {
  enum State { kWhole, kUnfinished, kOpenQuote, kStrayQuote };

  State state = kWhole;
  Bytes text;                // without a byte-order mark or its ending
  size_t size = 0;           // with them
  int64_t line_breaks = 0;   // within its quotes
  std::vector<Bytes> cells;  // without their outer quotes

  // Reads the row that `rest` begins with. More may follow unless that `is_last`.
  void read(Bytes rest, CsvDialect dialect, bool is_last);
  bool is_blank() const;
};

// What a cell may be. A column has the sum of its cells' kinds, and a blank cell has none.
enum CellKind {
  kInteger = 1,
  kLongInteger = 2,  // which a float would round
  kFloat = 4,        // with no decimal mark, as 1e5 or inf
  kPointFloat = 8,
  kCommaFloat = 16,
  kBoolean = 32,
  kNull = 64,
  kText = 128,
  kId = 256,          // digits that a number would change, as 007
  kPointGroup = 512,  // as 1.234, whose mark may be that of thousands
  kCommaGroup = 1024,
};

struct CsvColumn {
  int kinds = 0;
  int64_t numbers = 0, texts = 0;
  int64_t odd_line = 0;  // of its first cell that is text, or else of the first whose mark may be misread
  std::string odd_cell;
};

// Takes a file's rows a piece at a time. Blank rows and repeats of the header are no records.
class CsvScanner {
 public:
  CsvScanner(CsvDialect dialect, size_t width, std::string header, std::vector<std::string> nulls, int64_t first_line)
      : columns(width), line(first_line), dialect_(dialect), header_(std::move(header)), nulls_(std::move(nulls)) {}

  // Adds each record's start within `text`, and its line. Gives the size of the whole rows that it has taken.
  size_t scan(Bytes text, bool is_last, std::vector<int64_t>& starts, std::vector<int64_t>& lines);

  std::vector<CsvColumn> columns;
  int64_t line;  // of the next row
  int64_t ragged_rows = 0, line_breaks = 0;
  CsvRow::State state = CsvRow::kWhole;  // of the row that it stopped at

 private:
  int kind_of(Bytes cell) const;
  void add(Bytes cell, CsvColumn& column) const;

  CsvDialect dialect_;
  std::string header_;
  std::vector<std::string> nulls_;
  CsvRow row_;
};

// Reads each string as digits in a base, and an empty one as 0. Gives how many there are before the first bad one.
size_t parse_integers(Bytes data, const int64_t* offsets, size_t count, unsigned base, uint64_t* out);

// Writes the row that each span begins with, and a line feed. Gives where each starts, then where the last ends.
std::vector<int64_t> join_csv_rows(const std::vector<Bytes>& spans, CsvDialect dialect, uint8_t* out);

}  // namespace shardloader
