// CRC-32C (Castagnoli), the checksum of TFRecord.
#pragma once

#include "bytes.h"

namespace shardloader {

// Uses the CPU's instruction if it has one.
uint32_t crc32c(Bytes bytes);
uint32_t crc32c_portable(Bytes bytes);

}  // namespace shardloader
