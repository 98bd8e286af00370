// Base classes with the signatures of those in O2, which no package registry offers, and of TensorFlow, which is too
// large to fetch for every run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

/// Like o2::its::ExternalAllocator: the type travels through a member, and the destructor is not virtual.
class its_base {
  using Type = unsigned;

 public:
  virtual void* allocate(std::size_t) = 0;
  virtual void deallocate(char*, std::size_t) = 0;
  virtual void pushTagOnStack(std::uint64_t) = 0;
  virtual void popTagOffStack(std::uint64_t) = 0;

  void* allocate(std::size_t size, Type type) {
    const Type before = std::exchange(type_, type);
    void* ptr = allocate(size);
    type_ = before;
    return ptr;
  }
  void setType(Type type) noexcept { type_ = type; }
  Type getType() const noexcept { return type_; }

 private:
  Type type_ = ~0u;  // Uninitialised in O2. Every bit set shows whether the adapter relies on it.
};

/// Like o2::itsmft::tracking::ExternalAllocator: the type is an argument.
class itsmft_base {
 public:
  using Type = unsigned;

  virtual ~itsmft_base() = default;
  virtual void* allocate(std::size_t, Type) = 0;
  virtual void deallocate(char*, std::size_t) = 0;
  virtual void pushTagOnStack(std::uint64_t) = 0;
  virtual void popTagOffStack(std::uint64_t) = 0;

  void* allocate(std::size_t size) { return allocate(size, type_); }
  void setType(Type type) noexcept { type_ = type; }

 private:
  Type type_ = 1;
};

/// Like tsl::SubAllocator before it had GetMemoryType.
class sub_allocator_base {
 public:
  using Visitor = std::function<void(void*, int, std::size_t)>;

  sub_allocator_base(const std::vector<Visitor>& on_alloc, const std::vector<Visitor>& on_free)
      : on_alloc_(on_alloc), on_free_(on_free) {}
  virtual ~sub_allocator_base() = default;
  virtual void* Alloc(std::size_t alignment, std::size_t num_bytes, std::size_t* bytes_received) = 0;
  virtual void Free(void* ptr, std::size_t num_bytes) = 0;
  virtual bool SupportsCoalescing() const = 0;

 protected:
  void VisitAlloc(void* ptr, int device, std::size_t size) {
    for (const Visitor& visit : on_alloc_) visit(ptr, device, size);
  }
  void VisitFree(void* ptr, int device, std::size_t size) {
    for (const Visitor& visit : on_free_) visit(ptr, device, size);
  }

 private:
  std::vector<Visitor> on_alloc_, on_free_;
};

/// Like tsl::Allocator.
class allocator_base {
 public:
  struct stats {
    std::int64_t num_allocs = 0, bytes_in_use = 0, peak_bytes_in_use = 0, largest_alloc_size = 0;
    std::optional<std::int64_t> bytes_limit, pool_bytes, peak_pool_bytes;
  };
  enum class memory_type { kUnknown, kDevice };

  virtual ~allocator_base() = default;
  virtual std::string Name() = 0;
  virtual void* AllocateRaw(std::size_t alignment, std::size_t num_bytes) = 0;
  virtual void DeallocateRaw(void* ptr) = 0;
  virtual bool TracksAllocationSizes() const { return false; }
  virtual std::size_t RequestedSize(const void*) const { return 0; }
  virtual std::optional<stats> GetStats() { return {}; }
  virtual bool ClearStats() { return false; }
  virtual void SetStreamAndPreallocateMemory(void*) {}
  virtual memory_type GetMemoryType() const { return memory_type::kUnknown; }
};
