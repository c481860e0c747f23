#include "csv.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "lines.h"

namespace shardloader {
namespace {

std::string_view view_of(Bytes bytes) { return {reinterpret_cast<const char*>(bytes.data), bytes.size}; }

bool is_line_end(uint8_t byte) { return byte == '\n' || byte == '\r'; }

std::string_view trimmed(Bytes cell) {
  std::string_view text = view_of(cell);
  while (!text.empty() && (text.front() == ' ' || text.front() == '\t')) text.remove_prefix(1);
  while (!text.empty() && (text.back() == ' ' || text.back() == '\t')) text.remove_suffix(1);
  return text;
}

// From just within the opening quote. A quote that is written twice is part of the text.
const uint8_t* closing_quote(const uint8_t* at, const uint8_t* end) {
  while ((at = std::find(at, end, '"')) + 1 < end && at[1] == '"') at += 2;
  return at;
}

int64_t line_breaks_in(Bytes cell) {
  int64_t count = 0;
  for (size_t at = 0; at < cell.size; ++at) {
    count += cell.data[at] == '\r' || (cell.data[at] == '\n' && (at == 0 || cell.data[at - 1] != '\r'));
  }
  return count;
}

std::string_view take_digits(std::string_view& text) {
  size_t count = 0;
  while (count < text.size() && text[count] >= '0' && text[count] <= '9') ++count;
  const std::string_view digits = text.substr(0, count);
  text.remove_prefix(count);
  return digits;
}

bool take(std::string_view& text, char wanted) {
  const bool is_there = !text.empty() && text.front() == wanted;
  text.remove_prefix(is_there);
  return is_there;
}

int number_kind(std::string_view text) {
  const bool has_plus = take(text, '+');
  if (!has_plus) take(text, '-');
  if (text == "inf" || text == "Inf" || text == "Infinity" || text == "nan" || text == "NaN") return kFloat;
  const std::string_view whole = take_digits(text);
  if (has_plus || (whole.size() > 1 && whole.front() == '0')) return text.empty() && !whole.empty() ? kId : kText;
  if (text.empty() && !whole.empty()) {
    if (whole.size() <= 15) return kInteger;
    return whole.size() < 19 || (whole.size() == 19 && whole <= "9223372036854775807") ? kLongInteger : kId;
  }
  const bool has_comma = !whole.empty() && take(text, ','), has_point = !has_comma && take(text, '.');
  const size_t fraction = take_digits(text).size();
  if (fraction == 0 && (has_comma || whole.empty())) return kText;
  if (fraction == 3 && text.empty() && !whole.empty() && whole.size() <= 3 && whole != "0") {
    return has_comma ? kCommaGroup : kPointGroup;
  }
  if (take(text, 'e') || take(text, 'E')) {
    if (!take(text, '-')) take(text, '+');
    const size_t digits = take_digits(text).size();
    if (digits == 0 || digits > 3) return kText;
  }
  return !text.empty() ? kText : has_comma ? kCommaFloat : has_point ? kPointFloat : kFloat;
}

}  // namespace

void CsvRow::read(Bytes rest, CsvDialect dialect, bool is_last) {
  const uint8_t* const start = rest.data + 3 * (view_of(rest).substr(0, 3) == "\xEF\xBB\xBF");
  const uint8_t *at = start, *const end = rest.end();
  cells.clear();
  state = kWhole;
  line_breaks = 0;
  for (;; ++at) {
    const uint8_t* first = at;
    const bool is_quoted = dialect.has_quotes && at < end && *at == '"';
    if (is_quoted) {
      at = closing_quote(++first, end);
      if (at == end) {
        state = is_last ? kOpenQuote : kUnfinished;
        return;
      }
      cells.push_back({first, static_cast<size_t>(at - first)});
      line_breaks += line_breaks_in(cells.back());
      first = ++at;
    }
    while (at < end && *at != dialect.separator && !is_line_end(*at)) ++at;
    const Bytes plain{first, static_cast<size_t>(at - first)};
    if (!is_quoted) cells.push_back(plain);
    if (is_quoted && !trimmed(plain).empty()) state = kStrayQuote;
    if (at == end || *at != dialect.separator) break;
  }
  text = {start, static_cast<size_t>(at - start)};
  if (!is_last && (at == end || (at + 1 == end && *at == '\r'))) state = kUnfinished;
  const bool has_both = end - at > 1 && at[0] == '\r' && at[1] == '\n';
  size = static_cast<size_t>(at - rest.data) + (at < end) + has_both;
}

bool CsvRow::is_blank() const {
  // Writers quote a lone empty value, so that it is not taken for an empty line.
  if (cells.size() == 1) return trimmed(text).empty();
  return std::all_of(cells.begin(), cells.end(), [](Bytes cell) { return trimmed(cell).empty(); });
}

int CsvScanner::kind_of(Bytes cell) const {
  const std::string_view text = trimmed(cell);
  if (text.empty()) return 0;
  if (const int kind = number_kind(text); kind != kText) return kind;
  for (const char* word : {"true", "True", "TRUE", "false", "False", "FALSE"}) {
    if (text == word) return kBoolean;
  }
  return std::find(nulls_.begin(), nulls_.end(), text) == nulls_.end() ? kText : kNull;
}

void CsvScanner::add(Bytes cell, CsvColumn& column) const {
  constexpr int64_t kPlainlyText = 1000;
  constexpr size_t kLongestShown = 40;
  if (column.texts > kPlainlyText + column.numbers) return;
  const int kind = kind_of(cell);
  if (kind == kText ? !column.texts : kind & (kCommaFloat | kCommaGroup | kPointGroup) && !column.odd_line) {
    column.odd_line = line;
    column.odd_cell = view_of(cell).substr(0, kLongestShown);
  }
  column.kinds |= kind;
  column.texts += kind == kText;
  column.numbers += (kind & ~(kText | kNull | kBoolean | kId)) != 0;
}

size_t CsvScanner::scan(Bytes text, bool is_last, std::vector<int64_t>& starts, std::vector<int64_t>& lines) {
  size_t taken = 0;
  for (state = CsvRow::kWhole; taken < text.size; taken += row_.size) {
    row_.read(text.from(taken), dialect_, is_last);
    if ((state = row_.state) != CsvRow::kWhole) break;
    if (!row_.is_blank() && view_of(row_.text) != header_) {
      starts.push_back(row_.text.data - text.data);
      lines.push_back(line);
      const bool is_ragged = row_.cells.size() != columns.size();
      ragged_rows += is_ragged;
      for (size_t column = 0; !is_ragged && column < columns.size(); ++column) add(row_.cells[column], columns[column]);
    }
    line += 1 + row_.line_breaks;
    line_breaks += row_.line_breaks;
  }
  return taken;
}

size_t parse_integers(Bytes data, const int64_t* offsets, size_t count, unsigned base, uint64_t* out) {
  // A table, since the branch between digits and letters is taken at random.
  std::array<uint8_t, 256> digits;
  digits.fill(0xFF);
  for (uint8_t digit = 0; digit < 36; ++digit) {
    digits[digit < 10 ? '0' + digit : 'a' + digit - 10] = digits[digit < 10 ? '0' + digit : 'A' + digit - 10] = digit;
  }
  for (size_t number = 0; number < count; ++number) {
    const auto start = static_cast<size_t>(offsets[number]), stop = static_cast<size_t>(offsets[number + 1]);
    require(start <= stop && stop <= data.size, "a string lies outside the data");
    uint64_t value = 0;
    const bool may_overflow = stop - start > 12;
    for (size_t at = start; at < stop; ++at) {
      const uint8_t digit = digits[data.data[at]];
      if (digit >= base || (may_overflow && value > (UINT64_MAX - digit) / base)) return number;
      value = value * base + digit;
    }
    out[number] = value;
  }
  return count;
}

std::vector<int64_t> join_csv_rows(const std::vector<Bytes>& spans, CsvDialect dialect, uint8_t* out) {
  std::vector<int64_t> offsets{0};
  CsvRow row;
  for (const Bytes span : spans) {
    Bytes text = first_line(span);
    if (dialect.has_quotes && view_of(text).find('"') != std::string_view::npos) {
      row.read(span, dialect, true);
      text = row.state == CsvRow::kOpenQuote ? span : row.text;
    }
    *std::copy_n(text.data, text.size, out + offsets.back()) = '\n';
    offsets.push_back(offsets.back() + static_cast<int64_t>(text.size) + 1);
  }
  return offsets;
}

}  // namespace shardloader
