// The grouped matmul for CPUs.
//
// Memory. Weights are [outputs, inputs], so each output is a dot product of two contiguous rows, and stay narrow until
// they reach a register. Activations are floats, bfloat16, or 8-bit integers held in 16 bits. The length of a
// quantization block, and of a row of int4, is a multiple of the inner loop's step.
//
// Loops. A thread's work item is one group and a panel, which is a range of outputs. A group without rows is never
// read. Within a work item, a register tile of up to 6 rows by 2 or 4 outputs runs over the inputs. A row's products
// are added in the same order in any batch, so its result does not depend on the other rows.
#pragma once

#include <utility>
#include <vector>

#include "arithmetic.h"
#include "parallel.h"

enum class Scaling { kPerOutput, kBlocks, kBlocksAndZeros };  // kPerOutput also covers weights without scales

template <typename X, typename W, Scaling kScaling> struct GroupedMatmul {
  using Math = Arithmetic<X, W>;
  using Sums = typename Math::Sums;
  static constexpr int kMinPanel = 64, kMaxPanel = 256;
  // Each tile height costs compile time. Float weights with block scales are rare (they arise only when fused with
  // quantized ones), so they get few heights.
  static constexpr int kTileRows = sizeof(W) > kValuesEach<W> && kScaling != Scaling::kPerOutput ? 2 : 6;
  static constexpr bool kScalesWeights = kScaling != Scaling::kPerOutput && Math::kScalesWeights;
  static constexpr bool kScalesBlocks = kScaling != Scaling::kPerOutput && !Math::kScalesWeights;
  using PanelRow = float[kMaxPanel];

  const X* x;
  const float* row_scales;  // or null
  const W* weights;         // one layer of the stack
  const float* scales;      // [outputs, blocks], or null
  const float* zeros;       // [outputs, blocks], or null
  float* out;
  int64_t inputs, outputs;
  int64_t weight_rows;  // twice `outputs` if the kernel is to apply SwiGLU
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

    // A panel that several tiles reuse must stay in the cache. One that is read once streams faster if it is wide.
    int64_t width = end > kTileRows * used.size() ? kMinPanel : kMaxPanel;
    while (width > kMinPanel && used.size() * outputs < 4 * pool.num_threads() * width) width /= 2;
    int64_t panels = (outputs + width - 1) / width;
    ParallelFor(pool, used.size() * panels, [&](int64_t item) {
      const Group& group = used[item / panels];
      // Make the tiles nearly equal in height, since a short tile widens as many weights as a tall one does.
      int64_t row = group.begin, first = item % panels * width, count = std::min(width, outputs - first);
      for (int64_t tiles = (group.end - row + kTileRows - 1) / kTileRows, height; tiles; --tiles, row += height)
        Rows(height = (group.end - row) / tiles, group.index, row, first, count);
    });
  }

  void Rows(int height, int64_t group, int64_t row, int64_t first, int64_t count) const {
    bool gated = weight_rows > outputs;
    PanelRow y[kTileRows], up[kTileRows];
    Products(height, row, group * weight_rows + first, count, y);
    if (gated) Products(height, row, group * weight_rows + outputs + first, count, up);
    for (int r = 0; r < height; ++r) {
      for (int n = 0; gated && n < count; n += 8) Store(&y[r][n], Silu(Widen(&y[r][n])) * Widen(&up[r][n]));
      std::copy_n(y[r], count, out + (row + r) * outputs + first);
    }
  }

  // Computes scaled products into `y`, and pads each of its rows with zeros to a whole vector.
  void Products(int height, int64_t row, int64_t weight_row, int64_t count, PanelRow* y) const {
    Tiles<kTileRows>(height, row, weight_row, count, y);
    int64_t rest = inputs % Math::kStep, padded = (count + 7) / 8 * 8;
    PanelRow output_scales;
    std::fill_n(output_scales, padded, 1.0f);
    if (kScaling == Scaling::kPerOutput && scales) std::copy_n(scales + weight_row, count, output_scales);
    for (int r = 0; r < height; ++r) {
      for (int n = 0; rest && n < count; ++n)
        y[r][n] += Remainder(x + (row + r + 1) * inputs - rest, weights + (weight_row + n + 1) * inputs - rest, rest);
      std::fill_n(y[r] + count, padded - count, 0.0f);
      float row_scale = kUnit<W> * (row_scales ? row_scales[row + r] : 1);
      for (int n = 0; n < count; n += 8) Store(&y[r][n], Widen(&y[r][n]) * Widen(output_scales + n) * row_scale);
    }
  }

  template <int R> void Tiles(int height, int64_t row, int64_t weight_row, int64_t count, PanelRow* y) const {
    if constexpr (R > 1)
      if (height < R) return Tiles<R - 1>(height, row, weight_row, count, y);
    // A tile's outputs lie far apart in the panel, so the weights are read as a few long streams that prefetch well.
    constexpr int kTileOutputs = Math::TileOutputs(R);
    int64_t stride = count / kTileOutputs;
    for (int n = 0; n < stride; ++n) Tile<R, kTileOutputs>(row, weight_row, n, stride, y);
    for (int n = stride * kTileOutputs; n < count; ++n)
      for (int r = 0; r < R; ++r) Tile<1, 1>(row + r, weight_row, n, 0, y + r);
  }

  template <int R, int N>
  __attribute__((noinline)) void Tile(int64_t row, int64_t weight_row, int first, int64_t stride, PanelRow* y) const {
    const X* a = x + row * inputs;
    int64_t row_length = inputs / kValuesEach<W>;
    const W* b = weights + (weight_row + first) * row_length;
    Sums sums[R][N] = {}, scaled[R][N] = {};
    int64_t block_length = kScaling == Scaling::kPerOutput ? inputs - inputs % Math::kStep : inputs / blocks;
    for (int64_t block = 0, k = 0; block < (kScaling == Scaling::kPerOutput ? 1 : blocks); ++block) {
      auto at = [&](int n) { return (weight_row + first + n * stride) * blocks + block; };
      for (int64_t end = k + block_length; k < end; k += Math::kStep) {
        decltype(Math::Weights(b)) widened[N];
#pragma GCC unroll 4
        for (int n = 0; n < N; ++n) {
          const W* stored = b + n * stride * row_length + uint64_t(k) / kValuesEach<W>;
          if constexpr (kScaling == Scaling::kBlocksAndZeros) widened[n] = Math::Weights(stored, zeros[at(n)]);
          else widened[n] = Math::Weights(stored);
          if constexpr (kScalesWeights) widened[n] *= scales[at(n)];
        }
#pragma GCC unroll 6
        for (int r = 0; r < R; ++r) {
          auto activations = InRegister(Math::Inputs(a + r * inputs + k));
#pragma GCC unroll 4
          for (int n = 0; n < N; ++n) sums[r][n] = Math::Add(sums[r][n], activations, widened[n]);
        }
      }
      if constexpr (kScalesBlocks) {
#pragma GCC unroll 6
        for (int r = 0; r < R; ++r)
#pragma GCC unroll 4
          for (int n = 0; n < N; ++n) scaled[r][n] += std::exchange(sums[r][n], Sums{}) * scales[at(n)];
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < R; ++r)
#pragma GCC unroll 4
      for (int n = 0; n < N; ++n) y[r][first + n * stride] = Sum(kScalesBlocks ? scaled[r][n] : sums[r][n]);
  }

  static float Remainder(const X* a, const W* b, int64_t count) {
    return Sum(Math::Add(Sums{}, Math::Inputs(Tail(a, count).values), Math::Weights(Tail(b, count).values)));
  }
};
