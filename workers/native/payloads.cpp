#include "payloads.h"

namespace shardloader {

void RawDecoder::decode(Bytes payload, Column* columns) const { columns[0].add_string(payload); }

void ImageHeaderDecoder::decode(Bytes payload, Column* columns) const {
  constexpr size_t kHeaderSize = 24;
  if (payload.size < kHeaderSize) throw Fault(Fault::kShortHeader, kHeaderSize);
  const size_t array_size = size_t{4} * load<uint32_t>(payload.data);
  if (array_size > payload.size - kHeaderSize) throw Fault(Fault::kShortHeader, kHeaderSize + array_size);

  columns[0].add_string(payload.from(kHeaderSize + array_size));
  columns[1].values.append(array_size ? Bytes{payload.data + kHeaderSize, array_size} : Bytes{payload.data + 4, 4});
  columns[2].add_number(load<uint64_t>(payload.data + 8));
  columns[3].add_number(load<uint64_t>(payload.data + 16));
}

}  // namespace shardloader
