// The Python binding of the scanners of text: lines, CSV and JSON arrays.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "binding.h"
#include "csv.h"
#include "json_array.h"
#include "lines.h"

namespace shardloader {
namespace {

using Numbers = std::vector<int64_t>;

// The starts and lines that `scan` adds, and what it returns.
template <typename Scan>
nb::tuple scanned(Scan scan) {
  Numbers starts, lines;
  const auto outcome = [&] {
    nb::gil_scoped_release released;
    return scan(starts, lines);
  }();
  return nb::make_tuple(to_numpy(std::move(starts)), to_numpy(std::move(lines)), outcome);
}

nb::bytes to_bytes(Bytes bytes) { return nb::bytes(bytes.data, bytes.size); }

nb::list csv_rows(const Input<uint8_t>& data, CsvDialect dialect, bool is_last, size_t most) {
  nb::list rows;
  CsvRow row;
  int64_t line = 1;
  for (size_t taken = 0; taken < data.size() && rows.size() < most;) {
    row.read(bytes_of(data).from(taken), dialect, is_last);
    if (row.state == CsvRow::kUnfinished || row.state == CsvRow::kOpenQuote) break;
    const int64_t next_line = line + 1 + row.line_breaks;
    if (!row.is_blank()) {
      nb::list cells;
      for (const Bytes cell : row.cells) cells.append(to_bytes(cell));
      rows.append(nb::make_tuple(cells, to_bytes(row.text), line, next_line, taken + row.size));
    }
    taken += row.size;
    line = next_line;
  }
  return rows;
}

Result<int64_t> join_rows(const Input<uint8_t>& data, const Input<int64_t>& offsets, CsvDialect dialect,
                          const InOut<uint8_t>& out) {
  std::vector<Bytes> spans;
  for (size_t row = 0; row + 1 < offsets.size(); ++row) {
    const auto start = static_cast<size_t>(offsets(row)), stop = static_cast<size_t>(offsets(row + 1));
    require(start <= stop && stop <= data.size(), "a span lies outside the data");
    spans.push_back({data.data() + start, stop - start});
  }
  require(out.size() >= data.size() + spans.size(), "the output is too small");
  Numbers joined;
  {
    nb::gil_scoped_release released;
    joined = join_csv_rows(spans, dialect, out.data());
  }
  return to_numpy(std::move(joined));
}

void bind_csv(nb::module_& m) {
  nb::class_<CsvDialect>(m, "CsvDialect").def(nb::init<uint8_t, bool>());
  nb::enum_<CsvRow::State>(m, "CsvState")
      .value("WHOLE", CsvRow::kWhole)
      .value("UNFINISHED", CsvRow::kUnfinished)
      .value("OPEN_QUOTE", CsvRow::kOpenQuote)
      .value("STRAY_QUOTE", CsvRow::kStrayQuote);
  nb::enum_<CellKind>(m, "CellKind", nb::is_arithmetic())
      .value("INTEGER", kInteger)
      .value("LONG_INTEGER", kLongInteger)
      .value("FLOAT", kFloat)
      .value("POINT_FLOAT", kPointFloat)
      .value("COMMA_FLOAT", kCommaFloat)
      .value("BOOLEAN", kBoolean)
      .value("NULL", kNull)
      .value("TEXT", kText)
      .value("ID", kId)
      .value("POINT_GROUP", kPointGroup)
      .value("COMMA_GROUP", kCommaGroup);
  nb::class_<CsvColumn>(m, "CsvColumn")
      .def_ro("kinds", &CsvColumn::kinds)
      .def_ro("numbers", &CsvColumn::numbers)
      .def_ro("texts", &CsvColumn::texts)
      .def_ro("odd_line", &CsvColumn::odd_line)
      .def_prop_ro("odd_cell", [](const CsvColumn& each) { return nb::bytes(each.odd_cell.data(), each.odd_cell.size()); });
  nb::class_<CsvScanner>(m, "CsvScanner")
      .def("__init__",
           [](CsvScanner* scanner, CsvDialect dialect, size_t width, const nb::bytes& header,
              std::vector<std::string> nulls, int64_t line) {
             new (scanner) CsvScanner(dialect, width, {header.c_str(), header.size()}, std::move(nulls), line);
           })
      .def("scan",
           [](CsvScanner& scanner, const Input<uint8_t>& text, bool is_last) {
             return scanned(
                 [&](Numbers& starts, Numbers& lines) { return scanner.scan(bytes_of(text), is_last, starts, lines); });
           })
      .def_prop_ro("columns", [](const CsvScanner& scanner) { return scanner.columns; })
      .def_ro("line", &CsvScanner::line)
      .def_ro("ragged_rows", &CsvScanner::ragged_rows)
      .def_ro("line_breaks", &CsvScanner::line_breaks)
      .def_ro("state", &CsvScanner::state);
  m.def(
      "parse_integers",
      [](const Input<uint8_t>& data, const Input<int64_t>& offsets, unsigned base, const InOut<uint64_t>& out) {
        require(offsets.size() == out.size() + 1 && base >= 2 && base <= 36, "wrong output size or base");
        return parse_integers(bytes_of(data), offsets.data(), out.size(), base, out.data());
      },
      nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert(), WithoutGil());
  m.def("csv_rows", &csv_rows);
  m.def("join_csv_rows", &join_rows, nb::arg(), nb::arg(), nb::arg(), nb::arg().noconvert());
}

}  // namespace

void bind_text(nb::module_& m) {
  nb::class_<LineScanner> line_scanner(m, "LineScanner");
  line_scanner.def(nb::init<>()).def("scan", [](LineScanner& scanner, const Input<uint8_t>& piece) {
    Numbers starts, lines;
    {
      nb::gil_scoped_release released;
      scanner.scan(bytes_of(piece), starts, lines);
    }
    return nb::make_tuple(to_numpy(std::move(starts)), to_numpy(std::move(lines)));
  });
  nb::enum_<JsonArrayScanner::State>(m, "JsonArrayState")
      .value("BEFORE", JsonArrayScanner::kBefore)
      .value("FIRST", JsonArrayScanner::kFirst)
      .value("WITHIN", JsonArrayScanner::kWithin)
      .value("BETWEEN", JsonArrayScanner::kBetween)
      .value("NEXT", JsonArrayScanner::kNext)
      .value("AFTER", JsonArrayScanner::kAfter);
  nb::class_<JsonArrayScanner>(m, "JsonArrayScanner")
      .def(nb::init<>())
      .def("scan",
           [](JsonArrayScanner& scanner, const Input<uint8_t>& piece) {
             return scanned([&](Numbers& starts, Numbers& lines) { return scanner.scan(bytes_of(piece), starts, lines); });
           })
      .def_ro("state", &JsonArrayScanner::state)
      .def_ro("line", &JsonArrayScanner::line);
  bind_csv(m);
}

}  // namespace shardloader
