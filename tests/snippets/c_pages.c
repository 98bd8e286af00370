/* The C snippets of the docs, on the stand-in for the CUDA driver. */
#undef NDEBUG
#include <assert.h>
#include <gpuarena/gpuarena.h>
#include <stdio.h>
#include <stdlib.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
#include "docs/inspecting/holders_and_snapshots.h"

static void *const stream = NULL;

static gpuarena_stats stats_of(gpuarena_pool *pool) {
  gpuarena_stats stats = {.struct_size = sizeof stats};
  assert(gpuarena_get_stats(pool, 0, &stats) == GPUARENA_OK);
  return stats;
}

static int whole_life(void) {
#include "docs/c-api/top.inc"
  return 0;
}

static void one_pool(void) {
  const size_t bytes = 1000;
  const uint64_t frame = 1;
  gpuarena_pool *pool = NULL;
  void *scratch = NULL;
#include "docs/options/top.inc"
  assert(stats_of(pool).limit_bytes == 8ull << 30);
#include "docs/c-api/tags.inc"
  assert(scratch && stats_of(pool).live_blocks == 0);
  assert(gpuarena_allocate(pool, bytes, stream, &scratch) == GPUARENA_OK);
#include "docs/inspecting/holders_and_snapshots.inc"
}

static void peers(void) {
  gpuarena_pool *pool = NULL;
#include "docs/backends/several_devices.inc"
  assert(pool);
}

int main(void) {
  assert(whole_life() == 0);
  one_pool();
  peers();
  /* Most snippets do not look at a status, but every failure leaves a message. */
  fputs(gpuarena_last_error(), stderr);
  return *gpuarena_last_error() != 0;
}
