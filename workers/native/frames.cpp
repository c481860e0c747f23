#include "frames.h"

#include "crc32c.h"
#include "json_array.h"
#include "lines.h"
#include "wire.h"

namespace shardloader {
namespace {

// Takes the pieces of one frame from the front of some bytes.
class FrameReader {
 public:
  explicit FrameReader(Bytes bytes) : bytes_(bytes) {}

  Bytes take(uint64_t size) {
    if (size > bytes_.size - used_) {
      throw Fault(Fault::kCutOff, size > UINT64_MAX - used_ ? UINT64_MAX : used_ + size);
    }
    used_ += size;
    return {bytes_.data + used_ - size, size};
  }

  template <typename T>
  T number() {
    return load<T>(take(sizeof(T)).data);
  }

  Bytes rest() const { return bytes_.from(used_); }
  size_t used() const { return used_; }

 private:
  Bytes bytes_;
  size_t used_ = 0;
};

uint32_t masked_crc(Bytes bytes) {
  const uint32_t crc = crc32c(bytes);
  return ((crc >> 15) | (crc << 17)) + 0xA282EAD8;
}

Record read_tfrecord(FrameReader& in, bool check_payload) {
  const Bytes length = in.take(8);
  if (in.number<uint32_t>() != masked_crc(length)) throw Fault(Fault::kLengthCrc);
  const Bytes payload = in.take(load<uint64_t>(length.data));
  const Bytes crc = in.take(4);
  if (check_payload && load<uint32_t>(crc.data) != masked_crc(payload)) throw Fault(Fault::kDataCrc);
  return {{}, payload};
}

Record read_recordio(FrameReader& in, std::vector<uint8_t>* joined) {
  enum Part : uint32_t { kWhole, kFirst, kMiddle, kLast };
  for (bool opening = true;; opening = false) {
    const Bytes magic = in.take(4);
    if (load<uint32_t>(magic.data) != 0xCED7230A) throw Fault(Fault::kMagic);
    const auto header = in.number<uint32_t>();
    const uint32_t part = header >> 29, length = header & 0x1FFFFFFF;
    if (part > kLast || opening != (part <= kFirst)) throw Fault(Fault::kPartOrder);
    const Bytes body{in.take((length + 3) & ~3u).data, length};
    if (part == kWhole) return {{}, body};
    if (joined) {
      // The writer splits a payload wherever it holds the magic word, and leaves that word out.
      if (opening) {
        joined->clear();
      } else {
        joined->insert(joined->end(), magic.data, magic.end());
      }
      joined->insert(joined->end(), body.data, body.end());
    }
    if (part == kLast) return {{}, joined ? Bytes{joined->data(), joined->size()} : Bytes{}};
  }
}

Record read_key_value(FrameReader& in, bool has_key) {
  const Bytes key = has_key ? in.take(in.number<uint64_t>()) : Bytes{};
  const Bytes value = in.take(in.number<uint64_t>());
  // SINGA's writers refuse empty values, so this is a zeroed stretch of the file.
  if (value.size == 0) throw Fault(Fault::kEmptyValue);
  return {key, value};
}

Record read_singa_bin(FrameReader& in) {
  const uint8_t* magic = in.take(4).data;
  if (magic[0] != 's' || magic[1] != 'g' || magic[2] > 1) throw Fault(Fault::kMagic);
  return read_key_value(in, magic[2] == 1);
}

// A frame is one tensor of a SequenceProto with the fields before it; the last has those after it too.
Record read_sequence_item(FrameReader& in) {
  constexpr uint32_t kTensors = 3, kLastOfOtherValues = 7;
  wire::Reader fields(in.rest());
  Bytes tensor{};
  size_t taken = 0;
  while (!fields.done()) {
    const wire::Tag tag = fields.tag();
    if (tag.number > kTensors && tag.number <= kLastOfOtherValues) wire::malformed();
    if (tag.number != kTensors || tag.type != wire::kDelimited) {
      fields.skip(tag);
    } else if (taken) {
      in.take(taken);
      return {{}, tensor};
    } else {
      tensor = fields.delimited();
      taken = static_cast<size_t>(tensor.end() - in.rest().data);
    }
  }
  in.take(in.rest().size);
  return {{}, tensor};
}

// Without `joined`, only steps over the frame and leaves its payload untouched.
Record read_frame(Framing framing, FrameReader& in, std::vector<uint8_t>* joined) {
  switch (framing) {
    case Framing::kTfRecord:
      return read_tfrecord(in, joined != nullptr);
    case Framing::kRecordIo:
      return read_recordio(in, joined);
    case Framing::kSingaKv:
      return read_key_value(in, true);
    case Framing::kLine:
      return {{}, first_line(in.take(in.rest().size))};
    case Framing::kArrayItem:
      return {{}, array_item(in.take(in.rest().size))};
    case Framing::kTar:
    case Framing::kWholeFile:
    case Framing::kSpans:
      return {{}, in.take(in.rest().size)};
    case Framing::kOnnxSequence:
      return read_sequence_item(in);
    case Framing::kSingaBin:
      break;
  }
  return read_singa_bin(in);
}

}  // namespace

std::vector<int64_t> scan_frames(Framing framing, Bytes file) {
  std::vector<int64_t> offsets{0};
  size_t offset = 0;
  try {
    while (offset < file.size) {
      FrameReader in(file.from(offset));
      read_frame(framing, in, nullptr);
      offset += in.used();
      offsets.push_back(static_cast<int64_t>(offset));
    }
  } catch (Fault& fault) {
    fault.row = offsets.size() - 1;
    fault.offset = offset;
    throw;
  }
  return offsets;
}

Record unframe(Framing framing, Bytes frame, std::vector<uint8_t>& joined) {
  FrameReader in(frame);
  try {
    const Record record = read_frame(framing, in, &joined);
    if (in.used() == frame.size) return record;
  } catch (const Fault& fault) {
    if (fault.kind != Fault::kCutOff) throw;
  }
  throw Fault(Fault::kIndexMismatch);
}

}  // namespace shardloader
