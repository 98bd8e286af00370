// RMM's pool and arena, and gpuarena as a resource of RMM. The first two take their memory up front, so that neither
// ever grows in a timed loop.
#include <gpuarena/rmm.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "cuda_check.hpp"
#include "workloads.hpp"

namespace bench {
namespace {

constexpr size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT;

size_t capacity(size_t limit) {
  size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total));
  return (limit != 0 ? limit : std::min(24 * GiB, free / 10 * 9)) / alignment * alignment;
}

template <class Resource>
Resource make_resource(const Session &session, size_t limit) {
  if constexpr (std::is_same_v<Resource, gpuarena::rmm_resource>) {
    return Resource(gpuarena::options(session.pool_options));
  } else if constexpr (std::is_same_v<Resource, rmm::mr::pool_memory_resource>) {
    const size_t size = capacity(limit);
    return Resource(rmm::mr::cuda_memory_resource{}, size, size);
  } else {
    return Resource(rmm::mr::cuda_memory_resource{}, capacity(limit));
  }
}

// It calls the resource as an `Interface`: directly, or through the reference that RMM's containers take.
template <class Resource, class Interface = Resource &>
class Rmm : public ContenderDefaults {
 public:
  static constexpr bool is_gpuarena = std::is_same_v<Resource, gpuarena::rmm_resource>, preallocates = !is_gpuarena;

  Rmm(const Session &session, size_t limit) : resource_(make_resource<Resource>(session, limit)) {}
  Rmm(const Rmm &) = delete;

  void *allocate(size_t size, void *stream) {
    return interface_.allocate(cuda::stream_ref(static_cast<cudaStream_t>(stream)), size, alignment);
  }
  void deallocate(void *pointer, size_t size, void *stream) {
    interface_.deallocate(cuda::stream_ref(static_cast<cudaStream_t>(stream)), pointer, size, alignment);
  }
  void register_stream(void *stream) {
    if constexpr (is_gpuarena) gpuarena::check(gpuarena_register_stream(resource_.get_pool().get(), stream));
  }

 private:
  Resource resource_;
  Interface interface_{resource_};
};

template <class Resource>
void replay_through_reference(const Session &session) {
  replay_through<Rmm<Resource, rmm::device_async_resource_ref>>(session, "rmm-replay");
}

template <class Resource>
void run_peer(const Session &session) {
  run_workloads<Rmm<Resource>>(session);
  replay_through_reference<Resource>(session);
}

}  // namespace

void run_rmm_pool(const Session &session) { run_peer<rmm::mr::pool_memory_resource>(session); }
void run_rmm_arena(const Session &session) { run_peer<rmm::mr::arena_memory_resource>(session); }
void run_gpuarena_in_rmm(const Session &session) { replay_through_reference<gpuarena::rmm_resource>(session); }

}  // namespace bench
