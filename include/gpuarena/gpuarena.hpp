// gpuarena for C++17: a pool, a buffer and a tag scope that clean up after themselves, and exceptions for statuses.
// It needs no CUDA or HIP header. gpuarena.h documents what each call does.
//
// C functions that take a stream are called with their names in parentheses. That skips gpuarena.h's macros, so the
// inline functions here are the same in files built with and without per-thread default streams.
#pragma once

#include <gpuarena/gpuarena.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <gpuarena/options.hpp>
#include <memory>
#include <new>
#include <stdexcept>
#include <string_view>
#include <utility>

// What must differ with the meaning of stream 0 goes into this inline namespace, so that the linker keeps both forms.
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) || defined(HIP_API_PER_THREAD_DEFAULT_STREAM)
#define GPUARENA_STREAM_MODE per_thread_mode
#define GPUARENA_NULL_IS_PER_THREAD true
#else
#define GPUARENA_STREAM_MODE legacy_mode
#define GPUARENA_NULL_IS_PER_THREAD false
#endif

namespace gpuarena {

/// Every failure but exhaustion.
class error : public std::runtime_error {
 public:
  error(gpuarena_status status, const char* message) : std::runtime_error(message), status_(status) {}
  gpuarena_status status() const noexcept { return status_; }

 private:
  gpuarena_status status_;
};

/// Exhaustion of any kind: a `std::bad_alloc` that says why.
class out_of_memory : public std::bad_alloc {
 public:
  explicit out_of_memory(const char* message) : message_(message) {}
  const char* what() const noexcept override { return message_.what(); }

 private:
  std::runtime_error message_;  // Unlike a string, it is copied without throwing.
};

/// Throws unless `status`, just returned by a C call on this thread, is GPUARENA_OK.
inline void check(gpuarena_status status) {
  if (status == GPUARENA_OK) return;
  if (status == GPUARENA_OUT_OF_MEMORY) throw out_of_memory(gpuarena_last_error());
  throw error(status, gpuarena_last_error());
}

/// A `cudaStream_t` or `hipStream_t`. Stream 0 keeps the meaning that it has in the file where it is converted.
class stream {
 public:
  template <bool NullIsPerThread = GPUARENA_NULL_IS_PER_THREAD>
  stream(void* handle) noexcept : handle_(NullIsPerThread && !handle ? reinterpret_cast<void*>(2) : handle) {}

  /// The block may be used on any stream, like one from `cudaMalloc`.
  static stream none() noexcept { return stream(GPUARENA_NO_STREAM, resolved{}); }

  void* get() const noexcept { return handle_; }

 private:
  struct resolved {};
  stream(void* handle, resolved) noexcept : handle_(handle) {}
  void* handle_;
};

/// What `pool::allocate` can be told besides a size and a stream. Zero means the default.
struct attributes {
  std::uint32_t flags = 0;  ///< GPUARENA_HOST, GPUARENA_STACK, GPUARENA_NO_WAIT
  std::size_t alignment = 0;
  std::uint32_t kind = 0;
  const char* label = nullptr;
};

/// A handle to a pool. Copies share it, and the last one destroys it, with any blocks that are still live.
class pool {
 public:
  explicit pool(const options& settings = {}) {
    gpuarena_pool* created = nullptr;
    check(gpuarena_pool_create(settings.text().c_str(), &created));
    *this = owning(handle(created, gpuarena_pool_destroy));
  }

  /// A pool that takes slabs from `upstream`, and keeps it until the pool is gone. Its members:
  /// `void* allocate(size_t)`, which returns null or throws when exhausted, and `void deallocate(void*, size_t)`.
  template <class Upstream>
  static pool on_upstream(std::shared_ptr<Upstream> upstream, const options& settings = {}) {
    if (!upstream) throw error(GPUARENA_INVALID_ARGUMENT, "the upstream is null");
    gpuarena_upstream calls{};
    calls.struct_size = sizeof calls;
    calls.user = upstream.get();
    calls.allocate = [](std::size_t size, void* user) noexcept -> void* {
      try {
        return static_cast<Upstream*>(user)->allocate(size);
      } catch (...) {
        return nullptr;
      }
    };
    calls.deallocate = [](void* ptr, std::size_t size, void* user) noexcept {
      static_cast<Upstream*>(user)->deallocate(ptr, size);
    };
    gpuarena_pool* created = nullptr;
    check(gpuarena_pool_create_upstream(settings.text().c_str(), &calls, &created));
    return owning(handle(created, [upstream](gpuarena_pool* done) { gpuarena_pool_destroy(done); }));
  }

  /// The process's own pool for a device, by default the current one. It is never destroyed.
  static pool default_pool(int device = -1) {
    gpuarena_pool* found = nullptr;
    check(gpuarena_default_pool(device, &found));
    return borrow(found);
  }

  /// A handle that does not own `other`, and so is copied without counting references.
  static pool borrow(gpuarena_pool* other) noexcept { return pool(handle(handle(), other)); }

  [[nodiscard]] void* allocate(std::size_t size, stream on) const {
    void* ptr = nullptr;
    check((gpuarena_allocate)(get(), size, on.get(), &ptr));
    return ptr;
  }

  [[nodiscard]] void* allocate(std::size_t size, stream on, const attributes& with) const {
    void* ptr = nullptr;
    check(try_allocate(size, on, with, &ptr));
    return ptr;
  }

  [[nodiscard]] gpuarena_status try_allocate(std::size_t size, stream on, const attributes& with,
                                             void** ptr) const noexcept {
    gpuarena_request request{};
    request.struct_size = sizeof request;
    request.size = size;
    request.alignment = with.alignment;
    request.stream = on.get();
    request.flags = with.flags;
    request.kind = with.kind;
    request.label = with.label;
    return (gpuarena_allocate_ex)(get(), &request, ptr);
  }

  void deallocate(void* ptr, stream on) const { check(try_deallocate(ptr, on)); }

  /// For destructors. A refusal changes nothing, and leaves its message in `gpuarena_last_error`.
  gpuarena_status try_deallocate(void* ptr, stream on) const noexcept {
    return (gpuarena_deallocate)(get(), ptr, on.get());
  }

  /// For a block that no GPU work touches any more. It calls no driver, so a stream's host function may use it.
  void deallocate_idle(void* ptr) const { check(gpuarena_deallocate_idle(get(), ptr)); }

  /// Frees on the stream that the block was allocated on.
  void deallocate_on_own_stream(void* ptr) const { check(gpuarena_deallocate_on_own_stream(get(), ptr)); }

  /// Returns the block's address from now on. If it throws, the block is as it was.
  [[nodiscard]] void* reallocate(void* ptr, std::size_t size, stream on) const {
    check((gpuarena_reallocate)(get(), ptr, size, on.get(), &ptr));
    return ptr;
  }

  void copy(void* to, const void* from, std::size_t size, stream on) const {
    check((gpuarena_copy)(get(), to, from, size, on.get()));
  }

  void record_stream(void* ptr, stream also) const { check((gpuarena_record_stream)(get(), ptr, also.get())); }
  void register_stream(stream which) const { check((gpuarena_register_stream)(get(), which.get())); }
  void unregister_stream(stream which) const { check((gpuarena_unregister_stream)(get(), which.get())); }
  void set_stream_capturing(stream which, bool capturing) const {
    check((gpuarena_set_stream_capturing)(get(), which.get(), capturing));
  }

  void push_tag(std::uint64_t tag) const { check(gpuarena_push_tag(get(), tag)); }
  void pop_tag(std::uint64_t tag) const { check(gpuarena_pop_tag(get(), tag)); }
  void release_all() const { check(gpuarena_release_all(get())); }
  void trim(std::size_t keep_bytes = 0) const { check(gpuarena_trim(get(), keep_bytes)); }
  /// Of device memory, or with GPUARENA_HOST of pinned memory.
  void set_limit(std::size_t bytes, std::uint32_t flags = 0) const { check(gpuarena_set_limit(get(), flags, bytes)); }
  void reset_peaks() const { check(gpuarena_reset_peaks(get())); }
  void enable_peer_access(int peer_device) const { check(gpuarena_enable_peer_access(get(), peer_device)); }

  /// `callback` must not throw.
  void set_oom_callback(gpuarena_oom_callback callback, void* user = nullptr) const {
    check(gpuarena_set_oom_callback(get(), callback, user));
  }

  /// Of device memory, or with GPUARENA_HOST of pinned memory.
  gpuarena_stats stats(std::uint32_t flags = 0) const { return query<gpuarena_stats>(gpuarena_get_stats, flags); }
  gpuarena_pool_info info() const { return query<gpuarena_pool_info>(gpuarena_get_pool_info); }
  gpuarena_block_info block_info(const void* address) const {
    return query<gpuarena_block_info>(gpuarena_get_block_info, address);
  }

  gpuarena_pool* get() const noexcept { return handle_.get(); }
  friend bool operator==(const pool& a, const pool& b) noexcept { return a.get() == b.get(); }
  friend bool operator!=(const pool& a, const pool& b) noexcept { return a.get() != b.get(); }

 private:
  using handle = std::shared_ptr<gpuarena_pool>;
  explicit pool(handle shared) noexcept : handle_(std::move(shared)) {}

  // Threads that all change one reference count take turns. So buffers keep the pool alive through leases, each of which
  // has a count in a cache line of its own.
  friend class buffer;
  static constexpr std::size_t lease_count = 32;
  struct alignas(128) lease {
    handle owner;
  };

  static pool owning(const handle& owner) {
    const auto leases = std::make_shared<std::array<handle, lease_count>>();
    for (handle& each : *leases) each = handle(std::make_shared<lease>(lease{owner}), owner.get());
    pool made(handle(leases, owner.get()));
    made.leases_ = leases->data();
    return made;
  }

  pool leased_to_this_thread() const noexcept {
    if (!leases_ || !handle_) return *this;
    static std::atomic<std::size_t> threads{0};
    static thread_local const std::size_t index = threads++ % lease_count;
    return pool(leases_[index]);
  }

  template <class Answer, class Call, class... Arguments>
  Answer query(Call call, Arguments... arguments) const {
    Answer answer{};
    answer.struct_size = sizeof answer;
    check(call(get(), arguments..., &answer));
    return answer;
  }

  handle handle_;
  // `handle_` keeps these alive.
  const handle* leases_ = nullptr;
};

/// One block, freed on its stream when the buffer goes. It keeps its pool alive, but not its stream.
class buffer {
 public:
  buffer() noexcept = default;
  buffer(const pool& from, std::size_t size, stream on, const attributes& with = {})
      : pool_(from.leased_to_this_thread()), stream_(on), data_(pool_.allocate(size, on, with)), size_(size) {}

  buffer(buffer&& other) noexcept { swap(other); }
  buffer& operator=(buffer other) noexcept {
    swap(other);
    return *this;
  }
  ~buffer() {
    if (data_) pool_.try_deallocate(data_, stream_);
  }

  template <class T = void>
  T* data() const noexcept {
    return static_cast<T*>(data_);
  }
  std::size_t size() const noexcept { return size_; }

  /// The stream to free on. The caller orders it after the block's use on the old one.
  void set_stream(stream on) noexcept { stream_ = on; }
  /// The block is also in use on `also`.
  void record_stream(stream also) const {
    if (data_) pool_.record_stream(data_, also);
  }

  void reset() noexcept { *this = buffer(); }
  /// Leaves the block to the caller, who must then keep the pool alive.
  [[nodiscard]] void* release() noexcept {
    size_ = 0;
    return std::exchange(data_, nullptr);
  }

  void swap(buffer& other) noexcept {
    std::swap(pool_, other.pool_);
    std::swap(stream_, other.stream_);
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

 private:
  pool pool_ = pool::borrow(nullptr);
  stream stream_ = stream::none();
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

/// Packs up to eight characters, the first lowest, so that messages show the tag as text.
constexpr std::uint64_t make_tag(std::string_view name) {
  if (name.size() > sizeof(std::uint64_t)) throw error(GPUARENA_INVALID_ARGUMENT, "a tag has at most 8 characters");
  std::uint64_t tag = 0;
  for (std::size_t i = name.size(); i-- > 0;) tag = tag << 8 | static_cast<unsigned char>(name[i]);
  return tag;
}

/// Pushes a tag, and pops it when the scope ends, which frees the GPUARENA_STACK blocks allocated meanwhile.
class [[nodiscard]] tag_scope {
 public:
  tag_scope(pool in, std::uint64_t tag) : pool_(std::move(in)), tag_(tag) { pool_.push_tag(tag); }
  tag_scope(pool in, std::string_view name) : tag_scope(std::move(in), make_tag(name)) {}
  tag_scope(const tag_scope&) = delete;
  tag_scope& operator=(const tag_scope&) = delete;
  ~tag_scope() {
    if (open_) gpuarena_pop_tag(pool_.get(), tag_);
  }

  /// Pops now, and throws where the destructor would have to keep quiet: when an inner tag is still open.
  void close() {
    if (open_) pool_.pop_tag(tag_);
    open_ = false;
  }

 private:
  pool pool_;
  std::uint64_t tag_;
  bool open_ = true;
};

}  // namespace gpuarena
