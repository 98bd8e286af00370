// The stand-in libamdhip64.so, for the release of ROCm that STANDIN_ROCM names, as 602 does 6.2.
#include <hip/hip_runtime_api.h>

#include "rocm.hpp"
#include "streams.hpp"

using namespace standin;

const int rocm::release = STANDIN_ROCM;

namespace {

const bool has_rules = (rules = rocm::rules_of_release(), true);
thread_local hipError_t last_error = hipSuccess;

// A device is its primary context, which is never released.
Handle context_of(int device) {
  Handle context = 0;
  retain_primary(&context, device);
  return context;
}

void set_device(int device) { set_current(context_of(device)); }

void start_thread() {
  initialise();
  Handle context = 0;
  get_current(&context);
  if (!context) set_device(0);
}

template <class Function, class... Arguments>
hipError_t call(Function function, Arguments... arguments) {
  int error = invoke(start_thread);
  if (!error) error = invoke(+function, arguments...);
  if (rocm::release < 700 || (error && error != not_ready)) last_error = static_cast<hipError_t>(error);
  return static_cast<hipError_t>(error);
}

}  // namespace

const char *hipGetErrorString(hipError_t) { return "stand-in error"; }
hipError_t hipPeekAtLastError() { return last_error; }
hipError_t hipGetLastError() {
  hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}
hipError_t hipInit(unsigned) { return call(initialise); }
hipError_t hipRuntimeGetVersion(int *version) {
  return *version = rocm::release / 100 * 10000000 + rocm::release % 100 * 100000, hipSuccess;
}

hipError_t hipGetDeviceCount(int *count) { return call(get_device_count, count); }
hipError_t hipGetDevice(int *device) { return call(get_device, device); }
hipError_t hipSetDevice(int device) { return call(set_device, device); }
hipError_t hipDeviceGetName(char *name, int size, hipDevice_t device) {
  return call(get_device_name, name, size, device);
}
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device) { return call(get_device_bytes, bytes, device); }
hipError_t hipDeviceCanAccessPeer(int *can, int device, int peer) { return call(can_access_peer, can, device, peer); }
hipError_t hipDeviceEnablePeerAccess(int owner, unsigned) {
  return call([](int owner) { enable_peer(context_of(owner)); }, owner);
}
hipError_t hipDeviceSynchronize() { return call(rocm::synchronize_device); }

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) { return call(create_stream, stream, flags); }
hipError_t hipStreamDestroy(hipStream_t stream) { return call(destroy_stream, stream); }
hipError_t hipStreamQuery(hipStream_t stream) { return call(rocm::query_stream, stream); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return call(rocm::synchronize_stream, stream); }
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) {
  return call(rocm::wait_event, stream, event);
}
hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t run, void *data) {
  return call(launch_host_function, stream, run, data);
}
int hipGetStreamDeviceId(hipStream_t stream) {
  auto get = [](Handle stream, int *device) {
    start_thread();
    if (stream_exists(stream)) *device = device_of(find_stream(stream)->context);
  };
  int device = -1;
  invoke(+get, stream, &device);
  return device;
}
#if STANDIN_ROCM >= 701
hipError_t hipStreamGetId(hipStream_t stream, unsigned long long *id) {
  auto get = [](Handle stream, uint64_t *id) {
    require(stream_exists(stream), invalid_handle);
    *id = find_stream(stream)->id;
  };
  return call(get, stream, id);
}
#endif

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  return call(rocm::create_event, event, !(flags & hipEventDisableTiming));
}
hipError_t hipEventElapsedTime(float *time, hipEvent_t start, hipEvent_t stop) {
  return call(rocm::get_elapsed_time, time, start, stop);
}
hipError_t hipEventDestroy(hipEvent_t event) { return call(destroy_event, event); }
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) { return call(record_event, event, stream); }
hipError_t hipEventQuery(hipEvent_t event) { return call(rocm::query_event, event); }
hipError_t hipEventSynchronize(hipEvent_t event) { return call(rocm::synchronize_event, event); }

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) { return call(exchange_capture_mode, mode); }
hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  return call(begin_capture, stream, mode);
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) { return call(end_capture, stream, graph); }
hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  return call(get_capture, stream, status, nullptr, nullptr);
}
hipError_t hipStreamGetCaptureInfo_v2(hipStream_t stream, hipStreamCaptureStatus *status, unsigned long long *id,
                                      hipGraph_t *graph, const hipGraphNode_t **, size_t *) {
  return call(get_capture, stream, status, id, graph);
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *executable, hipGraph_t graph, unsigned long long) {
  return call(instantiate_graph, executable, graph);
}
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
  return call(launch_graph, executable, stream);
}
hipError_t hipGraphDestroy(hipGraph_t graph) { return call(destroy_graph, graph); }
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return call(destroy_graph, executable); }

hipError_t hipMemGetInfo(size_t *free, size_t *total) { return call(get_memory_info, free, total); }
hipError_t hipMalloc(void **start, size_t size) { return call(allocate, start, size); }
hipError_t hipFree(void *start) { return call(free_allocation, start); }
hipError_t hipHostMalloc(void **start, size_t size, unsigned flags) {
  return call(allocate_pinned, start, size, flags);
}
hipError_t hipHostFree(void *start) { return call(free_pinned, start); }
hipError_t hipMemcpy(void *to, const void *from, size_t size, hipMemcpyKind) { return call(copy, to, from, size); }
hipError_t hipMemcpyAsync(void *to, const void *from, size_t size, hipMemcpyKind, hipStream_t stream) {
  return call(copy_async, to, from, size, stream);
}
hipError_t hipMemset(void *to, int byte, size_t size) { return call(fill, to, byte, size); }
hipError_t hipMemsetAsync(void *to, int byte, size_t size, hipStream_t stream) {
  return call(fill_async, to, byte, size, stream);
}
hipError_t hipMemsetD8Async(hipDeviceptr_t to, unsigned char byte, size_t size, hipStream_t stream) {
  return call(fill_async, to, byte, size, stream);
}

#if STANDIN_ROCM >= 600
hipError_t hipUserObjectCreate(hipUserObject_t *object, void *data, hipHostFn_t destructor, unsigned, unsigned) {
  return call(create_user_object, object, data, destructor);
}
hipError_t hipGraphRetainUserObject(hipGraph_t graph, hipUserObject_t object, unsigned, unsigned) {
  return call(move_user_object, graph, object);
}

// HIP's calls take one mapping each.
static void require_one_page(Address start, size_t size) {
  require(find_extent(start) && find_extent(start)->size == size, invalid_value);
}

hipError_t hipMemGetAllocationGranularity(size_t *size, const hipMemAllocationProp *,
                                          hipMemAllocationGranularity_flags) {
  return *size = 4096, hipSuccess;
}
hipError_t hipMemAddressReserve(void **start, size_t size, size_t alignment, void *, unsigned long long) {
  return call(reserve, start, size, alignment);
}
hipError_t hipMemAddressFree(void *start, size_t size) { return call(unreserve, start, size); }
hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *page, size_t size, const hipMemAllocationProp *how,
                        unsigned long long) {
  auto create = [](Handle *page, size_t size, const hipMemAllocationProp *how) {
    require(how->type == hipMemAllocationTypePinned && how->location.type == hipMemLocationTypeDevice, invalid_value);
    create_page(page, size, how->location.id);
  };
  return call(create, page, size, how);
}
hipError_t hipMemRelease(hipMemGenericAllocationHandle_t page) { return call(release_page, page); }
hipError_t hipMemMap(void *start, size_t size, size_t offset, hipMemGenericAllocationHandle_t page,
                     unsigned long long) {
  return call(map, start, size, offset, page);
}
hipError_t hipMemUnmap(void *start, size_t size) {
  return call([](Address start, size_t size) { require_one_page(start, size), unmap(start, size); }, start, size);
}
hipError_t hipMemSetAccess(void *start, size_t size, const hipMemAccessDesc *permissions, size_t count) {
  auto open = [](Address start, size_t size, const hipMemAccessDesc *permissions, size_t count) {
    require_one_page(start, size);
    for (size_t i = 0; i < count; i++) set_access(start, size, permissions[i].location.id);
  };
  return call(open, start, size, permissions, count);
}
#endif
