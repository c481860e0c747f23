// What the Python bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

#include "bytes.h"

namespace shardloader {

namespace nb = nanobind;

template <typename T, size_t Rank = 1>
using Input = nb::ndarray<const T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
template <typename T, size_t Rank = 1>
using InOut = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

inline Bytes bytes_of(const Input<uint8_t>& array) { return {array.data(), array.size()}; }

template <typename T>
using Result = nb::ndarray<nb::numpy, T, nb::ndim<1>>;

inline Result<int64_t> to_numpy(std::vector<int64_t>&& numbers) {
  auto* kept = new std::vector<int64_t>(std::move(numbers));
  nb::capsule owner(kept, [](void* vector) noexcept { delete static_cast<std::vector<int64_t>*>(vector); });
  return Result<int64_t>(kept->data(), {kept->size()}, owner);
}

void bind_arrays(nb::module_& m);
void bind_images(nb::module_& m);
void bind_mappings(nb::module_& m);
void bind_tar(nb::module_& m);
void bind_text(nb::module_& m);

}  // namespace shardloader
