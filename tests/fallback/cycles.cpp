// gpuarena/cycles.hpp, on backends whose device memory the CPU may touch.
#include <thread>

#include "../../examples-cpp/cycles_render/device_memory.hpp"
#include "docs/cycles/a_renderer_of_your_own.h"
#include "fixture.hpp"

using namespace fallback;

namespace {

struct Device : gpuarena::cycles_device<device_memory> {
  explicit Device(const std::string &more = "")
      : cycles_device(options_with("limit=16MiB," + more), [](void *to, const void *from, size_t size) { std::memcpy(to, from, size); }) {}

  gpuarena_block_info info(const device_memory &memory) const { return get_pool().block_info(pointer_of(memory)); }
  static unsigned char *pointer_of(const device_memory &memory) { return reinterpret_cast<unsigned char *>(memory.device_pointer); }

  void *fill() {
    void *pointer = nullptr;
    CHECK(alloc_device(pointer, 16 * MiB));
    return pointer;
  }
};

struct Image : device_memory {
  explicit Image(size_t size = 4 * MiB) : device_memory("image", MEM_TEXTURE, size / (2 * KiB), 2 * KiB) {
    std::memset(host_pointer, 0x5a, memory_size());
  }
  bool is_at(const void *pointer) const { return static_cast<const unsigned char *>(pointer)[memory_size() - 1] == 0x5a; }
};

bool error_starts_with(const char *words) { return std::string(gpuarena_last_error()).rfind(words, 0) == 0; }

}  // namespace

CASE(cycles_types_become_kinds) {
  Device device;
  const auto kind = [&](const char *name, MemoryType type, size_t rows) {
    device_memory memory(name, type, 100, rows);
    CHECK(device.generic_alloc(memory, 12));
    CHECK_EQ(memory.device_size, 100 * rows + 12);
    const uint32_t found = device.info(memory).kind;
    device.generic_free(memory);
    CHECK(memory.device_pointer == 0 && memory.device_size == 0);
    return found;
  };
  CHECK_EQ(kind("a", MEM_READ_WRITE, 2), GPUARENA_KIND_WORKING);
  CHECK_EQ(kind(nullptr, MEM_READ_ONLY, 1), GPUARENA_KIND_WORKING);
  CHECK_EQ(kind("texture_info", MEM_GLOBAL, 1), GPUARENA_KIND_WORKING);
  CHECK_EQ(kind("a", MEM_DEVICE_ONLY, 1), GPUARENA_KIND_DEVICE_ONLY);
  CHECK_EQ(kind("a", MEM_GLOBAL, 1), GPUARENA_KIND_TEXTURE);
  CHECK_EQ(kind("a", MEM_TEXTURE, 1), GPUARENA_KIND_TEXTURE);
  CHECK_EQ(kind("a", MEM_TEXTURE, 2), GPUARENA_KIND_IMAGE);
}

CASE(cycles_backend_calls_answer_to_both_names_and_count_cached_bytes_as_free) {
  Device device("host_limit=8MiB");
  size_t total = 0, free = 0;
  void *all = device.fill(), *more = nullptr, *host = nullptr, *mapped = nullptr;
  device.get_device_memory_info(total, free);
  CHECK(total == 16 * MiB && free == 0 && !device.alloc_device(more, 1));
  CHECK(device.alloc_host(host, 8 * MiB) && !device.shared_alloc(more, 1));
  device.transform_host_pointer(mapped, host);
  CHECK_EQ(mapped, device.shared_to_device_pointer(host));
  std::memset(host, 7, 100);
  device.copy_host_to_device(all, host, 100);
  CHECK_EQ(static_cast<char *>(all)[99], 7);
  device.free_host(host);
  device.free_device(all);
  device.get_device_memory_info(total, free);
  CHECK_EQ(free, 16 * MiB);
}

CASE(cycles_has_two_errors) {
  Device device("host_limit=2MiB");
  device.fill();
  Image image;
  device_memory scratch("scratch", MEM_DEVICE_ONLY, 1);
  CHECK(!device.generic_alloc(scratch) && error_starts_with("out of GPU memory"));
  CHECK(!device.generic_alloc(image) && error_starts_with("out of GPU and shared host memory"));
  CHECK(image.device_pointer == 0 && image.is_at(image.host_pointer));
}

CASE(cycles_keeps_a_spilled_texture_in_ram_once_and_gives_it_a_copy_again_on_promotion) {
  Device device;
  void *all = device.fill();
  Image image, padded;
  void *pointer = device.generic_alloc(image);
  device.generic_copy_to(image);
  CHECK(image.host_pointer == pointer && image.shared_pointer == pointer && image.is_at(pointer));
  CHECK(device.generic_alloc(padded, 512) != padded.host_pointer);
  device.free_device(all);
  CHECK_EQ(device.promote(), 10 * MiB);
  CHECK(Device::pointer_of(image) == pointer && !image.shared_pointer && image.host_pointer != pointer);
  CHECK(image.is_at(pointer) && image.is_at(image.host_pointer));
}

CASE(cycles_devices_share_one_host_copy) {
  Device first, second(pool_options() == "backend=cuda" ? "device=1" : ""), roomy;
  first.fill();
  second.fill();
  Image image;
  const auto shared = reinterpret_cast<uint64_t>(first.generic_alloc(image));
  CHECK_EQ(reinterpret_cast<uint64_t>(second.generic_alloc(image)), shared);
  CHECK(image.shared_counter == 2 && first.info(image).references == 2);
  CHECK_EQ(second.get_pool().stats(GPUARENA_HOST).held_bytes, 0);

  void *own = roomy.generic_alloc(image);
  roomy.generic_copy_to(image);
  CHECK(own != image.shared_pointer && image.is_at(own));
  roomy.generic_free(image);

  // As Cycles does, each device gets its own pointer put back before the call.
  for (Device *device : {&first, &second}) {
    CHECK(image.is_at(image.host_pointer));
    image.device_pointer = shared;
    device->generic_free(image);
  }
  CHECK(!image.shared_pointer && !image.host_pointer && first.get_pool().stats(GPUARENA_HOST).live_bytes == 0);
}

CASE(cycles_allocates_under_the_guard_while_another_thread_waits_to_promote) {
  Device device;
  void *all = device.fill();
  Image image;
  std::thread promoter;
  {
    const auto still = device.hold_moves();
    promoter = std::thread([&] { device.promote(); });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    CHECK(device.generic_alloc(image) && image.shared_pointer);
    device.free_device(all);
  }
  promoter.join();
  device.promote();
  CHECK(!image.shared_pointer && image.is_at(image.host_pointer));
}

CASE(cycles_keeps_a_host_pointer_usable_when_its_texture_is_evicted_again_at_once) {
  const auto evict_again = [](const gpuarena_move *move, void *pool) {
    if (move->cause == GPUARENA_CAUSE_PROMOTE) OK(gpuarena_evict(static_cast<gpuarena_pool *>(pool), 1, nullptr));
  };
  // The CPU can keep one page at the block's own address, but not two.
  for (const size_t size : {4 * MiB, 6 * MiB}) {
    Device device;
    void *all = device.fill();
    Image image(size);
    void *pointer = device.generic_alloc(image);
    device.free_device(all);
    OK(gpuarena_set_move_callback(device.get_pool().get(), evict_again, device.get_pool().get()));
    device.promote();
    CHECK(device.info(image).location == GPUARENA_ON_HOST && image.is_at(image.host_pointer));
    CHECK_EQ(image.host_pointer == pointer, size == 4 * MiB);
    CHECK_EQ(image.shared_pointer == pointer, size == 4 * MiB);
  }
}

CASE(cycles_leaves_no_stale_host_pointer_when_a_copy_back_fails) {
  int copies = 0;
  gpuarena::cycles_device<device_memory> device(options_with("limit=16MiB"), [&](void *to, const void *from, size_t size) {
    if (copies++ == 0) throw std::range_error("no copy");
    std::memcpy(to, from, size);
  });
  void *all = nullptr;
  CHECK(device.alloc_device(all, 16 * MiB));
  Image first, second;
  device.generic_alloc(first);
  device.generic_alloc(second);
  device.free_device(all);
  try {
    device.promote();
    CHECK(!"promote throws");
  } catch (const std::range_error &) {
  }
  CHECK(!first.host_pointer && !second.shared_pointer && second.is_at(second.host_pointer));
  CHECK_EQ(device.get_pool().stats(GPUARENA_HOST).held_bytes, 0);
}

CASE_WITH(OwnProcess, cycles_the_page_uploads_a_texture) {
  setenv("GPUARENA_OPTIONS", pool_options().c_str(), 1);
  const auto copy = [](void *to, const void *from, size_t size) { std::memcpy(to, from, size); };
  Image texture;
#include "docs/cycles/a_renderer_of_your_own.inc"
  CHECK(texture.is_at(Device::pointer_of(texture)));
}
