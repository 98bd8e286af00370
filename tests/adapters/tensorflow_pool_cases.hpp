// What the allocator that replaces BFC must do on any backend. The including file names the base class `tsl_allocator`.
#pragma once

#include <gpuarena/tensorflow_pool.hpp>

#include "harness/pool.hpp"

/// Starts the GPU, or skips the case.
void start_tensorflow();

using pool_allocator = gpuarena::tensorflow_pool_allocator<tsl_allocator>;

inline std::unique_ptr<tsl_allocator> small_pool_allocator() {
  start_tensorflow();
  auto made = pool_allocator::Create("GPU_0", harness::options_with("limit=32MiB"));
  CHECK(made);
  return made;
}

CASE(tensorflow_statistics_follow_the_blocks_and_can_be_cleared) {
  using harness::MiB;
  const auto allocator = small_pool_allocator();
  CHECK(allocator->Name() == "GPU_0" && allocator->GetMemoryType() == decltype(allocator->GetMemoryType())::kDevice);
  allocator->DeallocateRaw(allocator->AllocateRaw(64, 8 * MiB));
  void* kept = allocator->AllocateRaw(65536, 1000);
  CHECK_EQ(reinterpret_cast<std::uintptr_t>(kept) % 65536, 0u);
  CHECK(allocator->TracksAllocationSizes() && allocator->RequestedSize(kept) == 1000);
  auto stats = allocator->GetStats().value();
  CHECK(stats.num_allocs == 2 && stats.bytes_in_use == 1000 && stats.peak_bytes_in_use == 8 * MiB);
  CHECK(stats.largest_alloc_size == 8 * MiB && stats.bytes_limit == 32 * MiB);
  CHECK(stats.pool_bytes >= 1000 && stats.peak_pool_bytes >= 8 * MiB);
  CHECK(allocator->ClearStats());
  stats = allocator->GetStats().value();
  CHECK(stats.num_allocs == 0 && stats.bytes_in_use == 1000 && stats.peak_bytes_in_use == 1000 && stats.largest_alloc_size == 0);
}

CASE(tensorflow_exhaustion_is_null_and_scattered_holes_serve_the_next_request) {
  using harness::MiB;
  const auto allocator = small_pool_allocator();
  CHECK(!allocator->AllocateRaw(64, 0));
  void* blocks[8];
  for (void*& block : blocks) CHECK((block = allocator->AllocateRaw(64, 4 * MiB)));
  CHECK(!allocator->AllocateRaw(64, 16 * MiB) && std::string(gpuarena_last_error()).find("limit") != std::string::npos);
  CHECK(allocator->GetStats()->largest_alloc_size == 4 * MiB);
  for (int i = 0; i < 8; i += 2) allocator->DeallocateRaw(blocks[i]);
  CHECK(allocator->AllocateRaw(64, 16 * MiB));
  CHECK(!pool_allocator::Create("GPU_0", "limt=1"));
}
