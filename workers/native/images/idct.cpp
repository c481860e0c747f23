#include "idct.h"

#include <algorithm>

#include "simd.h"

namespace shardloader {
namespace {

// Each pass's inputs must lie from -kBound up to it, and samples likewise within kSampleBound of grey.
constexpr int kBound = 1 << 13, kSampleBound = 1 << 9;

// libjpeg's butterflies are linear and round nothing, so they equal a product with these matrices. Output n
// is the sum of the even and odd inputs' terms, and output side - 1 - n is their difference.
template <int Side>
struct Basis;

template <>
struct Basis<8> {
  static constexpr int kBits = 13;
  static constexpr int kTerms[4][8] = {{8192, 11363, 10703, 9633, 8192, 6437, 4433, 2260},
                                       {8192, 9633, 4433, -2259, -8192, -11362, -10704, -6436},
                                       {8192, 6437, -4433, -11362, -8192, 2261, 10704, 9633},
                                       {8192, 2260, -10703, -6436, 8192, 9633, -4433, -11363}};
};

template <>
struct Basis<4> {
  static constexpr int kBits = 14;
  static constexpr int kTerms[2][8] = {{16384, 20995, 15137, 7373, 0, -4926, -6270, -4176},
                                       {16384, 8697, -15137, -17799, 0, 11893, 6270, -1730}};
};

template <>
struct Basis<2> {
  static constexpr int kBits = 15;
  static constexpr int kTerms[1][8] = {{32768, 29692, 0, -10426, 0, 6967, 0, -5906}};
};

// The first pass keeps two more bits, and the two together scale by eight.
template <int Side>
constexpr int kFirstShift = Basis<Side>::kBits - 2;
template <int Side>
constexpr int kSecondShift = Basis<Side>::kBits + 5;

uint8_t to_sample(int16_t value) {
  return static_cast<uint8_t>(std::min<int16_t>(std::max<int16_t>(value, -128), 127) + 128);
}

// Down each of eight columns. Compilers do those side by side, unless they first unroll the loop.
template <int Side, int Shift, int Bound>
bool pass(const int16_t* __restrict in, int16_t* __restrict out) {
  int biased = 0;
#pragma GCC unroll 1
  for (int x = 0; x < 8; ++x) {
#pragma GCC unroll 4
    for (int n = 0; n < Side / 2; ++n) {
      int sums[2] = {1 << (Shift - 1), 0};
#pragma GCC unroll 8
      for (int k = 0; k < 8; ++k) sums[k % 2] += Basis<Side>::kTerms[n][k] * in[8 * k + x];
      const int first = (sums[0] + sums[1]) >> Shift, last = (sums[0] - sums[1]) >> Shift;
      biased |= (first + Bound) | (last + Bound);
      out[8 * n + x] = static_cast<int16_t>(first), out[8 * (Side - 1 - n) + x] = static_cast<int16_t>(last);
    }
  }
  return !(biased & -2 * Bound);
}

// Three perfect shuffles, for which CPUs have instructions.
void transpose(int16_t* __restrict block, int16_t* __restrict out) {
  for (int round = 0; round < 3; ++round) {
    int16_t *from = round % 2 ? out : block, *to = round % 2 ? block : out;
#pragma GCC unroll 1
    for (int i = 0; i < kBlockSize / 2; ++i) to[2 * i] = from[i], to[2 * i + 1] = from[i + kBlockSize / 2];
  }
}

template <int Side>
bool transform(int16_t* __restrict block, const int16_t* steps, const int16_t* limits, uint8_t* out, size_t stride) {
  int16_t one[kBlockSize], other[kBlockSize] = {}, excess = 0;
  for (int i = 0; i < (Side == 1 ? 1 : kBlockSize); ++i) {
    excess = static_cast<int16_t>(excess | (limits[i] - block[i]) | (limits[i] + block[i]));
    one[i] = static_cast<int16_t>(block[i] * steps[i]);
  }
  std::fill_n(block, kBlockSize, 0);
  if (excess < 0) return false;
  if constexpr (Side == 1) {
    const auto value = static_cast<int16_t>((one[0] + 4) >> 3);
    *out = to_sample(value);
    return -kSampleBound <= value && value < kSampleBound;
  } else {
    if (!pass<Side, kFirstShift<Side>, kBound>(one, other)) return false;
    transpose(other, one);
    if (!pass<Side, kSecondShift<Side>, kSampleBound>(one, other)) return false;
    transpose(other, one);
    uint8_t samples[8 * Side];
    for (int i = 0; i < 8 * Side; ++i) samples[i] = to_sample(one[i]);
    for (size_t y = 0; y < Side; ++y) std::memcpy(out + y * stride, samples + 8 * y, Side);
    return true;
  }
}

#if defined(__x86_64__)
#define AVX2 __attribute__((target("avx2"), always_inline)) inline

AVX2 __m256i terms(__m256i pairs, int first, int second) {
  if (first == 32768) return _mm256_srai_epi32(_mm256_slli_epi32(pairs, 16), 1);
  if (!first && !second) return _mm256_setzero_si256();
  return _mm256_madd_epi16(pairs,
                           _mm256_set1_epi32(static_cast<int>(static_cast<unsigned>(second) << 16 | (first & 0xFFFF))));
}

// Each half of a register has a row of one block. `excess` gets the bits of any result outside `Bound`.
template <int Side, int Shift, int Bound>
AVX2 void pass_avx2(__m256i (&rows)[8], __m256i& excess) {
  __m256i sums[2][Side];
  for (int half = 0; half < 2; ++half) {
    __m256i pairs[4];
    for (int k = 0; k < 4; ++k) {
      pairs[k] = half ? _mm256_unpackhi_epi16(rows[k], rows[k + 4]) : _mm256_unpacklo_epi16(rows[k], rows[k + 4]);
    }
#pragma GCC unroll 4
    for (int n = 0; n < Side / 2; ++n) {
      const int (&of)[8] = Basis<Side>::kTerms[n];
      const __m256i flat = _mm256_add_epi32(terms(pairs[0], of[0], of[4]), _mm256_set1_epi32(1 << (Shift - 1)));
      const __m256i even = _mm256_add_epi32(flat, terms(pairs[2], of[2], of[6]));
      const __m256i odd = _mm256_add_epi32(terms(pairs[1], of[1], of[5]), terms(pairs[3], of[3], of[7]));
      sums[half][n] = _mm256_srai_epi32(_mm256_add_epi32(even, odd), Shift);
      sums[half][Side - 1 - n] = _mm256_srai_epi32(_mm256_sub_epi32(even, odd), Shift);
    }
  }
  __m256i biased = _mm256_setzero_si256();
  for (int n = 0; n < 8; ++n) {
    rows[n] = n < Side ? _mm256_packs_epi32(sums[0][n], sums[1][n]) : _mm256_setzero_si256();
    biased = _mm256_or_si256(biased, _mm256_add_epi16(rows[n], _mm256_set1_epi16(Bound)));
  }
  excess = _mm256_or_si256(excess, _mm256_and_si256(biased, _mm256_set1_epi16(-2 * Bound)));
}

AVX2 void transpose(__m256i (&rows)[8]) {
  __m256i twos[8], fours[8];
  for (int i = 0; i < 4; ++i) {
    twos[i] = _mm256_unpacklo_epi16(rows[2 * i], rows[2 * i + 1]);
    twos[i + 4] = _mm256_unpackhi_epi16(rows[2 * i], rows[2 * i + 1]);
  }
  for (int i = 0; i < 4; ++i) {
    fours[i / 2 * 4 + i % 2] = _mm256_unpacklo_epi32(twos[2 * i], twos[2 * i + 1]);
    fours[i / 2 * 4 + i % 2 + 2] = _mm256_unpackhi_epi32(twos[2 * i], twos[2 * i + 1]);
  }
  for (int i = 0; i < 4; ++i) {
    rows[2 * i] = _mm256_unpacklo_epi64(fours[2 * i], fours[2 * i + 1]);
    rows[2 * i + 1] = _mm256_unpackhi_epi64(fours[2 * i], fours[2 * i + 1]);
  }
}

AVX2 __m256i in_both_halves(const int16_t* row) {
  return _mm256_broadcastsi128_si256(_mm_load_si128(reinterpret_cast<const __m128i*>(row)));
}

template <int Side>
__attribute__((target("avx2"))) bool transform_avx2(int16_t* blocks, size_t step, int count, const int16_t* steps,
                                                    const int16_t* limits, uint8_t* out, size_t out_step,
                                                    size_t stride) {
  __m256i excess = _mm256_setzero_si256();
  for (int block = 0; block < count; block += 2, blocks += 2 * step, out += 2 * out_step) {
    __m256i rows[8];
    for (int y = 0; y < 8; ++y) {
      const __m256i coded = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(blocks + step + 8 * y),
                                                reinterpret_cast<const __m128i*>(blocks + 8 * y));
      excess = _mm256_or_si256(excess, _mm256_subs_epu16(_mm256_abs_epi16(coded), in_both_halves(limits + 8 * y)));
      rows[y] = _mm256_mullo_epi16(coded, in_both_halves(steps + 8 * y));
    }
    for (size_t i = 0; i < 8; ++i) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(blocks + i / 4 * step + i % 4 * 16), _mm256_setzero_si256());
    }
    pass_avx2<Side, kFirstShift<Side>, kBound>(rows, excess);
    transpose(rows);
    pass_avx2<Side, kSecondShift<Side>, kSampleBound>(rows, excess);
    transpose(rows);
    for (size_t y = 0; y < Side; y += 2) {
      alignas(32) uint8_t samples[4][8];
      const __m256i bytes = _mm256_xor_si256(_mm256_packs_epi16(rows[y], rows[y + 1]), _mm256_set1_epi8(-128));
      _mm256_store_si256(reinterpret_cast<__m256i*>(samples), bytes);
      for (size_t i = 0; i < 4; ++i) std::memcpy(out + (y + i % 2) * stride + i / 2 * out_step, samples[i], Side);
    }
  }
  return _mm256_testz_si256(excess, excess);
}
#endif

}  // namespace

void Idct::open(const JpegComponent& part, int side, bool simd) {
  side_ = side, simd_ = simd;
  for (int i = 0; i < kBlockSize; ++i) {
    steps_[i] = static_cast<int16_t>(part.steps[i]);
    limits_[i] = static_cast<int16_t>((kBound - 1) / std::max<int>(part.steps[i], 1));
  }
}

bool Idct::run(int16_t* blocks, size_t step, int count, uint8_t* out, size_t out_step, size_t stride) const {
#if defined(__x86_64__)
  if (simd_ && side_ > 1) {
    const auto all = side_ == 8 ? transform_avx2<8> : side_ == 4 ? transform_avx2<4> : transform_avx2<2>;
    return all(blocks, step, count, steps_, limits_, out, out_step, stride);
  }
#endif
  const auto one = side_ == 8 ? transform<8> : side_ == 4 ? transform<4> : side_ == 2 ? transform<2> : transform<1>;
  bool is_sound = true;
  for (size_t i = 0; i < at(count); ++i)
    is_sound &= one(blocks + i * step, steps_, limits_, out + i * out_step, stride);
  return is_sound;
}

}  // namespace shardloader
