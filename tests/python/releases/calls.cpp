// Makes the calls that PyTorch makes on its allocator, with one release's real c10 and the stand-in driver.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <gpuarena/gpuarena.h>

#include <cstdio>
#include <future>

extern "C" const char *gpuarena_replace_allocator(decltype(gpuarena_framework_allocate) *allocate_block);
extern "C" const char *gpuarena_accept_tensors();
extern "C" const char *gpuarena_reclaim(int device);

// PyTorch's larger library would call this.
namespace c10::cuda::_internal {
C10_CUDA_API void setHasPrimaryContext(bool (*has)(DeviceIndex));
}

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::cuda::CUDAStream;
using PoolId = c10::cuda::MempoolId_t;

constexpr size_t MiB = 1 << 20;
// Before 2.8, the segments of private pools come from the driver.
constexpr bool segments_are_pooled = TORCH_RELEASE >= 208;

#define REQUIRE(condition) TORCH_CHECK(condition, "line ", __LINE__, ": " #condition)

DataPtr allocate(size_t size) { return c10::GetAllocator(c10::kCUDA)->allocate(size); }
size_t allocated() { return caching::getDeviceStats(0).allocated_bytes[0].current; }
size_t reserved() { return caching::getDeviceStats(0).reserved_bytes[0].current; }

gpuarena_pool *pool() {
  gpuarena_pool *pool = nullptr;
  REQUIRE(gpuarena_default_pool(0, &pool) == GPUARENA_OK);
  return pool;
}

gpuarena_stats stats() {
  gpuarena_stats stats{};
  stats.struct_size = sizeof stats;
  REQUIRE(gpuarena_get_stats(pool(), 0, &stats) == GPUARENA_OK);
  return stats;
}

std::string refusal_of(size_t size) {
  try {
    allocate(size);
    return "";
  } catch (const c10::OutOfMemoryError &error) {
    return error.what_without_backtrace();
  }
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status == cudaStreamCaptureStatusActive;
}

// Does what CUDAGraph does around `work`, which includes leaving the route open if the capture fails.
bool capture(PoolId id, const std::function<void()> &work) {
  static const CUDAStream stream = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard on_side(stream);
  caching::beginAllocateToPool(0, id, is_capturing);
  C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  work();
  cudaGraph_t graph = nullptr;
  if (cudaStreamEndCapture(stream, &graph) != cudaSuccess) return cudaGetLastError(), false;
  caching::endAllocateToPool(0, id);
  return cudaGraphDestroy(graph) == cudaSuccess;
}

void tensors_come_from_the_pool_and_are_counted() {
  const DataPtr small = allocate(1000), large = allocate(20 * MiB), empty = allocate(0);
  REQUIRE(caching::name() == "gpuarena" && empty.get() == nullptr);
  REQUIRE(stats().live_bytes == 20 * MiB + 1000 && allocated() == 20 * MiB + 1024 && reserved() == stats().held_bytes);
  caching::raw_delete(caching::raw_alloc(30 * MiB));
  REQUIRE(caching::getDeviceStats(0).allocated_bytes[0].peak == 50 * MiB + 1024);
  caching::resetPeakStats(0);
  REQUIRE(caching::getDeviceStats(0).allocated_bytes[0].peak == 20 * MiB + 1024);
  REQUIRE(caching::snapshot().segments.size() == 2);
}

void running_out_throws_our_message_and_the_fraction_lowers_the_limit() {
  REQUIRE(refusal_of(300 * MiB).find("CUDA out of memory. Tried to allocate 300.00 MiB. gpuarena: ") == 0);
  caching::setMemoryFraction(64.0 / 8192, 0);
  REQUIRE(refusal_of(100 * MiB).find("the limit is 64 MiB") != std::string::npos);
  caching::setMemoryFraction(1, 0);
  REQUIRE(refusal_of(200 * MiB).empty() && stats().limit_bytes == 256 * MiB);
  REQUIRE(caching::getDeviceStats(0).num_ooms == 2);
}

void a_recorded_stream_delays_reuse() {
  const CUDAStream side = c10::cuda::getStreamFromPool();
  std::promise<void> gate;
  C10_CUDA_CHECK(cudaLaunchHostFunc(
      side, [](void *gate) { static_cast<std::promise<void> *>(gate)->get_future().wait(); }, &gate));
  DataPtr used = allocate(4 * MiB);
  const void *address = used.get();
  caching::recordStream(used, side);
  used.clear();
  const bool is_reused = allocate(4 * MiB).get() == address;
  gate.set_value();
  side.synchronize();
  REQUIRE(!is_reused);
}

void graphs_share_a_pool_and_restore_checkpoints() {
  const PoolId id{1, 0};
  DataPtr output;
  void *temporaries[2];
  for (void *&temporary : temporaries) REQUIRE(capture(id, [&] { temporary = allocate(40 * MiB).get(); }));
  REQUIRE(temporaries[0] == temporaries[1] && stats().live_bytes == (segments_are_pooled ? 40 * MiB : 0));
  REQUIRE(capture(id, [&] { output = allocate(40 * MiB); }));
  const auto state = caching::getCheckpointState(0, id);
  output.clear();
  auto restored = caching::setCheckpointPoolState(0, state).dataptrs_allocd;
  REQUIRE(restored.size() == 1 && restored[0].get_deleter() == caching::get()->raw_deleter());
  REQUIRE(allocated() == 40 * MiB);
  for (int graph = 0; graph < 3; ++graph) caching::releasePool(0, id);
}

void a_dead_graph_gives_its_memory_back() {
  REQUIRE(refusal_of(200 * MiB).empty());
  REQUIRE(capture({2, 0}, [] { allocate(200 * MiB); }));
  REQUIRE(refusal_of(100 * MiB).empty() != segments_are_pooled);
  REQUIRE(capture({3, 0}, [] { caching::releasePool(0, {2, 0}); }));
  REQUIRE(stats().live_bytes == 0);
  caching::releasePool(0, {3, 0});
}

void an_output_that_outlives_its_graph_is_reclaimed() {
  for (const bool by_pytorch : {true, false}) {
    const PoolId id{4 + by_pytorch, 0};
    DataPtr output;
    REQUIRE(capture(id, [&] { output = allocate(200 * MiB); }));
    caching::releasePool(0, id);
    output.clear();
    REQUIRE(by_pytorch ? refusal_of(200 * MiB).empty() : !gpuarena_reclaim(0));
    REQUIRE(stats().live_bytes == 0);
  }
}

void a_tensor_is_shared_by_our_handle() {
  const DataPtr tensor = allocate(3 * MiB);
  const caching::CUDAAllocator *ours = caching::get();
  REQUIRE(caching::shareIpcHandle(tensor.get()).handle.rfind("gpuarena", 0) == 0);
  REQUIRE(!gpuarena_accept_tensors() && caching::get() == ours);
}

// PyTorch's own emptyCache is of no use after a failed capture, so this comes last.
void the_pool_outlives_a_failed_capture() {
  REQUIRE(!capture({6, 0}, [] { (void)cudaDeviceSynchronize(); }));
  allocate(1000);
  for (int round = 0; round < 3; ++round) {
    void *ptr = nullptr;
    REQUIRE(gpuarena_framework_allocate(200 * MiB, 0, GPUARENA_NO_STREAM, &ptr) == GPUARENA_OK);
    REQUIRE(gpuarena_framework_deallocate(ptr, GPUARENA_NO_STREAM) == GPUARENA_OK);
  }
}

}  // namespace

int main() try {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  REQUIRE(gpuarena_set_default_options("limit=256MiB") == GPUARENA_OK);
  REQUIRE(!gpuarena_replace_allocator(gpuarena_framework_allocate));
  caching::init(1);
  for (auto test : {tensors_come_from_the_pool_and_are_counted,
                    running_out_throws_our_message_and_the_fraction_lowers_the_limit, a_recorded_stream_delays_reuse,
                    graphs_share_a_pool_and_restore_checkpoints, a_dead_graph_gives_its_memory_back,
                    an_output_that_outlives_its_graph_is_reclaimed, a_tensor_is_shared_by_our_handle}) {
    test();
    caching::emptyCache();
    REQUIRE(allocated() == 0 && reserved() == 0 && stats().held_bytes == 0);
  }
  the_pool_outlives_a_failed_capture();
} catch (const c10::Error &error) {
  std::puts(error.what_without_backtrace());
  return 1;
}
