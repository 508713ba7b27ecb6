// Ragged paged attention for CPUs, over a pool that holds the batch's keys and values already.
//
// Memory. A row of the pool is [kv_heads, 2, head_dim]. Only rows below a query's position are read.
//
// Loops. Threads claim (token, range of KV heads); the range is all heads unless threads would idle. The softmax is
// online, over blocks of positions: their scores, their weights, and the weighted sum of their values, which the keys
// have brought into the cache.
#pragma once

#include <cmath>
#include <vector>

#include "parallel.h"
#include "vector.h"

template <typename T> struct PagedAttention {
  static constexpr int64_t kBlock = 32;

  const float* queries;
  const T* pool;  // one layer's
  const int32_t *query_offsets, *lengths, *page_table;
  float* out;
  int64_t kv_heads, group, head_dim, page_size, pages_per_sequence;
  float scale;

  void Run(xla::ffi::ThreadPool& threads, int64_t sequences, int64_t padded_tokens) const {
    std::fill_n(out, padded_tokens * kv_heads * group * head_dim, 0.0f);
    int64_t tokens = query_offsets[sequences];
    int64_t parts = std::clamp<int64_t>(threads.num_threads() / std::max<int64_t>(tokens, 1), 1, kv_heads);
    ParallelFor(threads, tokens * parts, [&](int64_t item) {
      int64_t token = item / parts, part = item % parts;
      int64_t sequence = std::upper_bound(query_offsets, query_offsets + sequences, token) - query_offsets - 1;
      int64_t visible = lengths[sequence] - (query_offsets[sequence + 1] - 1 - token);
      Attend(token, page_table + sequence * pages_per_sequence, visible, kv_heads * part / parts,
             kv_heads * (part + 1) / parts);
    });
  }

  struct Head {
    float maximum = -INFINITY, total = 0;
  };

  void Attend(int64_t token, const int32_t* pages, int64_t visible, int64_t first_head, int64_t end_head) const {
    std::vector<Head> heads((end_head - first_head) * group);
    int64_t offset = (token * kv_heads + first_head) * group * head_dim;
    for (int64_t first = 0; first < visible; first += kBlock) {
      int64_t count = std::min(kBlock, visible - first);
      const T* rows[kBlock];
      for (int64_t i = 0; i < count; ++i) rows[i] = Row(pages, first + i) + first_head * 2 * head_dim;
      for (int64_t h = 0, at = offset; h < heads.size(); ++h, at += head_dim) {
        // The next block comes from memory meanwhile, a few rows for each head.
        for (int64_t i = first + kBlock + h; i < std::min(first + 2 * kBlock, visible); i += heads.size())
          Prefetch(Row(pages, i) + first_head * 2 * head_dim, (end_head - first_head) * 2 * head_dim);
        Fold(queries + at, rows, h / group * 2 * head_dim, count, heads[h], out + at);
      }
    }
    for (int64_t h = 0; h < heads.size(); ++h) Scale(out + offset + h * head_dim, kUnit<T> / heads[h].total);
  }

  const T* Row(const int32_t* pages, int64_t position) const {
    return pool + (pages[position / page_size] * page_size + position % page_size) * kv_heads * 2 * head_dim;
  }

  static void Prefetch(const T* p, int64_t count) {
    for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(p + i, 0, 2);
  }

  void Fold(const float* query, const T* const* rows, int64_t key, int64_t count, Head& head, float* sum) const {
    float weights[kBlock], maximum = head.maximum;
    std::fill_n(weights, kBlock, -INFINITY);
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
      Floats own = Exp(Widen(weights + i) - maximum);
      Store(weights + i, own);
      totals += own;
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
