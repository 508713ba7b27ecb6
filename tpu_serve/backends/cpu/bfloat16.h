// Arithmetic on pairs of bfloat16, which AVX-512 multiplies and accumulates in float32 at twice the rate of floats.
// Nothing is rounded: bfloat16 holds every narrower weight exactly, also after a zero point is subtracted.
#pragma once

#include "vector.h"

#if defined(__AVX2__) && defined(__AVX512BF16__)
#define TPU_SERVE_MULTIPLIES_BFLOAT16

typedef float WideFloats __attribute__((vector_size(64)));
typedef uint16_t Bf16s __attribute__((vector_size(64)));

inline Bf16s Narrow(WideFloats low, WideFloats high) { return (Bf16s)_mm512_cvtne2ps_pbh(high, low); }

inline WideFloats AddPairwiseProducts(WideFloats sums, Bf16s a, Bf16s b) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

inline float Sum(WideFloats v) { return Sum(Floats(_mm512_castps512_ps256(v) + _mm512_extractf32x8_ps(v, 1))); }

inline WideFloats Sixteen(const int8_t* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(Load<__m128i>(p))); }

inline WideFloats Sixteen(const Fp8* p) {  // converts as `Widen` does
  return _mm512_cvtph_ps(__m256i(WidenToShorts((const int8_t*)p) << 7 & int16_t(0xbfff)));
}

template <typename W> inline Bf16s ThirtyTwo(const W* p, float zero) {
  return Narrow(Sixteen(p) - zero, Sixteen(p + 16) - zero);
}

// Each nibble gets a lane, and picks its value from a table. The table repeats, as a fifth bit is read too.
inline Bf16s ThirtyTwo(const Nibbles* p, float zero) {
  WideFloats values = WideFloats{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1} - zero;
  __m512i bytes = _mm512_cvtepu8_epi32(Load<__m128i>(p));
  return (Bf16s)_mm512_permutexvar_epi16(bytes | _mm512_slli_epi32(bytes, 12), (__m512i)Narrow(values, values));
}

template <typename W> inline Bf16s ThirtyTwo(const W* p) { return ThirtyTwo(p, 0.0f); }
inline Bf16s ThirtyTwo(const Bf16* p) { return Load<Bf16s>(p); }

#endif
