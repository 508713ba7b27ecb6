// Ragged paged attention for CPUs, over a KV cache that already holds the step's keys and values.
//
// Memory. A row of the cache is one token: [kv_heads, 2, head_dim]. Only rows up to a query's position are read.
//
// Loops. A thread's work item is one token and a range of KV heads, which is all of them unless threads would idle. It
// runs an online softmax over tiles of positions. For each tile it computes the scores, the weights, and then the
// weighted sum of the values, which are in the CPU's cache by then because they lie beside their keys.
#pragma once

#include <cmath>
#include <vector>

#include "parallel.h"
#include "vector.h"

template <typename T> struct PagedAttention {
  static constexpr int64_t kTile = 32;

  const float* queries;
  const T* cache;  // one layer of it
  const int32_t *query_offsets, *lengths, *slots, *block_table;
  float* out;
  int64_t kv_heads, group, head_dim, block_size, blocks_per_sequence;
  float scale;

  void Run(xla::ffi::ThreadPool& threads, int64_t sequences, int64_t padded_tokens) const {
    std::fill_n(out, padded_tokens * kv_heads * group * head_dim, 0.0f);
    int64_t tokens = query_offsets[sequences];
    int64_t parts = std::clamp<int64_t>(threads.num_threads() / std::max<int64_t>(tokens, 1), 1, kv_heads);
    ParallelFor(threads, tokens * parts, [&](int64_t item) {
      int64_t token = item / parts, part = item % parts;
      int64_t sequence = std::upper_bound(query_offsets, query_offsets + sequences, token) - query_offsets - 1;
      int64_t visible = lengths[sequence] - (query_offsets[sequence + 1] - 1 - token);
      Attend(token, block_table + slots[sequence] * blocks_per_sequence, visible, kv_heads * part / parts,
             kv_heads * (part + 1) / parts);
    });
  }

  struct Head {
    float maximum = -INFINITY, total = 0;
  };

  void Attend(int64_t token, const int32_t* blocks, int64_t visible, int64_t first_head, int64_t end_head) const {
    std::vector<Head> heads((end_head - first_head) * group);
    int64_t offset = (token * kv_heads + first_head) * group * head_dim;
    for (int64_t first = 0; first < visible; first += kTile) {
      int64_t count = std::min(kTile, visible - first);
      const T* rows[kTile];
      for (int64_t i = 0; i < count; ++i) rows[i] = Row(blocks, first + i) + first_head * 2 * head_dim;
      for (int64_t h = 0, at = offset; h < heads.size(); ++h, at += head_dim) {
        // Prefetch the next tile, a few rows for each head.
        for (int64_t i = first + kTile + h; i < std::min(first + 2 * kTile, visible); i += heads.size())
          Prefetch(Row(blocks, i) + first_head * 2 * head_dim, (end_head - first_head) * 2 * head_dim);
        Accumulate(queries + at, rows, h / group * 2 * head_dim, count, heads[h], out + at);
      }
    }
    for (int64_t h = 0; h < heads.size(); ++h) Scale(out + offset + h * head_dim, kUnit<T> / heads[h].total);
  }

  const T* Row(const int32_t* blocks, int64_t position) const {
    return cache + (blocks[position / block_size] * block_size + position % block_size) * kv_heads * 2 * head_dim;
  }

  static void Prefetch(const T* p, int64_t count) {
    for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(p + i, 0, 2);
  }

  void Accumulate(const float* query, const T* const* rows, int64_t key, int64_t count, Head& head, float* sum) const {
    float weights[kTile], maximum = head.maximum;
    std::fill_n(weights, kTile, -INFINITY);
    for (int64_t i = 0; i < count; ++i) {
      weights[i] = scale * kUnit<T> * Dot(query, rows[i] + key);
      maximum = std::max(maximum, weights[i]);
    }
    if (maximum > head.maximum) {
      float decay = std::exp(head.maximum - maximum);
      Scale(sum, decay);
      head = {maximum, head.total * decay};
    }
    Floats totals = {};
    for (int64_t i = 0; i < count; i += 8) {
      Floats tile = Exp(Widen(weights + i) - maximum);
      Store(weights + i, tile);
      totals += tile;
    }
    head.total += Sum(totals);

    int64_t d = 0, value = key + head_dim;
    for (; d + 64 <= head_dim; d += 64) AddWeighted<8>(weights, rows, value + d, count, sum + d);
    for (; d + 8 <= head_dim; d += 8) AddWeighted<1>(weights, rows, value + d, count, sum + d);
    for (; d < head_dim; ++d)
      for (int64_t i = 0; i < count; ++i) sum[d] += weights[i] * Scalar(rows[i] + value + d);
  }

  void Scale(float* sum, float factor) const {
    for (int64_t d = 0; d < head_dim; ++d) sum[d] *= factor;
  }

  static float Scalar(const T* p) { return Widen(Tail(p, 1).values)[0]; }

  float Dot(const float* query, const T* key) const {
    Floats even = {}, odd = {};
    int64_t d = 0;
    for (; d + 32 <= head_dim; d += 32) {
      even += Widen(query + d) * Widen(key + d);
      odd += Widen(query + d + 8) * Widen(key + d + 8);
      even += Widen(query + d + 16) * Widen(key + d + 16);
      odd += Widen(query + d + 24) * Widen(key + d + 24);
    }
    for (; d + 8 <= head_dim; d += 8) even += Widen(query + d) * Widen(key + d);
    float sum = Sum(even + odd);
    for (; d < head_dim; ++d) sum += query[d] * Scalar(key + d);
    return sum;
  }

  template <int N>
  static void AddWeighted(const float* weights, const T* const* rows, int64_t value, int64_t count, float* sum) {
    Floats sums[N];
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n) sums[n] = Widen(sum + 8 * n);
    for (int64_t i = 0; i < count; ++i)
#pragma GCC unroll 8
      for (int n = 0; n < N; ++n) sums[n] += weights[i] * Widen(rows[i] + value + 8 * n);
#pragma GCC unroll 8
    for (int n = 0; n < N; ++n) Store(sum + 8 * n, sums[n]);
  }
};
