// An allocator that passes every call to PyTorch's own. PyTorch's interface changes with most releases, and
// TORCH_RELEASE says which this is: 211 for 2.11.
#pragma once

// PyTorch is built with this. Without it, its header denies that there are expandable segments.
#define PYTORCH_C10_DRIVER_API_SUPPORTED

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

namespace gpuarena::pytorch {

using namespace c10::cuda::CUDACachingAllocator;
using namespace c10::CachingDeviceAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using PoolId = c10::cuda::MempoolId_t;
using Filter = std::function<bool(cudaStream_t)>;

// How a private pool is told where its segments come from.
#if TORCH_RELEASE >= 211
using SegmentSource = std::shared_ptr<CUDAAllocator>;
#else
using SegmentSource = CUDAAllocator *;
#endif

#define FORWARD(Result, method, parameters, ...) \
  Result method parameters override { return native->method(__VA_ARGS__); }

class Forwarding : public CUDAAllocator {
 public:
  explicit Forwarding(CUDAAllocator *native) : native(native) {}

  FORWARD(DataPtr, allocate, (size_t size), size)
  FORWARD(void *, raw_alloc, (size_t size), size)
  FORWARD(void *, raw_alloc_with_stream, (size_t size, cudaStream_t stream), size, stream)
  FORWARD(void, raw_delete, (void *ptr), ptr)
  FORWARD(c10::DeleterFnPtr, raw_deleter, () const, )
  FORWARD(void, recordStream, (const DataPtr &ptr, c10::cuda::CUDAStream stream), ptr, stream)
  FORWARD(void *, getBaseAllocation, (void *ptr, size_t *size), ptr, size)
  FORWARD(void, copy_data, (void *to, const void *from, size_t size) const, to, from, size)
  FORWARD(cudaError_t, memcpyAsync,
          (void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream, bool peers),
          to, to_device, from, from_device, size, stream, peers)
  FORWARD(void, enablePeerAccess, (DeviceIndex device, DeviceIndex owner), device, owner)

  FORWARD(void, init, (int devices), devices)
  FORWARD(bool, initialized, (), )
  FORWARD(std::string, name, (), )
  FORWARD(void, enable, (bool value), value)
  FORWARD(bool, isEnabled, () const, )
  FORWARD(void, cacheInfo, (DeviceIndex device, size_t *largest), device, largest)
  FORWARD(double, getMemoryFraction, (DeviceIndex device), device)
  FORWARD(void, setMemoryFraction, (double fraction, DeviceIndex device), fraction, device)

  FORWARD(DeviceStats, getDeviceStats, (DeviceIndex device), device)
  FORWARD(void, resetAccumulatedStats, (DeviceIndex device), device)
  FORWARD(void, resetPeakStats, (DeviceIndex device), device)
  FORWARD(bool, isHistoryEnabled, (), )
  FORWARD(void, recordAnnotation, (const std::vector<std::pair<std::string, std::string>> &notes), notes)
  FORWARD(void, attachOutOfMemoryObserver, (OutOfMemoryObserver observer), observer)
  FORWARD(void, attachAllocatorTraceTracker, (AllocatorTraceTracker tracker), tracker)

  FORWARD(void, beginAllocateToPool, (DeviceIndex device, PoolId pool, Filter filter), device, pool, filter)
  FORWARD(void, endAllocateToPool, (DeviceIndex device, PoolId pool), device, pool)
  FORWARD(void, releasePool, (DeviceIndex device, PoolId pool), device, pool)
  FORWARD(int, getPoolUseCount, (DeviceIndex device, PoolId pool), device, pool)
  FORWARD(bool, checkPoolLiveAllocations, (DeviceIndex device, PoolId pool, const std::unordered_set<void *> &live),
          device, pool, live)
  FORWARD(std::shared_ptr<AllocatorState>, getCheckpointState, (DeviceIndex device, PoolId pool), device, pool)
  FORWARD(CheckpointDelta, setCheckpointPoolState, (DeviceIndex device, std::shared_ptr<AllocatorState> state), device,
          state)
  FORWARD(ShareableHandle, shareIpcHandle, (void *ptr), ptr)
  FORWARD(std::shared_ptr<void>, getIpcDevPtr, (std::string handle), handle)

#if TORCH_RELEASE < 208
  FORWARD(void, emptyCache, (), )
  FORWARD(SnapshotInfo, snapshot, (), )
  FORWARD(void, recordHistory, (bool on, CreateContextFn recorder, size_t most, RecordContext when), on, recorder, most,
          when)
  FORWARD(void, ensureExistsAndIncrefPool, (DeviceIndex device, PoolId pool), device, pool)
#else
  FORWARD(void, emptyCache, (PoolId pool), pool)
  FORWARD(void, createOrIncrefPool, (DeviceIndex device, PoolId pool, SegmentSource source), device, pool, source)
  FORWARD(void, pushCompileContext, (std::string & context), context)
  FORWARD(void, popCompileContext, (), )
#endif
#if TORCH_RELEASE >= 208 && TORCH_RELEASE < 211
  FORWARD(SnapshotInfo, snapshot, (PoolId pool), pool)
  FORWARD(void, recordHistory, (bool on, CreateContextFn recorder, size_t most, RecordContext when, bool clear), on,
          recorder, most, when, clear)
  FORWARD(void, setUseOnOOM, (DeviceIndex device, PoolId pool), device, pool)
#endif
#if TORCH_RELEASE >= 210
  FORWARD(std::vector<StreamSegmentSize>, getExpandableSegmentSizes, (DeviceIndex device), device)
  FORWARD(void, setNoSplit, (DeviceIndex device, PoolId pool), device, pool)
  FORWARD(void, setUserMetadata, (const std::string &text), text)
  FORWARD(std::string, getUserMetadata, (), )
#endif
#if TORCH_RELEASE >= 211
  FORWARD(SnapshotInfo, snapshot, (PoolId pool, bool with_traces), pool, with_traces)
  FORWARD(void, recordHistory,
          (bool on, CreateContextFn recorder, size_t most, RecordContext when, bool clear,
           const std::vector<std::string> &skipped),
          on, recorder, most, when, clear, skipped)
  FORWARD(void, setUseOnOOM, (DeviceIndex device, PoolId pool, bool use), device, pool, use)
#endif
#if TORCH_RELEASE >= 212
  FORWARD(std::shared_ptr<c10::GatheredContext>, getContextForPointer, (const void *ptr), ptr)
  FORWARD(void, attachOomRejectionObserver, (OomRejectionObserver observer), observer)
#endif
#if TORCH_RELEASE >= 213
  FORWARD(DataPtr, allocateWithAddress, (size_t size, void *address), size, address)
  FORWARD(void, markCaptureBegin, (DeviceIndex device), device)
  FORWARD(void, markCaptureEnd, (DeviceIndex device), device)
#endif
#if TORCH_RELEASE >= 214
  FORWARD(bool, supportsUserMetadata, (), )
  FORWARD(void, annotateMemory, (const void *ptr, const std::string &text), ptr, text)
#endif
#if TORCH_RELEASE >= 216
  FORWARD(bool, isCaptureContext, (DeviceIndex device), device)
  FORWARD(void, restoreExpandableSegment,
          (DeviceIndex device, cudaStream_t stream, PoolId pool, bool is_small, size_t address, size_t reserved,
           size_t segment, Expandable_Segments_Handle_Type type, const std::vector<std::pair<size_t, size_t>> &mapped),
          device, stream, pool, is_small, address, reserved, segment, type, mapped)
#endif

 protected:
  CUDAAllocator *const native;
};

#undef FORWARD

}  // namespace gpuarena::pytorch
