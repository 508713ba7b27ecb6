// Binds the kernels to XLA's foreign function interface, and picks each one's instance by its buffers' types.
// Narrow floats arrive as their bits: bfloat16 as U16, and e4m3fn as U8.

#include "grouped_matmul.h"
#include "paged_attention.h"

namespace ffi = xla::ffi;

namespace {

using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;

ffi::Error GroupedMatmulHandler(ffi::ThreadPool threads, ffi::AnyBuffer x, F32 row_scales, ffi::AnyBuffer weights,
                                F32 scales, S32 layer, S32 group_sizes, ffi::Result<F32> out) {
  auto run = [&](auto x_type, auto weight_type) {
    using X = decltype(x_type);
    using W = decltype(weight_type);
    int64_t groups = weights.dimensions()[1], weight_rows = weights.dimensions()[2], inputs = weights.dimensions()[3];
    int64_t first_row = *layer.typed_data() * groups * weight_rows;
    GroupedMatmul<X, W>{static_cast<const X*>(x.untyped_data()),
                        row_scales.element_count() ? row_scales.typed_data() : nullptr,
                        static_cast<const W*>(weights.untyped_data()) + first_row * inputs,
                        scales.element_count() ? scales.typed_data() + first_row : nullptr,
                        out->typed_data(),
                        inputs,
                        out->dimensions()[1],
                        weight_rows}
        .Run(threads, group_sizes.typed_data(), groups, x.dimensions()[0]);
    return ffi::Error::Success();
  };
  switch (weights.element_type()) {
    case ffi::F32: return run(float{}, float{});
    case ffi::U16: return run(float{}, Bf16{});
    case ffi::U8: return run(float{}, Fp8{});
    case ffi::S8: return x.element_type() == ffi::S16 ? run(int16_t{}, int8_t{}) : run(float{}, int8_t{});
    default: return ffi::Error::InvalidArgument("no CPU kernel takes weights of this type");
  }
}

ffi::Error PagedAttentionHandler(ffi::ThreadPool threads, F32 queries, ffi::AnyBuffer pool, S32 layer,
                                 S32 query_offsets, S32 lengths, S32 page_table, float scale, ffi::Result<F32> out) {
  auto run = [&](auto type) {
    using T = decltype(type);
    auto shape = queries.dimensions();
    int64_t layer_size = pool.element_count() / pool.dimensions()[0];
    PagedAttention<T>{queries.typed_data(),
                      static_cast<const T*>(pool.untyped_data()) + *layer.typed_data() * layer_size,
                      query_offsets.typed_data(),
                      lengths.typed_data(),
                      page_table.typed_data(),
                      out->typed_data(),
                      shape[1],
                      shape[2],
                      shape[3],
                      pool.dimensions()[2],
                      page_table.dimensions()[1],
                      scale}
        .Run(threads, lengths.element_count(), shape[0]);
    return ffi::Error::Success();
  };
  switch (pool.element_type()) {
    case ffi::F32: return run(float{});
    case ffi::U16: return run(Bf16{});
    default: return ffi::Error::InvalidArgument("no CPU kernel takes a pool of this type");
  }
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(tpu_serve_grouped_matmul, GroupedMatmulHandler,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::AnyBuffer>()
                                  .Arg<F32>()
                                  .Arg<ffi::AnyBuffer>()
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
                                  .Attr<float>("scale")
                                  .Ret<F32>());
