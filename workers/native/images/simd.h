// Chooses at run time between AVX2 and the portable code, which give the same bytes.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace shardloader {

#if defined(__x86_64__)
inline bool cpu_has_simd() {
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
}

template <typename Work>
__attribute__((target("avx2,bmi,bmi2"), flatten)) auto with_avx2(const Work& work) {
  return work();
}
#else
inline bool cpu_has_simd() { return false; }
#endif

// Compiles `work`, and all that it calls, once for each.
template <typename Work>
auto run_with([[maybe_unused]] bool simd, const Work& work) {
#if defined(__x86_64__)
  if (simd) return with_avx2(work);
#endif
  return work();
}

}  // namespace shardloader
