// A scene of 512 MiB of textures, and its renderer.
#pragma once

#include <cuda_runtime.h>

#include <gpuarena/cycles.hpp>
#include <list>
#include <vector>

#include "device_memory.hpp"

namespace renderer {

constexpr int side = 1024, samples = 8, texture_count = 32;
constexpr std::size_t pitch = 8192;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

// Lays every texture over the picture, each at its own angle.
static __global__ void shade(const cudaTextureObject_t* textures, int count, float4* picture) {
  const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
  float4 sum{};
  for (int layer = 0; layer < count; ++layer) {
    for (int sample = 0; sample < samples; ++sample) {
      const float u = (x + sample / float(samples)) / side, v = (y + sample * 3 % samples / float(samples)) / side;
      const float4 texel = tex2D<float4>(textures[layer], u + 0.01f * layer * v, v - 0.01f * layer * u);
      sum = {sum.x + texel.x, sum.y + texel.y, sum.z + texel.z, sum.w + texel.w};
    }
  }
  picture[y * side + x] = sum;
}

// `Device` has the memory calls of `gpuarena::cycles_device`.
template <class Device>
class Scene {
 public:
  explicit Scene(Device& device) : device_(device) {
    // Wide and tall ones of 18 MiB take turns with ones of 14 MiB, whose rows need padding.
    for (int i = 0; i < texture_count; ++i) add_texture(i, i % 2 ? 2040 : 2048, i % 2 ? 1792 : 2304);
    // If the textures have filled the device, these two evict some of them.
    allocate(picture_);
    allocate(table_);
    upload_table();
  }

  ~Scene() {
    for (Texture& texture : textures_) release(texture);
    device_.generic_free(picture_);
    device_.generic_free(table_);
  }

  void remove_every_second_texture() {
    for (auto texture = textures_.begin(); texture != textures_.end(); ++texture) {
      release(*texture);
      texture = textures_.erase(texture);
    }
    upload_table();
  }

  std::size_t promote() { return device_.promote(); }
  gpuarena_fallback_stats stats() const { return gpuarena::fallback_stats(device_.get_pool()); }

  // Returns the milliseconds that it took.
  float render() {
    cudaEvent_t begun, ended;
    check(cudaEventCreate(&begun));
    check(cudaEventCreate(&ended));
    {
      const auto still = device_.hold_moves();
      check(cudaEventRecord(begun));
      shade<<<dim3(side / 16, side / 16), dim3(16, 16)>>>(reinterpret_cast<cudaTextureObject_t*>(table_.device_pointer),
                                                          int(textures_.size()), pixels());
      check(cudaGetLastError());
      check(cudaEventRecord(ended));
    }
    float milliseconds = 0;
    check(cudaEventSynchronize(ended));
    check(cudaEventElapsedTime(&milliseconds, begun, ended));
    check(cudaEventDestroy(begun));
    check(cudaEventDestroy(ended));
    return milliseconds;
  }

  std::vector<std::uint32_t> picture() {
    render();
    std::vector<std::uint32_t> bits(picture_.memory_size() / sizeof(std::uint32_t));
    gpuarena::cuda_copy(bits.data(), pixels(), picture_.memory_size());
    return bits;
  }

 private:
  struct Texture {
    Texture(std::size_t width, std::size_t height) : memory("image", MEM_TEXTURE, width * sizeof(uchar4), height) {}
    device_memory memory;
    cudaTextureObject_t object = 0;
  };

  float4* pixels() const { return reinterpret_cast<float4*>(picture_.device_pointer); }

  void* allocate(device_memory& memory, std::size_t padding = 0) {
    void* pointer = device_.generic_alloc(memory, padding);
    require(pointer, gpuarena_last_error());
    return pointer;
  }

  void add_texture(std::uint32_t seed, std::size_t width, std::size_t height) {
    Texture& texture = textures_.emplace_back(width, height);
    device_memory& memory = texture.memory;
    auto* texels = static_cast<std::uint32_t*>(memory.host_pointer);
    for (std::uint32_t i = 0; i < width * height; ++i) texels[i] = (i + (seed << 24)) * 2654435761u;

    void* pointer = allocate(memory, (pitch - memory.row_bytes) * height);
    if (pitch == memory.row_bytes) {
      device_.generic_copy_to(memory);
    } else {
      const auto still = device_.hold_moves();
      check(cudaMemcpy2D(pointer, pitch, texels, memory.row_bytes, memory.row_bytes, height, cudaMemcpyDefault));
    }

    cudaResourceDesc resource{};
    resource.resType = cudaResourceTypePitch2D;
    resource.res.pitch2D = {pointer, cudaCreateChannelDesc<uchar4>(), width, height, pitch};
    cudaTextureDesc sampling{};
    sampling.addressMode[0] = sampling.addressMode[1] = cudaAddressModeWrap;
    sampling.filterMode = cudaFilterModeLinear;
    sampling.readMode = cudaReadModeNormalizedFloat;
    sampling.normalizedCoords = 1;
    check(cudaCreateTextureObject(&texture.object, &resource, &sampling, nullptr));
  }

  void release(Texture& texture) {
    cudaDestroyTextureObject(texture.object);
    device_.generic_free(texture.memory);
  }

  void upload_table() {
    auto* entry = static_cast<cudaTextureObject_t*>(table_.host_pointer);
    for (const Texture& texture : textures_) *entry++ = texture.object;
    device_.generic_copy_to(table_);
  }

  Device& device_;
  std::list<Texture> textures_;
  device_memory picture_{"picture", MEM_DEVICE_ONLY, sizeof(float4) * side, side};
  device_memory table_{"texture_info", MEM_GLOBAL, sizeof(cudaTextureObject_t) * texture_count};
};

}  // namespace renderer
