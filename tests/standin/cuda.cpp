// The stand-in libcuda.so.1: what a driver for CUDA 11.4 exports.
#include <algorithm>
#include <cstring>
#include <map>
#include <string>

#include "cuda_entry.hpp"

using namespace standin;

namespace {

struct Entry {
  void *function, *per_thread_function;
};

std::map<std::string, std::map<int, Entry>> &entries() {
  static auto &by_name_and_version = *new std::map<std::string, std::map<int, Entry>>;
  return by_name_and_version;
}

int newest = 11040;

int device_at(const CUmemLocation &location) {
  if (location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA) {
    require(newest >= 12020, invalid_value);
    return on_host;
  }
  require(location.type == CU_MEM_LOCATION_TYPE_DEVICE, invalid_value);
  require_device(location.id);
  return location.id;
}

// STANDIN_PLAIN_PAGES=1 acts as a container that refuses the kinds of page that the device advertises.
void create_page_with(Handle *page, size_t size, const CUmemAllocationProp *properties) {
  int device = device_at(properties->location);
  bool is_plain =
      device != on_host && !properties->requestedHandleTypes && !properties->allocFlags.gpuDirectRDMACapable;
  require(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED, invalid_value);
  require(is_plain || !setting("STANDIN_PLAIN_PAGES", 0), not_supported);
  create_page(page, size, device);
}

void set_access_for(Address start, size_t size, const CUmemAccessDesc *permissions, size_t count) {
  for (size_t i = 0; i < count; i++) set_access(start, size, device_at(permissions[i].location));
}

void get_device_attribute(int *value, CUdevice_attribute attribute, int device) {
  require_device(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: *value = 512; break;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT: *value = 32; break;
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID: *value = -1; break;
    // Device 0 is then like a Tegra, and device 1 like a GH200.
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: *value = device == 0 && page_cache_bytes(device); break;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES:
      *value = device == 1 && page_cache_bytes(device);
      break;
    default: *value = 0;
  }
}

// An unknown address gives zeros.
void get_pointer_attributes(unsigned count, CUpointer_attribute *attributes, void **values, Address address) {
  const Extent *found = find_extent(address), extent = found ? *found : Extent{};
  for (unsigned i = 0; i < count; i++) {
    auto give = [&](auto value) { *static_cast<decltype(value) *>(values[i]) = found ? value : 0; };
    switch (attributes[i]) {
      case CU_POINTER_ATTRIBUTE_CONTEXT: give(extent.context); break;
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        give(unsigned(extent.device == on_host ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE));
        break;
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: give(address); break;
      case CU_POINTER_ATTRIBUTE_HOST_POINTER: give(extent.device == on_host ? address : 0); break;
      case CU_POINTER_ATTRIBUTE_BUFFER_ID: give(extent.buffer_id); break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED: give(0u); break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: give(std::max(extent.device, 0)); break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: give(extent.start); break;
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: give(unsigned(extent.context && extent.device != on_host)); break;
      case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: give(extent.mempool); break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: give(extent.size); break;
      default: throw invalid_value;
    }
  }
}

void get_pointer_attribute(void *value, CUpointer_attribute attribute, Address address) {
  require(find_extent(address), invalid_value);
  get_pointer_attributes(1, &attribute, &value, address);
}

void get_host_flags(unsigned *flags, Address address) {
  const Extent *extent = find_extent(address);
  require(extent && extent->device == on_host && !extent->page, invalid_value);
  *flags = extent->host_flags;
}

void get_device_pointer(Address *device_pointer, Address address) {
  require(find_extent(address) && find_extent(address)->device == on_host, invalid_value);
  *device_pointer = address;
}

void allocate_pitched(Address *start, size_t *pitch, size_t width, size_t height) {
  *pitch = (width + 511) / 512 * 512;
  allocate(start, *pitch * height);
}

}  // namespace

int standin::cuda_version() { return newest; }

bool standin::add_entry(const char *name, int since, void *function, void *per_thread_function) {
  newest = std::max(newest, since);
  entries()[name][since] = {function, per_thread_function};
  return true;
}

CUresult standin::find_entry(const char *name, void **function, int version, cuuint64_t flags, int *status) {
  *function = nullptr;
  *status = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  auto versions = entries().find(name);
  if (versions == entries().end()) return CUDA_ERROR_NOT_FOUND;
  *status = CU_GET_PROC_ADDRESS_VERSION_NOT_SUFFICIENT;
  auto newer = versions->second.upper_bound(version);
  if (newer == versions->second.begin()) return CUDA_ERROR_NOT_FOUND;
  const Entry &entry = std::prev(newer)->second;
  bool is_per_thread = flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM && entry.per_thread_function;
  *function = is_per_thread ? entry.per_thread_function : entry.function;
  *status = CU_GET_PROC_ADDRESS_SUCCESS;
  return CUDA_SUCCESS;
}

ENTRY(cuGetProcAddress, , 11030, (const char *name, void **function, int version, cuuint64_t flags)) {
  int status = 0;
  return find_entry(name, function, version, flags, &status);
}
ENTRY(cuGetErrorString, , 6000, (CUresult, const char **text)) { return *text = "stand-in error", CUDA_SUCCESS; }
ENTRY(cuGetErrorName, , 6000, (CUresult, const char **text)) { return *text = "STANDIN_ERROR", CUDA_SUCCESS; }
ENTRY(cuInit, , 2000, (unsigned)) { return call(initialise); }
ENTRY(cuDriverGetVersion, , 2020, (int *version)) { return *version = cuda_version(), CUDA_SUCCESS; }

ENTRY(cuDeviceGet, , 2000, (CUdevice *device, int ordinal)) { return call(require_device, *device = ordinal); }
ENTRY(cuDeviceGetCount, , 2000, (int *count)) { return call(get_device_count, count); }
ENTRY(cuDeviceGetName, , 2000, (char *name, int size, CUdevice device)) {
  return call(get_device_name, name, size, device);
}
ENTRY(cuDeviceTotalMem, _v2, 3020, (size_t *bytes, CUdevice device)) { return call(get_device_bytes, bytes, device); }
ENTRY(cuDeviceGetAttribute, , 2000, (int *value, CUdevice_attribute which, CUdevice device)) {
  return call(get_device_attribute, value, which, device);
}
ENTRY(cuDeviceCanAccessPeer, , 4000, (int *can, CUdevice device, CUdevice peer)) {
  return call(can_access_peer, can, device, peer);
}

ENTRY(cuDevicePrimaryCtxRetain, , 7000, (CUcontext *context, CUdevice device)) {
  return call(retain_primary, context, device);
}
ENTRY(cuDevicePrimaryCtxRelease, , 7000, (CUdevice device)) { return call(release_primary, device); }
ENTRY(cuDevicePrimaryCtxRelease, _v2, 11000, (CUdevice device)) { return call(release_primary, device); }
ENTRY(cuDevicePrimaryCtxReset, , 7000, (CUdevice device)) { return call(reset_primary, device); }
ENTRY(cuDevicePrimaryCtxReset, _v2, 11000, (CUdevice device)) { return call(reset_primary, device); }
ENTRY(cuDevicePrimaryCtxGetState, , 7000, (CUdevice device, unsigned *flags, int *active)) {
  return call(get_primary_state, device, flags, active);
}
ENTRY(cuCtxCreate, _v2, 3020, (CUcontext *context, unsigned, CUdevice device)) {
  return call(create_context, context, device);
}
ENTRY(cuCtxDestroy, _v2, 4000, (CUcontext context)) { return call(destroy_context, context); }
ENTRY(cuCtxGetCurrent, , 4000, (CUcontext *context)) { return call(get_current, context); }
ENTRY(cuCtxSetCurrent, , 4000, (CUcontext context)) { return call(set_current, context); }
ENTRY(cuCtxPushCurrent, _v2, 4000, (CUcontext context)) { return call(push_context, context); }
ENTRY(cuCtxPopCurrent, _v2, 4000, (CUcontext *context)) { return call(pop_context, context); }
ENTRY(cuCtxGetDevice, , 2000, (CUdevice *device)) { return call(get_device, device); }
ENTRY(cuCtxSynchronize, , 2000, ()) { return call(synchronize_context); }
ENTRY(cuCtxEnablePeerAccess, , 4000, (CUcontext owner, unsigned)) { return call(enable_peer, owner); }

ENTRY(cuStreamCreate, , 2000, (CUstream *stream, unsigned flags)) { return call(create_stream, stream, flags); }
ENTRY(cuStreamDestroy, _v2, 4000, (CUstream stream)) { return call(destroy_stream, stream); }
STREAM_ENTRY(cuStreamGetCtx, , 9020, (CUstream stream, CUcontext *context), get_stream_context, stream, context)
STREAM_ENTRY(cuStreamQuery, , 2000, (CUstream stream), query_stream, stream)
STREAM_ENTRY(cuStreamSynchronize, , 2000, (CUstream stream), synchronize_stream, stream)
STREAM_ENTRY(cuStreamWaitEvent, , 3020, (CUstream stream, CUevent event, unsigned), wait_event, stream, event)
STREAM_ENTRY(cuLaunchHostFunc, , 10000, (CUstream stream, CUhostFn run, void *data), launch_host_function, stream, run,
             data)

ENTRY(cuEventCreate, , 2000, (CUevent *event, unsigned)) { return call(create_event, event); }
ENTRY(cuEventDestroy, _v2, 4000, (CUevent event)) { return call(destroy_event, event); }
ENTRY(cuEventQuery, , 2000, (CUevent event)) { return call(query_event, event); }
ENTRY(cuEventSynchronize, , 2000, (CUevent event)) { return call(synchronize_event, event); }
STREAM_ENTRY(cuEventRecord, , 2000, (CUevent event, CUstream stream), record_event, event, stream)

ENTRY(cuThreadExchangeStreamCaptureMode, , 10010, (CUstreamCaptureMode *mode)) {
  return call(exchange_capture_mode, mode);
}
STREAM_ENTRY(cuStreamBeginCapture, _v2, 10010, (CUstream stream, CUstreamCaptureMode mode), begin_capture, stream, mode)
STREAM_ENTRY(cuStreamEndCapture, , 10000, (CUstream stream, CUgraph *graph), end_capture, stream, graph)
STREAM_ENTRY(cuStreamIsCapturing, , 10000, (CUstream stream, CUstreamCaptureStatus *status), get_capture, stream,
             status, nullptr, nullptr)
STREAM_ENTRY(cuStreamGetCaptureInfo, _v2, 11030,
             (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **,
              size_t *),
             get_capture, stream, status, id, graph)
ENTRY(cuStreamUpdateCaptureDependencies, , 11030, (CUstream, CUgraphNode *, size_t, unsigned)) { return CUDA_SUCCESS; }
ENTRY(cuGraphInstantiateWithFlags, , 11040, (CUgraphExec *executable, CUgraph graph, unsigned long long)) {
  return call(instantiate_graph, executable, graph);
}
STREAM_ENTRY(cuGraphLaunch, , 10000, (CUgraphExec executable, CUstream stream), launch_graph, executable, stream)
ENTRY(cuGraphDestroy, , 10000, (CUgraph graph)) { return call(destroy_graph, graph); }
ENTRY(cuGraphExecDestroy, , 10000, (CUgraphExec executable)) { return call(destroy_graph, executable); }
ENTRY(cuUserObjectCreate, , 11030, (CUuserObject *object, void *data, CUhostFn destructor, unsigned, unsigned)) {
  return call(create_user_object, object, data, destructor);
}
ENTRY(cuGraphRetainUserObject, , 11030, (CUgraph graph, CUuserObject object, unsigned, unsigned)) {
  return call(move_user_object, graph, object);
}

ENTRY(cuMemGetInfo, _v2, 3020, (size_t *free, size_t *total)) { return call(get_memory_info, free, total); }
ENTRY(cuMemAlloc, _v2, 3020, (CUdeviceptr *start, size_t size)) { return call(allocate, start, size); }
ENTRY(cuMemAllocPitch, _v2, 3020, (CUdeviceptr *start, size_t *pitch, size_t width, size_t height, unsigned)) {
  return call(allocate_pitched, start, pitch, width, height);
}
ENTRY(cuMemFree, _v2, 3020, (CUdeviceptr start)) { return call(free_allocation, start); }
STREAM_ENTRY(cuMemFreeAsync, , 11020, (CUdeviceptr start, CUstream stream), free_async, start, stream)
ENTRY(cuMemHostAlloc, , 2020, (void **start, size_t size, unsigned flags)) {
  return call(allocate_pinned, start, size, flags);
}
ENTRY(cuMemAllocHost, _v2, 3020, (void **start, size_t size)) { return call(allocate_pinned, start, size, 0); }
ENTRY(cuMemFreeHost, , 2000, (void *start)) { return call(free_pinned, start); }
ENTRY(cuMemHostGetFlags, , 2030, (unsigned *flags, void *address)) { return call(get_host_flags, flags, address); }
ENTRY(cuMemHostGetDevicePointer, _v2, 3020, (CUdeviceptr *pointer, void *address, unsigned)) {
  return call(get_device_pointer, pointer, address);
}
ENTRY(cuMemGetAddressRange, _v2, 3020, (CUdeviceptr *start, size_t *size, CUdeviceptr address)) {
  return call(get_address_range, start, size, address);
}
ENTRY(cuPointerGetAttribute, , 4000, (void *value, CUpointer_attribute which, CUdeviceptr address)) {
  return call(get_pointer_attribute, value, which, address);
}
ENTRY(cuPointerGetAttributes, , 7000,
      (unsigned count, CUpointer_attribute *which, void **values, CUdeviceptr address)) {
  return call(get_pointer_attributes, count, which, values, address);
}
ENTRY(cuIpcGetMemHandle, , 4010, (CUipcMemHandle *handle, CUdeviceptr address)) {
  SharedAllocation shared{};
  CUresult result = call(export_allocation, &shared, address);
  std::memcpy(handle, &shared, sizeof shared);
  return result;
}
ENTRY(cuIpcOpenMemHandle, _v2, 11000, (CUdeviceptr *start, CUipcMemHandle handle, unsigned)) {
  SharedAllocation shared;
  std::memcpy(&shared, &handle, sizeof shared);
  return call(import_allocation, start, &shared);
}
ENTRY(cuIpcCloseMemHandle, , 4010, (CUdeviceptr start)) { return call(free_allocation, start); }

ENTRY(cuMemGetAllocationGranularity, , 10020,
      (size_t *size, const CUmemAllocationProp *, CUmemAllocationGranularity_flags)) {
  return *size = page_size, CUDA_SUCCESS;
}
ENTRY(cuMemAddressReserve, , 10020,
      (CUdeviceptr *start, size_t size, size_t alignment, CUdeviceptr, unsigned long long)) {
  return call(reserve, start, size, alignment);
}
ENTRY(cuMemAddressFree, , 10020, (CUdeviceptr start, size_t size)) { return call(unreserve, start, size); }
ENTRY(cuMemCreate, , 10020,
      (CUmemGenericAllocationHandle *page, size_t size, const CUmemAllocationProp *how, unsigned long long)) {
  return call(create_page_with, page, size, how);
}
ENTRY(cuMemRelease, , 10020, (CUmemGenericAllocationHandle page)) { return call(release_page, page); }
ENTRY(cuMemMap, , 10020,
      (CUdeviceptr start, size_t size, size_t offset, CUmemGenericAllocationHandle page, unsigned long long)) {
  return call(map, start, size, offset, page);
}
ENTRY(cuMemUnmap, , 10020, (CUdeviceptr start, size_t size)) { return call(unmap, start, size); }
ENTRY(cuMemSetAccess, , 10020, (CUdeviceptr start, size_t size, const CUmemAccessDesc *permissions, size_t count)) {
  return call(set_access_for, start, size, permissions, count);
}

ENTRY(cuMemcpy, , 4000, (CUdeviceptr to, CUdeviceptr from, size_t size)) { return call(copy, to, from, size); }
ENTRY(cuMemcpyHtoD, _v2, 3020, (CUdeviceptr to, const void *from, size_t size)) { return call(copy, to, from, size); }
ENTRY(cuMemcpyDtoH, _v2, 3020, (void *to, CUdeviceptr from, size_t size)) { return call(copy, to, from, size); }
STREAM_ENTRY(cuMemcpyAsync, , 4000, (CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream), copy_async, to,
             from, size, stream)
ENTRY(cuMemsetD8, _v2, 3020, (CUdeviceptr to, unsigned char byte, size_t size)) { return call(fill, to, byte, size); }
STREAM_ENTRY(cuMemsetD8Async, , 3020, (CUdeviceptr to, unsigned char byte, size_t size, CUstream stream), fill_async,
             to, byte, size, stream)
