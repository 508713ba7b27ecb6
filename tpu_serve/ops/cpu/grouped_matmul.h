// The grouped matmul for CPUs.
//
// Memory. Weights are [outputs, inputs], so each output is a dot product of two contiguous rows, and stay narrow until
// they reach a register. Activations are floats, or 8-bit integers held in 16 bits. Blocks, and rows of int4,
// are whole vectors.
//
// Loops. Threads claim (group, 64 outputs) in turn; a group without rows is never read. Within that, a register tile
// of up to 3 rows by 4 outputs runs over the inputs. A row's sums are made in the same order in any batch.
#pragma once

#include <cmath>
#include <vector>

#include "parallel.h"
#include "vector.h"

template <typename X, typename W> struct Arithmetic {
  using Sums = Floats;
  static constexpr int kStep = 8;
  static Floats Weights(const W* p) { return Widen(p); }
  static Floats Products(const X* x, Floats weights) { return Widen(x) * weights; }
};

template <> struct Arithmetic<int16_t, int8_t> {
  using Sums = Ints;
  static constexpr int kStep = 16;
  static Shorts Weights(const int8_t* p) { return WidenToShorts(p); }
  static Ints Products(const int16_t* x, Shorts weights) { return PairwiseProducts(Load<Shorts>(x), weights); }
};

// One scale for an output multiplies its sum. Several multiply the weights, since the registers hold no second sum.
enum class Scaling { kSums, kBlocks, kBlocksAndZeros };

template <typename X, typename W, Scaling kScaling> struct GroupedMatmul {
  static constexpr int kPanel = 64, kTileRows = 3, kTileOutputs = 4;
  using Math = Arithmetic<X, W>;
  using Panel = float[kTileRows][kPanel];

  const X* x;
  const float* row_scales;  // or null
  const W* weights;         // one layer's
  const float* scales;      // [outputs, blocks], or null
  const float* zeros;       // likewise
  float* out;
  int64_t inputs, outputs;
  int64_t weight_rows;  // twice the outputs if gated
  int64_t blocks;

  void Run(xla::ffi::ThreadPool& pool, const int32_t* group_sizes, int64_t groups, int64_t rows) const {
    struct Group {
      int64_t index, begin, end;
    };
    std::vector<Group> used;
    int64_t end = 0;
    for (int64_t g = 0; g < groups; end += group_sizes[g++])
      if (group_sizes[g]) used.push_back({g, end, end + group_sizes[g]});
    std::fill(out + end * outputs, out + rows * outputs, 0.0f);

    int64_t panels = (outputs + kPanel - 1) / kPanel;
    ParallelFor(pool, used.size() * panels, [&](int64_t item) {
      const Group& group = used[item / panels];
      int64_t row = group.begin, first = item % panels * kPanel;
      for (; row + kTileRows <= group.end; row += kTileRows) Rows<kTileRows>(group.index, row, first);
      if (group.end - row == 2) Rows<2>(group.index, row, first);
      if (group.end - row == 1) Rows<1>(group.index, row, first);
    });
  }

  template <int R> void Rows(int64_t group, int64_t row, int64_t first) const {
    int64_t count = std::min<int64_t>(kPanel, outputs - first);
    bool gated = weight_rows > outputs;
    Panel y, up;
    Products<R>(row, group * weight_rows + first, count, y);
    if (gated) Products<R>(row, group * weight_rows + outputs + first, count, up);
    for (int r = 0; r < R; ++r)
      for (int n = 0; n < count; ++n)
        out[(row + r) * outputs + first + n] = gated ? y[r][n] / (1 + std::exp(-y[r][n])) * up[r][n] : y[r][n];
  }

  template <int R> void Products(int64_t row, int64_t weight_row, int64_t count, Panel& y) const {
    // A tile's outputs lie a quarter of the panel apart: four long streams, which the prefetcher follows.
    int64_t stride = count / kTileOutputs;
    for (int n = 0; n < stride; ++n) Tile<R, kTileOutputs>(row, weight_row, n, stride, y);
    for (int n = stride * kTileOutputs; n < count; ++n) Tile<R, 1>(row, weight_row, n, 0, y);
  }

  template <int R, int N> void Tile(int64_t row, int64_t weight_row, int first, int64_t stride, Panel& y) const {
    const X* a = x + row * inputs;
    int64_t row_length = inputs / kValuesEach<W>;
    const W* b = weights + (weight_row + first) * row_length;
    typename Math::Sums sums[R][N] = {};
    int64_t whole = inputs - inputs % Math::kStep, block_length = whole / blocks;
    for (int64_t block = 0, k = 0; block < blocks; ++block) {
      for (int64_t end = k + block_length; k < end; k += Math::kStep) {
#pragma GCC unroll 4
        for (int n = 0; n < N; ++n) {
          auto w = Math::Weights(b + n * stride * row_length + uint64_t(k) / kValuesEach<W>);
          int64_t at = (weight_row + first + n * stride) * blocks + block;
          if constexpr (kScaling == Scaling::kBlocksAndZeros) w -= zeros[at];
          if constexpr (kScaling != Scaling::kSums) w *= scales[at];
#pragma GCC unroll 4
          for (int r = 0; r < R; ++r) sums[r][n] += Math::Products(a + r * inputs + k, w);
        }
      }
    }
#pragma GCC unroll 4
    for (int n = 0; n < N; ++n) {
      int column = first + n * stride;
      float scale = kUnit<W> * (kScaling == Scaling::kSums && scales ? scales[weight_row + column] : 1);
#pragma GCC unroll 4
      for (int r = 0; r < R; ++r) {
        float sum = Sum(sums[r][n]);
        if (whole < inputs) sum += Remainder(a + r * inputs + whole, b + n * stride * inputs + whole, inputs - whole);
        y[r][column] = sum * scale * (row_scales ? row_scales[row + r] : 1);
      }
    }
  }

  __attribute__((noinline)) static float Remainder(const X* a, const W* b, int64_t count) {
    return Sum(Math::Products(Tail(a, count).values, Math::Weights(Tail(b, count).values)));
  }
};
