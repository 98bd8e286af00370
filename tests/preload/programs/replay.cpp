// preload_replay TRACE default|created: replays a trace with cudaMallocAsync, on the default stream or a created one.
#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

#include "benches/scripts.hpp"
#include "report.hpp"

int main(int argc, char **argv) {
  MUST(argc != 3);
  const bench::Script script = bench::read_traces(argv[1]).at(0);
  cudaStream_t stream = nullptr;
  if (std::string(argv[2]) == "created") MUST(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  // This is the driver's fastest setting: it never gives memory back.
  cudaMemPool_t pool = nullptr;
  uint64_t threshold = UINT64_MAX, reserved = 0;
  MUST(cudaDeviceGetDefaultMemPool(&pool, 0));
  MUST(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));

  std::vector<void *> blocks(script.slots);
  std::vector<double> times;
  for (int pass = 0; pass < 12; ++pass) {
    const auto start = std::chrono::steady_clock::now();
    for (const auto &call : script.calls) {
      void *&block = blocks[call.slot];
      MUST(call.frees ? cudaFreeAsync(block, stream) : cudaMallocAsync(&block, call.size, stream));
    }
    const std::chrono::duration<double, std::nano> took = std::chrono::steady_clock::now() - start;
    MUST(cudaStreamSynchronize(stream));
    if (pass >= 3) times.push_back(took.count() / static_cast<double>(script.calls.size()));
  }
  std::sort(times.begin(), times.end());
  MUST(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrReservedMemHigh, &reserved));
  report("time", "call", std::to_string(times[times.size() / 2]));
  report("bytes", "live", std::to_string(script.peak_live));
  report("bytes", "reserved", std::to_string(reserved));
}
