// PyTorch's private pools, which serve graphs and MemPool. Its own allocator fits their blocks, because graphs that
// share a pool and the checkpoints of torch.compile depend on its rules. Their segments come from the default pool.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <set>
#include <shared_mutex>
#include <thread>
#include <utility>

#include "statistics.hpp"

namespace gpuarena::pytorch {

// PyTorch makes only the raw calls on a private pool's source.
class Segments final : public Forwarding {
 public:
  // Why this thread's latest segment was refused.
  static inline thread_local std::string refusal;

  Segments(CUDAAllocator *native, DeviceIndex device, Statistics &statistics)
      : Forwarding(native), device(device), statistics(statistics) {}

  void *raw_alloc(size_t size) override {
    const c10::cuda::CUDAStreamCaptureModeGuard outside_the_capture(cudaStreamCaptureModeRelaxed);
    gpuarena_request request{};
    request.size = size;
    request.stream = GPUARENA_NO_STREAM;
    request.label = "PyTorch's private pools";
    void *ptr = nullptr;
    const gpuarena_status status = gpuarena_allocate_ex(pool_of(device), &request, &ptr);
    if (status == GPUARENA_OUT_OF_MEMORY) {
      refusal = gpuarena_last_error();
      return nullptr;
    }
    check(status);
    const std::lock_guard lock(mutex);
    sizes[ptr] = size;
    statistics.count_segment(size);
    return ptr;
  }

  void *raw_alloc_with_stream(size_t size, cudaStream_t) override { return raw_alloc(size); }

  void raw_delete(void *ptr) override {
    const c10::cuda::CUDAStreamCaptureModeGuard outside_the_capture(cudaStreamCaptureModeRelaxed);
    const size_t size = (std::lock_guard(mutex), sizes.extract(ptr).mapped());
    statistics.count_segment(-int64_t(size));
    check(gpuarena_framework_deallocate(ptr, GPUARENA_NO_STREAM));
  }

 private:
  const DeviceIndex device;
  Statistics &statistics;
  std::mutex mutex;
  std::map<void *, size_t> sizes;
};

// Some releases refuse to empty a cache while a private pool is open, which another thread may bring about at any time.
template <class Empty>
void unless_refused(Empty empty) {
  const c10::cuda::CUDAStreamCaptureModeGuard outside_any_capture(cudaStreamCaptureModeRelaxed);
  try {
    empty();
  } catch (const c10::Error &) {
  }
}

// The private pools of one device.
class PrivatePools {
 public:
  PrivatePools(CUDAAllocator *native, DeviceIndex device, Statistics &statistics)
      : native(native), device(device), segments(std::make_shared<Segments>(native, device, statistics)) {}

  // Returns whether an allocation by this thread on `stream` belongs to a private pool.
  bool claim(cudaStream_t stream) {
    if (!any_is_open()) return false;
    const std::shared_lock lock(mutex);
    return std::any_of(routes.begin(), routes.end(), [&](const Route &route) { return route.filter(stream); });
  }

  bool any_is_open() const { return open != 0; }
  bool any_is_capturing() const { return captures != 0; }

#if TORCH_RELEASE >= 208
  // Adds a reference to a pool. A new one with no `source` gets ours.
  void retain(PoolId pool, SegmentSource source = nullptr) {
    // Before 2.11, a source and expandable segments exclude each other.
    const bool may_have_source = TORCH_RELEASE >= 211 || !CUDAAllocatorConfig::expandable_segments();
    if (!source && may_have_source && !use_count(pool)) {
      source = our_source();
      const std::unique_lock lock(mutex);
      with_our_source.insert(pool);
    }
    native->createOrIncrefPool(device, pool, source);
  }
#else
  void retain(PoolId pool) { native->ensureExistsAndIncrefPool(device, pool); }
#endif

  void begin(PoolId pool, const Filter &filter) {
    retain(pool);
    const auto undo_retain = c10::make_scope_exit([&] { native->releasePool(device, pool); });
    // A capture's filter accepts nothing until the capture has begun, while that of a MemPool accepts this thread.
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    const bool is_capture =
        !filter(stream) || c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
    native->beginAllocateToPool(device, pool, filter);
    const std::unique_lock lock(mutex);
    routes.push_back({pool, filter, is_capture, stream, std::this_thread::get_id()});
    ++open;
    if (is_capture && captures++ == 0) announce_capture();
  }

  void end(PoolId pool) {
    {
      const std::unique_lock lock(mutex);
      const auto route = std::find_if(routes.rbegin(), routes.rend(), [&](auto &route) { return route.pool == pool; });
      if (route != routes.rend()) {
        end_capture(*route);
        routes.erase(std::next(route).base());
        --open;
      }
    }
    native->endAllocateToPool(device, pool);
    empty_the_dead();
  }

  // PyTorch would keep the segments of a dead graph until it ran out itself, away from the pool's other users.
  void release(PoolId pool) {
    native->releasePool(device, pool);
#if TORCH_RELEASE >= 208
    if (use_count(pool) != 0) return;
    if (const std::unique_lock lock(mutex); with_our_source.erase(pool)) dead.push_back(pool);
    empty_the_dead();
#endif
  }

  // PyTorch leaves the route of a failed capture open for good, and the pool would then never fence or trim again. Only
  // the thread that opened a route can tell a capture that is over from one that is about to begin.
  void forget_failed_captures() {
    if (!any_is_capturing()) return;
    const std::unique_lock lock(mutex);
    for (Route &route : routes) {
      if (!route.is_capture || route.thread != std::this_thread::get_id() || !is_pytorchs(route.stream)) continue;
      cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
      C10_CUDA_CHECK(cudaStreamIsCapturing(route.stream, &status));
      if (status == cudaStreamCaptureStatusNone) end_capture(route);
    }
  }

  void set_spare(PoolId pool, bool is_spare) {
    const std::unique_lock lock(mutex);
    is_spare ? (void)spares.insert(pool) : (void)spares.erase(pool);
  }

  // Takes a free block of a MemPool with `use_on_oom`, or returns null.
  void *borrow([[maybe_unused]] size_t size, [[maybe_unused]] cudaStream_t stream) {
#if TORCH_RELEASE >= 208
    const auto pools = (std::shared_lock(mutex), spares);
    for (const PoolId &pool : pools) {
      if (use_count(pool).value_or(0) == 0 || !has_free_block(pool, {nullptr, size, device, stream})) continue;
      native->beginAllocateToPool(device, pool, [own = std::this_thread::get_id()](cudaStream_t) {
        return std::this_thread::get_id() == own;
      });
      const auto leave = c10::make_scope_exit([&] {
        native->endAllocateToPool(device, pool);
        native->releasePool(device, pool);
      });
      return native->raw_alloc_with_stream(size, stream);
    }
#endif
    return nullptr;
  }

 private:
  struct Route {
    PoolId pool;
    Filter filter;
    bool is_capture;
    c10::cuda::CUDAStream stream;
    std::thread::id thread;
  };

  CUDAAllocator *const native;
  const DeviceIndex device;
  const std::shared_ptr<Segments> segments;
  std::shared_mutex mutex;
  std::vector<Route> routes;
  std::set<PoolId> spares, with_our_source;
  // Pools whose last reference went while another was open.
  std::vector<PoolId> dead;
  std::atomic<int> open{0}, captures{0};
  // A stream that never gets work.
  cudaStream_t herald = nullptr;

  // Keeps the pool from fencing the whole context, which would spoil the capture. An announcement needs a registered
  // stream, and the capture's own streams are better left unregistered, so that the pool asks the driver about them.
  void announce_capture() {
    const c10::cuda::CUDAGuard on_device(device);
    const c10::cuda::CUDAStreamCaptureModeGuard outside_the_capture(cudaStreamCaptureModeRelaxed);
    if (!herald) C10_CUDA_CHECK(cudaStreamCreateWithFlags(&herald, cudaStreamNonBlocking));
    check(gpuarena_register_stream(pool_of(device), herald));
    check(gpuarena_set_stream_capturing(pool_of(device), herald, 1));
  }

  void empty_the_dead() {
#if TORCH_RELEASE >= 208
    if (any_is_open()) return;
    const auto pools = (std::unique_lock(mutex), std::exchange(dead, {}));
    for (const PoolId &pool : pools) unless_refused([&] { native->emptyCache(pool); });
#endif
  }

  void end_capture(Route &route) {
    if (std::exchange(route.is_capture, false) && --captures == 0) gpuarena_unregister_stream(pool_of(device), herald);
  }

#if TORCH_RELEASE >= 208
  SegmentSource our_source() const {
#if TORCH_RELEASE >= 211
    return segments;
#else
    return segments.get();
#endif
  }

  // Returns nothing for a pool that does not exist.
  std::optional<int> use_count(PoolId pool) const {
    try {
      return native->getPoolUseCount(device, pool);
    } catch (const c10::Error &) {
      return std::nullopt;
    }
  }

  bool has_free_block(PoolId pool, const Block &wanted) const {
    for (const SegmentInfo &segment : native->snapshot(pool).segments)
      if (segment.device == device && segment.stream == wanted.stream && segment.is_large == wanted.is_large())
        for (const BlockInfo &block : segment.blocks)
          if (!block.active && block.size >= wanted.rounded()) return true;
    return false;
  }
#endif
};

}  // namespace gpuarena::pytorch
