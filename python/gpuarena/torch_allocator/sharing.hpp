// Tensors that processes share. PyTorch's own allocator can neither export nor map a pool's pages.
#pragma once

#include <cstring>
#include <string_view>

#include "pools.hpp"

namespace gpuarena::pytorch {

// It changes nothing else, so a process that only receives tensors can take it up at any time.
class Sharing : public Forwarding {
 public:
  using Forwarding::Forwarding;

  ShareableHandle shareIpcHandle(void *ptr) override {
    gpuarena_pool *pool = nullptr;
    if (gpuarena_pool_of(ptr, &pool) != GPUARENA_OK) return native->shareIpcHandle(ptr);
    gpuarena_ipc_handle handle;
    size_t offset = 0;
    check(gpuarena_export(pool, ptr, &handle, &offset));
    return {ptrdiff_t(offset), std::string(mark).append(std::begin(handle.bytes), std::end(handle.bytes))};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string text) override {
    gpuarena_ipc_handle handle;
    if (text.size() != mark.size() + sizeof handle || text.rfind(mark, 0) != 0) return native->getIpcDevPtr(text);
    std::memcpy(&handle, text.data() + mark.size(), sizeof handle);
    gpuarena_pool *pool = join(current_device());
    void *ptr = nullptr;
    check(gpuarena_import(pool, &handle, 0, &ptr, nullptr));
    return {ptr, [pool](void *ptr) { gpuarena_close_import(pool, ptr); }};
  }

  void enablePeerAccess(DeviceIndex device, DeviceIndex owner) override {
    native->enablePeerAccess(device, owner);
    join(device);
    join(owner);
  }

  // Between devices that are not peers, a plain copy fails on mapped pages.
  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream,
                          bool are_peers) override {
    if (are_peers || to_device == from_device) return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

 private:
  // The mark sets our handles apart from PyTorch's, and makes a process without gpuarena refuse them.
  static constexpr std::string_view mark = "gpuarena";
};

}  // namespace gpuarena::pytorch
