#include "resample.h"

#include <algorithm>
#include <cmath>

#include "simd.h"

namespace shardloader {
namespace {

constexpr int kBits = 14, kOne = 1 << kBits, kHalf = kOne / 2;
constexpr int kTapsAtOnce = 4;

uint8_t to_byte(int sum) { return static_cast<uint8_t>(std::clamp((sum + kHalf) >> kBits, 0, 255)); }

double weight_at(Filter filter, double x) {
  x = std::abs(x);
  if (filter == Filter::kBilinear) return std::max(1 - x, 0.0);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
}

// Without the zeros that pad it.
int taps_of(const Weights& weights, const int16_t* values) {
  int taps = weights.taps;
  while (taps > 1 && values[taps - 1] == 0) --taps;
  return taps;
}

#if defined(__x86_64__)
// Gives how many of the bytes it did.
__attribute__((target("avx2"))) size_t blend_rows_avx2(const uint8_t* first, size_t stride, const int16_t* values,
                                                       int taps, size_t size, uint8_t* out) {
  if (size < 32) return 0;
  const __m256i zero = _mm256_setzero_si256();
  for (size_t next = 0; next < size; next += 32) {
    const size_t x = std::min(next, size - 32);
    __m256i sums[4];
    for (__m256i& sum : sums) sum = _mm256_set1_epi32(kHalf);
    for (int tap = 0; tap < taps; tap += 2) {
      const uint8_t* row = first + at(tap) * stride + x;
      const __m256i upper = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(row));
      const __m256i lower = tap + 1 < taps ? _mm256_loadu_si256(reinterpret_cast<const __m256i*>(row + stride)) : zero;
      const __m256i pair = _mm256_set1_epi32(load<int32_t>(reinterpret_cast<const uint8_t*>(values + tap)));
      const __m256i halves[] = {_mm256_unpacklo_epi8(upper, lower), _mm256_unpackhi_epi8(upper, lower)};
      for (int i = 0; i < 2; ++i) {
        sums[2 * i] = _mm256_add_epi32(sums[2 * i], _mm256_madd_epi16(_mm256_unpacklo_epi8(halves[i], zero), pair));
        sums[2 * i + 1] =
            _mm256_add_epi32(sums[2 * i + 1], _mm256_madd_epi16(_mm256_unpackhi_epi8(halves[i], zero), pair));
      }
    }
    for (__m256i& sum : sums) sum = _mm256_srai_epi32(sum, kBits);
    const __m256i bytes =
        _mm256_packus_epi16(_mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3]));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + x), bytes);
  }
  return size;
}

// Each half of a register has one row's pixel. A shuffle pairs each channel with its neighbour's.
__attribute__((target("avx2"))) void blend_columns_avx2(const uint8_t* const rows[2], const Weights& across,
                                                        int channels, uint8_t* const out[2]) {
  __m256i pairings[2];
  for (int pair = 0; pair < 2; ++pair) {
    alignas(32) int8_t picks[32];
    for (int i = 0; i < 32; ++i) {
      const int channel = i % 16 / 4, pixel = 2 * pair + i % 4 / 2;
      picks[i] = static_cast<int8_t>(i % 2 || channel >= channels ? -1 : pixel * channels + channel);
    }
    pairings[pair] = _mm256_load_si256(reinterpret_cast<const __m256i*>(picks));
  }
  const uint8_t *upper = rows[0], *lower = rows[1];
  uint8_t *upper_out = out[0], *lower_out = out[1];
  const auto* values = reinterpret_cast<const uint8_t*>(across.values.data());
  const int *starts = across.starts.data(), outputs = across.outputs, taps = across.taps;
  for (int x = 0; x < outputs; ++x, upper_out += channels, lower_out += channels) {
    __m256i sum = _mm256_set1_epi32(kHalf);
    size_t byte = at(starts[x]) * at(channels);
    for (int tap = 0; tap < taps; tap += kTapsAtOnce, byte += at(kTapsAtOnce * channels), values += 8) {
      const __m256i pixels = _mm256_loadu2_m128i(reinterpret_cast<const __m128i*>(lower + byte),
                                                 reinterpret_cast<const __m128i*>(upper + byte));
      for (int pair = 0; pair < 2; ++pair) {
        const __m256i weights = _mm256_set1_epi32(load<int32_t>(values + 4 * pair));
        sum = _mm256_add_epi32(sum, _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, pairings[pair]), weights));
      }
    }
    sum = _mm256_packs_epi32(_mm256_srai_epi32(sum, kBits), sum);
    sum = _mm256_packus_epi16(sum, sum);
    const int32_t upper_pixel = _mm256_cvtsi256_si32(sum), lower_pixel = _mm256_extract_epi32(sum, 4);
    std::memcpy(upper_out, &upper_pixel, 4);
    std::memcpy(lower_out, &lower_pixel, 4);
  }
}
#endif

}  // namespace

void make_weights(const Axis& axis, Filter filter, bool antialias, Weights& weights) {
  const int first = axis.first, to = axis.resized, begin = std::clamp(first, 0, to),
            end = std::clamp(first + axis.count, begin, to);
  // The crop may begin and end within a reduced pixel.
  const int start = axis.start / axis.reduction, from = divided(axis.start + axis.size, axis.reduction) - start;
  const double offset = static_cast<double>(axis.start % axis.reduction) / axis.reduction;
  const double scale = static_cast<double>(axis.size) / axis.reduction / to,
               spread = antialias ? std::max(scale, 1.0) : 1.0;
  weights.is_copy = from == to && axis.size == to * static_cast<double>(axis.reduction);
  const bool is_picked = weights.is_copy || filter == Filter::kNearest;
  const double reach = is_picked ? 0 : (filter == Filter::kBilinear ? 1 : 2) * spread;
  const auto centre_of = [&](int output) { return (output + 0.5) * scale + offset; };
  const auto inputs_of = [&](int output) -> std::pair<int, int> {
    const double centre = centre_of(output);
    if (is_picked) return {std::min(static_cast<int>(centre), from - 1), 1};
    const int low = static_cast<int>(std::max(centre - reach + 0.5, 0.0));
    return {low, static_cast<int>(std::min<double>(centre + reach + 0.5, from)) - low};
  };
  weights.first_output = begin - first;
  weights.outputs = end - begin;
  weights.first_input = weights.inputs = weights.taps = 0;
  if (begin == end) return;
  const int lowest = inputs_of(begin).first;
  weights.first_input = start + lowest;
  weights.inputs = inputs_of(end - 1).first + inputs_of(end - 1).second - lowest;
  if (weights.is_copy) return;

  for (int output = begin; output < end; ++output) weights.taps = std::max(weights.taps, inputs_of(output).second);
  weights.taps = (weights.taps + kTapsAtOnce - 1) / kTapsAtOnce * kTapsAtOnce;
  weights.starts.resize(at(weights.outputs));
  weights.values.assign(at(weights.outputs) * at(weights.taps), 0);
  std::vector<double> sums(at(weights.taps));
  for (int output = begin; output < end; ++output) {
    const auto [low, taps] = inputs_of(output);
    weights.starts[at(output - begin)] = low - lowest;
    double sum = 0;
    for (int tap = 0; tap < taps; ++tap) {
      sums[at(tap)] = sum += is_picked ? 1 : weight_at(filter, (low + tap + 0.5 - centre_of(output)) / spread);
    }
    // Rounding the running total makes the weights add up to exactly one, however many they are.
    int16_t* values = &weights.values[at(output - begin) * at(weights.taps)];
    for (int tap = 0, before = 0; tap < taps; ++tap) {
      const int total = static_cast<int>(sums[at(tap)] / sum * kOne + kOne + 0.5) - kOne;
      values[tap] = static_cast<int16_t>(total - before);
      before = total;
    }
  }
}

void blend_rows(Pixels source, const Weights& down, int output, size_t size, [[maybe_unused]] bool simd, uint8_t* out) {
  const int16_t* values = &down.values[at(output) * at(down.taps)];
  const uint8_t* first = source.data + at(down.starts[at(output)]) * source.stride;
  const int taps = taps_of(down, values);
  size_t x = 0;
#if defined(__x86_64__)
  if (simd) x = blend_rows_avx2(first, source.stride, values, taps, size, out);
#endif
  for (; x < size; ++x) {
    int sum = 0;
    for (int tap = 0; tap < taps; ++tap) sum += values[tap] * first[at(tap) * source.stride + x];
    out[x] = to_byte(sum);
  }
}

void blend_columns(const uint8_t* const rows[2], const Weights& across, int channels, [[maybe_unused]] bool simd,
                   uint8_t* const out[2]) {
#if defined(__x86_64__)
  if (simd) return blend_columns_avx2(rows, across, channels, out);
#endif
  for (int x = 0; x < across.outputs; ++x) {
    const int16_t* values = &across.values[at(x) * at(across.taps)];
    const int taps = taps_of(across, values);
    for (int i = 0; i < 2 * channels; ++i) {
      const uint8_t* first = rows[i / channels] + at(across.starts[at(x)]) * at(channels) + at(i % channels);
      int sum = 0;
      for (int tap = 0; tap < taps; ++tap) sum += values[tap] * first[at(tap * channels)];
      out[i / channels][at(x) * at(channels) + at(i % channels)] = to_byte(sum);
    }
  }
}

}  // namespace shardloader
