// The Python binding of the kernels that rearrange and plan.
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "arrays.h"
#include "binding.h"
#include "packing.h"
#include "permutation.h"
#include "rows.h"

using namespace nanobind::literals;

namespace shardloader {
namespace {

std::vector<Bytes> views_of(const std::vector<Input<uint8_t>>& arrays) {
  std::vector<Bytes> views;
  for (const auto& array : arrays) views.push_back(bytes_of(array));
  return views;
}

void bind_rows(nb::module_& m) {
  m.def(
      "locate",
      [](const Input<int64_t>& bounds, const Input<int64_t>& values, const InOut<int64_t>& out) {
        require(values.size() == out.size(), "wrong output size");
        locate(bounds.data(), bounds.size(), values.data(), values.size(), out.data());
      },
      "bounds"_a, "values"_a, "out"_a.noconvert(), WithoutGil());
  m.def(
      "fill_nulls",
      [](const std::vector<InOut<uint8_t>>& columns, const Input<uint8_t, 2>& valid,
         const std::vector<Input<uint8_t>>& fills) {
        require(columns.size() == valid.shape(0) && fills.size() == columns.size(), "the arrays differ in length");
        for (size_t i = 0, count = valid.shape(1); i < columns.size(); ++i) {
          fill_nulls({columns[i].data(), columns[i].size()}, valid.data() + i * count, count, bytes_of(fills[i]));
        }
      },
      "columns"_a.noconvert(), "valid"_a, "fills"_a, WithoutGil());
  m.def(
      "find_rows",
      [](const std::vector<std::tuple<int64_t, int64_t, std::optional<Input<int64_t>>>>& sources,
         const Input<int64_t>& numbers, const Input<int64_t>& rows, const InOut<int64_t>& starts,
         const InOut<int64_t>& sizes) {
        require(numbers.size() == rows.size() && starts.size() == rows.size() && sizes.size() == rows.size(),
                "the arrays differ in length");
        std::vector<RowPlaces> places;
        for (const auto& [width, stride, offsets] : sources) {
          places.push_back({width, stride, offsets ? offsets->data() : nullptr, offsets ? offsets->size() : 0});
        }
        find_rows(places, numbers.data(), rows.data(), rows.size(), starts.data(), sizes.data());
      },
      "sources"_a, "source_numbers"_a, "rows"_a, "starts"_a.noconvert(), "sizes"_a.noconvert(), WithoutGil());
  m.def(
      "take_rows",
      [](const std::vector<Input<uint8_t>>& sources, size_t stride, const Input<int64_t>& numbers,
         const Input<int64_t>& rows, const std::vector<size_t>& offsets, const std::vector<size_t>& widths,
         const std::vector<InOut<uint8_t>>& outs) {
        require(numbers.size() == rows.size() && offsets.size() == outs.size() && widths.size() == outs.size(),
                "the arrays differ in length");
        std::vector<Slice> slices;
        for (size_t i = 0; i < outs.size(); ++i) {
          slices.push_back({offsets[i], widths[i], {outs[i].data(), outs[i].size()}});
        }
        take_rows(views_of(sources), stride, numbers.data(), rows.data(), rows.size(), slices);
      },
      "sources"_a, "stride"_a, "source_numbers"_a, "rows"_a, "offsets"_a, "widths"_a, "outs"_a.noconvert(),
      WithoutGil());
  m.def(
      "take_columns",
      [](const std::vector<std::vector<Input<uint8_t>>>& sources, const std::vector<size_t>& widths,
         const Input<int64_t>& numbers, const Input<int64_t>& rows, const std::vector<InOut<uint8_t>>& outs) {
        require(numbers.size() == rows.size() && sources.size() == outs.size() && widths.size() == outs.size(),
                "the arrays differ in length");
        std::vector<Scattered> columns;
        for (size_t i = 0; i < outs.size(); ++i) {
          columns.push_back({views_of(sources[i]), widths[i], {outs[i].data(), outs[i].size()}});
        }
        take_columns(columns, numbers.data(), rows.data(), rows.size());
      },
      "sources"_a, "widths"_a, "source_numbers"_a, "rows"_a, "outs"_a.noconvert(), WithoutGil());
  m.def(
      "interleave",
      [](const std::vector<Input<uint8_t>>& columns, size_t count, const InOut<uint8_t>& out) {
        interleave(views_of(columns), count, {out.data(), out.size()});
      },
      "columns"_a, "count"_a, "out"_a.noconvert(), WithoutGil());
}

}  // namespace

void bind_arrays(nb::module_& m) {
  m.def(
      "pad",
      [](const Input<uint8_t>& values, const Input<int64_t, 2>& row_shapes, const std::vector<size_t>& shape,
         const Input<uint8_t>& fill, const InOut<uint8_t>& out, bool on_left) {
        require(row_shapes.shape(1) == shape.size(), "row shapes and the padded shape differ in rank");
        pad(bytes_of(values), row_shapes.data(), row_shapes.shape(0), shape, bytes_of(fill), on_left,
            {out.data(), out.size()});
      },
      "values"_a, "row_shapes"_a, "shape"_a, "fill"_a, "out"_a.noconvert(), "on_left"_a = false, WithoutGil());
  m.def("longest", [](const Input<int64_t, 2>& row_shapes) {
    std::vector<int64_t> shape(row_shapes.shape(1));
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      for (size_t row = 0; row < row_shapes.shape(0); ++row) shape[axis] = std::max(shape[axis], row_shapes(row, axis));
    }
    return shape;
  });
  m.def(
      "gather",
      [](const std::vector<Input<uint8_t>>& sources, const Input<int64_t>& numbers, const Input<int64_t>& starts,
         const Input<int64_t>& sizes, const InOut<uint8_t>& out) {
        require(numbers.size() == starts.size() && starts.size() == sizes.size(), "the ranges differ in length");
        gather(views_of(sources), numbers.data(), starts.data(), sizes.data(), sizes.size(), {out.data(), out.size()});
      },
      "sources"_a, "source_numbers"_a, "starts"_a, "sizes"_a, "out"_a.noconvert(), WithoutGil());
  m.def(
      "permute",
      [](const InOut<int64_t>& positions, uint64_t size, const RoundKeys& keys) {
        permute(positions.data(), positions.size(), size, keys);
      },
      "positions"_a.noconvert(), "size"_a, "keys"_a, WithoutGil());
  m.def(
      "permute_each",
      [](const InOut<int64_t>& positions, const Input<int64_t>& sizes, const Input<uint64_t>& keys) {
        require(positions.size() == sizes.size() && sizes.size() == keys.size(), "the arrays differ in length");
        permute_each(positions.data(), sizes.data(), keys.data(), positions.size());
      },
      "positions"_a.noconvert(), "sizes"_a, "keys"_a, WithoutGil());
  m.def(
      "best_fit",
      [](const Input<int64_t>& sizes, int64_t capacity, const InOut<int64_t>& bins) {
        require(sizes.size() == bins.size(), "each size needs a place for its bin");
        return best_fit(sizes.data(), sizes.size(), capacity, bins.data());
      },
      "sizes"_a, "capacity"_a, "bins"_a.noconvert(), WithoutGil());
  m.def(
      "number_segments",
      [](const Input<int64_t, 2>& sizes, const InOut<int32_t, 2>& ids, const InOut<int32_t, 2>& positions) {
        require(
            sizes.shape(0) == ids.shape(0) && ids.shape(0) == positions.shape(0) && ids.shape(1) == positions.shape(1),
            "the shapes differ");
        for (size_t row = 0, length = ids.shape(1); row < ids.shape(0); ++row) {
          number_segments(sizes.data() + row * sizes.shape(1), sizes.shape(1), length, ids.data() + row * length,
                          positions.data() + row * length);
        }
      },
      "sizes"_a, "ids"_a.noconvert(), "positions"_a.noconvert(), WithoutGil());
  bind_rows(m);
}

}  // namespace shardloader
