// Appends 64 MiB at a time, from device memory, until a vector has 16 GiB. RMM's device_uvector does the same.
#include <chrono>
#include <cstdio>
#include <gpuarena/vector.hpp>
#include <rmm/cuda_stream.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>
#include <vector>

#include "../cuda_check.hpp"

namespace {

using bench::check;
using gpuarena::GiB, gpuarena::MiB;

constexpr size_t step = 64 * MiB, total = 16 * GiB, runs = 5;

// `append_all` returns the most bytes that it needed.
template <class Append>
void report(const char *name, cudaStream_t stream, Append append_all) {
  std::vector<double> times;
  size_t peak = 0;
  for (size_t run = 0; run < runs; ++run) {
    auto start = std::chrono::steady_clock::now();
    peak = append_all([&] { start = std::chrono::steady_clock::now(); }, [&] {
      check(cudaStreamSynchronize(stream));
      times.push_back(std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count());
    });
  }
  std::sort(times.begin(), times.end());
  std::printf("%-58s %8.1f ms, %.3f times the final size\n", name, times[runs / 2], static_cast<double>(peak) / total);
}

void ours(const char *name, const char *chunk, cudaStream_t stream, bool is_cold, bool has_neighbour) {
  gpuarena::pool pool;
  report(name, stream, [&](auto start, auto stop) {
    if (is_cold) pool = gpuarena::pool();
    start();
    gpuarena::vector<char> bytes(pool, stream);
    bytes.append(chunk, step);
    // A live block right behind the vector makes it grow in views.
    const gpuarena::buffer neighbour(pool, has_neighbour ? MiB : 0, stream);
    while (bytes.size() < total) bytes.append(chunk, step);
    stop();
    return pool.stats().peak_held_bytes;
  });
}

// A full vector reserves one `share`th more. Its peak counts only the two buffers, and nothing that a pool wastes.
void theirs(const char *name, const char *chunk, cudaStream_t stream, rmm::device_async_resource_ref from, size_t share) {
  report(name, stream, [&](auto, auto stop) {
    rmm::device_uvector<char> bytes(0, stream, from);
    size_t peak = 0;
    while (bytes.size() < total) {
      const size_t size = bytes.size(), before = bytes.capacity();
      if (size + step > before) {
        bytes.reserve(std::max(size + step, before + before / share), stream);
        peak = before + bytes.capacity();
      }
      bytes.resize(size + step, stream);
      check(cudaMemcpyAsync(bytes.data() + size, chunk, step, cudaMemcpyDeviceToDevice, stream));
    }
    stop();
    return peak;
  });
}

}  // namespace

int main() {
  size_t free = 0, all = 0;
  if (cudaMemGetInfo(&free, &all) != cudaSuccess || free < 4 * total + GiB) {
    std::puts("skipped: it needs a GPU with 65 GiB free");
    return 77;
  }
  const rmm::cuda_stream owner;
  const cudaStream_t stream = owner.value();
  const rmm::device_uvector<char> chunk(step, stream);
  ours("gpuarena::vector, new pool", chunk.data(), stream, true, false);
  ours("gpuarena::vector, new pool, a block behind it", chunk.data(), stream, true, true);
  ours("gpuarena::vector, used pool", chunk.data(), stream, false, false);
  ours("gpuarena::vector, used pool, a block behind it", chunk.data(), stream, false, true);

  rmm::mr::cuda_memory_resource plain;
  theirs("device_uvector on cudaMalloc, adding a 32nd", chunk.data(), stream, plain, 32);
  theirs("device_uvector on cudaMalloc, doubling", chunk.data(), stream, plain, 1);
  rmm::mr::pool_memory_resource filled(plain, 4 * total, 4 * total);
  theirs("device_uvector on a pool filled beforehand, adding a 32nd", chunk.data(), stream, filled, 32);
  theirs("device_uvector on a pool filled beforehand, doubling", chunk.data(), stream, filled, 1);
}
