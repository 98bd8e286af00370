// A SubAllocator whose blocks are contiguous, to go beneath the BFC allocator of TensorFlow and XLA:
//
//   auto pages = gpuarena::tensorflow_allocator<tsl::SubAllocator>::Create({}, {}, device, address_bytes);
//
// Like TensorFlow, it does without exceptions. After a failure `gpuarena_last_error` says why.
#pragma once

#include <gpuarena/gpuarena.h>

#include <cstddef>
#include <functional>
#include <gpuarena/options.hpp>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace gpuarena {

namespace detail {
/// `Base`, which reports device memory if it has a call for that.
template <class Base, class = void>
struct tensorflow_on_device : Base {
  using Base::Base;
};
template <class Base>
struct tensorflow_on_device<Base, std::void_t<decltype(std::declval<Base&>().GetMemoryType())>> : Base {
  using Base::Base;
  using memory_type = decltype(std::declval<Base&>().GetMemoryType());
  memory_type GetMemoryType() const override { return memory_type::kDevice; }
};
}  // namespace detail

template <class Base>
class tensorflow_allocator final : public detail::tensorflow_on_device<Base> {
 public:
  using Visitor = std::function<void(void*, int, std::size_t)>;

  /// Reserves `address_bytes` of addresses on `device`, whose pages `peers` may access. Null on failure.
  static std::unique_ptr<tensorflow_allocator> Create(const std::vector<Visitor>& alloc_visitors,
                                                      const std::vector<Visitor>& free_visitors, int device,
                                                      std::size_t address_bytes, const std::vector<int>& peers = {},
                                                      options settings = {}) {
    settings.device(device);
    if (!peers.empty()) settings.peers(peers);
    std::unique_ptr<tensorflow_allocator> made(new tensorflow_allocator(alloc_visitors, free_visitors));
    if (gpuarena_range_create(settings.text().c_str(), address_bytes, &made->range_) != GPUARENA_OK ||
        gpuarena_range_granularity(made->range_, &made->granularity_) != GPUARENA_OK ||
        gpuarena_range_add_visitors(made->range_, after_map, before_unmap, made.get()) != GPUARENA_OK) {
      return nullptr;
    }
    return made;
  }

  tensorflow_allocator(const tensorflow_allocator&) = delete;
  tensorflow_allocator& operator=(const tensorflow_allocator&) = delete;
  ~tensorflow_allocator() override {
    if (range_) gpuarena_range_destroy(range_);
  }

  /// The next addresses, rounded up to the granularity. Null for zero bytes, and when there is no room.
  void* Alloc(std::size_t alignment, std::size_t num_bytes, std::size_t* bytes_received) override {
    void* ptr = nullptr;
    std::size_t received = 0;
    if (gpuarena_range_allocate(range_, num_bytes, alignment, &ptr, &received) != GPUARENA_OK) received = 0;
    if (bytes_received) *bytes_received = received;
    return ptr;
  }

  /// Waits for the GPU, then unmaps. The span may cover several blocks.
  void Free(void* ptr, std::size_t num_bytes) override { gpuarena_range_deallocate(range_, ptr, num_bytes); }

  bool SupportsCoalescing() const override { return true; }

  std::size_t granularity() const noexcept { return granularity_; }

 private:
  tensorflow_allocator(const std::vector<Visitor>& alloc_visitors, const std::vector<Visitor>& free_visitors)
      : detail::tensorflow_on_device<Base>(alloc_visitors, free_visitors) {}

  // Run by the range, and not from Alloc and Free, so that a refused call visits nothing.
  static void after_map(void* ptr, int device, std::size_t size, void* self) noexcept {
    static_cast<tensorflow_allocator*>(self)->VisitAlloc(ptr, device, size);
  }
  static void before_unmap(void* ptr, int device, std::size_t size, void* self) noexcept {
    static_cast<tensorflow_allocator*>(self)->VisitFree(ptr, device, size);
  }

  gpuarena_range* range_ = nullptr;
  std::size_t granularity_ = 0;
};

}  // namespace gpuarena
