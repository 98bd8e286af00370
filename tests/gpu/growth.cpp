// Blocks and vectors that change their size under running kernels, and the controls of a live pool.
#include <chrono>
#include <gpuarena/allocator.hpp>
#include <gpuarena/vector.hpp>
#include <thread>
#include <vector>

#include "fixture.hpp"
#include "graph.hpp"

using namespace gpu;

namespace {

// Appends chunks of odd sizes, each with a seed of its own, until the vector has `total` bytes. Then verifies them all.
// The host never waits, so the vector grows under the kernels that fill it.
void append_and_verify(const Kernels &kernels, const Pool &pool, size_t total, bool has_neighbours) {
  const Stream stream;
  gpuarena::vector<char> bytes(gpuarena::pool::borrow(pool), static_cast<cudaStream_t>(stream));
  std::vector<size_t> ends{0};
  std::vector<Block> neighbours;
  const auto chunk = [&](size_t index) { return Block{bytes.data() + ends[index], ends[index + 1] - ends[index], index}; };
  for (size_t index = 0; bytes.size() < total; ++index) {
    bytes.resize(std::min(total, bytes.size() + (total / 300 + index * 1001) / 8 * 8));
    ends.push_back(bytes.size());
    kernels.fill(chunk(index), stream);
    if (has_neighbours && index % 100 == 20) neighbours.push_back(filled(kernels, pool, MiB + 512, ~index, stream));
  }
  for (size_t index = 0; index + 1 < ends.size(); ++index) kernels.verify(chunk(index), stream);
  for (const Block &block : neighbours) {
    kernels.verify(block, stream);
    pool.free(block.pointer, stream);
  }
  kernels.expect_intact();
}

}  // namespace

CASE_WITH(Alone, a_vector_of_16_gib_holds_at_most_5_percent_more_on_every_pass) {
  const Kernels kernels;
  const size_t total = 16 * GiB;
  if (free_device_bytes() < 2 * total) skip("the GPU is too small");
  for (const bool has_neighbours : {false, true}) {
    const Pool pool;
    pool.skip_on_slabs("they are copied");
    for (int pass = 0; pass < 5; ++pass) append_and_verify(kernels, pool, total, has_neighbours);
    std::printf("    held %.4f times its size\n", static_cast<double>(pool.stats().peak_held_bytes) / total);
    CHECK_LE(pool.stats().peak_held_bytes, total / 100 * 105);
  }
}

CASE(a_vector_grows_to_95_percent_of_a_limit_on_every_pass) {
  const Kernels kernels;
  const Pool pool(limit_of(2 * GiB));
  const size_t total = 2 * GiB / 100 * (pool.has_slabs() ? 20 : 95) / 8 * 8;
  for (int pass = 0; pass < 10; ++pass) append_and_verify(kernels, pool, total, pass % 2);
}

CASE(what_a_block_gives_up_is_not_reused_under_the_kernel_that_reads_it) {
  const Kernels kernels;
  const Stream stream, other;
  const Pool pool(limit_of(capacity));
  pool.skip_on_slabs("they are copied");
  const Block block = held(kernels, pool, most, stream);
  void *shorter = nullptr;
  OK(gpuarena_reallocate(pool, block.pointer, MiB, stream, &shorter));
  expect_no_early_reuse(kernels, pool, most, other, other);
}

CASE(a_refused_growth_or_limit_leaves_every_byte) {
  const Kernels kernels;
  const Stream stream;
  const Pool pool(limit_of(capacity));
  const Block block = filled(kernels, pool, most, 1, stream), neighbour = filled(kernels, pool, 8 * MiB, 2, stream);
  void *same = nullptr;
  REFUSED(gpuarena_reallocate(pool, block.pointer, capacity, stream, &same), OUT_OF_MEMORY, "is unchanged");
  CHECK_EQ(same, block.pointer);
  REFUSED(gpuarena_set_limit(pool, 0, most), OUT_OF_MEMORY, "are live");
  OK(gpuarena_set_limit(pool, 0, 4 * capacity));
  OK(gpuarena_reallocate(pool, block.pointer, 2 * capacity, stream, &same));
  kernels.verify({same, most / 8 * 8, 1}, stream);
  kernels.verify(neighbour, stream);
  kernels.expect_intact();
}

CASE(growth_in_a_capture_is_copied_at_each_launch) {
  const Kernels kernels;
  const Stream stream;
  const Pool pool;
  const Block block = filled(kernels, pool, 64 * MiB, 1, stream);
  const Graph graph(stream, [&] {
    void *grown = nullptr;
    OK(gpuarena_reallocate(pool, block.pointer, 80 * MiB, stream, &grown));
    kernels.verify({grown, block.size, 1}, stream);
    kernels.fill({grown, 80 * MiB, 2}, stream);
  });
  for (int launch = 0; launch < 3; ++launch) {
    filled(kernels, pool, 64 * MiB, 3, stream);
    graph.launch(stream);
  }
  kernels.expect_intact();
}

CASE(a_free_on_its_own_stream_waits_for_that_stream_even_if_it_is_gone) {
  const Kernels kernels;
  const Stream other;
  const Pool pool(limit_of(capacity));
  const Block block = held(kernels, pool, most, Stream());
  OK(gpuarena_deallocate_on_own_stream(pool, block.pointer));
  expect_no_early_reuse(kernels, pool, most, other, other);
}

CASE(a_quiet_pool_gives_memory_back_while_another_stream_captures) {
  const Kernels kernels;
  const Stream stream, captured;
  const Pool pool("trim_after=50ms");
  const Block kept = filled(kernels, pool, 64 * MiB, 1, stream);
  pool.free(filled(kernels, pool, GiB, 2, stream).pointer, stream);
  const Graph graph(captured, [&] {
    for (int i = 0; i < 500 && pool.stats().held_bytes > GiB; ++i) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    kernels.verify(kept, captured);
  });
  CHECK_LE(pool.stats().held_bytes, 128 * MiB);
  graph.launch(stream);
  kernels.expect_intact();
}

CASE(a_vector_takes_elements_from_pageable_pinned_and_its_own_memory) {
  require_gpu();
  const Stream stream;
  const gpuarena::pool pool(pool_options());
  gpuarena::vector<int> numbers(pool, static_cast<cudaStream_t>(stream));
  numbers.push_back(1);
  {
    const std::vector<int, gpuarena::pinned_allocator<int>> staged({2, 3}, pool);
    numbers.append(staged.data(), staged.size());
  }
  for (int i = 0; i < 23; ++i) numbers.append(numbers.data(), numbers.size());
  std::vector<int> seen(numbers.size());
  pool.copy(seen.data(), numbers.data(), seen.size() * sizeof(int), static_cast<cudaStream_t>(stream));
  CUDA(cudaStreamSynchronize(stream));
  CHECK_EQ(seen.size(), size_t{3} << 23);
  for (size_t i = 0; i < seen.size(); ++i) CHECK_EQ(seen[i], static_cast<int>(1 + i % 3));
}
