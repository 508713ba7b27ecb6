// Binds the kernels to XLA's foreign function interface, and picks each template's instance by the buffers' types.
// Narrow floats arrive as their bits: bfloat16 as U16, and e4m3fn as U8. Eight int4 values make an S32.

#include "grouped_matmul.h"
#include "paged_attention.h"

namespace ffi = xla::ffi;

namespace {

using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;

ffi::Error GroupedMatmulHandler(ffi::ThreadPool threads, ffi::AnyBuffer x, F32 row_scales, ffi::AnyBuffer weights,
                                F32 scales, F32 zeros, S32 layer, S32 group_sizes, ffi::Result<F32> out) {
  int64_t groups = weights.dimensions()[1], weight_rows = weights.dimensions()[2];
  int64_t first_row = *layer.typed_data() * groups * weight_rows;
  int64_t blocks = scales.element_count() ? scales.dimensions()[3] : 1;
  auto run_as = [&](auto kernel) {
    using Kernel = decltype(kernel);
    Kernel{static_cast<decltype(Kernel::x)>(x.untyped_data()),
           row_scales.element_count() ? row_scales.typed_data() : nullptr,
           static_cast<decltype(Kernel::weights)>(weights.untyped_data()) + first_row * weights.dimensions()[3],
           scales.element_count() ? scales.typed_data() + first_row * blocks : nullptr,
           zeros.element_count() ? zeros.typed_data() + first_row * blocks : nullptr,
           out->typed_data(),
           x.dimensions()[1],
           out->dimensions()[1],
           weight_rows,
           blocks}
        .Run(threads, group_sizes.typed_data(), groups, x.dimensions()[0]);
    return ffi::Error::Success();
  };
  auto run_with = [&](auto x_type, auto weight_type) {
    using X = decltype(x_type);
    using W = decltype(weight_type);
    if (zeros.element_count()) return run_as(GroupedMatmul<X, W, Scaling::kBlocksAndZeros>{});
    if (blocks > 1) return run_as(GroupedMatmul<X, W, Scaling::kBlocks>{});
    return run_as(GroupedMatmul<X, W, Scaling::kPerOutput>{});
  };
  auto run = [&](auto weight_type) {
    if (x.element_type() == ffi::F32) return run_with(float{}, weight_type);
#ifdef TPU_SERVE_MULTIPLIES_BFLOAT16
    using W = decltype(weight_type);
    if constexpr (sizeof(W) <= kValuesEach<W>) return run_with(Bf16{}, weight_type);
    if (std::is_same_v<W, Bf16> && !scales.element_count())
      return run_as(GroupedMatmul<Bf16, Bf16, Scaling::kPerOutput>{});
#endif
    return ffi::Error::InvalidArgument("no CPU kernel takes activations of this type");
  };
  if (x.element_type() == ffi::S16) return run_as(GroupedMatmul<int16_t, int8_t, Scaling::kPerOutput>{});
  switch (weights.element_type()) {
    case ffi::F32: return run(float{});
    case ffi::U16: return run(Bf16{});
    case ffi::U8: return run(Fp8{});
    case ffi::S8: return run(int8_t{});
    case ffi::S32: return run(Nibbles{});
    default: return ffi::Error::InvalidArgument("no CPU kernel takes weights of this type");
  }
}

ffi::Error PagedAttentionHandler(ffi::ThreadPool threads, F32 queries, ffi::AnyBuffer cache, S32 layer,
                                 S32 query_offsets, S32 lengths, S32 slots, S32 block_table, float scale,
                                 ffi::Result<F32> out) {
  auto run = [&](auto type) {
    using T = decltype(type);
    auto shape = queries.dimensions();
    int64_t layer_size = cache.element_count() / cache.dimensions()[0];
    PagedAttention<T>{queries.typed_data(),
                      static_cast<const T*>(cache.untyped_data()) + *layer.typed_data() * layer_size,
                      query_offsets.typed_data(),
                      lengths.typed_data(),
                      slots.typed_data(),
                      block_table.typed_data(),
                      out->typed_data(),
                      shape[1],
                      shape[2],
                      shape[3],
                      cache.dimensions()[2],
                      block_table.dimensions()[2],
                      scale}
        .Run(threads, lengths.element_count(), shape[0]);
    return ffi::Error::Success();
  };
  switch (cache.element_type()) {
    case ffi::F32: return run(float{});
    case ffi::U16: return run(Bf16{});
    case ffi::U8: return run(Fp8{});
    default: return ffi::Error::InvalidArgument("no CPU kernel takes a KV cache of this type");
  }
}

}  // namespace

extern "C" int tpu_serve_bfloat16_step() {
#ifdef TPU_SERVE_MULTIPLIES_BFLOAT16
  return Arithmetic<Bf16, Bf16>::kStep;
#else
  return 0;
#endif
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(tpu_serve_grouped_matmul, GroupedMatmulHandler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<F32>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<F32>()
                                  .Arg<F32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Ret<F32>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(tpu_serve_paged_attention, PagedAttentionHandler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<F32>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Arg<S32>()
                                  .Attr<float>("scale")
                                  .Ret<F32>());
