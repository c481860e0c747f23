// What every payload decoder offers.
#pragma once

#include <vector>

#include "column.h"

namespace shardloader {

class Decoder {
 public:
  virtual ~Decoder() = default;

  // The item width of each column that it fills.
  virtual std::vector<size_t> widths() const = 0;

  // Adds the payload's items to the open row of each column. Throws a Fault if it is malformed.
  virtual void decode(Bytes payload, Column* columns) const = 0;
};

}  // namespace shardloader
