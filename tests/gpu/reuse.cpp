// No block is reused, moved or unmapped while work queued before its free can still touch it.
#include <cstring>
#include <optional>
#include <random>
#include <vector>

#include "fixture.hpp"

using namespace gpu;

namespace {

constexpr size_t sizes[] = {4 * KiB, most};

enum class Kind { Legacy, Raw, Registered, PerThread, None };

// What the pool is told, and where the work really runs.
struct Place {
  Place(const Pool &pool, Kind kind) {
    runs = kind == Kind::Legacy ? nullptr : kind == Kind::PerThread ? cudaStreamPerThread : own;
    told = kind == Kind::None ? no_stream : runs;
    if (kind == Kind::Registered) OK(gpuarena_register_stream(pool, runs));
    registered_with = kind == Kind::Registered ? static_cast<gpuarena_pool *>(pool) : nullptr;
  }
  ~Place() {
    if (registered_with) OK(gpuarena_unregister_stream(registered_with, runs));
  }

  Stream own;
  cudaStream_t runs;
  void *told;
  gpuarena_pool *registered_with;
};

void free_under_a_slow_kernel(Kind freed_on) {
  const Kernels kernels;
  for (const Kind taken_on : {Kind::Legacy, Kind::Raw, Kind::Registered, Kind::None}) {
    for (const size_t size : sizes) {
      const Pool pool(limit_of(capacity));
      const Place first(pool, freed_on), second(pool, taken_on);
      pool.free(held(kernels, pool, size, first.runs).pointer, first.told);
      expect_no_early_reuse(kernels, pool, size, second.told, second.runs,
                            "when taken on kind " + std::to_string(static_cast<int>(taken_on)));
    }
  }
}

}  // namespace

CASE(the_slow_kernel_notices_an_early_write) {
  const Kernels kernels;
  const Stream a, b;
  const Pool pool(limit_of(capacity));
  const Block block{pool.allocate(4 * KiB, a), 4 * KiB, 1};
  kernels.hold(block, a, 5000);
  kernels.fill({offset(block.pointer, block.size - 8), 1, 2}, b);
  kernels.release_after(b);
  CUDA(cudaDeviceSynchronize());
  CHECK(!kernels.damage().empty());
}

CASE(a_block_freed_on_the_default_stream_is_not_reused_early) { free_under_a_slow_kernel(Kind::Legacy); }
CASE(a_block_freed_on_a_raw_stream_is_not_reused_early) { free_under_a_slow_kernel(Kind::Raw); }
CASE(a_block_freed_on_a_registered_stream_is_not_reused_early) { free_under_a_slow_kernel(Kind::Registered); }
CASE(a_block_freed_on_the_per_thread_stream_is_not_reused_early) { free_under_a_slow_kernel(Kind::PerThread); }
CASE(a_block_freed_with_no_stream_is_not_reused_early) { free_under_a_slow_kernel(Kind::None); }

CASE(a_stream_reuses_its_own_block_without_waiting) {
  const Kernels kernels;
  const Stream stream, idle;
  const Pool pool(limit_of(capacity));
  const Block block{pool.allocate(most, stream), most, 1};
  kernels.hold(block, stream, 5000);
  pool.free(block.pointer, stream);
  kernels.verify(filled(kernels, pool, most, 2, stream), stream);
  CHECK(kernels.is_holding());
  kernels.release_after(idle);
  kernels.expect_intact();
}

CASE(no_wait_fails_rather_than_wait_for_a_kernel) {
  const Kernels kernels;
  const Stream stream, idle;
  const Pool pool(limit_of(capacity));
  const Block block{pool.allocate(most, stream), most, 1};
  kernels.hold(block, stream, 5000);
  pool.free(block.pointer, no_stream);
  void *other = nullptr;
  REFUSED(pool.try_allocate(request_for(most, no_stream, GPUARENA_NO_WAIT), &other), OUT_OF_MEMORY, "");
  CHECK(kernels.is_holding());
  kernels.release_after(idle);
  pool.allocate(most, no_stream);
  kernels.expect_intact();
}

CASE(a_new_stream_with_a_destroyed_ones_handle_inherits_nothing) {
  const Kernels kernels;
  for (const size_t size : sizes) {
    for (const bool registered : {false, true}) {
      const Pool pool(limit_of(capacity));
      std::optional<Stream> stream(std::in_place);
      if (registered) OK(gpuarena_register_stream(pool, *stream));
      pool.free(held(kernels, pool, size, *stream).pointer, *stream);
      if (registered) OK(gpuarena_unregister_stream(pool, *stream));
      stream.emplace();
      expect_no_early_reuse(kernels, pool, size, *stream, *stream);
    }
  }
}

CASE(trim_after_every_launch_causes_no_fault) {
  const Kernels kernels;
  const Stream stream;
  const Pool pool(limit_of(capacity));
  for (uint64_t i = 0; i < 200; ++i) {
    const Block block = filled(kernels, pool, 56 * MiB, i, stream);
    i % 50 == 0 ? kernels.hold(block, stream) : kernels.verify(block, stream);
    pool.free(block.pointer, stream);
    OK(gpuarena_trim(pool, 0));
    CHECK_EQ(pool.stats().held_bytes, 0);
  }
  kernels.expect_intact();
}

CASE(pages_do_not_move_under_their_own_streams_kernel) {
  const Kernels kernels;
  const Stream stream;
  const Pool pool(limit_of(capacity));
  pool.skip_on_slabs();
  const Block first{pool.allocate(most, stream), most, 1};
  const Block keeper = filled(kernels, pool, 2 * MiB, 3, stream);
  kernels.hold(first, stream);
  pool.free(first.pointer, stream);
  expect_no_early_reuse(kernels, pool, capacity / 10 * 9, stream, stream);
  kernels.verify(keeper, stream);
  kernels.expect_intact();
}

CASE(merging_with_another_streams_neighbour_keeps_the_fence) {
  const Kernels kernels;
  const Stream a, b;
  for (const size_t size : {64 * KiB, 48 * MiB}) {
    const Pool pool(limit_of(capacity));
    const Block block{pool.allocate(size, a), size, 1};
    void *neighbour = pool.allocate(size, a);
    kernels.hold(block, a);
    pool.free(block.pointer, a);
    pool.free(neighbour, b);
    expect_no_early_reuse(kernels, pool, 2 * size, b, b);
  }
}

CASE(a_block_in_use_on_a_second_stream_is_withheld_from_its_own) {
  const Kernels kernels;
  const Stream a, b;
  for (const size_t size : sizes) {
    const Pool pool(limit_of(capacity));
    const Block block{pool.allocate(size, a), size, 1};
    OK(gpuarena_record_stream(pool, block.pointer, b));
    kernels.hold(block, b);
    pool.free(block.pointer, a);
    expect_no_early_reuse(kernels, pool, size, a, a);
  }
}

CASE(a_pop_and_release_all_cover_work_on_any_stream) {
  const Kernels kernels;
  const Stream a, b;
  for (const size_t size : sizes) {
    for (const bool pops : {true, false}) {
      const Pool pool(limit_of(capacity));
      OK(gpuarena_push_tag(pool, 1));
      kernels.hold({pool.allocate(size, no_stream, GPUARENA_STACK), size, 1}, a);
      OK(pops ? gpuarena_pop_tag(pool, 1) : gpuarena_release_all(pool));
      OK(gpuarena_push_tag(pool, 1));
      expect_no_early_reuse(kernels, pool, size, no_stream, b, pops ? "after a pop" : "after release_all", GPUARENA_STACK);
    }
  }
}

CASE(free_waits_and_destroy_wait_for_the_gpu) {
  const Kernels kernels;
  const Stream stream;
  {
    const Pool pool(limit_of(capacity) + ",free_waits=true");
    pool.free(held(kernels, pool, MiB, stream).pointer, no_stream);
    CHECK(!kernels.is_holding());
    held(kernels, pool, MiB, stream);
  }
  CHECK(!kernels.is_holding());
  kernels.expect_intact();
}

CASE(a_pinned_block_is_withheld_from_the_cpu_under_a_pending_copy) {
  const Kernels kernels;
  const Stream stream;
  for (const size_t size : {4 * KiB, 10 * MiB}) {
    for (void *told : std::initializer_list<void *>{stream, no_stream}) {
      const Pool pool("host_limit=16MiB");
      const Block source{pool.allocate(size, told, GPUARENA_HOST), size, 5}, copy{pool.allocate(size, stream), size, 5};
      kernels.fill(source, stream);
      held(kernels, pool, KiB, stream);
      CUDA(cudaMemcpyAsync(copy.pointer, source.pointer, size, cudaMemcpyDefault, stream));
      pool.free(source.pointer, told);
      std::memset(pool.allocate(size, told, GPUARENA_HOST), 0, size);
      kernels.verify(copy, stream);
      kernels.expect_intact();
    }
  }
}

// The most that a pool holds during 1,000 frames, each of which also queues `work`.
template <class Work>
static size_t held_far_ahead(const std::string &options, Work work) {
  const Kernels kernels;
  const Stream streams[3];
  const Pool pool(options);
  for (uint64_t frame = 0; frame < 1000; ++frame) {
    OK(gpuarena_push_tag(pool, 1));
    for (const Stream &stream : streams) {
      const Block block{pool.allocate(8 * MiB, no_stream, GPUARENA_STACK), 8 * MiB, frame};
      if (&stream == streams) work(kernels, block, stream);
      kernels.fill(block, stream);
      kernels.verify(block, stream);
    }
    OK(gpuarena_pop_tag(pool, 1));
  }
  kernels.expect_intact();
  return pool.stats().peak_held_bytes;
}

CASE_WITH(Alone, a_host_far_ahead_of_the_gpu_stays_bounded_while_kernels_keep_ending) {
  require_gpu();
  const Pool other;
  const Block large{other.allocate(GiB, no_stream), GiB, 1};
  const auto fill_large = [&](const Kernels &kernels, const Block &, cudaStream_t on) { kernels.fill(large, on); };
  CHECK_LE(held_far_ahead("limit=8GiB", fill_large), 512 * MiB);
}

CASE(max_unclean_bounds_a_host_that_is_far_ahead_of_a_long_kernel) {
  int frame = 0;
  const auto hold_once = [&](const Kernels &kernels, const Block &block, cudaStream_t on) {
    if (++frame == 10) kernels.hold(block, on, 300);
  };
  CHECK_LE(held_far_ahead("limit=8GiB,max_unclean=256MiB", hold_once), 512 * MiB);
}

CASE(large_pages_under_a_view_are_split_only_after_the_work_on_them) {
  const Kernels kernels;
  const Stream stream;
  const Pool pool("limit=2GiB,max_page=16MiB,pages=virtual");
  const auto verify_and_free = [&](const Block &block) {
    kernels.verify(block, stream);
    pool.free(block.pointer, stream);
  };
  pool.free(pool.allocate(2048 * MiB, stream), stream);
  std::vector<Block> large, small;
  for (uint64_t seed = 10; seed < 26; ++seed) large.push_back(filled(kernels, pool, 128 * MiB, seed, stream));
  for (size_t i = 0; i < large.size(); i += 2) verify_and_free(large[i]);
  const Block view = held(kernels, pool, 600 * MiB, stream);
  pool.free(view.pointer, stream);

  const uint64_t before = pool.stats().mapping_calls;
  for (uint64_t seed = 100; seed < 200; ++seed) small.push_back(filled(kernels, pool, 9 * MiB, seed, stream));
  CHECK_GE(pool.stats().mapping_calls, before + 16);
  for (const Block &block : small) verify_and_free(block);

  const Block again = filled(kernels, pool, view.size, 2, stream);
  CHECK(again.pointer == view.pointer);
  verify_and_free(again);
  for (size_t i = 1; i < large.size(); i += 2) verify_and_free(large[i]);
  kernels.expect_intact();
}

// Enough sizes come for the views to overflow their bounds, after which kept ones are cut and extended.
static void verify_changing_sizes(size_t limit) {
  const Kernels kernels;
  const Stream stream;
  const Pool pool(limit_of(limit) + ",pages=virtual");
  std::mt19937_64 random(1);
  std::vector<Block> live;
  size_t live_bytes = 0;
  for (uint64_t seed = 10; seed < 1800; ++seed) {
    const size_t size = MiB + random() % (limit / 8) / 512 * 512;
    for (; live_bytes + size > limit / 100 * 92; live.pop_back()) {
      std::swap(live[random() % live.size()], live.back());
      kernels.verify(live.back(), stream);
      pool.free(live.back().pointer, stream);
      live_bytes -= live.back().size;
    }
    live_bytes += size;
    // After a slow kernel the stream runs behind, so the next views are freed with their work still queued.
    live.push_back(seed % 200 == 0 ? held(kernels, pool, size, stream) : filled(kernels, pool, size, seed, stream));
  }
  CHECK_GE(pool.stats().view_address_bytes, 40 * limit);
  kernels.expect_intact();
}

CASE(views_are_cut_only_after_the_work_in_them) { verify_changing_sizes(GiB); }

CASE_WITH(Alone, views_over_large_pages_are_cut_only_after_the_work_in_them) { verify_changing_sizes(16 * GiB); }
