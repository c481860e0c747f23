// A quick way through packed varints of up to four bytes, such as token ids.
#pragma once

#include "column.h"

namespace shardloader {

// Appends the leading varints to a column of width 4 or 8, and returns the bytes that it has left: any from
// near a longer or unfinished varint on, or all of them if the CPU lacks AVX2.
Bytes add_short_varints(Bytes packed, Column& column);

}  // namespace shardloader
