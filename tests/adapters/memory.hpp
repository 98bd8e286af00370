// For cases that run on the host backend, on the stand-in for the CUDA driver, and on a GPU.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "gpu/kernels.hpp"
#include "harness/pool.hpp"

namespace harness {

inline bool is_standin() { return std::getenv("STANDIN_DEVICES"); }
inline bool is_gpu() { return pool_options() == "backend=cuda" && !is_standin(); }

inline void require_backend() {
  if (is_gpu()) gpu::require_gpu();
}
inline void only_on_a_gpu() {
  if (!is_gpu()) skip("it runs kernels");
}

inline void copy_anywhere(void* to, const void* from, std::size_t size) {
  if (is_gpu()) return CUDA(cudaMemcpy(to, from, size, cudaMemcpyDefault));
  std::memcpy(to, from, size);
}

inline bool is_full_of(const void* block, std::size_t size, unsigned char byte) {
  const std::vector<unsigned char> wanted(size, byte);
  std::vector<unsigned char> found(size);
  copy_anywhere(found.data(), block, size);
  return found == wanted;
}

}  // namespace harness
