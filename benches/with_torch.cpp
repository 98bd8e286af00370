// PyTorch's caching allocator, or the one that the Python package puts in its place. This is a plug-in because it must
// be compiled against the torch that is installed.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "cuda_check.hpp"
#include "workloads.hpp"

// PyTorch's streams need this hook, which the rest of PyTorch would set. No header declares it.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

namespace bench {
namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

// There is one allocator in a process, so a fresh one is that one, emptied.
class Torch : public ContenderDefaults {
 public:
  Torch(const Session &, size_t limit) {
    size_t free = 0, total = 0;
    check(cudaMemGetInfo(&free, &total));
    caching::setMemoryFraction(limit == 0 ? 1.0 : static_cast<double>(limit) / static_cast<double>(total), 0);
    caching::resetPeakStats(0);
  }
  Torch(const Torch &) = delete;
  ~Torch() { caching::emptyCache(); }

  void *allocate(size_t size, void *stream) {
    return allocator_->raw_alloc_with_stream(size, static_cast<cudaStream_t>(stream));
  }
  void deallocate(void *pointer, size_t, void *) { allocator_->raw_delete(pointer); }
  std::optional<size_t> peak_held() { return caching::getDeviceStats(0).reserved_bytes[0].peak; }

 private:
  caching::CUDAAllocator *allocator_ = caching::get();
};

// It allocates as a tensor does: through c10's interface, on the current stream.
class AsTensors : public Torch {
 public:
  AsTensors(const Session &session, size_t limit) : Torch(session, limit) { switch_to(nullptr); }

  void *allocate(size_t size, void *stream) {
    if (stream != stream_) switch_to(stream);
    return interface_->allocate(size).release_context();
  }
  void deallocate(void *pointer, size_t, void *) { deleter_(pointer); }

 private:
  // A program's side streams come from PyTorch's pool, so one of those stands for any created stream.
  void switch_to(void *stream) {
    c10::cuda::setCurrentCUDAStream(stream ? c10::cuda::getStreamFromPool() : c10::cuda::getDefaultCUDAStream());
    stream_ = stream;
  }

  c10::Allocator *interface_ = c10::GetAllocator(c10::kCUDA);
  c10::DeleterFnPtr deleter_ = interface_->raw_deleter();
  void *stream_ = nullptr;
};

}  // namespace
}  // namespace bench

extern "C" void gpuarena_bench_torch(const bench::Session &session) {
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex device) { return device == 0; });
  c10::cuda::CUDACachingAllocator::init(c10::cuda::device_count());
  // Elsewhere gpuarena is measured through its own interface.
  if (c10::cuda::CUDACachingAllocator::name() == "native") bench::run_workloads<bench::Torch>(session);
  bench::replay_through<bench::AsTensors>(session, "torch-replay");
}
