// Gives each GPU of a TensorFlow process a pool in place of its BFC allocator:
//
//   static const bool is_pooled = gpuarena::tensorflow_state::install();
#pragma once

#include <gpuarena/tensorflow_pool.hpp>
#include <vector>

#include "tensorflow/core/common_runtime/gpu/gpu_id_manager.h"
#include "tensorflow/core/common_runtime/gpu/gpu_process_state.h"

namespace gpuarena {

class tensorflow_state final : public tensorflow::GPUProcessState {
 public:
  /// False if TensorFlow has made its own state already. `settings` apply to the pool of every device.
  static bool install(const options& settings = {}) {
    std::unique_ptr<tensorflow_state> state(new tensorflow_state(settings));
    return singleton(state.get()) == state.get() && state.release();
  }

  using GPUProcessState::GetGPUAllocator;

  /// The first call for a device makes its pool, with `total_bytes` as the limit. Null on failure, which is logged.
  tsl::Allocator* GetGPUAllocator(const tensorflow::GPUOptions&, tsl::TfDeviceId id, std::size_t total_bytes,
                                  const std::vector<tsl::TfDeviceId>& peers) override {
    const int device = ordinal_of(id);
    if (device < 0) return nullptr;
    const tensorflow::mutex_lock lock(mu_);
    // The base class looks for a device in this list when it makes its allocator of pinned memory.
    const auto index = static_cast<std::size_t>(id.value());
    if (index >= gpu_allocators_.size()) gpu_allocators_.resize(index + 1);
    std::unique_ptr<tsl::Allocator>& allocator = gpu_allocators_[index].allocator;
    if (allocator) return allocator.get();

    options defaults = options().device(device);
    if (total_bytes > 0) defaults.limit(total_bytes);
    auto made = tensorflow_pool_allocator<tsl::Allocator>::Create("GPU_" + std::to_string(index) + "_gpuarena",
                                                                  defaults.text() + "," + settings_.text());
    if (!made) {
      LOG(ERROR) << "gpuarena: " << gpuarena_last_error();
      return nullptr;
    }
    // The list also names devices that cannot reach this one, so a refusal is no error.
    for (const tsl::TfDeviceId peer : peers) gpuarena_enable_peer_access(made->get_pool(), ordinal_of(peer));
    allocator = std::move(made);
    return allocator.get();
  }

 private:
  explicit tensorflow_state(options settings) : settings_(std::move(settings)) {}

  /// The driver's ordinal, or -1 for a device that TensorFlow does not know.
  static int ordinal_of(tsl::TfDeviceId id) {
    tsl::PlatformDeviceId ordinal;
    return tensorflow::GpuIdManager::TfToPlatformDeviceId(id, &ordinal).ok() ? ordinal.value() : -1;
  }

  options settings_;
};

}  // namespace gpuarena
