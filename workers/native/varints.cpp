#include "varints.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace shardloader {

#if defined(__x86_64__)
namespace {

#define SHARDLOADER_AVX2 __attribute__((target("avx2,bmi,popcnt")))

constexpr size_t kChunk = 1024, kWindow = 64, kUnrolled = 8;
constexpr uint32_t kHighBits = 0x80808080;

// Writes the four bytes at the start of each varint, and up to kUnrolled more words. Reads past `size`.
SHARDLOADER_AVX2 size_t find_words(const uint8_t* bytes, size_t size, uint32_t* words) {
  size_t count = 0;
  uint64_t opens = 1;
  for (size_t at = 0; at < size; at += kWindow) {
    const auto* halves = reinterpret_cast<const __m256i*>(bytes + at);
    const auto low = static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_loadu_si256(halves)));
    const auto high = static_cast<uint32_t>(_mm256_movemask_epi8(_mm256_loadu_si256(halves + 1)));
    const uint64_t ends = ~(uint64_t{high} << 32 | low);
    uint64_t starts = ends << 1 | opens;
    opens = ends >> 63;
    if (size - at < kWindow) starts &= (uint64_t{1} << (size - at)) - 1;
    const auto found = static_cast<size_t>(_mm_popcnt_u64(starts));
    // In whole groups, so that the loop's length is easy to predict.
    for (size_t group = 0; group < found; group += kUnrolled) {
      for (size_t i = 0; i < kUnrolled; ++i, starts = _blsr_u64(starts)) {
        words[count + group + i] = load<uint32_t>(bytes + at + _tzcnt_u64(starts));
      }
    }
    count += found;
  }
  return count;
}

// False if one goes on past its word. The compiler vectorises this.
template <typename T>
SHARDLOADER_AVX2 bool decode_words(const uint32_t* __restrict words, size_t count, uint8_t* __restrict out) {
  uint32_t unfinished = 0;
  for (size_t i = 0; i < count; ++i) {
    const uint32_t ends = ~words[i] & kHighBits, bits = words[i] & (ends ^ (ends - 1));
    const T value = (bits & 0x7F) | (bits >> 1 & 0x3F80) | (bits >> 2 & 0x1FC000) | (bits >> 3 & 0xFE00000);
    std::memcpy(out + i * sizeof value, &value, sizeof value);
    unfinished |= ends == 0;
  }
  return !unfinished;
}

bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("popcnt");
}

const bool kHasAvx2 = has_avx2();

}  // namespace

Bytes add_short_varints(Bytes packed, Column& column) {
  constexpr size_t kShortest = 16;
  uint8_t bytes[kChunk + 2 * kWindow];
  uint32_t words[kChunk + kUnrolled];
  while (kHasAvx2 && packed.size >= kShortest) {
    size_t size = std::min(packed.size, kChunk);
    std::memcpy(bytes, packed.data, size);
    while (size && bytes[size - 1] & 0x80) --size;
    std::memset(bytes + size, 0, 2 * kWindow);
    const size_t count = find_words(bytes, size, words);
    const auto decode = column.width == 8 ? decode_words<uint64_t> : decode_words<uint32_t>;
    if (!count || !decode(words, count, column.values.reserve(count * column.width))) break;
    column.values.commit(count * column.width);
    packed = packed.from(size);
  }
  return packed;
}

#else

Bytes add_short_varints(Bytes packed, Column&) { return packed; }

#endif

}  // namespace shardloader
