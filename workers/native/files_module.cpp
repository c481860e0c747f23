// The Python binding of mappings, and of the listing of tar files.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include "arrays.h"
#include "binding.h"
#include "mappings.h"
#include "tar.h"

using namespace nanobind::literals;

namespace shardloader {
namespace {

[[noreturn]] void raise_from_errno() {
  PyErr_SetFromErrno(PyExc_OSError);
  throw nb::python_error();
}

// Unlike Python's mmap, these hold no descriptor, so thousands of files can stay mapped.
Result<const uint8_t> map_readable(int descriptor, size_t size) {
  const uint8_t* memory = map_file(descriptor, size);
  if (!memory) raise_from_errno();
  nb::capsule owner(memory, [](void* start) noexcept { unmap_file(static_cast<const uint8_t*>(start)); });
  return Result<const uint8_t>(memory, {size}, owner);
}

Result<uint8_t> map_writable(int descriptor, size_t size) {
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) raise_from_errno();
  nb::capsule owner(new Output{static_cast<uint8_t*>(memory), size}, [](void* pointer) noexcept {
    const std::unique_ptr<Output> mapping(static_cast<Output*>(pointer));
    munmap(mapping->data, mapping->size);
  });
  return Result<uint8_t>(memory, {size}, owner);
}

// An empty array's address may be just past its own memory, and so in another's.
const uint8_t* address_of(const Input<uint8_t>& data) { return data.size() ? data.data() : nullptr; }

bool try_to_gather(const Input<uint8_t>& source, const Input<int64_t>& starts, const Input<int64_t>& sizes,
                   const InOut<uint8_t>& out) {
  require(starts.size() == sizes.size(), "the ranges differ in length");
  catch_mapping_failures();
  nb::gil_scoped_release released;
  const std::vector<Bytes> sources{bytes_of(source)};
  const std::vector<int64_t> numbers(sizes.size());
  return try_reading(
      [&] { gather(sources, numbers.data(), starts.data(), sizes.data(), sizes.size(), {out.data(), out.size()}); });
}

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

}  // namespace

void bind_mappings(nb::module_& m) {
  m.def("map_readable", &map_readable);
  m.def("map_writable", &map_writable);
  m.def("catch_mapping_failures", &catch_mapping_failures);
  m.def("try_to_gather", &try_to_gather, "source"_a, "starts"_a, "sizes"_a, "out"_a.noconvert());
  m.def("has_failed", [](const Input<uint8_t>& data) { return has_failed(address_of(data)); });
  nb::class_<Watch>(m, "Watch")
      .def(nb::init<>())
      .def("add", [](Watch& watch, const Input<uint8_t>& data, int64_t tag) { watch.add(address_of(data), tag); })
      .def_prop_ro("failed", [](const Watch& watch) {
        const int64_t tag = watch.failed();
        return tag == Watch::kSound ? std::nullopt : std::optional(tag);
      });
}

void bind_tar(nb::module_& m) {
  m.def("is_tar_header", [](const Input<uint8_t>& data) { return is_tar_header(bytes_of(data)); });
  nb::enum_<TarMember::Kind>(m, "MemberKind")
      .value("FILE", TarMember::kFile)
      .value("SPARSE", TarMember::kSparse)
      .value("HARD_LINK", TarMember::kHardLink)
      .value("SYMBOLIC_LINK", TarMember::kSymbolicLink)
      .value("CONTINUED", TarMember::kContinued)
      .value("OTHER", TarMember::kOther);
  nb::class_<TarListing>(m, "TarListing")
      .def(nb::init<>())
      .def("scan",
           [](TarListing& listing, const Input<uint8_t>& data, uint64_t offset) {
             std::vector<int64_t> starts;
             {
               nb::gil_scoped_release released;
               starts = listing.scan(bytes_of(data), offset);
             }
             return to_numpy(std::move(starts));
           })
      .def("is_plain", &TarListing::is_plain, WithoutGil())
      .def("members", [](const TarListing& listing) {
        nb::list members;
        for (const TarMember& each : listing.members()) {
          members.append(nb::make_tuple(each.kind, to_bytes(each.name), key_size(each.name), to_bytes(each.link),
                                        each.start, each.stop, each.data_start, each.data_size, each.sparse_size,
                                        each.regions));
        }
        return members;
      });
}

}  // namespace shardloader
