// What cycles.hpp and cycles_mixin.hpp share: the backend calls of a GPU device in Blender Cycles, and how a buffer
// gets its block. Include one of those two.
#pragma once

#include <algorithm>
#include <cstring>
#include <gpuarena/fallback.hpp>

namespace gpuarena::detail {

/// The kind of a buffer that is not the table of textures. `texture` is that version's type for image textures.
template <class Memory, class Type>
std::uint32_t cycles_kind(const Memory& mem, Type texture) noexcept {
  if (mem.type == Type::MEM_DEVICE_ONLY) return GPUARENA_KIND_DEVICE_ONLY;
  if (mem.type != texture && mem.type != Type::MEM_GLOBAL) return GPUARENA_KIND_WORKING;
  return mem.data_height > 1 ? GPUARENA_KIND_IMAGE : GPUARENA_KIND_TEXTURE;
}

class cycles_pool {
 public:
  /// Fallback is on and the headrooms are Cycles' own, unless `settings` says otherwise.
  explicit cycles_pool(const options& settings) : pool_("fallback=true,headroom=0," + settings.text()) {}

  /// With a `limit`, the device seems that small. Cached bytes count as free.
  void get_device_memory_info(std::size_t& total, std::size_t& free) const {
    const gpuarena_pool_info info = pool_.info();
    const gpuarena_stats stats = pool_.stats();
    total = std::min(info.total_bytes, stats.limit_bytes);
    free = std::min(info.free_bytes, stats.limit_bytes - std::min(stats.held_bytes, stats.limit_bytes)) + stats.idle_bytes;
  }

  bool alloc_device(void*& pointer, std::size_t size) { return take(pointer, size, {0, 0, GPUARENA_KIND_DEVICE_ONLY}); }
  void free_device(void* pointer) { pool_.deallocate(pointer, stream::none()); }

  bool shared_alloc(void*& pointer, std::size_t size) { return take(pointer, size, {GPUARENA_HOST}); }
  void shared_free(void* pointer) { owner_of(pointer).deallocate(pointer, stream::none()); }
  void* shared_to_device_pointer(const void* pointer) const { return const_cast<void*>(pointer); }

  /// Hold it while launching or copying, if another thread may allocate meanwhile.
  move_guard hold_moves() const { return move_guard(pool_); }

  /// For statistics and the move callback. The handle does not outlive the device.
  pool get_pool() const noexcept { return pool::borrow(pool_.get()); }

  /// Sets the pointers of `mem` and returns its block, which is null if it is empty or memory ran out. For a new block
  /// on the host it calls `on_spill(pointer, replaces)` under the guard. If the block replaces `mem.host_pointer`, it
  /// has that copy's bytes by then, and `on_spill` must free the copy.
  template <class Memory, class OnSpill>
  void* give_block(Memory& mem, std::size_t pitch_padding, std::uint32_t kind, const char* label, OnSpill on_spill) {
    const std::size_t size = mem.memory_size() + pitch_padding;
    // Another device has it on the host already.
    const bool can_share = mem.shared_pointer && kind != GPUARENA_KIND_DEVICE_ONLY;
    void* pointer = nullptr;
    if (take(pointer, size, {can_share ? GPUARENA_NO_SPILL : 0u, 0, kind, label})) {
      const bool may_have_spilled = pointer && !mem.shared_pointer && kind != GPUARENA_KIND_DEVICE_ONLY;
      if (may_have_spilled) adopt_if_spilled(mem, pointer, pitch_padding == 0 && mem.host_pointer, on_spill);
    } else if (can_share) {
      pointer = mem.shared_pointer;
      check(gpuarena_share(owner_of(pointer).get(), pointer));
      ++mem.shared_counter;
    }
    mem.device_pointer = reinterpret_cast<decltype(mem.device_pointer)>(pointer);
    mem.device_size = pointer ? size : 0;
    return pointer;
  }

  /// Frees the block of `mem`, and clears the pointers to it.
  template <class Memory>
  void free_block(Memory& mem) {
    void* pointer = reinterpret_cast<void*>(mem.device_pointer);
    if (pointer == mem.shared_pointer && --mem.shared_counter == 0) {
      if (mem.host_pointer == pointer) mem.host_pointer = nullptr;
      mem.shared_pointer = nullptr;
    }
    mem.device_pointer = {};
    mem.device_size = 0;
    owner_of(pointer).deallocate(pointer, stream::none());
  }

 protected:
  /// Not true of every block on the host: the CPU may get one that was evicted at another address, or not at all.
  bool is_shared_with_cpu(const void* pointer) const noexcept {
    void* host = nullptr;
    return gpuarena_get_host_address(pool_.get(), pointer, &host) == GPUARENA_OK && host == pointer;
  }

 private:
  /// Host memory may be freed by another device than the one that allocated it.
  pool owner_of(const void* pointer) const {
    gpuarena_pool* owner = nullptr;
    return pool::borrow(gpuarena_pool_of(pointer, &owner) == GPUARENA_OK ? owner : pool_.get());
  }

  /// False when memory has run out; any other failure throws.
  bool take(void*& pointer, std::size_t size, const attributes& with) {
    const gpuarena_status status = pool_.try_allocate(size, stream::none(), with, &pointer);
    if (status != GPUARENA_OUT_OF_MEMORY) check(status);
    return status == GPUARENA_OK;
  }

  template <class Memory, class OnSpill>
  void adopt_if_spilled(Memory& mem, void* pointer, bool replaces, OnSpill on_spill) {
    // Most blocks are on the device, and need no guard. Any other is asked again, since it may be promoted meanwhile.
    if (!is_shared_with_cpu(pointer)) return;
    const move_guard still(pool_);
    if (!is_shared_with_cpu(pointer)) return;
    mem.shared_pointer = pointer;
    mem.shared_counter = 1;
    if (replaces) std::memcpy(pointer, mem.host_pointer, mem.memory_size());
    on_spill(pointer, replaces);
    if (replaces) mem.host_pointer = pointer;
  }

  pool pool_;
};

}  // namespace gpuarena::detail
