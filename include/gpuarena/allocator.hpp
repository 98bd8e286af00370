// Standard allocators for device memory and for pinned host memory.
#pragma once

#include <gpuarena/gpuarena.hpp>
#include <limits>
#include <type_traits>

namespace gpuarena {

/// `Flags` is 0 for device memory, which suits only containers that do not touch their elements on the CPU. With no
/// stream, its blocks may be used on any. It keeps its pool alive, but not its stream.
template <class T, std::uint32_t Flags = 0>
class allocator {
 public:
  using value_type = T;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;
  template <class U>
  struct rebind {
    using other = allocator<U, Flags>;
  };

  /// Uses the default pool of the device that is current now.
  allocator() : allocator(pool::default_pool()) {}
  allocator(pool from, stream on = stream::none()) noexcept : pool_(std::move(from)), stream_(on) {}
  // A container goes on using an allocator that it has moved from, so a move is a copy.
  allocator(const allocator&) = default;
  allocator& operator=(const allocator&) = default;
  template <class U>
  allocator(const allocator<U, Flags>& other) noexcept : allocator(other.get_pool(), other.get_stream()) {}

  [[nodiscard]] T* allocate(std::size_t count) const {
    if (count > std::numeric_limits<std::size_t>::max() / sizeof(T)) throw std::bad_array_new_length();
    return static_cast<T*>(pool_.allocate(count * sizeof(T), stream_, {Flags, alignof(T)}));
  }

  void deallocate(T* ptr, std::size_t) const noexcept { pool_.try_deallocate(ptr, stream_); }

  const pool& get_pool() const noexcept { return pool_; }
  stream get_stream() const noexcept { return stream_; }

  template <class U>
  bool operator==(const allocator<U, Flags>& other) const noexcept {
    return pool_ == other.get_pool() && stream_.get() == other.get_stream().get();
  }
  template <class U>
  bool operator!=(const allocator<U, Flags>& other) const noexcept {
    return !(*this == other);
  }

 private:
  pool pool_;
  stream stream_;
};

/// For any standard container. A freed block is not handed out again until queued copies have finished with it.
template <class T>
using pinned_allocator = allocator<T, GPUARENA_HOST>;

}  // namespace gpuarena
