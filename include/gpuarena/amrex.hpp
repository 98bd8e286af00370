// An arena for the containers of AMReX:
//
//   gpuarena::amrex_arena arena;
//   amrex::MultiFab field(boxes, owners, components, ghosts, amrex::MFInfo().SetArena(&arena));
#pragma once

#include <AMReX.H>
#include <AMReX_Arena.H>

#include <algorithm>
#include <gpuarena/gpuarena.hpp>
#include <mutex>
#include <vector>

namespace gpuarena {

class amrex_arena final : public amrex::Arena {
 public:
  /// Device memory, or with GPUARENA_HOST in `flags` pinned memory. Any stream may use a block.
  explicit amrex_arena(pool from = pool::default_pool(), std::uint32_t flags = 0) : pool_(std::move(from)), flags_(flags) {
    if (flags & GPUARENA_HOST) {
      arena_info.SetHostAlloc();
    } else {
      arena_info.SetDeviceMemory();
    }
  }
  ~amrex_arena() override { pass_on_frees(); }

  /// A failure goes to `amrex::Abort`. As in AMReX's own arenas, zero bytes still give a block.
  void* alloc(std::size_t size) override {
    pass_on_frees();
    void* ptr = nullptr;
    if (pool_.try_allocate(std::max<std::size_t>(size, 1), stream::none(), {flags_}, &ptr) != GPUARENA_OK) {
      amrex::Abort(gpuarena_last_error());
    }
    return ptr;
  }

  /// AMReX frees in host functions, where no driver call is allowed. It also frees blocks that queued kernels still
  /// use, which need a fence. So this only notes the block, and the next of the other calls gives it to the pool.
  void free(void* ptr) override {
    const std::lock_guard lock(noting_);
    freed_.push_back(ptr);
  }

  /// Waits for the GPU, and returns the bytes that went back to the driver.
  std::size_t freeUnused() override {
    pass_on_frees();
    const std::uint64_t before = pool_.stats(flags_).held_bytes;
    check(gpuarena_trim_memory(pool_.get(), flags_, 0));
    return before - std::min(before, pool_.stats(flags_).held_bytes);
  }

  /// Counts the pool's limit, and its cached bytes as free.
  bool hasFreeDeviceMemory(std::size_t size) override {
    pass_on_frees();
    if (flags_ & GPUARENA_HOST) return true;
    const gpuarena_stats stats = pool_.stats();
    const std::uint64_t most = std::min(stats.limit_bytes, stats.held_bytes + pool_.info().free_bytes);
    return size <= most - std::min(most, stats.live_bytes);
  }

  /// Its statistics count a freed block as live until the arena's next call.
  const pool& get_pool() const noexcept { return pool_; }

 private:
  void pass_on_frees() noexcept {
    // A request must not fail for blocks that another thread is still passing on.
    const std::lock_guard one_thread(passing_);
    {
      const std::lock_guard lock(noting_);
      passed_.swap(freed_);
    }
    for (void* ptr : passed_) pool_.try_deallocate(ptr, stream::none());
    passed_.clear();
  }

  pool pool_;
  std::uint32_t flags_;
  /// `noting_` guards `freed_`, and is never held during a call on the pool. `passing_` guards `passed_`.
  std::mutex noting_, passing_;
  std::vector<void*> freed_, passed_;
};

}  // namespace gpuarena
