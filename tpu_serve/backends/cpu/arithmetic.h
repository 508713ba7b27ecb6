// Defines how activations of type X are multiplied by weights of type W: how many inputs one step of the inner loop
// takes, and how large a tile fits the registers.
#pragma once

#include "bfloat16.h"
#include "vector.h"

struct InSixteenRegisters {
  static constexpr int TileOutputs(int rows) { return rows > 2 ? 2 : 4; }
  static constexpr bool kScalesWeights = true;  // the registers have no room for a second set of accumulators
};

template <typename X, typename W> struct Arithmetic : InSixteenRegisters {
  using Sums = Floats;
  static constexpr int kStep = 8;
  static Floats Weights(const W* p) { return Widen(p); }
  static Floats Weights(const W* p, float zero) { return Widen(p) - zero; }
  static Floats Inputs(const X* p) { return Widen(p); }
  static Sums Add(Sums sums, Floats x, Floats weights) { return sums + x * weights; }
};

template <> struct Arithmetic<int16_t, int8_t> : InSixteenRegisters {
  using Sums = Ints;
  static constexpr int kStep = 16;
  static Shorts Weights(const int8_t* p) { return WidenToShorts(p); }
  static Shorts Inputs(const int16_t* p) { return Load<Shorts>(p); }
  static Sums Add(Sums sums, Shorts x, Shorts weights) { return sums + PairwiseProducts(x, weights); }
};

#ifdef TPU_SERVE_MULTIPLIES_BFLOAT16
template <typename W> struct Arithmetic<Bf16, W> {
  using Sums = WideFloats;
  static constexpr int kStep = 32;
  static constexpr int TileOutputs(int) { return 4; }
  static constexpr bool kScalesWeights = false;  // scaling the weights would round them
  static Bf16s Weights(const W* p) { return ThirtyTwo(p); }
  static Bf16s Weights(const W* p, float zero) { return ThirtyTwo(p, zero); }
  static Bf16s Inputs(const Bf16* p) { return Load<Bf16s>(p); }
  static Sums Add(Sums sums, Bf16s x, Bf16s weights) { return AddPairwiseProducts(sums, x, weights); }
};
#endif
