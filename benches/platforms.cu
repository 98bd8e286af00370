#include "platforms.hpp"

#include "cuda_check.hpp"

namespace bench {
namespace {

__global__ void write_block(uint4 *block, size_t count) {
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += size_t{gridDim.x} * blockDim.x) {
    block[i] = make_uint4(1, 2, 3, 4);
  }
}

class Cuda final : public Platform {
 public:
  Cuda() {
    attach_thread();
    // The first launch loads the module.
    launch_writer(nullptr, 0, nullptr);
    synchronize();
  }

  bool has_gpu() const override { return true; }
  void *stream(size_t index) const override {
    if (!streams_[index]) check(cudaStreamCreateWithFlags(&streams_[index], cudaStreamNonBlocking));
    return streams_[index];
  }
  void attach_thread() const override { check(cudaSetDevice(0)); }
  void launch_writer(void *block, size_t size, void *stream) const override {
    write_block<<<4, 512, 0, static_cast<cudaStream_t>(stream)>>>(static_cast<uint4 *>(block), size / sizeof(uint4));
  }
  void fill(void *block, size_t size, void *stream) const override {
    check(cudaMemsetAsync(block, 1, size, static_cast<cudaStream_t>(stream)));
  }
  void synchronize() const override {
    check(cudaGetLastError());
    check(cudaDeviceSynchronize());
  }

 private:
  mutable cudaStream_t streams_[most_streams] = {};
};

class Host final : public Platform {
 public:
  bool has_gpu() const override { return false; }
  void *stream(size_t index) const override { return handles_[index]; }
  void attach_thread() const override {}
  void launch_writer(void *, size_t, void *) const override {}
  void fill(void *, size_t, void *) const override {}
  void synchronize() const override {}

 private:
  mutable char handles_[most_streams][256] = {};
};

}  // namespace

std::unique_ptr<Platform> cuda_platform() { return std::make_unique<Cuda>(); }
std::unique_ptr<Platform> host_platform() { return std::make_unique<Host>(); }

std::optional<std::string> gpu_name() {
  cudaDeviceProp properties;
  if (cudaGetDeviceProperties(&properties, 0) != cudaSuccess) return std::nullopt;
  return properties.name;
}

}  // namespace bench
