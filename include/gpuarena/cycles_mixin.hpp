// Puts a GPU device of Blender Cycles, 4.2 or later, on a pool with host fallback:
//
//   make_unique<gpuarena::cycles_mixin<CUDADevice>>(info, stats, profiler, headless)
//
// It throws nothing into Cycles. Every failure goes to the device's `set_error`.
#pragma once

#include <gpuarena/cycles_pool.hpp>
#include <mutex>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

namespace gpuarena {
namespace detail {

/// The part of a device that a peer of another class can reach.
struct cycles_pooled {
  /// Empty if the device or its pool failed to start.
  std::optional<cycles_pool> blocks;
};

// What differs between versions of Cycles. A call with 0 takes the `int` overload if that compiles, and else the older.
template <class Type>
constexpr auto cycles_texture_type(int) -> decltype(Type::MEM_IMAGE_TEXTURE) { return Type::MEM_IMAGE_TEXTURE; }
template <class Type>
constexpr Type cycles_texture_type(long) { return Type::MEM_TEXTURE; }

template <class Device>
auto cycles_table(Device& device, int) -> decltype(&device.image_info) { return &device.image_info; }
template <class Device>
auto cycles_table(Device& device, long) { return &device.texture_info; }

template <class Memory>
auto cycles_label(const Memory& mem, int) -> decltype(mem.log_name()) { return mem.log_name(); }
template <class Memory>
std::string cycles_label(const Memory& mem, long) { return mem.name ? mem.name : ""; }

template <class Entry, class = void>
inline constexpr bool cycles_is_before_4_4 = false;
template <class Entry>
inline constexpr bool cycles_is_before_4_4<Entry, std::void_t<decltype(Entry::use_mapped_host)>> = true;

/// Cycles opens these two calls to its own device classes by name. A subclass may take their addresses.
template <class Memory>
struct cycles_host_copy : Memory {
  static void* allocate(Memory& mem) { return (mem.*&cycles_host_copy::host_alloc)(mem.memory_size()); }
  static void release(Memory& mem) { (mem.*&cycles_host_copy::host_free)(); }
};

}  // namespace detail

/// `Base` is CUDADevice, OptiXDevice, HIPDevice or HIPRTDevice. Where the pool can move pages it decides what goes to
/// the host. Elsewhere Cycles still decides that, and the pool serves only its device memory.
template <class Base>
class cycles_mixin final : public Base, public detail::cycles_pooled {
  using entry = typename Base::Mem;
  using memory = std::remove_pointer_t<typename Base::MemMap::key_type>;
  using any_device = std::remove_pointer_t<decltype(memory::device)>;
  using host_copy = detail::cycles_host_copy<memory>;

 public:
  template <class Info, class Stats, class Profiler>
  cycles_mixin(const Info& info_, Stats& stats_, Profiler& profiler_, bool headless_, const options& settings = {})
      : Base(info_, stats_, profiler_, headless_) {
    if (this->have_error()) return;
    reporting([&] {
      const bool is_hip = info_.type == decltype(info_.type)::DEVICE_HIP;
      // Frees wait for the GPU as the driver's do, since Cycles may lean on that.
      options defaults = options().backend(is_hip ? backend::hip : backend::cuda).device(info_.num).free_waits();
      // Denoisers, the viewport and texture arrays allocate past the pool, so it keeps little unless it is told to.
      gpuarena_preload_options variable{};
      variable.struct_size = sizeof variable;
      check(gpuarena_read_preload_options(nullptr, 0, &variable));
      if (variable.max_idle == SIZE_MAX) defaults.max_idle(256 * MiB);
      blocks.emplace(defaults.text() + "," + settings.text());
      pool_moves_ = this->can_map_host && (blocks->get_pool().info().capabilities & GPUARENA_HAS_MOVES);
    });
  }

  /// The destructor of `Base` frees its own buffers, but no longer through this class. So they go now.
  ~cycles_mixin() override {
    std::vector<memory*> remaining;
    for (const auto& each : this->device_mem_map) remaining.push_back(each.first);
    for (memory* mem : remaining) {
      if (mem->device == this) generic_free(*mem);
    }
  }

  /// For statistics and the move callback, but not to promote. It is a null pool if the device failed to start.
  pool get_pool() const noexcept { return blocks ? blocks->get_pool() : pool::borrow(nullptr); }

  /// Access between contexts does not cover mapped pages, so each pool is opened to the other device too.
  bool check_peer_access(any_device* peer) override {
    const auto open = [](const cycles_pooled* owner, const any_device& to) {
      if (owner && owner->blocks) owner->blocks->get_pool().enable_peer_access(to.info.num);
    };
    return Base::check_peer_access(peer) && reporting([&] {
             open(this, *peer);
             open(dynamic_cast<cycles_pooled*>(peer), *this);
           });
  }

  // Every upload goes through one of these two. Cycles copies the rows of an image itself.
  void mem_copy_to(memory& mem) override {
    const auto still = hold_in_place(mem);
    Base::mem_copy_to(mem);
  }
  void generic_copy_to(memory& mem) override {
    const auto still = hold_in_place(mem);
    Base::generic_copy_to(mem);
  }

  entry* generic_alloc(memory& mem, std::size_t pitch_padding = 0) override {
    if (!pool_moves_) return Base::generic_alloc(mem, pitch_padding);
    void* pointer = nullptr;
    reporting([&] {
      const std::string label = detail::cycles_label(mem, 0);
      const std::lock_guard lock(evictions_);
      pointer = blocks->give_block(mem, pitch_padding, kind_of(mem), label.c_str(), [&](void*, bool replaces) {
        if (replaces) free_host_copy(mem);
      });
      // This completes Cycles' own two messages: out of GPU memory, and out of GPU and shared host memory.
      if (!pointer && mem.memory_size() > 0) this->set_error(std::string("System is ") + gpuarena_last_error());
    });
    if (!pointer) return nullptr;
    this->stats.mem_alloc(mem.device_size);
    const std::lock_guard lock(this->device_mem_map_mutex);
    entry& added = this->device_mem_map[&mem];
    if constexpr (detail::cycles_is_before_4_4<entry>) added.use_mapped_host = pointer == mem.shared_pointer;
    return &added;
  }

  void generic_free(memory& mem) override {
    void* pointer = reinterpret_cast<void*>(mem.device_pointer);
    if (!pointer || !mem.is_resident(this)) return;
    // The constructor of `Base` may have allocated from the driver.
    if (!pool_moves_ || !(holds(pointer) || (pointer == mem.shared_pointer && is_pooled(pointer)))) {
      return Base::generic_free(mem);
    }
    // Cycles before 4.4 frees a texture in order to upload it again, so the only copy must not go with the block.
    if (mem.host_pointer == pointer && mem.shared_counter == 1) {
      reporting([&] { mem.host_pointer = std::memcpy(host_copy::allocate(mem), pointer, mem.memory_size()); });
    }
    this->stats.mem_free(mem.device_size);
    reporting([&] { blocks->free_block(mem); });
    const std::lock_guard lock(this->device_mem_map_mutex);
    this->device_mem_map.erase(&mem);
  }

  void get_device_memory_info(std::size_t& total, std::size_t& free) override {
    if (!blocks || !reporting([&] { blocks->get_device_memory_info(total, free); })) Base::get_device_memory_info(total, free);
  }

  bool alloc_device(void*& pointer, std::size_t size) override {
    if (!blocks) return Base::alloc_device(pointer, size);
    bool found = false;
    reporting([&] { found = blocks->alloc_device(pointer, size); });
    return found;
  }

  void free_device(void* pointer) override {
    if (!holds(pointer)) return Base::free_device(pointer);
    reporting([&] { blocks->free_device(pointer); });
  }

  /// The driver does not know the pool's host pages by this call. It is virtual from 4.4, and unused before.
  void* shared_to_device_pointer(const void* pointer) {
    return pool_moves_ && is_pooled(pointer) ? const_cast<void*>(pointer) : Base::shared_to_device_pointer(pointer);
  }

 private:
  std::uint32_t kind_of(const memory& mem) {
    // The table of textures is small, and every look-up reads it.
    if (&mem == detail::cycles_table(*this, 0)) return GPUARENA_KIND_WORKING;
    return detail::cycles_kind(mem, detail::cycles_texture_type<decltype(mem.type)>(0));
  }

  /// Keeps other threads from evicting `mem`. The move guard would also keep this thread's request from evicting.
  std::unique_lock<std::recursive_mutex> hold_in_place(const memory& mem) {
    const std::uint32_t kind = kind_of(mem);
    const bool can_move = pool_moves_ && (kind == GPUARENA_KIND_TEXTURE || kind == GPUARENA_KIND_IMAGE);
    return can_move ? std::unique_lock(evictions_) : std::unique_lock<std::recursive_mutex>();
  }

  void free_host_copy(memory& mem) {
    if constexpr (detail::cycles_is_before_4_4<entry>) {
      host_copy::release(mem);
    } else {
      this->host_free(mem.type, mem.host_pointer, mem.memory_size());
    }
  }

  bool holds(const void* pointer) const noexcept {
    int held = 0;
    return blocks && gpuarena_holds(blocks->get_pool().get(), pointer, &held) == GPUARENA_OK && held;
  }

  /// A block on the host may be another device's.
  static bool is_pooled(const void* pointer) noexcept {
    gpuarena_pool* owner = nullptr;
    return gpuarena_pool_of(pointer, &owner) == GPUARENA_OK;
  }

  template <class Step>
  bool reporting(Step step) {
    try {
      step();
      return true;
    } catch (const std::exception& failure) {
      this->set_error(std::string("gpuarena: ") + failure.what());
      return false;
    }
  }

  bool pool_moves_ = false;
  /// Held by every request, since it may evict, and by every upload of a block that can move.
  std::recursive_mutex evictions_;
};

}  // namespace gpuarena
