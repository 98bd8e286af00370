// Twenty time frames of an O2-style tracker. On every allocator a free waits for the GPU, as O2 expects.
#include "frameworks/o2_baseline.hpp"
#include "frameworks/o2_frame.hpp"
#include "programs.hpp"

namespace bench {
namespace {

using namespace frameworks;

struct Source {
  void *allocate(size_t size, bool is_pinned) { return (is_pinned ? pinned : device)->allocate(size); }
  void release(void *block, bool is_pinned) { (is_pinned ? pinned : device)->release(block); }
  void wait() {
    if (!release_waits) CUDA(cudaDeviceSynchronize());
  }

  std::shared_ptr<Memory> device, pinned;
  bool release_waits;
};

std::shared_ptr<its_base> o2_allocator(const std::string &allocator, size_t limit) {
  if (allocator == "gpuarena") return std::make_shared<Adapter>(limit != 0 ? gpuarena::options().limit(limit) : gpuarena::options());
  return std::make_shared<Baseline<Source>>(
      Source{device_memory_of(allocator, limit), pinned_memory_of(allocator), allocator == "cudaMalloc"});
}

}  // namespace

// Since frees wait, the kernels do not change what fits, and a run under a limit leaves them out.
Run o2_frames(const std::string &allocator, size_t limit) {
  const auto work = limit == 0 ? std::make_shared<Work>() : nullptr;
  return [work, memory = o2_allocator(allocator, limit)] {
    Frames frames(*memory, work.get());
    for (int frame = 0; frame < 20; ++frame) frames.run_one();
    if (work) work->kernels.expect_intact();
    return frames.calls();
  };
}

}  // namespace bench
