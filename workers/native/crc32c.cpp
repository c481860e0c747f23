#include "crc32c.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#endif

namespace shardloader {
namespace {

constexpr uint32_t kPolynomial = 0x82F63B78;

struct Tables {
  // after[k][b]: the state that byte b leaves once k zero bytes have followed it.
  uint32_t after[8][256];

  Tables() {
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t state = byte;
      for (int bit = 0; bit < 8; ++bit) state = (state >> 1) ^ (state & 1 ? kPolynomial : 0);
      after[0][byte] = state;
    }
    for (int k = 1; k < 8; ++k) {
      for (int byte = 0; byte < 256; ++byte) after[k][byte] = step(after[k - 1][byte], 0);
    }
  }

  uint32_t step(uint32_t state, uint8_t byte) const { return (state >> 8) ^ after[0][(state ^ byte) & 0xFF]; }
};

const Tables kTables;

#if defined(__x86_64__)

// The instruction takes three cycles but a new one can start every cycle, so three stripes run side
// by side. A CRC is linear: a stripe's state joins the next one's after a stripe of zeros.
constexpr size_t kStripe = 128;

struct StripeOfZeros {
  uint32_t by_byte[4][256];

  StripeOfZeros() {
    for (int place = 0; place < 4; ++place) {
      for (uint32_t byte = 0; byte < 256; ++byte) {
        uint32_t state = byte << (8 * place);
        for (size_t i = 0; i < kStripe; ++i) state = kTables.step(state, 0);
        by_byte[place][byte] = state;
      }
    }
  }

  uint64_t operator()(uint64_t state) const {
    return by_byte[0][state & 0xFF] ^ by_byte[1][(state >> 8) & 0xFF] ^ by_byte[2][(state >> 16) & 0xFF] ^
           by_byte[3][(state >> 24) & 0xFF];
  }
};

const StripeOfZeros kSkipStripe;

__attribute__((target("sse4.2"))) uint32_t crc32c_sse42(Bytes bytes) {
  const uint8_t* at = bytes.data;
  size_t left = bytes.size;
  uint64_t state = 0xFFFFFFFF;
  for (; left >= 3 * kStripe; at += 3 * kStripe, left -= 3 * kStripe) {
    uint64_t second = 0, third = 0;
    for (size_t i = 0; i < kStripe; i += 8) {
      state = _mm_crc32_u64(state, load<uint64_t>(at + i));
      second = _mm_crc32_u64(second, load<uint64_t>(at + kStripe + i));
      third = _mm_crc32_u64(third, load<uint64_t>(at + 2 * kStripe + i));
    }
    state = kSkipStripe(kSkipStripe(state) ^ second) ^ third;
  }
  for (; left >= 8; at += 8, left -= 8) state = _mm_crc32_u64(state, load<uint64_t>(at));
  auto narrow = static_cast<uint32_t>(state);
  for (; left; ++at, --left) narrow = _mm_crc32_u8(narrow, *at);
  return ~narrow;
}

#endif

using Kernel = uint32_t (*)(Bytes);

Kernel best_kernel() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("sse4.2")) return crc32c_sse42;
#endif
  return crc32c_portable;
}

const Kernel kKernel = best_kernel();

}  // namespace

uint32_t crc32c(Bytes bytes) { return kKernel(bytes); }

uint32_t crc32c_portable(Bytes bytes) {
  const uint8_t* at = bytes.data;
  size_t left = bytes.size;
  uint32_t state = 0xFFFFFFFF;
  for (; left >= 8; at += 8, left -= 8) {
    const uint64_t word = load<uint64_t>(at) ^ state;
    state = 0;
    for (int i = 0; i < 8; ++i) state ^= kTables.after[7 - i][(word >> (8 * i)) & 0xFF];
  }
  for (; left; ++at, --left) state = kTables.step(state, *at);
  return ~state;
}

}  // namespace shardloader
