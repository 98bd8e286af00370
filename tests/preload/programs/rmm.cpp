// Buffers of changing sizes from RMM's async resource, which creates a memory pool of its own.
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/mr/cuda_async_memory_resource.hpp>

#include <deque>

#include "report.hpp"

int main() {
  rmm::mr::cuda_async_memory_resource resource;
  const rmm::cuda_stream stream;
  const auto tell = [&](const char *name, cudaMemPoolAttr attribute) {
    uint64_t bytes = 0;
    MUST(cudaMemPoolGetAttribute(resource.pool_handle(), attribute, &bytes));
    report("bytes", name, std::to_string(bytes));
  };
  std::deque<rmm::device_buffer> buffers;
  const auto step = [&](int round) {
    const size_t size = 256 * (1 + static_cast<size_t>(round) * 7919 % 100'000);
    buffers.emplace_back(size, stream, resource);
    MUST(cudaMemsetAsync(buffers.back().data(), round, size, stream.value()));
    // The oldest buffer has lived beside all the others.
    const rmm::device_buffer copy(buffers.front(), stream, resource);
    unsigned char ends[2] = {};
    const auto *bytes = static_cast<const char *>(copy.data());
    MUST(cudaMemcpyAsync(ends, bytes, 1, cudaMemcpyDeviceToHost, stream.value()));
    MUST(cudaMemcpyAsync(ends + 1, bytes + copy.size() - 1, 1, cudaMemcpyDeviceToHost, stream.value()));
    stream.synchronize();
    if (buffers.size() > 20) buffers.pop_front();
    return mix(mix(0, ends[0]), ends[1]);
  };
  // No size comes twice. The first rounds pay for the pool's growth.
  measure("round", 500, step);
  for (int round = 501; round < 10'000; ++round) step(round);
  measure("later round", 500, [&](int round) { return step(10'000 + round); });
  stream.synchronize();
  tell("used", cudaMemPoolAttrUsedMemCurrent);
  tell("peak used", cudaMemPoolAttrUsedMemHigh);
  tell("reserved", cudaMemPoolAttrReservedMemCurrent);
  tell("peak reserved", cudaMemPoolAttrReservedMemHigh);
  buffers.clear();
  stream.synchronize();
  MUST(cudaMemPoolTrimTo(resource.pool_handle(), 0));
  tell("used after a trim", cudaMemPoolAttrUsedMemCurrent);
  tell("reserved after a trim", cudaMemPoolAttrReservedMemCurrent);
}
