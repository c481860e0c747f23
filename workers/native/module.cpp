// The Python binding: checks arguments, releases the GIL and calls a kernel.
// stubs/_shardloader_native.pyi documents it.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "binding.h"
#include "crc32c.h"
#include "payloads.h"
#include "protobuf.h"
#include "records.h"
#include "tar.h"

using namespace shardloader;
using namespace nb::literals;

namespace {

nb::tuple column_to_python(Column& column, const nb::object& lent) {
  const size_t size = column.values.size();
  nb::object values;
  if (uint8_t* heap = column.values.release_heap()) {
    nb::capsule owner(heap, [](void* memory) noexcept { std::free(memory); });
    values = nb::cast(Result<uint8_t>(heap, {size}, owner));
  } else {
    values = lent[nb::slice(size)];
  }
  nb::object strings = column.width ? nb::none() : nb::cast(to_numpy(std::move(column.string_offsets)));
  return nb::make_tuple(values, to_numpy(std::move(column.offsets)), strings);
}

// Several threads may decode at once, but none while a file is detached or replaced, which unmaps it.
class FileTable {
 public:
  FileTable(Framing framing, size_t count) : framing_(framing), files_(count), arrays_(count) {}

  void attach(size_t number, Input<uint8_t> data, Input<int64_t> offsets) {
    files_.at(number) = {bytes_of(data), offsets.data(), offsets.size()};
    arrays_[number] = {std::move(data), std::move(offsets)};
  }

  void attach_path(size_t number, const nb::bytes& path, int64_t size, int64_t modified_ns, Input<int64_t> offsets) {
    require(framing_ != Framing::kSpans && size >= 0, "this file can only be mapped");
    const FileOnDisk& file = on_disk_[number] = {{path.c_str(), path.size()}, size, modified_ns};
    files_.at(number) = {{nullptr, static_cast<size_t>(size)}, offsets.data(), offsets.size(), &file};
    arrays_[number] = {{}, std::move(offsets)};
  }

  void detach(size_t number) {
    files_.at(number) = {};
    on_disk_.erase(number);
    arrays_[number] = {};
  }

  nb::list decode(const Decoder& decoder, const Input<int64_t>& files, const Input<int64_t>& records,
                  const std::vector<nb::object>& lent, bool request_pages, double most_bytes) const {
    require(files.size() == records.size(), "each record needs a file number");
    std::vector<size_t> widths = decoder.widths();
    widths.push_back(0);  // the container's keys
    require(lent.size() == widths.size(), "each column needs a buffer");
    std::vector<Column> columns(widths.begin(), widths.end());
    for (size_t i = 0; i < columns.size(); ++i) {
      const auto buffer = nb::cast<InOut<uint8_t>>(lent[i], /*convert=*/false);
      columns[i].values.borrow(buffer.data(), buffer.size());
      columns[i].offsets.reserve(records.size() + 1);
    }
    {
      nb::gil_scoped_release released;
      const Records selected(framing_, files_, files.data(), records.data(), records.size());
      if (request_pages) selected.request_pages();
      size_t unchecked = 0;
      selected.for_each([&](const Record& record) {
        decoder.decode(record.payload, columns.data());
        columns.back().add_string(record.key);
        for (Column& column : columns) column.end_row();
        if ((unchecked += record.payload.size) < kCheckedEvery) return;
        size_t total = unchecked = 0;
        for (const Column& column : columns) total += column.values.size();
        if (static_cast<double>(total) > most_bytes) throw std::overflow_error("the values are too large");
      });
      finish_streaming();
    }
    nb::list result;
    for (size_t i = 0; i < columns.size(); ++i) result.append(column_to_python(columns[i], lent[i]));
    return result;
  }

  void gather(const Input<int64_t>& files, const Input<int64_t>& starts, const Input<int64_t>& sizes,
              const InOut<uint8_t>& out) const {
    require(files.size() == starts.size() && files.size() == sizes.size(), "the ranges differ in length");
    nb::gil_scoped_release released;
    gather_ranges(files_, files.data(), starts.data(), sizes.data(), files.size(), out.data(), out.size());
  }

 private:
  static constexpr size_t kCheckedEvery = 256 << 10;  // bytes of records

  Framing framing_;
  std::vector<IndexedFile> files_;
  std::vector<std::pair<Input<uint8_t>, Input<int64_t>>> arrays_;  // keep files_ valid
  std::unordered_map<size_t, FileOnDisk> on_disk_;
};

Bytes string_at(const Input<uint8_t>& data, const Input<int64_t>& offsets, size_t i) {
  const int64_t start = offsets.data()[i], stop = offsets.data()[i + 1];
  require(0 <= start && start <= stop && static_cast<size_t>(stop) <= data.size(), "an offset is out of range");
  return {data.data() + start, static_cast<size_t>(stop - start)};
}

nb::list decode_strings(const Decoder& decoder, const Input<uint8_t>& data, const Input<int64_t>& offsets,
                        const nb::object& empty) {
  const std::vector<size_t> widths = decoder.widths();
  std::vector<Column> columns(widths.begin(), widths.end());
  size_t row = 0;
  try {
    nb::gil_scoped_release released;
    for (; row + 1 < offsets.size(); ++row) {
      decoder.decode(string_at(data, offsets, row), columns.data());
      for (Column& column : columns) column.end_row();
    }
    finish_streaming();
  } catch (Fault& fault) {
    fault.row = row;
    throw;
  }
  nb::list result;
  for (Column& column : columns) result.append(column_to_python(column, empty));
  return result;
}

nb::ndarray<> dlpack_capsule(const InOut<uint8_t>& memory, uint8_t code, uint8_t width) {
  require(width == 1 || width == 2, "only narrow types are exported here");
  const nb::capsule owner(new InOut<uint8_t>(memory), [](void* kept) noexcept {
    delete static_cast<InOut<uint8_t>*>(kept);
  });
  return {memory.data(), {memory.size() / width}, owner, {}, {code, static_cast<uint8_t>(8 * width), 1}};
}

nb::list split_strings(const Input<uint8_t>& data, const Input<int64_t>& offsets, bool as_text) {
  nb::list strings;
  for (size_t i = 0; i + 1 < offsets.size(); ++i) {
    const Bytes bytes = string_at(data, offsets, i);
    const char* first = reinterpret_cast<const char*>(bytes.data);
    const auto size = static_cast<Py_ssize_t>(bytes.size);
    PyObject* string = as_text ? PyUnicode_DecodeUTF8(first, size, nullptr) : PyBytes_FromStringAndSize(first, size);
    if (!string) throw nb::python_error();
    strings.append(nb::steal(string));
  }
  return strings;
}

void bind_faults(nb::module_& m) {
  nb::enum_<Fault::Kind>(m, "FaultKind")
      .value("CUT_OFF", Fault::kCutOff)
      .value("LENGTH_CRC", Fault::kLengthCrc)
      .value("DATA_CRC", Fault::kDataCrc)
      .value("MAGIC", Fault::kMagic)
      .value("PART_ORDER", Fault::kPartOrder)
      .value("EMPTY_VALUE", Fault::kEmptyValue)
      .value("INDEX_MISMATCH", Fault::kIndexMismatch)
      .value("MALFORMED_MESSAGE", Fault::kMalformedMessage)
      .value("SHORT_HEADER", Fault::kShortHeader)
      .value("UNREADABLE", Fault::kUnreadable)
      .value("TAR_HEADER", Fault::kTarHeader);

  PyObject* type = PyErr_NewException("_shardloader_native.Fault", nullptr, nullptr);
  m.attr("Fault") = nb::handle(type);
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Fault& fault) {
          const nb::tuple details = nb::make_tuple(fault.kind, fault.row, fault.offset, fault.needed);
          PyErr_SetObject(static_cast<PyObject*>(python_type), details.ptr());
        }
      },
      type);
}

void bind_decoders(nb::module_& m) {
  nb::class_<Decoder>(m, "Decoder").def_prop_ro("widths", &Decoder::widths);
  nb::class_<RawDecoder, Decoder>(m, "RawDecoder").def(nb::init<>());
  nb::class_<ImageHeaderDecoder, Decoder>(m, "ImageHeaderDecoder").def(nb::init<>());
  nb::class_<MembersDecoder, Decoder>(m, "MembersDecoder").def(nb::init<std::vector<std::string>>());

  nb::enum_<Encoding>(m, "Encoding")
      .value("BOOL", Encoding::kBool)
      .value("VARINT32", Encoding::kVarint32)
      .value("VARINT64", Encoding::kVarint64)
      .value("ZIGZAG32", Encoding::kZigzag32)
      .value("ZIGZAG64", Encoding::kZigzag64)
      .value("FIXED32", Encoding::kFixed32)
      .value("FIXED64", Encoding::kFixed64)
      .value("DELIMITED", Encoding::kDelimited);
  nb::class_<Rule>(m, "Rule").def(nb::init<uint32_t, Encoding, bool, int, int, int, int>(), "number"_a, "encoding"_a,
                                  "repeated"_a, "column"_a = kNone, "child"_a = kNone, "map"_a = kNone,
                                  "oneof"_a = kNone);
  nb::class_<Node>(m, "Node").def(nb::init<std::vector<Rule>, std::vector<int>>());
  nb::class_<Map>(m, "Map").def(nb::init<std::vector<std::pair<std::string, int>>, int>());
  nb::class_<Oneof>(m, "Oneof").def(nb::init<int, std::vector<int>>());
  nb::class_<MessageDecoder, Decoder>(m, "MessageDecoder")
      .def(nb::init<std::vector<size_t>, std::vector<Node>, std::vector<Map>, std::vector<Oneof>>());
  m.def("decode_strings", &decode_strings);
}

void bind_files(nb::module_& m) {
  nb::enum_<Framing>(m, "Framing")
      .value("TFRECORD", Framing::kTfRecord)
      .value("RECORDIO", Framing::kRecordIo)
      .value("SINGA_KV", Framing::kSingaKv)
      .value("SINGA_BIN", Framing::kSingaBin)
      .value("WHOLE_FILE", Framing::kWholeFile)
      .value("ONNX_SEQUENCE", Framing::kOnnxSequence)
      .value("TAR", Framing::kTar)
      .value("LINE", Framing::kLine)
      .value("SPANS", Framing::kSpans)
      .value("ARRAY_ITEM", Framing::kArrayItem);

  m.def("crc32c", [](const Input<uint8_t>& data) { return crc32c(bytes_of(data)); }, WithoutGil());
  m.def("crc32c_portable", [](const Input<uint8_t>& data) { return crc32c_portable(bytes_of(data)); }, WithoutGil());
  m.def("scan_frames", [](Framing framing, const Input<uint8_t>& file) {
    std::vector<int64_t> offsets;
    {
      nb::gil_scoped_release released;
      offsets = scan_frames(framing, bytes_of(file));
    }
    return to_numpy(std::move(offsets));
  });

  nb::class_<FileTable>(m, "FileTable")
      .def(nb::init<Framing, size_t>())
      .def("attach", &FileTable::attach)
      .def("attach_path", &FileTable::attach_path)
      .def("gather", &FileTable::gather, "files"_a, "starts"_a, "sizes"_a, "out"_a.noconvert())
      .def("detach", &FileTable::detach)
      .def("decode", &FileTable::decode, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           "most_bytes"_a = HUGE_VAL);
}

void bind_buffers(nb::module_& m) {
  m.def("split_strings", &split_strings);
  m.def("dlpack_capsule", &dlpack_capsule, "memory"_a.noconvert(), "code"_a, "width"_a);
}

}  // namespace

NB_MODULE(_shardloader_native, m) {
  nb::set_leak_warnings(false);  // daemon threads may hold objects at exit
  bind_faults(m);
  bind_decoders(m);
  bind_files(m);
  bind_mappings(m);
  bind_tar(m);
  bind_text(m);
  bind_buffers(m);
  bind_arrays(m);
  bind_images(m);
}
