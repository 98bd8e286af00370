// The adapters for AMReX, ONNX Runtime and TensorFlow's allocator, over stand-ins for their base classes. tests/compat
// has the real ones, in builds that run no kernels.
#include <gpuarena/onnxruntime.hpp>

#include "adapters/amrex_cases.hpp"
#include "adapters/framework_bases.hpp"
#include "adapters/memory.hpp"

using tsl_allocator = allocator_base;
#include "adapters/tensorflow_pool_cases.hpp"

using namespace harness;

void start_amrex() { require_backend(); }
void start_tensorflow() { require_backend(); }

namespace {

// A block is freed while a kernel on `stream` uses it. That stream may have it again at once, and no other.
template <class Take, class Give, class TakeElsewhere>
void check_stream_order(cudaStream_t stream, Take take, Give give, TakeElsewhere take_elsewhere) {
  const gpu::Kernels kernels;
  const gpu::Stream other;
  kernels.warm_up();
  void* block = take();
  kernels.hold({block, 4 * MiB, 1}, stream, 5000);
  give(block);
  CHECK(take() == block && kernels.is_holding());
  give(block);
  kernels.fill({take_elsewhere(), 4 * MiB, 2}, other);
  kernels.release_after(other);
  kernels.expect_intact();
}

}  // namespace

CASE(amrex_frees_in_host_functions_while_requests_go_on_at_the_limit) {
  only_on_a_gpu();
  const gpu::Kernels kernels;
  const gpu::Stream streams[4];
  kernels.warm_up();
  gpuarena::amrex_arena arena(small_amrex_pool());
  using owner = std::pair<amrex::Arena*, void*>;
  for (std::uint64_t pass = 0; pass < 2000; ++pass) {
    const cudaStream_t stream = streams[pass % 4];
    // Each stream has one block at a time, so a request succeeds only if the earlier free has counted.
    CUDA(cudaStreamSynchronize(stream));
    const gpu::Block block{arena.alloc(8 * MiB), 8 * MiB, pass};
    kernels.fill(block, stream);
    kernels.verify(block, stream);
    const auto free_block = [](void* data) {
      const std::unique_ptr<owner> freed(static_cast<owner*>(data));
      freed->first->free(freed->second);
    };
    CUDA(cudaLaunchHostFunc(stream, free_block, new owner(&arena, block.pointer)));
  }
  kernels.expect_intact();
  CHECK_EQ(arena.freeUnused(), 32 * MiB);
}

CASE(amrex_a_block_freed_under_a_kernel_is_neither_reused_nor_unmapped) {
  only_on_a_gpu();
  const gpu::Kernels kernels;
  const gpu::Stream stream, other;
  kernels.warm_up();
  gpuarena::amrex_arena arena(small_amrex_pool());
  void* block = arena.alloc(32 * MiB);
  kernels.hold({block, 32 * MiB, 1}, stream);
  arena.free(block);
  block = arena.alloc(32 * MiB);
  kernels.fill({block, 32 * MiB, 2}, other);
  kernels.expect_intact();
  kernels.hold({block, 32 * MiB, 3}, stream);
  arena.free(block);
  CHECK_EQ(arena.freeUnused(), 32 * MiB);
  kernels.expect_intact();
}

CASE(tensorflow_orders_blocks_on_the_compute_stream) {
  only_on_a_gpu();
  const auto allocator = small_pool_allocator();
  const gpu::Stream compute;
  allocator->SetStreamAndPreallocateMemory(cudaStream_t{compute});
  const auto pool = gpuarena::pool::borrow(static_cast<pool_allocator&>(*allocator).get_pool());
  check_stream_order(
      compute, [&] { return allocator->AllocateRaw(64, 4 * MiB); }, [&](void* ptr) { allocator->DeallocateRaw(ptr); },
      [&] { return pool.allocate(4 * MiB, gpuarena::stream::none()); });
}

CASE(onnxruntime_names_its_device_throws_when_exhausted_and_reports) {
  require_backend();
  const OrtApi api;
  gpuarena::onnxruntime_allocator allocator(api, gpuarena::pool(options_with("limit=32MiB")));
  CHECK(*allocator.Info(&allocator) == (pool_options() == "backend=host" ? "Cpu0" : "Cuda0"));
  CHECK_THROWS(std::bad_alloc, "limit", allocator.Alloc(&allocator, 33 * MiB));
  allocator.Free(&allocator, allocator.AllocOnStream(&allocator, 32 * MiB, nullptr));
  CHECK(allocator.Alloc(&allocator, 1000) && !allocator.Alloc(&allocator, 0));
  OrtKeyValuePairs* stats = nullptr;
  CHECK(!allocator.GetStats(&allocator, &stats));
  CHECK(stats->at("InUse") == "1000" && stats->at("MaxInUse") == stats->at("Limit"));
  delete stats;
}

CASE(onnxruntime_frees_on_the_stream_of_the_request_even_once_that_is_gone) {
  only_on_a_gpu();
  gpu::require_gpu();
  const OrtApi api;
  gpuarena::onnxruntime_allocator allocator(api, gpuarena::pool("backend=cuda,limit=32MiB"));
  void* output = nullptr;
  {
    const gpu::Stream stream;
    OrtSyncStream session{cudaStream_t{stream}};
    const auto take = [&] { return allocator.AllocOnStream(&allocator, 4 * MiB, &session); };
    check_stream_order(
        stream, take, [&](void* ptr) { allocator.Free(&allocator, ptr); }, [&] { return allocator.Alloc(&allocator, 4 * MiB); });
    output = take();
  }
  allocator.Free(&allocator, output);
  CHECK(allocator.Alloc(&allocator, 28 * MiB));
}
