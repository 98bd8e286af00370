// The memory calls of Blender Cycles' GPUDevice on a pool with host fallback, for a renderer of your own that keeps one
// as a member. Pointers never change, so nothing is uploaded again after a move. Cycles itself takes cycles_mixin.hpp.
//
//   gpuarena::cycles_device<device_memory> memory("device=0", copy);
#pragma once

#include <cstring>
#include <exception>
#include <functional>
#include <gpuarena/cycles_pool.hpp>
#include <map>
#include <mutex>
#include <string>

namespace gpuarena {

#ifdef CUDART_VERSION
/// A copy function for programs on the CUDA runtime.
inline void cuda_copy(void* to, const void* from, std::size_t size) {
  const cudaError_t status = cudaMemcpy(to, from, size, cudaMemcpyDefault);
  if (status != cudaSuccess) throw error(GPUARENA_DRIVER_ERROR, cudaGetErrorString(status));
}
#endif

/// `Memory` is like `device_memory` of Cycles 4.3, with the members `name`, `type`, `data_height`, `host_pointer`,
/// `shared_pointer`, `shared_counter`, `device_pointer`, `device_size`, `memory_size`, `host_alloc` and `host_free`.
template <class Memory>
class cycles_device : public detail::cycles_pool {
 public:
  /// Copies in either direction, as `cuMemcpy` does.
  using copy_function = std::function<void(void* to, const void* from, std::size_t size)>;

  /// Fallback is on and the headrooms are Cycles' own, unless `settings` says otherwise.
  cycles_device(const options& settings, copy_function copy) : cycles_pool(settings), copy_(std::move(copy)) {}

  // The names of the shared calls before Blender 4.4.
  bool alloc_host(void*& pointer, std::size_t size) { return shared_alloc(pointer, size); }
  void free_host(void* pointer) { shared_free(pointer); }
  void transform_host_pointer(void*& device_pointer, void*& shared_pointer) const { device_pointer = shared_pointer; }

  void copy_host_to_device(void* device_pointer, const void* host_pointer, std::size_t size) const {
    const move_guard still = hold_moves();
    copy_(device_pointer, host_pointer, size);
  }

  /// Returns `mem.device_pointer`: null if it is empty, or if memory ran out, and then `gpuarena_last_error` says
  /// whether GPU memory did or shared host memory too. A block that starts out on the host without padding takes the
  /// place of `mem.host_pointer`.
  void* generic_alloc(Memory& mem, std::size_t pitch_padding = 0) {
    return give_block(mem, pitch_padding, kind_of(mem), name_of(mem.name), [&](void* pointer, bool replaces) {
      const std::lock_guard lock(mutex_);
      spilled_[pointer] = &mem;
      if (replaces) mem.host_free();
    });
  }

  void generic_free(Memory& mem) {
    void* pointer = reinterpret_cast<void*>(mem.device_pointer);
    if (!pointer) return;
    const std::lock_guard lock(mutex_);
    spilled_.erase(pointer);
    free_block(mem);
  }

  void generic_copy_to(Memory& mem) const {
    void* pointer = reinterpret_cast<void*>(mem.device_pointer);
    if (pointer && mem.host_pointer && mem.host_pointer != pointer) copy_host_to_device(pointer, mem.host_pointer, mem.memory_size());
  }

  /// Brings textures back to the device as far as there is room, and returns the bytes that moved. One whose host
  /// copy was replaced gets a new one, so no other thread may be using a `host_pointer`. If that fails, its
  /// `host_pointer` is null, and the call throws once it has seen to the others.
  std::size_t promote() {
    std::size_t moved = 0;
    // Blocks may have moved although a step failed, and none of them may be left with a stale `host_pointer`.
    std::exception_ptr failure;
    const auto attempt = [&](auto step) {
      try {
        step();
      } catch (...) {
        if (!failure) failure = std::current_exception();
      }
    };
    attempt([&] { moved = gpuarena::promote(get_pool()); });
    // The pages that they left make room in RAM for their new copies.
    attempt([&] { get_pool().trim(); });
    attempt([&] {
      const move_guard still = hold_moves();
      const std::lock_guard lock(mutex_);
      for (const auto& entry : std::map(spilled_)) attempt([&] { review(*entry.second, entry.first); });
    });
    if (failure) std::rethrow_exception(failure);
    return moved;
  }

 private:
  static const char* name_of(const char* name) noexcept { return name; }
  static const char* name_of(const std::string& name) noexcept { return name.c_str(); }

  static std::uint32_t kind_of(const Memory& mem) {
    // The table of textures is small, and every look-up reads it.
    const char* name = name_of(mem.name);
    if (name && std::strcmp(name, "texture_info") == 0) return GPUARENA_KIND_WORKING;
    return detail::cycles_kind(mem, std::decay_t<decltype(mem.type)>::MEM_TEXTURE);
  }

  void review(Memory& mem, void* pointer) {
    if (is_shared_with_cpu(pointer)) return;
    spilled_.erase(pointer);
    mem.shared_pointer = nullptr;
    mem.shared_counter = 0;
    if (mem.host_pointer != pointer) return;
    // First, since `host_alloc` may throw.
    mem.host_pointer = nullptr;
    mem.host_pointer = mem.host_alloc(mem.memory_size());
    try {
      if (mem.host_pointer) copy_(mem.host_pointer, pointer, mem.memory_size());
    } catch (...) {
      mem.host_free();
      mem.host_pointer = nullptr;
      throw;
    }
  }

  copy_function copy_;
  /// The blocks that started out on the host.
  std::map<void*, Memory*> spilled_;
  /// Taken after the guard, and never held during a move: a thread under the guard may need it.
  std::mutex mutex_;
};

}  // namespace gpuarena
