// Copies bulk that another process will read much later.
#pragma once

#include "bytes.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace shardloader {

// An ordinary store first loads the cache line that it is about to overwrite. These don't, which
// saves a third of a copy's memory traffic. Call finish_streaming() before anyone else reads.
inline void copy_streaming(uint8_t* out, Bytes bytes) {
  size_t done = 0;
#if defined(__x86_64__)
  constexpr size_t kLine = 64, kShortest = 1024;
  if (bytes.size >= kShortest) {
    done = (0 - reinterpret_cast<uintptr_t>(out)) % kLine;
    std::memcpy(out, bytes.data, done);
    for (const size_t stop = done + (bytes.size - done) / kLine * kLine; done < stop; done += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(out + done),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes.data + done)));
    }
  }
#endif
  std::memcpy(out + done, bytes.data + done, bytes.size - done);
}

inline void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

}  // namespace shardloader
