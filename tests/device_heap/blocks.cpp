// Blocks from a device heap: where they lie, and that freed memory comes back.
#include <algorithm>

#include "workloads.hpp"

using namespace heap_test;

struct Placed {
  u64 address, size, alignment;
};

CASE(blocks_of_every_size_and_alignment_lie_apart) {
  const gpuarena::heap owner(new_pool());
  const device_heap heap = owner.handle();
  constexpr u32 threads = on_gpu ? 40'000 : 4000;
  const Array<Placed> array(threads);
  Placed *placed = array.data();
  run(threads, [=] GPUARENA_ANYWHERE(u32 thread) {
    const u64 random = mix(thread + 1), size = 1 + (random >> 16) % (u64{2} << random % 17), alignment = u64{1} << (random >> 8) % 17;
    // Lanes arrive at different calls, and some of them at none.
    if (thread % 3 == 0) heap.deallocate(heap.allocate(size + 100));
    placed[thread] = {reinterpret_cast<u64>(heap.allocate(size, alignment)), size, alignment};
  });
  OK(gpuarena_heap_check(owner.get()));
  std::vector<Placed> blocks = array.fetch();
  std::sort(blocks.begin(), blocks.end(), [](const Placed &a, const Placed &b) { return a.address < b.address; });
  u64 end = 1, bytes = 0;
  for (const Placed &block : blocks) {
    CHECK_GE(block.address, end);
    CHECK_EQ(block.address % std::max<u64>(block.alignment, 16), 0u);
    end = block.address + block.size;
    bytes += block.size;
  }
  CHECK_EQ(owner.stats().live_blocks, threads);
  CHECK_GE(owner.stats().live_bytes, bytes);
  run(threads, [=] GPUARENA_ANYWHERE(u32 thread) { heap.deallocate(reinterpret_cast<void *>(placed[threads - 1 - thread].address)); });
  OK(gpuarena_heap_check(owner.get()));
  CHECK_EQ(owner.stats().live_bytes, 0u);
}

// A cold pool answers large requests a page at a time, so the lanes of a warp come to the small one in pairs, and
// meet again while the heap grows. The sizes are constants, for which the compiler takes short cuts.
CASE(lanes_that_arrive_apart_and_meet_again_all_get_their_blocks) {
  const gpuarena::pool pool = new_pool();
  const Array<void *> array(32);
  void **blocks = array.data();
  for (u32 round = 0; round < (on_gpu ? 48 : 3); ++round) {
    pool.trim();
    const gpuarena::heap owner(pool);
    const device_heap heap = owner.handle();
    const u32 threads = 8 << round % 3;
    run(threads, [=] GPUARENA_ANYWHERE(u32 thread) {
      heap.allocate(MiB);
      blocks[thread] = heap.allocate(64);
    });
    CHECK_EQ(owner.stats().live_blocks, 2 * threads);
    // A block that is wrong, or that two lanes got, makes a bad free.
    run(threads, [=] GPUARENA_ANYWHERE(u32 thread) {
      void *large = heap.allocate(MiB);
      heap.deallocate(blocks[thread]);
      heap.deallocate(heap.allocate(32 * KiB));
      heap.deallocate(large);
    });
    OK(gpuarena_heap_check(owner.get()));
    CHECK_EQ(owner.stats().live_blocks, threads);
  }
}

CASE(mixed_sizes_never_overlap_and_held_bytes_level_off) {
  const gpuarena::heap heap(new_pool());
  Churn churn(heap, on_gpu ? 1 << 17 : 1 << 12, 4 * KiB, 1);
  for (int round = 0; round < 4; ++round) churn.round(8);
  const u64 early = heap.stats().held_bytes;
  for (int round = 0; round < 24; ++round) churn.round(8);
  const gpuarena_heap_stats late = heap.stats();
  churn.free_all();
  OK(gpuarena_heap_check(heap.get()));
  CHECK_EQ(churn.damaged() + churn.refused(), 0u);
  CHECK_EQ(heap.stats().live_blocks, 0u);
  CHECK_LE(late.held_bytes, early + early / 4);
  CHECK_LE(late.held_bytes, 2 * late.live_bytes);
}

CASE(churn_in_a_heap_that_is_too_small_damages_and_loses_nothing) {
  constexpr size_t limit = 4 * MiB;
  const gpuarena::heap heap(new_pool(), {limit});
  for (const u32 largest : {32 * KiB, 200 * KiB}) {
    Churn churn(heap, on_gpu ? 4096 : 96, largest, 16);
    for (int round = 0; round < 10; ++round) churn.round(on_gpu ? 4 : 50);
    churn.free_all();
    CHECK_EQ(churn.damaged(), 0u);
    CHECK_GE(churn.refused(), 1u);
    CHECK_EQ(heap.stats().live_blocks, 0u);
    CHECK_LE(heap.stats().peak_held_bytes, limit);
    // Every chunk must be found again. Each segment has 31.
    if (largest == 32 * KiB) CHECK_EQ(Hoard(heap, 1).take(16 * KiB), 2 * 31 * 4u);
    heap.reset();
  }
}

CASE(one_size_fills_95_percent_of_the_limit) {
  constexpr size_t limit = on_gpu ? 256 * MiB : 8 * MiB;
  const gpuarena::heap heap(new_pool(), {limit});
  for (const size_t size : {size_t{16}, size_t{256}, 4 * KiB, 32 * KiB, 64 * KiB, MiB}) {
    const u64 bytes = Hoard(heap, on_gpu ? 1 << 14 : 64).take(size) * size;
    CHECK_GE(bytes, limit / 100 * 95);
    CHECK_EQ(heap.stats().live_bytes, bytes);
    CHECK_LE(heap.stats().held_bytes, limit);
    REFUSED(gpuarena_heap_check(heap.get()), OUT_OF_MEMORY, "limit");
    heap.reset();
  }
}

CASE(a_heap_whose_tables_are_full_names_its_limit) {
  // The tables of this one describe exactly as many segments as the limit allows.
  const gpuarena::heap heap(new_pool(), {128 * MiB});
  CHECK_EQ(Hoard(heap, 1).take(32 * KiB), 64 * 62u);
  REFUSED(gpuarena_heap_check(heap.get()), OUT_OF_MEMORY, "limit of 128 MiB");
}

CASE(empty_chunks_serve_another_size) {
  constexpr size_t limit = 8 * MiB;
  const gpuarena::heap heap(new_pool(), {limit});
  Hoard hoard(heap, on_gpu ? 4096 : 64);
  for (const size_t size : {size_t{64}, 4 * KiB, size_t{32}, 32 * KiB, size_t{64}}) {
    CHECK_GE(hoard.take(size) * size, limit / 100 * 95);
    hoard.give_back();
  }
}

CASE(a_full_heap_hands_out_the_one_block_that_was_freed) {
  for (const size_t size : {size_t{48}, 100 * KiB}) {
    const gpuarena::heap heap(new_pool(), {2 * MiB});
    Hoard hoard(heap, 1);
    const u64 full = hoard.take(size);
    hoard.give_back(1);
    CHECK_EQ(hoard.take(size), full);
  }
}

CASE(large_blocks_are_reused_within_one_kernel_and_past_65536_requests) {
  // These options make a plain free wait for the GPU, which the service must never do.
  const gpuarena::heap owner(new_pool("limit=256MiB,free_waits=true,max_idle=64MiB"), {32 * MiB});
  const device_heap heap = owner.handle();
  run(64, [=] GPUARENA_ANYWHERE(u32) {
    for (int i = 0; i < 600; ++i) heap.deallocate(heap.allocate(100 * KiB));
  });
  OK(gpuarena_heap_check(owner.get()));
  CHECK_GE(owner.stats().requests, 2 * 64 * 600u);
  CHECK_EQ(owner.stats().held_bytes, 0u);
}

// The last of them waits for all the others, so the time-out bounds the whole kernel.
CASE(a_gpu_full_of_threads_all_get_large_blocks_in_time) {
  constexpr u32 threads = on_gpu ? 1 << 18 : 2000;
  const gpuarena::heap heap(new_pool(), {0, 0, std::chrono::seconds(on_gpu ? 6 : 100)});
  Crowd crowd(heap);
  crowd.launch_visit(threads, 40 * KiB);
  finish();
  OK(gpuarena_heap_check(heap.get()));
  CHECK_EQ(crowd.faults(), 0u);
  CHECK_EQ(heap.stats().requests, 2 * threads);
  CHECK_EQ(heap.stats().held_bytes, 0u);
}

CASE(two_heaps_in_one_warp_keep_apart) {
  const gpuarena::pool pool = new_pool();
  const gpuarena::heap first(pool), second(pool);
  const device_heap a = first.handle(), b = second.handle();
  run(3000, [=] GPUARENA_ANYWHERE(u32 thread) { (thread % 3 == 0 ? a : b).allocate(32); });
  CHECK_EQ(first.stats().live_blocks, 1000u);
  CHECK_EQ(second.stats().live_blocks, 2000u);
}
