// Ragged paged attention for CPUs, over a pool that holds the batch's keys and values already.
//
// Memory. A row of the pool is [kv_heads, 2, head_dim]. Only rows below a query's position are read.
//
// Loops. Threads claim (token, range of KV heads); the range is all heads unless threads would idle. Three passes
// follow: scores for each position, their softmax, and the weighted sum of the values.
#pragma once

#include <cmath>
#include <vector>

#include "parallel.h"
#include "vector.h"

template <typename T> struct PagedAttention {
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

  void Attend(int64_t token, const int32_t* pages, int64_t visible, int64_t first_head, int64_t end_head) const {
    int64_t stride = (visible + 7) / 8 * 8, heads = (end_head - first_head) * group;
    int64_t width = kv_heads * 2 * head_dim, offset = (token * kv_heads + first_head) * group * head_dim;
    std::vector<float> scores(heads * stride, -INFINITY);

    // Calls visit(query head, its scores, its first key, count) for each run of rows, short enough to stay in cache.
    auto for_each_run = [&](auto visit) {
      for (int64_t position = 0, count; position < visible; position += count) {
        count = std::min({visible - position, page_size - position % page_size, int64_t{16}});
        const T* rows = pool + (pages[position / page_size] * page_size + position % page_size) * width;
        for (int64_t h = 0; h < heads; ++h)
          visit(h, &scores[h * stride + position], rows + (first_head + h / group) * 2 * head_dim, count);
      }
    };
    for_each_run([&](int64_t h, float* score, const T* keys, int64_t count) {
      for (int64_t i = 0; i < count; ++i) score[i] = scale * Dot(queries + offset + h * head_dim, keys + i * width);
    });
    for (int64_t h = 0; h < heads; ++h) Softmax(&scores[h * stride], stride);
    for_each_run([&](int64_t h, float* weights, const T* keys, int64_t count) {
      float* sum = out + offset + h * head_dim;
      int64_t d = 0;
      for (; d + 32 <= head_dim; d += 32) AddWeighted<4>(weights, keys + head_dim + d, count, width, sum + d);
      for (; d + 8 <= head_dim; d += 8) AddWeighted<1>(weights, keys + head_dim + d, count, width, sum + d);
      for (; d < head_dim; ++d)
        for (int64_t i = 0; i < count; ++i) sum[d] += weights[i] * Scalar(keys + i * width + head_dim + d);
    });
  }

  static float Scalar(const T* p) { return Widen(Tail(p, 1).values)[0]; }

  float Dot(const float* query, const T* key) const {
    Floats sums = {};
    int64_t d = 0;
    for (; d + 8 <= head_dim; d += 8) sums += Widen(query + d) * Widen(key + d);
    float sum = Sum(sums);
    for (; d < head_dim; ++d) sum += query[d] * Scalar(key + d);
    return sum;
  }

  template <int N> static void AddWeighted(const float* weights, const T* values, int64_t count, int64_t width, float* sum) {
    Floats sums[N];
    std::memcpy(sums, sum, sizeof sums);
    for (int64_t i = 0; i < count; ++i)
      for (int n = 0; n < N; ++n) sums[n] += weights[i] * Widen(values + i * width + 8 * n);
    std::memcpy(sum, sums, sizeof sums);
  }

  static void Softmax(float* scores, int64_t count) {
    float maximum = *std::max_element(scores, scores + count);
    Floats totals = {};
    for (int64_t i = 0; i < count; i += 8) {
      Floats weights = Exp(Widen(scores + i) - maximum);
      std::memcpy(scores + i, &weights, sizeof weights);
      totals += weights;
    }
    float inverse = 1 / Sum(totals);
    for (int64_t i = 0; i < count; ++i) scores[i] *= inverse;
  }
};
