// An allocator that the sessions of an ONNX Runtime environment share:
//
//   gpuarena::onnxruntime_allocator allocator(Ort::GetApi());
//   Ort::ThrowOnError(Ort::GetApi().RegisterAllocator(env, &allocator));
#pragma once

#include <onnxruntime_c_api.h>

#include <gpuarena/gpuarena.hpp>
#include <string>

namespace gpuarena {

/// ONNX Runtime only borrows it, so it must outlive the sessions and their tensors.
class onnxruntime_allocator final : public OrtAllocator {
 public:
  /// It stands for the pool's device, or for the CPU on the host backend.
  explicit onnxruntime_allocator(const OrtApi& api, pool from = pool::default_pool())
      : OrtAllocator{}, api_(api), pool_(std::move(from)) {
    const gpuarena_pool_info about = pool_.info();
    const std::string_view backend = about.backend;
    const char* name = backend == "cuda" ? "Cuda" : backend == "hip" ? "Hip" : "Cpu";
    // A registered allocator may not call itself an arena.
    if (OrtStatus* status = api.CreateMemoryInfo(name, OrtDeviceAllocator, about.device, OrtMemTypeDefault, &info_)) {
      const error failure(GPUARENA_UNSUPPORTED, api.GetErrorMessage(status));
      api.ReleaseStatus(status);
      throw failure;
    }
    version = ORT_API_VERSION;
    Info = [](const OrtAllocator* base) -> const OrtMemoryInfo* { return self(base).info_; };
    // These throw, as ONNX Runtime's own allocators do: it turns an exception into a status, but would use a null.
    Alloc = [](OrtAllocator* base, std::size_t size) { return self(base).pool_.allocate(size, stream::none()); };
    Free = [](OrtAllocator* base, void* ptr) { gpuarena_deallocate_on_own_stream(self(base).pool_.get(), ptr); };
#if ORT_API_VERSION >= 23
    AllocOnStream = [](OrtAllocator* base, std::size_t size, OrtSyncStream* on) {
      void* handle = on ? self(base).api_.SyncStream_GetHandle(on) : nullptr;
      return self(base).pool_.allocate(size, handle ? stream(handle) : stream::none());
    };
    GetStats = [](const OrtAllocator* base, OrtKeyValuePairs** out) noexcept { return self(base).report(out); };
#endif
  }
  onnxruntime_allocator(const onnxruntime_allocator&) = delete;
  onnxruntime_allocator& operator=(const onnxruntime_allocator&) = delete;
  ~onnxruntime_allocator() { api_.ReleaseMemoryInfo(info_); }

  const pool& get_pool() const noexcept { return pool_; }

 private:
  static const onnxruntime_allocator& self(const OrtAllocator* base) noexcept {
    return *static_cast<const onnxruntime_allocator*>(base);
  }

#if ORT_API_VERSION >= 23
  OrtStatus* report(OrtKeyValuePairs** out) const noexcept {
    gpuarena_stats stats{};
    stats.struct_size = sizeof stats;
    if (gpuarena_get_stats(pool_.get(), 0, &stats) != GPUARENA_OK) return api_.CreateStatus(ORT_FAIL, gpuarena_last_error());
    api_.CreateKeyValuePairs(out);
    const auto add = [&](const char* key, std::uint64_t value) { api_.AddKeyValuePair(*out, key, std::to_string(value).c_str()); };
    add("Limit", stats.limit_bytes);
    add("InUse", stats.live_bytes);
    add("MaxInUse", stats.peak_live_bytes);
    add("TotalAllocated", stats.held_bytes);
    add("NumAllocs", stats.allocations);
    return nullptr;
  }
#endif

  const OrtApi& api_;
  pool pool_;
  OrtMemoryInfo* info_ = nullptr;
};

}  // namespace gpuarena
