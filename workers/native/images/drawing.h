// Draws all the views of one source, which it decodes once.
#pragma once

#include "jpeg.h"
#include "render.h"

namespace shardloader {

// Pixels, or a JPEG file with the size and the channels of its outline.
struct Source {
  RawImage image;
  bool is_jpeg;
};

// Keeps its buffers from one source to the next.
class Drawer {
 public:
  // False if the source is damaged.
  bool draw(const Source& source, const std::vector<Drawing>& drawings, CheckpointRoom& room, Kernels kernels);

  const std::string& problem() const { return decoder_.problem; }

 private:
  JpegDecoder decoder_;
  Renderer renderer_;
  std::vector<Plan> plans_;
};

}  // namespace shardloader
