// Sharing blocks between processes, for C++17. gpuarena.h has the contracts.
#pragma once

#include <gpuarena/gpuarena.hpp>

namespace gpuarena {

/// 64 plain bytes, to be copied to another process of the same user.
using ipc_handle = gpuarena_ipc_handle;

/// The handle of the block that starts at `ptr`. It is valid until the block is freed.
inline ipc_handle export_block(const pool& from, const void* ptr) {
  ipc_handle handle;
  check(gpuarena_export(from.get(), ptr, &handle, nullptr));
  return handle;
}

/// Another process's block, mapped while this lives. It keeps its pool alive. The destructor waits for the GPU.
class imported_block {
 public:
  imported_block() noexcept = default;
  imported_block(pool into, const ipc_handle& handle, std::uint32_t flags = 0) : pool_(std::move(into)) {
    check(gpuarena_import(pool_.get(), &handle, flags, &data_, &size_));
  }

  imported_block(imported_block&& other) noexcept { swap(other); }
  imported_block& operator=(imported_block other) noexcept {
    swap(other);
    return *this;
  }
  ~imported_block() {
    if (data_) gpuarena_close_import(pool_.get(), data_);
  }

  template <class T = void>
  T* data() const noexcept {
    return static_cast<T*>(data_);
  }
  std::size_t size() const noexcept { return size_; }

  void reset() noexcept { *this = imported_block(); }

  void swap(imported_block& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

 private:
  pool pool_ = pool::borrow(nullptr);
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace gpuarena
