// A pool as a tsl::Allocator, in place of the BFC allocator of TensorFlow and XLA:
//
//   auto allocator = gpuarena::tensorflow_pool_allocator<tsl::Allocator>::Create("GPU_0", "device=0");
//
// Like TensorFlow, it does without exceptions. After a failure `gpuarena_last_error` says why.
#pragma once

#include <gpuarena/gpuarena.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <gpuarena/options.hpp>
#include <memory>
#include <string>
#include <utility>

namespace gpuarena {

template <class Base>
class tensorflow_pool_allocator final : public Base {
  using optional_stats = decltype(std::declval<Base&>().GetStats());
  using memory_type = decltype(std::declval<Base&>().GetMemoryType());

 public:
  /// Null on failure. The allocator owns its pool.
  static std::unique_ptr<tensorflow_pool_allocator> Create(std::string name, const options& settings = {}) {
    std::unique_ptr<tensorflow_pool_allocator> made(new tensorflow_pool_allocator(std::move(name)));
    return gpuarena_pool_create(settings.text().c_str(), &made->pool_) == GPUARENA_OK ? std::move(made) : nullptr;
  }

  tensorflow_pool_allocator(const tensorflow_pool_allocator&) = delete;
  tensorflow_pool_allocator& operator=(const tensorflow_pool_allocator&) = delete;
  ~tensorflow_pool_allocator() override {
    if (pool_) gpuarena_pool_destroy(pool_);
  }

  std::string Name() override { return name_; }
  memory_type GetMemoryType() const override { return memory_type::kDevice; }

  /// Requests and frees are from now on ordered on this `cudaStream_t`, which must outlive the last of them. Until then
  /// any stream may use a block.
  void SetStreamAndPreallocateMemory(void* stream) override { stream_ = stream; }

  using Base::AllocateRaw;
  using Base::DeallocateRaw;

  /// Null for zero bytes, and when there is no room.
  void* AllocateRaw(std::size_t alignment, std::size_t num_bytes) override {
    gpuarena_request request{};
    request.struct_size = sizeof request;
    request.size = num_bytes;
    request.alignment = alignment;
    request.stream = stream_;
    void* ptr = nullptr;
    if ((gpuarena_allocate_ex)(pool_, &request, &ptr) != GPUARENA_OK) return nullptr;
    std::size_t largest = largest_;
    while (num_bytes > largest && !largest_.compare_exchange_weak(largest, num_bytes)) continue;
    return ptr;
  }

  void DeallocateRaw(void* ptr) override { (gpuarena_deallocate)(pool_, ptr, stream_); }

  bool TracksAllocationSizes() const override { return true; }
  std::size_t RequestedSize(const void* ptr) const override {
    gpuarena_block_info block{};
    block.struct_size = sizeof block;
    return gpuarena_get_block_info(pool_, ptr, &block) == GPUARENA_OK ? block.size : 0;
  }

  optional_stats GetStats() override {
    gpuarena_stats ours{};
    ours.struct_size = sizeof ours;
    if (gpuarena_get_stats(pool_, 0, &ours) != GPUARENA_OK) return {};
    const auto figure = [](std::uint64_t value) { return static_cast<std::int64_t>(value); };
    typename optional_stats::value_type stats;
    stats.num_allocs = figure(ours.allocations - allocations_at_clear_);
    stats.bytes_in_use = figure(ours.live_bytes);
    stats.peak_bytes_in_use = figure(ours.peak_live_bytes);
    stats.largest_alloc_size = figure(largest_);
    stats.bytes_limit = figure(ours.limit_bytes);
    stats.pool_bytes = figure(ours.held_bytes);
    stats.peak_pool_bytes = figure(ours.peak_held_bytes);
    return stats;
  }

  bool ClearStats() override {
    gpuarena_stats ours{};
    ours.struct_size = sizeof ours;
    if (gpuarena_reset_peaks(pool_) != GPUARENA_OK || gpuarena_get_stats(pool_, 0, &ours) != GPUARENA_OK) return false;
    allocations_at_clear_ = ours.allocations;
    largest_ = 0;
    return true;
  }

  /// For the C calls, such as `gpuarena_trim`.
  gpuarena_pool* get_pool() const noexcept { return pool_; }

 private:
  explicit tensorflow_pool_allocator(std::string name) : name_(std::move(name)) {}

  std::string name_;
  gpuarena_pool* pool_ = nullptr;
  std::atomic<void*> stream_{GPUARENA_NO_STREAM};
  std::atomic<std::size_t> largest_{0};
  std::atomic<std::uint64_t> allocations_at_clear_{0};
};

}  // namespace gpuarena
