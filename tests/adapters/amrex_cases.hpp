// What the AMReX arena must do on any backend, over AMReX's own base class or the stand-in.
#pragma once

#include <gpuarena/amrex.hpp>

#include "adapters/throws.hpp"
#include "harness/pool.hpp"

/// Starts AMReX or the GPU, or skips the case.
void start_amrex();

inline gpuarena::pool small_amrex_pool() {
  start_amrex();
  return gpuarena::pool(harness::options_with("limit=32MiB"));
}

CASE(amrex_a_free_calls_nothing_until_the_next_request) {
  gpuarena::amrex_arena adapter(small_amrex_pool());
  amrex::Arena& arena = adapter;
  void* empty = arena.alloc(0);
  CHECK(empty && !arena.arenaInfo().device_use_managed_memory && !arena.arenaInfo().device_use_hostalloc);
  arena.free(empty);
  arena.free(nullptr);
  CHECK_EQ(adapter.get_pool().stats().deallocations, 0u);
  CHECK(arena.alloc(1));
  CHECK_EQ(adapter.get_pool().stats().live_blocks, 1u);
}

CASE(amrex_exhaustion_aborts_with_our_message_and_the_next_request_works) {
  gpuarena::amrex_arena arena(small_amrex_pool());
  void* most = arena.alloc(24 * harness::MiB);
  CHECK(arena.hasFreeDeviceMemory(8 * harness::MiB) && !arena.hasFreeDeviceMemory(9 * harness::MiB));
  CHECK_THROWS(std::runtime_error, "limit", arena.alloc(16 * harness::MiB));
  arena.free(most);
  CHECK(arena.hasFreeDeviceMemory(32 * harness::MiB));
  arena.free(arena.alloc(32 * harness::MiB));
  CHECK_EQ(arena.freeUnused(), 32 * harness::MiB);
}

CASE(amrex_a_pinned_arena_says_so_and_its_destructor_passes_the_last_frees_on) {
  const gpuarena::pool pool = small_amrex_pool();
  {
    gpuarena::amrex_arena arena(pool, GPUARENA_HOST);
    arena.free(arena.alloc(100));
    CHECK(arena.arenaInfo().device_use_hostalloc && pool.stats(GPUARENA_HOST).live_bytes == 100);
  }
  CHECK_EQ(pool.stats(GPUARENA_HOST).live_bytes, 0u);
}

CASE(amrex_threads_that_fill_the_limit_together_never_run_out) {
  gpuarena::amrex_arena arena(small_amrex_pool());
  harness::on_threads(4, [&](std::size_t) {
    for (int pass = 0; pass < 200; ++pass) arena.free(arena.alloc(8 * harness::MiB));
  });
  CHECK_EQ(arena.get_pool().stats().failures, 0u);
}
