// gpuarena/cycles_mixin.hpp over both shapes of Cycles' device class: on the host backend, on the stand-in for the CUDA
// driver, and on a GPU.
#include <dlfcn.h>

#include <memory>
#include <thread>

#include "adapters/memory.hpp"
#include "adapters/standins/cycles.hpp"
#include "docs/cycles/top.h"

using namespace cycles;
using namespace harness;

/// Runs once, in the next upload.
static std::function<void()> before_copy;

void cycles::copy(void* to, const void* from, std::size_t size) {
  if (before_copy) std::exchange(before_copy, nullptr)();
  copy_anywhere(to, from, size);
}

namespace {

template <class Version>
struct rig {
  using version = Version;
  using device_class = gpuarena::cycles_mixin<GPUDevice<Version>>;

  /// A buffer that is full of one byte, and frees itself as that version's do.
  struct scene_buffer : Version::memory {
    scene_buffer(device_class& on, typename Version::MemoryType kind, std::size_t size, std::size_t rows, unsigned char byte)
        : Version::memory{{&on, kind, size / rows, rows}}, owner(on), fill(byte) {
      if (kind != Version::MEM_DEVICE_ONLY) this->host_pointer = std::memset(new_host_copy(size), byte, size);
    }
    scene_buffer(const scene_buffer&) = delete;
    ~scene_buffer() {
      if (std::is_same_v<Version, v5_2> && this->host_pointer == this->shared_pointer) this->host_pointer = nullptr;
      owner.mem_free(*this);
      delete_host_copy(this->host_pointer);
    }
    void* block() const { return reinterpret_cast<void*>(this->device_pointer); }
    gpuarena_block_info info() const { return owner.get_pool().block_info(block()); }
    bool is_intact() { return is_full_of(block(), this->memory_size(), fill); }

    device_class& owner;
    unsigned char fill;
  };

  std::unique_ptr<device_class> start(const std::string& more = "", int ordinal = 0) {
    require_backend();
    return std::make_unique<device_class>(DeviceInfo{DEVICE_CUDA, ordinal}, stats, profiler, true, options_with("limit=16MiB," + more));
  }

  std::unique_ptr<scene_buffer> upload(device_class& to, typename Version::MemoryType type, std::size_t size, std::size_t rows = 1) {
    auto made = std::make_unique<scene_buffer>(to, type, size, rows, ++last_fill);
    to.mem_copy_to(*made);
    return made;
  }
  auto image(device_class& to, std::size_t size = 4 * MiB) { return upload(to, Version::texture, size, 1024); }
  auto device_only(device_class& to, std::size_t size) { return upload(to, Version::MEM_DEVICE_ONLY, size); }

  Stats stats;
  Profiler profiler;
  unsigned char last_fill = 0;
};

template <class... Arguments>
int driver(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))(arguments...);
}

/// The stand-in refuses a fill of memory that the current device has no access to.
bool device_reaches(int device, void* block) {
  void* context = nullptr;
  CHECK(driver("cuDevicePrimaryCtxRetain", &context, device) == 0 && driver("cuCtxPushCurrent_v2", context) == 0);
  const bool reaches = driver("cuMemsetD8_v2", block, '\0', std::size_t{1}) == 0;
  CHECK_EQ(driver("cuCtxPopCurrent_v2", &context), 0);
  return reaches;
}

}  // namespace

#define CASE_ON_BOTH_SHAPES(name)                              \
  template <class Rig, class Version = typename Rig::version>  \
  static void name##_on(Rig&);                                 \
  CASE(name) {                                                 \
    rig<v4_3> old_shape;                                       \
    rig<v5_2> new_shape;                                       \
    name##_on(old_shape);                                      \
    name##_on(new_shape);                                      \
    CHECK_EQ(old_shape.stats.used + new_shape.stats.used, 0u); \
    CHECK_EQ(host_copies, 0);                                  \
  }                                                            \
  template <class Rig, class Version>                          \
  static void name##_on(Rig& rig)

CASE_ON_BOTH_SHAPES(cycles_types_become_kinds_and_the_table_is_known_by_its_address) {
  const auto device = rig.start();
  CHECK_EQ(rig.upload(*device, Version::MEM_READ_WRITE, 4096, 2)->info().kind, GPUARENA_KIND_WORKING);
  CHECK_EQ(rig.device_only(*device, 4096)->info().kind, GPUARENA_KIND_DEVICE_ONLY);
  CHECK_EQ(rig.upload(*device, Version::MEM_GLOBAL, 4096)->info().kind, GPUARENA_KIND_TEXTURE);
  CHECK_EQ(rig.upload(*device, Version::texture, 4096)->info().kind, GPUARENA_KIND_TEXTURE);
  CHECK(!rig.upload(*device, Version::MEM_READ_WRITE, 0)->block());
  const auto image = rig.image(*device);
  CHECK_EQ(image->info().kind, GPUARENA_KIND_IMAGE);
  const auto is_sky = [](const gpuarena_holder* holder, void*) { CHECK(holder->name == std::string("sky")); };
  OK(gpuarena_visit_holders(device->get_pool().get(), 0, GPUARENA_BY_LABEL, is_sky, nullptr));
  // The table stays live, so the destructor of the base class must not see it.
  device->mem_alloc(device->table(), 12);
  const gpuarena_block_info table = device->get_pool().block_info(reinterpret_cast<void*>(device->table().device_pointer));
  CHECK(table.kind == GPUARENA_KIND_WORKING && table.size == 76);
  CHECK_EQ(rig.stats.used, 4 * MiB + 76 + 64);
  CHECK(device->entries() == 3 && !device->have_error());
}

CASE_ON_BOTH_SHAPES(cycles_a_spilled_image_is_in_ram_once_and_survives_a_second_upload) {
  const auto device = rig.start();
  const auto all = rig.device_only(*device, 16 * MiB), image = rig.image(*device);
  CHECK(image->host_pointer == image->block() && image->shared_pointer == image->block() && host_copies == 0);
  CHECK(device->is_mapped_host(*image) && !device->is_mapped_host(*all) && image->is_intact());
  device->mem_free(*image);
  CHECK(!image->shared_pointer && image->shared_counter == 0 && host_copies == 1);
  device->mem_copy_to(*image);
  CHECK(image->is_intact() && !device->have_error());

  // Padded rows are not laid out like the host copy, which therefore stays.
  device->mem_free(*image);
  device->mem_alloc(*image, 512);
  CHECK(image->shared_pointer == image->block() && image->host_pointer != image->block());
}

CASE_ON_BOTH_SHAPES(cycles_evicted_images_keep_their_pointers_and_bytes_over_many_scenes) {
  const auto device = rig.start();
  for (int scene = 0; scene < 4; ++scene) {
    const auto first = rig.image(*device), second = rig.image(*device, 8 * MiB);
    const void* before = second->block();
    CHECK_EQ(second->info().location, GPUARENA_ON_DEVICE);
    const auto state = rig.device_only(*device, 12 * MiB);
    CHECK(state->block() && second->block() == before);
    CHECK(first->info().location == GPUARENA_ON_DEVICE && second->info().location == GPUARENA_ON_HOST);
    CHECK(first->is_intact() && second->is_intact() && !device->have_error());
  }
}

CASE_ON_BOTH_SHAPES(cycles_exhaustion_sets_the_error_and_the_next_request_works) {
  const auto device = rig.start("host_limit=8MiB");
  const auto all = rig.device_only(*device, 16 * MiB);
  CHECK(!rig.device_only(*device, MiB)->block());
  CHECK_EQ(std::exchange(device->error, "").find("System is out of GPU memory"), 0u);
  const auto image = rig.image(*device, 12 * MiB);
  CHECK(!image->block() && image->host_pointer && image->device_size == 0);
  CHECK_EQ(std::exchange(device->error, "").find("System is out of GPU and shared host memory"), 0u);
  device->mem_free(*all);
  device->mem_copy_to(*image);
  CHECK(image->is_intact() && !device->have_error());
}

CASE_ON_BOTH_SHAPES(cycles_two_devices_share_one_host_copy) {
  const auto first = rig.start(), second = rig.start();
  const auto full = rig.device_only(*first, 16 * MiB), also_full = rig.device_only(*second, 16 * MiB);
  const auto image = rig.image(*first);
  void* shared = image->block();
  // As Cycles' multi-device does, one buffer stands for each device's in turn.
  const auto turn_to = [&](Device& device, void* block) {
    image->device = &device;
    image->device_pointer = reinterpret_cast<std::uint64_t>(block);
    image->device_size = block ? 4 * MiB : 0;
  };
  turn_to(*second, nullptr);
  second->mem_copy_to(*image);
  CHECK(image->block() == shared && image->shared_counter == 2 && second->is_mapped_host(*image));
  second->mem_free(*image);
  turn_to(*first, shared);
  second->mem_free(*image);
  CHECK(image->shared_counter == 1 && image->host_pointer == shared && image->is_intact());
  CHECK(!first->have_error() && !second->have_error());
}

CASE_ON_BOTH_SHAPES(cycles_keeps_its_own_policy_where_pages_cannot_move) {
  const auto device = rig.start("pages=slabs,limit=64MiB");
  const auto image = rig.image(*device);
  CHECK(image->info().kind == GPUARENA_KIND_DEVICE_ONLY && image->is_intact());
  CHECK(!rig.image(*device, 68 * MiB)->block() && device->error == "Cycles' own policy found no room");
  device->mem_alloc(device->table());
  CHECK_EQ(device->get_pool().stats().live_blocks, 2u);
}

CASE_ON_BOTH_SHAPES(cycles_a_device_or_pool_that_fails_to_start_is_an_error_and_no_exception) {
  CHECK(rig.start("", -1)->error == "no such device");
  const auto device = rig.start("limt=1");
  CHECK(device->error.find("limt") != std::string::npos && !device->get_pool().get());
}

CASE(cycles_an_upload_is_not_evicted_by_another_threads_request) {
  rig<v5_2> rig;
  const auto device = rig.start();
  decltype(rig)::scene_buffer state(*device, v5_2::MEM_DEVICE_ONLY, 16 * MiB, 1, 0);
  std::thread request;
  before_copy = [&] {
    request = std::thread([&] { device->mem_alloc(state); });
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    CHECK_EQ(gpuarena::fallback_stats(device->get_pool()).evictions, 0u);
  };
  const auto image = rig.image(*device);
  request.join();
  CHECK(state.block() && image->info().location == GPUARENA_ON_HOST && image->is_intact());
}

CASE_WITH(OwnProcess, cycles_keeps_little_idle_memory_unless_the_variable_says_so) {
  rig<v5_2> rig;
  const auto held_after_a_free = [&] {
    const auto device = rig.start("limit=1GiB");
    CHECK(rig.device_only(*device, 512 * MiB)->block());
    return device->get_pool().stats().held_bytes;
  };
  CHECK_LE(held_after_a_free(), 256 * MiB);
  setenv("GPUARENA_OPTIONS", "max_idle=1GiB", 1);
  CHECK_GE(held_after_a_free(), 512 * MiB);
}

CASE(cycles_peers_open_both_pools) {
  if (!is_standin()) skip("it needs several devices");
  rig<v4_3> one;
  rig<v5_2> other;
  const auto first = one.start("", 0);
  const auto second = other.start("", 1), unreachable = other.start("", 3);
  const auto here = one.device_only(*first, MiB);
  const auto there = other.device_only(*second, MiB);
  CHECK(!device_reaches(1, here->block()) && !device_reaches(0, there->block()));
  CHECK(second->check_peer_access(first.get()) && !first->check_peer_access(first.get()));
  CHECK(device_reaches(1, here->block()) && device_reaches(0, there->block()));
  CHECK(!unreachable->check_peer_access(first.get()) && unreachable->have_error());
}

CASE(cycles_the_port_on_the_page_makes_a_pooled_device) {
  require_backend();
  if (pool_options() == "backend=host") skip("the port names no backend");
  using CUDADevice = GPUDevice<v5_2>;
  using OptiXDevice = CUDADevice;
  using HIPDevice = CUDADevice;
  using HIPRTDevice = CUDADevice;
  using std::make_unique;
  const DeviceInfo info;
  const bool headless = true;
  Stats stats;
  Profiler profiler;
  const auto device = [&] {
#include "docs/cycles/top.inc"
  }();
  CHECK(!device->have_error() && device->get_pool().info().backend == std::string("cuda"));
}
