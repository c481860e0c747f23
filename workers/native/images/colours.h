// The edits that change each pixel on its own. edits.h lists them.
#pragma once

#include "edits.h"

namespace shardloader {

void edit_colours(Edit kind, float amount, Planes image, bool simd);

}  // namespace shardloader
