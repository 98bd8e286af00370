// The default pools, with failures as PyTorch's exceptions.
#pragma once

#include <gpuarena/gpuarena.h>

#include "forwarding.hpp"

namespace gpuarena::pytorch {

inline void check(gpuarena_status status) { TORCH_CHECK(status == GPUARENA_OK, "gpuarena: ", gpuarena_last_error()); }

// The first call for a device makes its context, so only devices in use may be named.
inline gpuarena_pool *pool_of(DeviceIndex device) {
  gpuarena_pool *pool = nullptr;
  check(gpuarena_default_pool(device, &pool));
  return pool;
}

// Like `pool_of`, and also opens the pool to the other devices that frameworks use.
inline gpuarena_pool *join(DeviceIndex device) {
  void *nothing = nullptr;
  check(gpuarena_framework_allocate(0, device, nullptr, &nothing));
  return pool_of(device);
}

inline gpuarena_stats stats_of(DeviceIndex device) {
  gpuarena_stats stats{};
  stats.struct_size = sizeof stats;
  check(gpuarena_get_stats(pool_of(device), 0, &stats));
  return stats;
}

inline gpuarena_pool_info info_of(DeviceIndex device) {
  gpuarena_pool_info info{};
  info.struct_size = sizeof info;
  check(gpuarena_get_pool_info(pool_of(device), &info));
  return info;
}

// PyTorch never destroys its own streams. The id of one is 0 or odd, and that of an external stream is its handle.
inline bool is_pytorchs(c10::cuda::CUDAStream stream) { return stream.id() == 0 || stream.id() % 2 != 0; }

inline DeviceIndex current_device() {
  DeviceIndex device = 0;
  C10_CUDA_CHECK(c10::cuda::GetDevice(&device));
  return device;
}

}  // namespace gpuarena::pytorch
