// A typed array in device memory that grows in stream order. A large one keeps its pages, so it can fill a pool.
#pragma once

#include <algorithm>
#include <gpuarena/gpuarena.hpp>
#include <limits>
#include <type_traits>

namespace gpuarena {

/// New elements are not initialised. A call that changes the capacity may change `data()`, and all work on the elements
/// must then be ordered before the vector's stream. A call that throws changes nothing. The vector keeps its pool alive,
/// but not its stream.
template <class T>
class vector {
  static_assert(std::is_trivially_copyable_v<T>, "the elements are moved as bytes");
  static_assert(alignof(T) <= 512, "a block that grows is aligned to 512 bytes");

 public:
  using value_type = T;
  using size_type = std::size_t;
  using iterator = T*;
  using const_iterator = const T*;

  vector(pool from, stream on) noexcept : pool_(std::move(from)), stream_(on) {}
  vector(pool from, size_type count, stream on) : vector(std::move(from), on) { resize(count); }

  /// `other` is left empty, with its pool and stream.
  vector(vector&& other) noexcept : vector(other.pool_, other.stream_) { swap(other); }
  vector& operator=(vector&& other) noexcept {
    vector(std::move(other)).swap(*this);
    return *this;
  }
  ~vector() {
    if (data_) pool_.try_deallocate(data_, stream_);
  }

  T* data() noexcept { return data_; }
  const T* data() const noexcept { return data_; }
  iterator begin() noexcept { return data_; }
  iterator end() noexcept { return data_ + size_; }
  const_iterator begin() const noexcept { return data_; }
  const_iterator end() const noexcept { return data_ + size_; }

  size_type size() const noexcept { return size_; }
  size_type capacity() const noexcept { return capacity_; }
  bool empty() const noexcept { return size_ == 0; }
  static constexpr size_type max_size() noexcept { return std::numeric_limits<std::ptrdiff_t>::max() / sizeof(T); }

  void reserve(size_type count) {
    if (count > capacity_) check(try_set_capacity(count));
  }
  void shrink_to_fit() { check(try_set_capacity(size_)); }
  void clear() noexcept { size_ = 0; }

  void resize(size_type count) {
    if (count > capacity_) grow_to(count);
    size_ = count;
  }

  /// Queues a copy of `count` elements from device or host memory, which may be this vector's own.
  void append(const T* first, size_type count) {
    const auto offset = reinterpret_cast<std::uintptr_t>(first) - reinterpret_cast<std::uintptr_t>(data_);
    const size_type wanted = count > max_size() ? count : size_ + count;
    if (wanted > capacity_) grow_to(wanted);
    pool_.copy(end(), offset < size_ * sizeof(T) ? data_ + offset / sizeof(T) : first, count * sizeof(T), stream_);
    size_ = wanted;
  }

  /// Each call queues a copy, so append many elements at once where you can.
  void push_back(T value) { append(&value, 1); }

  const pool& get_pool() const noexcept { return pool_; }
  stream get_stream() const noexcept { return stream_; }
  /// The caller orders `on` after the work on the old stream.
  void set_stream(stream on) noexcept { stream_ = on; }

  void swap(vector& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(stream_, other.stream_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
    std::swap(capacity_, other.capacity_);
  }

 private:
  // The capacity doubles up to 32 MiB. From there a block keeps its pages, so small steps cost no copies.
  static constexpr size_type large_count = (32 * MiB + sizeof(T) - 1) / sizeof(T);

  void grow_to(size_type count) {
    size_type ample = 2 * capacity_;
    if (ample > large_count && pool_.info().capabilities & GPUARENA_HAS_VIRTUAL_MEMORY) {
      ample = std::max(large_count, capacity_ + capacity_ / 32);
    }
    // Near the limit there may be room for the elements, but not for more.
    if (ample <= count || try_set_capacity(ample) != GPUARENA_OK) check(try_set_capacity(count));
  }

  gpuarena_status try_set_capacity(size_type count) {
    if (count > max_size()) throw std::length_error("gpuarena::vector cannot have that many elements");
    void* moved = nullptr;
    const auto status = (gpuarena_reallocate)(pool_.get(), data_, count * sizeof(T), stream_.get(), &moved);
    if (status == GPUARENA_OK) {
      data_ = static_cast<T*>(moved);
      capacity_ = count;
    }
    return status;
  }

  pool pool_;
  stream stream_;
  T* data_ = nullptr;
  size_type size_ = 0;
  size_type capacity_ = 0;
};

}  // namespace gpuarena
