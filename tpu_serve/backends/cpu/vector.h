// Vectors of eight lanes, and the widening of each stored type into them, with AVX2 or in portable vector C++.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

typedef float Floats __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(32)));
typedef int16_t Shorts __attribute__((vector_size(32)));

enum class Bf16 : uint16_t {};
enum class Fp8 : uint8_t {};  // e4m3fn
enum class Nibbles : int32_t {};  // eight int4 values

template <typename T> constexpr int kValuesEach = 1;
template <> constexpr int kValuesEach<Nibbles> = 8;

// Widening an Fp8 leaves its exponent's bias that of a half float, so sums must be multiplied by this.
template <typename T> constexpr float kUnit = 1;
template <> constexpr float kUnit<Fp8> = 256;

template <typename V> inline V Load(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}

template <typename V> inline void Store(void* p, V v) { std::memcpy(p, &v, sizeof v); }

inline Floats Splat(float x) { return Floats{x, x, x, x, x, x, x, x}; }
inline Floats Widen(const float* p) { return Load<Floats>(p); }

inline Floats Widen(const Nibbles* p) {
  Ints word = Ints{} + int32_t(*p);
  return __builtin_convertvector(word << Ints{28, 24, 20, 16, 12, 8, 4, 0} >> 28, Floats);
}

#ifdef __AVX2__

// Pins a vector to a register. GCC would otherwise reload it for each use, and the loads would become the limit.
template <typename V> inline V InRegister(V v) {
  asm("" : "+v"(v));
  return v;
}

inline Floats Widen(const int8_t* p) { return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((__m128i*)p))); }

inline Floats Widen(const Bf16* p) { return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(Load<__m128i>(p)), 16); }

inline Floats Widen(const Fp8* p) {
  // Sign extension and a shift put the sign, a spare copy of it, the exponent and the mantissa in a half's places.
  __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadl_epi64((__m128i*)p)), 7);
  return _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(int16_t(0xbfff))));
}

inline Shorts WidenToShorts(const int8_t* p) { return (Shorts)_mm256_cvtepi8_epi16(Load<__m128i>(p)); }

inline Ints PairwiseProducts(Shorts a, Shorts b) { return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b); }

#else

template <typename V> inline V InRegister(V v) { return v; }

template <typename T> inline Ints WidenToInts(const void* p) {
  typedef T Narrow __attribute__((vector_size(8 * sizeof(T))));
  return __builtin_convertvector(Load<Narrow>(p), Ints);
}

inline Floats Widen(const int8_t* p) { return __builtin_convertvector(WidenToInts<int8_t>(p), Floats); }

inline Floats Widen(const Bf16* p) { return (Floats)(WidenToInts<uint16_t>(p) << 16); }

inline Floats Widen(const Fp8* p) {
  Ints code = WidenToInts<uint8_t>(p), magnitude = code & 0x7f, subnormal = magnitude < 8;
  Ints small = (Ints)(__builtin_convertvector(magnitude, Floats) * 0x1p-17f);
  Ints normal = (magnitude << 20) + ((127 - 15) << 23);
  return (Floats)((small & subnormal) | (normal & ~subnormal) | (code & 0x80) << 24);
}

inline Shorts WidenToShorts(const int8_t* p) {
  typedef int8_t Bytes __attribute__((vector_size(16)));
  return __builtin_convertvector(Load<Bytes>(p), Shorts);
}

inline Ints PairwiseProducts(Shorts a, Shorts b) {
  Ints pairs = (Ints)(a * b);  // the product of two 8-bit values fits 16 bits
  return (pairs << 16 >> 16) + (pairs >> 16);
}

#endif

template <typename V> inline float Sum(V v) {
  typedef std::decay_t<decltype(v[0])> Half __attribute__((vector_size(16)));
  Half four = Half{v[0], v[1], v[2], v[3]} + Half{v[4], v[5], v[6], v[7]};
  Half two = four + Half{four[2], four[3], four[2], four[3]};
  return two[0] + two[1];
}

// Holds the last, partial vector of a row, padded with zeros.
template <typename T> struct Tail {
  T values[32] = {};
  Tail(const T* p, int64_t count) { std::memcpy(values, p, count * sizeof(T)); }
};

// Computes exp(x) for x <= 0, with a relative error below 2e-7.
inline Floats Exp(Floats x) {
  x = x < -87.0f ? Splat(-87.0f) : x;
  Ints n = __builtin_convertvector(x * 1.44269504f - 0.5f, Ints);
  Floats whole = __builtin_convertvector(n, Floats);
  Floats r = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats sum = Splat(1.0f / 5040);
  for (float c : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) sum = sum * r + c;
  return sum * (Floats)((n + 127) << 23);
}

inline Floats Silu(Floats x) {
  Floats small = Exp(x < 0 ? x : -x);
  return x * (x < 0 ? small : Splat(1)) / (1 + small);
}
