// The render example: it loads its scene, and draws it a hundred times. No texture may go to the host, since the
// other allocators have no fallback here, though Cycles has one of its own.
#include <malloc.h>

#include <numeric>

#include "../../examples-cpp/cycles_render/scene.cuh"
#include "programs.hpp"

namespace bench {
namespace {

struct PlainDevice {
  void *generic_alloc(device_memory &buffer, size_t padding) {
    void *block = memory->allocate(buffer.memory_size() + padding);
    buffer.device_pointer = reinterpret_cast<uint64_t>(block);
    return block;
  }
  void generic_free(device_memory &buffer) { memory->release(reinterpret_cast<void *>(buffer.device_pointer)); }
  void generic_copy_to(device_memory &buffer) const {
    gpuarena::cuda_copy(reinterpret_cast<void *>(buffer.device_pointer), buffer.host_pointer, buffer.memory_size());
  }
  // Nothing moves, so any handle will do for a guard.
  std::shared_ptr<Memory> hold_moves() const { return memory; }

  std::shared_ptr<Memory> memory;
};

template <class Device>
Run render_on(std::shared_ptr<Device> device, int renders) {
  return [=] {
    renderer::Scene<Device> scene(*device);
    for (int i = 1; i < renders; ++i) scene.render();
    const std::vector<uint32_t> picture = scene.picture();
    return std::accumulate(picture.begin(), picture.end(), uint64_t{0});
  };
}

}  // namespace

// Drawing allocates nothing, so once is enough under a limit.
Run cycles_render(const std::string &allocator, size_t limit) {
  // Otherwise glibc keeps the host's copies of the textures from run to run, or not, by where unrelated small blocks lie.
  mallopt(M_MMAP_THRESHOLD, 1 << 20);
  const int renders = limit == 0 ? 100 : 1;
  if (allocator != "gpuarena") return render_on(std::make_shared<PlainDevice>(PlainDevice{device_memory_of(allocator, limit)}), renders);
  gpuarena::options settings("fallback=false");
  if (limit != 0) settings.limit(limit);
  return render_on(std::make_shared<gpuarena::cycles_device<device_memory>>(settings, gpuarena::cuda_copy), renders);
}

}  // namespace bench
