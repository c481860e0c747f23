// What the Python bindings share.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "bytes.h"

namespace shardloader {

namespace nb = nanobind;

template <typename T, size_t Rank = 1>
using Input = nb::ndarray<const T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
template <typename T, size_t Rank = 1>
using InOut = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

inline Bytes bytes_of(const Input<uint8_t>& array) { return {array.data(), array.size()}; }

void bind_arrays(nb::module_& m);
void bind_images(nb::module_& m);

}  // namespace shardloader
