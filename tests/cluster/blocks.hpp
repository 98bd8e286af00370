// Device blocks from a linked pool or from plain cudaMalloc, so that one program serves both the library and the preload.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <gpuarena/gpuarena.hpp>
#include <optional>
#include <string>
#include <vector>

// Every library that these programs call returns zero for success.
#define MUST(call) cluster::require_zero(static_cast<int>(call), #call, __LINE__)

namespace cluster {

constexpr size_t MiB = size_t{1} << 20;
constexpr int skipped = 77;

inline void require_zero(int code, const char *call, int line) {
  if (code == 0) return;
  std::printf("FAILED at line %d: %s gave %d\n", line, call, code);
  std::fflush(stdout);
  std::_Exit(1);
}

inline bool has_gpu() { return cudaFree(nullptr) == cudaSuccess; }

class Blocks {
 public:
  // `source` is "plain", "default" for the default pool, or the options of a pool.
  explicit Blocks(const std::string &source) : is_on_host_(source.find("backend=host") != std::string::npos) {
    if (source == "default") pool_ = gpuarena::pool::default_pool();
    else if (source != "plain") pool_.emplace(source.c_str());
  }

  bool is_pooled() const { return pool_.has_value(); }
  bool is_in_pages() const { return pool_ && pool_->info().capabilities & GPUARENA_HAS_VIRTUAL_MEMORY; }

  int *allocate(size_t count, cudaStream_t stream = nullptr) const {
    void *block = nullptr;
    if (pool_) block = pool_->allocate(count * sizeof(int), stream);
    else MUST(cudaMalloc(&block, count * sizeof(int)));
    return static_cast<int *>(block);
  }

  void free(int *block, cudaStream_t stream = nullptr) const { pool_ ? pool_->deallocate(block, stream) : MUST(cudaFree(block)); }

  // Afterwards an old address may have new pages.
  void trim() const {
    if (pool_) pool_->trim();
  }

  size_t views() const { return pool_ ? pool_->stats().views : 0; }

  void write(int *block, size_t count, unsigned seed) const { copy(block, pattern(count, seed).data(), count); }

  size_t wrong_words(const int *block, size_t count, unsigned seed) const {
    const std::vector<int> expected = pattern(count, seed);
    std::vector<int> found(count);
    copy(found.data(), block, count);
    size_t wrong = 0;
    for (size_t i = 0; i < count; ++i) wrong += found[i] != expected[i];
    return wrong;
  }

 private:
  static std::vector<int> pattern(size_t count, unsigned seed) {
    std::vector<int> words(count);
    unsigned word = (seed + 1) * 0x85ebca6bu;
    for (int &each : words) each = static_cast<int>(word += 0x9e3779b9u);
    return words;
  }

  void copy(int *to, const int *from, size_t count) const {
    if (is_on_host_) return void(std::copy_n(from, count, to));
    MUST(cudaMemcpy(to, from, count * sizeof(int), cudaMemcpyDefault));
    MUST(cudaStreamSynchronize(nullptr));
  }

  bool is_on_host_;
  std::optional<gpuarena::pool> pool_;
};

}  // namespace cluster
