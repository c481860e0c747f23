#include "ycbcr.h"

#include <algorithm>

#include "simd.h"

namespace shardloader {
namespace {

// JFIF's factors in 16 bits, less a whole number so that they fit.
constexpr int kRedOfRed = 91881 - 65536, kBlueOfBlue = 116130 - 2 * 65536;
constexpr int kGreenOfBlue = -22554, kGreenOfRed = -46802 + 65536;

// Each output is three parts its own sample and one part its neighbour. The halves round in turn.
template <bool BothWays>
void smooth(const uint8_t* nearer, const uint8_t* farther, size_t count, uint8_t* __restrict out) {
  const auto value = [&](size_t x) { return static_cast<uint16_t>(BothWays ? 3 * nearer[x] + farther[x] : nearer[x]); };
  const auto write = [&](size_t before, size_t x, size_t after) {
    const auto left = static_cast<uint16_t>(3 * value(x) + value(before) + (BothWays ? 8 : 1));
    const auto right = static_cast<uint16_t>(3 * value(x) + value(after) + (BothWays ? 7 : 2));
    out[2 * x] = static_cast<uint8_t>(left >> (BothWays ? 4 : 2));
    out[2 * x + 1] = static_cast<uint8_t>(right >> (BothWays ? 4 : 2));
  };
  write(0, 0, count > 1);
  for (size_t x = 1; x + 1 < count; ++x) write(x - 1, x, x + 1);
  if (count > 1) write(count - 2, count - 1, count - 1);
}

uint8_t to_byte(int value) {
  return static_cast<uint8_t>(std::min<int16_t>(std::max<int16_t>(static_cast<int16_t>(value), 0), 255));
}

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2"), always_inline)) inline

AVX2 __m256i widened(const uint8_t* samples) {
  return _mm256_cvtepu8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(samples)));
}

// (values * factor + 32768) >> 16
AVX2 __m256i scaled(__m256i values, short factor) {
  const __m256i twice = _mm256_mulhi_epi16(_mm256_add_epi16(values, values), _mm256_set1_epi16(factor));
  return _mm256_srai_epi16(_mm256_add_epi16(twice, _mm256_set1_epi16(1)), 1);
}

AVX2 __m256i green_of(__m256i pairs) {
  const __m256i sums = _mm256_madd_epi16(pairs, _mm256_set1_epi32(kGreenOfRed << 16 | (kGreenOfBlue & 0xFFFF)));
  return _mm256_srai_epi32(_mm256_add_epi32(sums, _mm256_set1_epi32(32768)), 16);
}

AVX2 __m256i picked(__m256i bytes, __m128i picks) {
  return _mm256_shuffle_epi8(bytes, _mm256_broadcastsi128_si256(picks));
}

// Each half of a register has eight pixels.
__attribute__((target("avx2"))) void to_rgb_avx2(const uint8_t* luma, const uint8_t* blue, const uint8_t* red,
                                                 size_t count, uint8_t* out) {
  for (size_t x = 0; x < count; x += 16, out += 48) {
    const __m256i y = widened(luma + x), grey = _mm256_set1_epi16(128);
    const __m256i cb = _mm256_sub_epi16(widened(blue + x), grey), cr = _mm256_sub_epi16(widened(red + x), grey);
    const __m256i r = _mm256_add_epi16(_mm256_add_epi16(y, cr), scaled(cr, kRedOfRed));
    const __m256i b = _mm256_add_epi16(_mm256_add_epi16(y, _mm256_add_epi16(cb, cb)), scaled(cb, kBlueOfBlue));
    const __m256i both =
        _mm256_packs_epi32(green_of(_mm256_unpacklo_epi16(cb, cr)), green_of(_mm256_unpackhi_epi16(cb, cr)));
    const __m256i rg = _mm256_packus_epi16(r, _mm256_add_epi16(_mm256_sub_epi16(y, cr), both)),
                  bb = _mm256_packus_epi16(b, b);
    const __m256i first =
        _mm256_or_si256(picked(rg, _mm_setr_epi8(0, 8, -1, 1, 9, -1, 2, 10, -1, 3, 11, -1, 4, 12, -1, 5)),
                        picked(bb, _mm_setr_epi8(-1, -1, 0, -1, -1, 1, -1, -1, 2, -1, -1, 3, -1, -1, 4, -1)));
    const __m256i rest =
        _mm256_or_si256(picked(rg, _mm_setr_epi8(13, -1, 6, 14, -1, 7, 15, -1, 0, 0, 0, 0, 0, 0, 0, 0)),
                        picked(bb, _mm_setr_epi8(-1, 5, -1, -1, 6, -1, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0)));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm256_castsi256_si128(first));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(out + 16), _mm256_castsi256_si128(rest));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + 24), _mm256_extracti128_si256(first, 1));
    _mm_storel_epi64(reinterpret_cast<__m128i*>(out + 40), _mm256_extracti128_si256(rest, 1));
  }
}
#endif

}  // namespace

void upsample(Upsampling how, const uint8_t* nearer, const uint8_t* farther, size_t count, bool simd, uint8_t* out) {
  run_with(simd, [=] {
    if (how == Upsampling::kBothWays) return smooth<true>(nearer, farther, count, out);
    if (how == Upsampling::kAcross) return smooth<false>(nearer, farther, count, out);
    for (size_t x = 0; x < count; ++x) out[2 * x] = out[2 * x + 1] = nearer[x];
  });
}

void to_rgb(const uint8_t* luma, const uint8_t* blue, const uint8_t* red, size_t count, [[maybe_unused]] bool simd,
            uint8_t* __restrict out) {
#if defined(__x86_64__)
  if (simd) return to_rgb_avx2(luma, blue, red, count, out);
#endif
  for (size_t start = 0; start < count; start += 16, out += 48) {
    uint8_t pixels[16][4];  // of four bytes, which any vector unit can interleave
    for (size_t x = 0; x < 16; ++x) {
      const auto cb = static_cast<int16_t>(blue[start + x] - 128), cr = static_cast<int16_t>(red[start + x] - 128);
      const int y = luma[start + x];
      pixels[x][0] = pixels[x][3] = to_byte(y + cr + ((kRedOfRed * cr + 32768) >> 16));
      pixels[x][1] = to_byte(y - cr + ((kGreenOfBlue * cb + kGreenOfRed * cr + 32768) >> 16));
      pixels[x][2] = to_byte(y + 2 * cb + ((kBlueOfBlue * cb + 32768) >> 16));
    }
    for (size_t x = 0; x < 16; ++x) std::memcpy(out + 3 * x, pixels[x], 4);
  }
}

}  // namespace shardloader
