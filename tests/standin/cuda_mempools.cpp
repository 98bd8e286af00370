// The stand-in libcuda.so.1: memory pools. They cache nothing, and their blocks are open only to their own device.
#include <algorithm>
#include <map>

#include "cuda_entry.hpp"

using namespace standin;

namespace {

struct MemPool {
  int device;
  size_t max_size;
  uint64_t threshold = 0, peak_reserved = 0, peak_used = 0;
};

constexpr Handle first_default = 0x30000;
Handle next_handle = 0x40000;
auto &mempools = *new std::map<Handle, MemPool>;
auto &current = *new std::map<int, Handle>;

MemPool &find(Handle handle) {
  require(mempools.count(handle), invalid_value);
  return mempools[handle];
}

void get_default(Handle *handle, int device) {
  require_device(device);
  mempools.insert({*handle = first_default + device, {device, 0}});
}

void get_current_mempool(Handle *handle, int device) {
  get_default(handle, device);
  if (mempools.count(current[device])) *handle = current[device];
}

void set_current_mempool(int device, Handle handle) {
  require(find(handle).device == device, invalid_value);
  current[device] = handle;
}

void create(Handle *handle, const CUmemPoolProps *properties) {
  const bool is_on_device = properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  mempools[ *handle = next_handle++] = {is_on_device ? properties->location.id : on_host, properties->maxSize};
}

void destroy(Handle handle) { require(handle >= first_default + devices() && mempools.erase(handle), invalid_value); }

void allocate_from(Address *start, size_t size, Handle handle, Handle stream) {
  Handle context = 0;
  get_stream_context(stream, &context);
  if (!handle) get_current_mempool(&handle, device_of(context));
  MemPool &mempool = find(handle);
  require(!mempool.max_size || bytes_from(handle) + size <= mempool.max_size, out_of_memory);
  allocate_async(start, size, mempool.device, handle);
  for (uint64_t *peak : {&mempool.peak_reserved, &mempool.peak_used}) *peak = std::max(*peak, bytes_from(handle));
}

// Null for an attribute that is not stored.
uint64_t *stored(Handle handle, CUmemPool_attribute attribute) {
  MemPool &mempool = find(handle);
  switch (attribute) {
    case CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: return &mempool.threshold;
    case CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: return &mempool.peak_reserved;
    case CU_MEMPOOL_ATTR_USED_MEM_HIGH: return &mempool.peak_used;
    default: return nullptr;
  }
}

void get_attribute(Handle handle, CUmemPool_attribute attribute, uint64_t *value) {
  require(attribute >= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, not_supported);
  *value = stored(handle, attribute) ? *stored(handle, attribute) : bytes_from(handle);
}

void set_attribute(Handle handle, CUmemPool_attribute attribute, uint64_t *value) {
  const bool is_peak = attribute != CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
  require(stored(handle, attribute) && !(is_peak && *value), invalid_value);
  *stored(handle, attribute) = is_peak ? bytes_from(handle) : *value;
}

void check_access(Handle handle, const CUmemAccessDesc *access, size_t count) {
  for (size_t i = 0; i < count; i++) {
    int can = access[i].location.id == find(handle).device;
    if (!can) can_access_peer(&can, access[i].location.id, find(handle).device);
    require(can, invalid_device);
  }
}

}  // namespace

ENTRY(cuDeviceGetDefaultMemPool, , 11020, (CUmemoryPool *pool, CUdevice device)) {
  return call(get_default, pool, device);
}
ENTRY(cuDeviceGetMemPool, , 11020, (CUmemoryPool *pool, CUdevice device)) {
  return call(get_current_mempool, pool, device);
}
ENTRY(cuDeviceSetMemPool, , 11020, (CUdevice device, CUmemoryPool pool)) {
  return call(set_current_mempool, device, pool);
}
ENTRY(cuMemPoolCreate, , 11020, (CUmemoryPool *pool, const CUmemPoolProps *how)) { return call(create, pool, how); }
ENTRY(cuMemPoolDestroy, , 11020, (CUmemoryPool pool)) { return call(destroy, pool); }
ENTRY(cuMemPoolTrimTo, , 11020, (CUmemoryPool pool, size_t)) { return call(check_access, pool, nullptr, 0); }
ENTRY(cuMemPoolSetAccess, , 11020, (CUmemoryPool pool, const CUmemAccessDesc *access, size_t count)) {
  return call(check_access, pool, access, count);
}
ENTRY(cuMemPoolGetAttribute, , 11020, (CUmemoryPool pool, CUmemPool_attribute which, void *value)) {
  return call(get_attribute, pool, which, value);
}
ENTRY(cuMemPoolSetAttribute, , 11020, (CUmemoryPool pool, CUmemPool_attribute which, void *value)) {
  return call(set_attribute, pool, which, value);
}
STREAM_ENTRY(cuMemAllocAsync, , 11020, (CUdeviceptr *start, size_t size, CUstream stream), allocate_from, start, size, 0,
             stream)
STREAM_ENTRY(cuMemAllocFromPoolAsync, , 11020, (CUdeviceptr *start, size_t size, CUmemoryPool pool, CUstream stream),
             allocate_from, start, size, pool, stream)
