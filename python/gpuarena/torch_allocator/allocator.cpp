// PyTorch's CUDA allocator, on the default pools. The package compiles it against the PyTorch that is installed.
#include <c10/core/impl/GPUTrace.h>

#include "history.hpp"
#include "private_pools.hpp"
#include "sharing.hpp"

namespace gpuarena::pytorch {
namespace {

// Like gpuarena_framework_allocate, but it applies the thread's label.
using AllocateBlock = gpuarena_status (*)(size_t size, int device, void *stream, void **ptr);

struct Device {
  Device(CUDAAllocator *native, DeviceIndex index) : private_pools(native, index, statistics) {}

  Statistics statistics;
  PrivatePools private_pools;
  std::atomic<bool> is_used{false};
  // The pool's limit before PyTorch's memory fraction lowered it, or 0.
  std::atomic<uint64_t> own_limit{0};
};

class Allocator final : public Sharing {
 public:
  Allocator(CUDAAllocator *native, AllocateBlock allocate_block)
      : Sharing(native), allocate_block(allocate_block), native_deleter(native->raw_deleter()), history(native) {
    self = this;
  }

  std::string name() override { return "gpuarena"; }

  void init(int count) override {
    native->init(count);
    if (!devices.empty()) return;
    for (int index = 0; index < count; ++index)
      devices.push_back(std::make_unique<Device>(native, DeviceIndex(index)));
    native->attachAllocatorTraceTracker([this](const TraceEntry &entry) {
      if (entry.action_ == TraceEntry::ALLOC || entry.action_ == TraceEntry::FREE_REQUESTED)
        at(entry.device_).statistics.count({nullptr, entry.size_, entry.device_, nullptr},
                                           entry.action_ == TraceEntry::ALLOC);
    });
  }

  // Blocks. Those of private pools get the same deleter, because checkpoints compare it with `raw_deleter`.

  DataPtr allocate(size_t size) override {
    if (!native->isEnabled()) return native->allocate(size);
    const DeviceIndex device = current_device();
    void *ptr = serve(size, c10::cuda::getCurrentCUDAStream(device));
    return {ptr, ptr, &deleter, c10::Device(c10::kCUDA, device)};
  }

  void *raw_alloc(size_t size) override {
    return native->isEnabled() ? serve(size, c10::cuda::getCurrentCUDAStream()) : native->raw_alloc(size);
  }

  void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    if (!native->isEnabled()) return native->raw_alloc_with_stream(size, stream);
    return serve(size, current_device(), stream, stream == nullptr);
  }

  void raw_delete(void *ptr) override {
    if (!release(ptr)) native->raw_delete(ptr);
  }

  c10::DeleterFnPtr raw_deleter() const override { return native->isEnabled() ? &deleter : native->raw_deleter(); }

  void recordStream(const DataPtr &data, c10::cuda::CUDAStream stream) override {
    if (const auto block = blocks.find(data.get())) {
      if (block->stream != stream) check(gpuarena_record_stream(pool_of(block->device), block->ptr, stream.stream()));
    } else if (data.get_deleter() == &deleter) {
      // PyTorch's allocator ignores a pointer with another deleter. With no context, this one frees nothing.
      native->recordStream(DataPtr(data.get(), nullptr, native_deleter, data.device()), stream);
    } else {
      native->recordStream(data, stream);
    }
  }

  void *getBaseAllocation(void *ptr, size_t *size) override {
    const auto block = blocks.find(ptr);
    if (block && size) *size = block->rounded();
    return block ? ptr : native->getBaseAllocation(ptr, size);
  }

  // The pool as a whole.

#if TORCH_RELEASE >= 208
  void emptyCache(PoolId pool) override {
    native->emptyCache(pool);
    if (pool == PoolId{0, 0}) trim_all();
  }
#else
  void emptyCache() override {
    native->emptyCache();
    trim_all();
  }
#endif

  // cuDNN's benchmark tries no algorithm whose workspace is larger.
  void cacheInfo(DeviceIndex device, size_t *largest) override {
    use(device);
    const gpuarena_stats stats = stats_of(device);
    const uint64_t most = std::min(stats.limit_bytes, stats.held_bytes + info_of(device).free_bytes);
    *largest = std::max<size_t>(*largest, most - std::min(most, stats.live_bytes));
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    native->setMemoryFraction(fraction, device);
    use(device);
    limit_to(fraction, device);
  }

  // Reports.

  DeviceStats getDeviceStats(DeviceIndex index) override {
    const DeviceStats of_private_pools = native->getDeviceStats(index);
    Device &device = at(index);
    return device.statistics.complete(of_private_pools, device.is_used ? stats_of(index) : gpuarena_stats{});
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    getDeviceStats(device);
    native->resetAccumulatedStats(device);
    at(device).statistics.reset_totals();
  }

  void resetPeakStats(DeviceIndex device) override {
    native->resetPeakStats(device);
    if (at(device).is_used) check(gpuarena_reset_peaks(pool_of(device)));
    getDeviceStats(device);
    at(device).statistics.reset_peaks();
  }

  void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
    native->attachOutOfMemoryObserver(observer);
    const std::lock_guard lock(observers_mutex);
    observers.push_back(std::move(observer));
  }

#if TORCH_RELEASE >= 211
  SnapshotInfo snapshot(PoolId pool, bool with_traces) override {
    return complete(native->snapshot(pool, with_traces), pool, with_traces);
  }

  void recordHistory(bool on, CreateContextFn recorder, size_t most, RecordContext when, bool clear,
                     const std::vector<std::string> &skipped) override {
    native->recordHistory(on, recorder, most, when, clear, skipped);
    History::Settings settings{on, recorder, most, when, {}};
    for (const std::string &action : skipped) settings.skipped.push_back(parseTraceEntryAction(action));
    history.configure(settings, clear);
  }
#elif TORCH_RELEASE >= 208
  SnapshotInfo snapshot(PoolId pool) override { return complete(native->snapshot(pool), pool, true); }

  void recordHistory(bool on, CreateContextFn recorder, size_t most, RecordContext when, bool clear) override {
    native->recordHistory(on, recorder, most, when, clear);
    history.configure({on, recorder, most, when, {}}, clear);
  }
#else
  SnapshotInfo snapshot() override {
    auto *active = c10::cuda::MemPoolContext::getActiveMemPool();
    return complete(native->snapshot(), active ? active->id() : PoolId{0, 0}, true);
  }

  void recordHistory(bool on, CreateContextFn recorder, size_t most, RecordContext when) override {
    native->recordHistory(on, recorder, most, when);
    history.configure({on, recorder, most, when, {}}, false);
  }
#endif
#if TORCH_RELEASE >= 212
  Context getContextForPointer(const void *ptr) override {
    const auto block = blocks.find(ptr);
    return block ? block->context : native->getContextForPointer(ptr);
  }
#endif
#if TORCH_RELEASE >= 214
  void annotateMemory(const void *ptr, const std::string &text) override {
    const auto block = blocks.find(ptr);
    block ? history.record(TraceEntry::ANNOTATE, *block, &text) : native->annotateMemory(ptr, text);
  }
#endif

  // Private pools.

  void beginAllocateToPool(DeviceIndex device, PoolId pool, Filter filter) override {
    use(device).private_pools.begin(pool, filter);
  }

  void endAllocateToPool(DeviceIndex device, PoolId pool) override { at(device).private_pools.end(pool); }

  void releasePool(DeviceIndex device, PoolId pool) override { at(device).private_pools.release(pool); }

  CheckpointDelta setCheckpointPoolState(DeviceIndex device, std::shared_ptr<AllocatorState> state) override {
    CheckpointDelta delta = native->setCheckpointPoolState(device, std::move(state));
    for (DataPtr &data : delta.dataptrs_allocd) adopt(data);
    return delta;
  }

#if TORCH_RELEASE >= 208
  void createOrIncrefPool(DeviceIndex device, PoolId pool, SegmentSource source) override {
    at(device).private_pools.retain(pool, source);
  }
#endif
#if TORCH_RELEASE >= 211
  void setUseOnOOM(DeviceIndex device, PoolId pool, bool on) override { at(device).private_pools.set_spare(pool, on); }
#elif TORCH_RELEASE >= 208
  void setUseOnOOM(DeviceIndex device, PoolId pool) override { at(device).private_pools.set_spare(pool, true); }
#endif
#if TORCH_RELEASE >= 213
  DataPtr allocateWithAddress(size_t size, void *address) override {
    DataPtr data = native->allocateWithAddress(size, address);
    adopt(data);
    return data;
  }
#endif

  // Frees the shared tensors that other processes have let go, and the private pools that are out of use. Returns
  // whether that gave anything back.
  bool reclaim(DeviceIndex device) {
    if (size_t(device) >= devices.size() || !at(device).is_used) return false;
    const auto in_use = [&] {
      return stats_of(device).live_bytes + native->getDeviceStats(device).reserved_bytes[all_sizes].current;
    };
    const uint64_t before = in_use();
    at(device).private_pools.forget_failed_captures();
    auto *callbacks = c10::FreeCudaMemoryCallbacksRegistry();
    for (const std::string &name : callbacks->Keys()) callbacks->Create(name)->Execute();
    if (std::none_of(devices.begin(), devices.end(), [](auto &one) { return one->private_pools.any_is_capturing(); }))
      unless_refused([&] { native->emptyCache(); });
    return in_use() < before;
  }

  static inline Allocator *self = nullptr;

 private:
  const AllocateBlock allocate_block;
  const c10::DeleterFnPtr native_deleter;
  std::vector<std::unique_ptr<Device>> devices;
  Blocks blocks;
  History history;
  std::mutex observers_mutex;
  std::vector<OutOfMemoryObserver> observers;

  static void deleter(void *ptr) {
    if (!self->release(ptr)) self->native_deleter(ptr);
  }

  void adopt(DataPtr &data) const { (void)data.compare_exchange_deleter(native_deleter, &deleter); }

  Device &at(DeviceIndex index) {
    if (size_t(index) >= devices.size()) refuse(index);
    return *devices[index];
  }

  [[noreturn, gnu::noinline]] static void refuse(int index) {
    C10_THROW_ERROR(Error, c10::str("Invalid device argument ", index, ": did you call init?"));
  }

  // Like `at`, for a call that may make the device's pool.
  Device &use(DeviceIndex index) {
    if (!at(index).is_used) start_using(index);
    return at(index);
  }

  [[gnu::noinline]] void start_using(DeviceIndex index) {
    {
      // Programs that go on to call the driver rely on the first tensor to make the device's context current.
      const c10::cuda::CUDAGuard on_device(index);
      const c10::cuda::CUDAStreamCaptureModeGuard outside_the_capture(cudaStreamCaptureModeRelaxed);
      C10_CUDA_CHECK(cudaFree(nullptr));
    }
    join(index);
    // PYTORCH_ALLOC_CONF can set a fraction too.
    if (const double fraction = native->getMemoryFraction(index); fraction < 1) limit_to(fraction, index);
    at(index).is_used = true;
  }

  void limit_to(double fraction, DeviceIndex index) {
    Device &device = at(index);
    if (device.own_limit == 0) device.own_limit = stats_of(index).limit_bytes;
    const auto share = uint64_t(fraction * double(info_of(index).total_bytes));
    const gpuarena_status status = gpuarena_set_limit(pool_of(index), 0, std::min(share, device.own_limit.load()));
    // PyTorch accepts a fraction below what is in use, and then only refuses to grow.
    const bool is_too_low = status == GPUARENA_OUT_OF_MEMORY;
    check(is_too_low ? gpuarena_set_limit(pool_of(index), 0, stats_of(index).held_bytes) : status);
  }

  // Returns false during a capture, which a trim would spoil.
  bool trim(DeviceIndex device) {
    at(device).private_pools.forget_failed_captures();
    if (!at(device).is_used || at(device).private_pools.any_is_capturing()) return false;
    check(gpuarena_trim_memory(pool_of(device), 0, 0));
    return true;
  }

  void trim_all() {
    for (size_t device = 0; device < devices.size(); ++device) trim(DeviceIndex(device));
  }

  void *serve(size_t size, c10::cuda::CUDAStream stream) {
    return serve(size, stream.device_index(), stream.stream(), is_pytorchs(stream));
  }

  void *serve(size_t size, DeviceIndex index, cudaStream_t stream, bool stream_lasts) {
    if (size == 0) return nullptr;
    Device &device = use(index);
    if (device.private_pools.claim(stream)) return serve_privately(size, index, stream);
    device.private_pools.forget_failed_captures();
    Block block{nullptr, size, index, stream, history.context(RecordContext::STATE), stream_lasts};
    gpuarena_status status = allocate_block(size, index, stream, &block.ptr);
    if (status == GPUARENA_OUT_OF_MEMORY) {
      const std::string refusal = gpuarena_last_error();
      if (void *borrowed = device.private_pools.borrow(size, stream)) return borrowed;
      device.statistics.count_failure(false);
      if (!reclaim(index)) fail(block, refusal);
      status = allocate_block(size, index, stream, &block.ptr);
      if (status == GPUARENA_OUT_OF_MEMORY) fail(block, gpuarena_last_error());
    }
    check(status);
    blocks.add(block);
    history.record(TraceEntry::ALLOC, block);
    account(block, true);
    return block.ptr;
  }

  void *serve_privately(size_t size, DeviceIndex device, cudaStream_t stream) {
    for (bool is_first = true;; is_first = false) {
      try {
        Segments::refusal.clear();
        return native->raw_alloc_with_stream(size, stream);
      } catch (const c10::OutOfMemoryError &) {
        const std::string refusal = Segments::refusal;
        // With no refusal the segments come from the driver, which gets the pool's idle memory only by a trim.
        if (is_first && (refusal.empty() ? trim(device) : reclaim(device))) continue;
        if (refusal.empty()) throw;
        throw_out_of_memory(size, refusal);
      }
    }
  }

  [[noreturn]] void fail(Block request, const std::string refusal) {
    const DeviceIndex device = request.device;
    const gpuarena_stats pool = stats_of(device);
    const size_t free_bytes = info_of(device).free_bytes;
    at(device).statistics.count_failure(true);
    // In PyTorch's history, the address of a failure is the device's free memory.
    request.ptr = reinterpret_cast<void *>(free_bytes);
    history.record(TraceEntry::OOM, request);
    c10::reportOutOfMemoryToProfiler(request.size, pool.live_bytes, pool.held_bytes, c10::Device(c10::kCUDA, device));
    const auto listeners = (std::lock_guard(observers_mutex), observers);
    for (const auto &observer : listeners) observer(device, request.size, pool.limit_bytes, free_bytes);
    throw_out_of_memory(request.size, refusal);
  }

  // Libraries that retry with a smaller batch look for PyTorch's first words.
  [[noreturn]] static void throw_out_of_memory(size_t size, const std::string &refusal) {
#if TORCH_RELEASE >= 208
    using c10::CachingAllocator::format_size;
#endif
    C10_THROW_ERROR(OutOfMemoryError,
                    "CUDA out of memory. Tried to allocate " + format_size(size) + ". gpuarena: " + refusal);
  }

  // Returns false for a block that is not ours.
  bool release(void *ptr) {
    auto block = blocks.take(ptr);
    if (!block) return false;
    if (Context context = history.context(RecordContext::ALL)) block->context = std::move(context);
    history.record(TraceEntry::FREE_REQUESTED, *block);
    history.record(TraceEntry::FREE_COMPLETED, *block);
    account(*block, false);
    gpuarena_pool *pool = nullptr;
    const gpuarena_status status = block->stream_lasts || gpuarena_pool_of(ptr, &pool) != GPUARENA_OK
                                       ? gpuarena_framework_deallocate(ptr, block->stream)
                                       : gpuarena_deallocate_on_own_stream(pool, ptr);
    // A deleter must not throw.
    if (status != GPUARENA_OK) TORCH_WARN("gpuarena: ", gpuarena_last_error());
    return true;
  }

  // Tells the statistics, PyTorch's profiler and its stream sanitizer of an allocation or a free.
  void account(const Block &block, bool is_new) {
    const size_t allocated = at(block.device).statistics.count(block, is_new);
    if (c10::memoryProfilingEnabled())
      c10::reportMemoryUsageToProfiler(block.ptr, int64_t(block.rounded()) * (is_new ? 1 : -1), allocated,
                                       getDeviceStats(block.device).reserved_bytes[all_sizes].current,
                                       c10::Device(c10::kCUDA, block.device));
    if (const auto *python = c10::impl::GPUTrace::get_trace()) {
      const auto address = reinterpret_cast<uintptr_t>(block.ptr);
      is_new ? (*python)->trace_gpu_memory_allocation(c10::kCUDA, address)
             : (*python)->trace_gpu_memory_deallocation(c10::kCUDA, address);
    }
  }

  SnapshotInfo complete(SnapshotInfo snapshot, PoolId pool, bool with_traces) {
    if (with_traces) history.describe(snapshot.device_traces);
    if (pool != PoolId{0, 0}) return snapshot;
    blocks.describe(snapshot.segments);
    std::sort(snapshot.segments.begin(), snapshot.segments.end(),
              [](auto &a, auto &b) { return std::tie(a.device, a.address) < std::tie(b.device, b.address); });
    return snapshot;
  }
};

// Returns null, or why `action` failed.
template <class Action>
const char *failure_of(Action action) {
  static thread_local std::string cause;
  try {
    action();
    return nullptr;
  } catch (const c10::Error &error) {
    return (cause = error.what_without_backtrace()).c_str();
  }
}

}  // namespace

// The package calls these. Tensors may be freed during exit, so the allocators are never destroyed.
#pragma GCC visibility push(default)
extern "C" {

// Puts the allocator in the place of PyTorch's own, which must have served no request.
const char *gpuarena_replace_allocator(AllocateBlock allocate_block) {
  return failure_of([&] {
    // PyTorch checks `backend` in its settings against the allocator in place when it first reads one of them.
    CUDAAllocatorConfig::release_lock_on_cudamalloc();
    CUDAAllocator *native = allocator.load();
    auto *ours = new Allocator(native, allocate_block);
    if (native->initialized()) ours->init(c10::cuda::device_count());
    allocator.store(ours);
    // Releases give their own allocator different priorities, and only an equal or higher one replaces it.
    for (uint8_t priority = 0; c10::GetAllocator(c10::kCUDA) != ours; ++priority)
      c10::SetAllocator(c10::kCUDA, ours, priority);
  });
}

// Lets the allocator that is in place, whichever it is, map the tensors of a process that has ours.
const char *gpuarena_accept_tensors() {
  return failure_of([] {
    if (!dynamic_cast<Sharing *>(allocator.load())) allocator.store(new Sharing(allocator.load()));
  });
}

// Gives the pool of `device` what PyTorch holds without need, for another framework that has run out.
const char *gpuarena_reclaim(int device) {
  return failure_of([&] { Allocator::self->reclaim(DeviceIndex(device)); });
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace gpuarena::pytorch
