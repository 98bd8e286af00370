// Many threads and streams near a limit, with kernels that fill and verify every byte of every block.
#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <gpuarena/fallback.hpp>
#include <memory>
#include <mutex>
#include <optional>
#include <random>
#include <shared_mutex>

#include "fixture.hpp"
#include "graph.hpp"

using namespace gpu;

namespace {

// Few enough blocks that the pages their edges touch fit in what is left of the limit, so none may fail.
constexpr size_t limit = 8 * GiB, large_slots = 60, small_slots = 128, thread_count = 8, stream_count = 16;

using Random = std::mt19937_64;

class Soak {
 public:
  // With `everything`, it also destroys streams, frees with no stream, and uses tags, captures after a warm-up,
  // trims, changes of size, imports, host functions and kernels that wait for the host.
  // Above 100 percent, blocks of every kind spill and move.
  Soak(size_t percent, bool everything) : spills_(percent > 100), budget_(limit / 100 * percent), everything_(everything) {
    for (size_t i = 0; i < stream_count; ++i) renew_stream(i);
    for (Slot &slot : slots_) CUDA(cudaEventCreateWithFlags(&slot.filled, cudaEventDisableTiming));
    OK(gpuarena_register_stream(pool_, capture_stream_));
  }

  void run() {
    const auto end = std::chrono::steady_clock::now() + std::chrono::duration<double>(soak_seconds());
    on_threads(thread_count, [&](size_t thread) {
      CUDA(cudaSetDevice(0));
      Random random(thread);
      while (std::chrono::steady_clock::now() < end && kernels_.damage().empty()) {
        step(random);
        if (!saw_views_ && pool_.stats().views > 0) saw_views_ = true;
      }
    });
    Random random(0);
    for (Slot &slot : slots_) {
      if (slot.block.pointer) retire(slot, random);
      CUDA(cudaEventDestroy(slot.filled));
    }
    kernels_.expect_intact();
    const gpuarena_stats stats = pool_.stats();
    std::printf("    %lu blocks, %zu refused, %zu graphs, %lu fences, %lu waits, %lu mapping calls; peak live %.1f%% of the limit\n",
                stats.allocations, refusals_.load(), graphs_.load(), stats.fences, stats.waits, stats.mapping_calls,
                100.0 * static_cast<double>(stats.peak_live_bytes) / limit);
    CHECK_EQ(stats.live_blocks, 0);
    CHECK_LE(stats.peak_held_bytes, limit);
    if (spills_) {
      const gpuarena_fallback_stats moves = gpuarena::fallback_stats(gpuarena::pool::borrow(pool_));
      std::printf("    %lu spills, %lu evictions, %lu promotions\n", moves.spills, moves.evictions, moves.promotions);
      CHECK(moves.spills > 0 && moves.on_host_bytes == 0);
    } else if (!pool_.has_slabs()) {
      CHECK_GE(stats.peak_live_bytes, budget_ / 100 * 99);
      CHECK(saw_views_);
    }
    if (!everything_) return;
    std::printf("    %zu host functions, %zu waiting kernels, %zu resized blocks, %zu imports\n", host_functions_.load(),
                waiting_kernels_.load(), resizes_.load(), imports_.load());
    CHECK(graphs_ > 0 && host_functions_ > 0 && waiting_kernels_ > 0 && (spills_ || resizes_ > 0) && (slabs_ || imports_ > 0));
  }

 private:
  struct Slot {
    std::mutex mutex;
    Block block{};
    cudaEvent_t filled = nullptr;
  };

  // Any thread may use it; renewing it keeps them out.
  struct SharedStream {
    std::shared_mutex mutex;
    std::optional<Stream> stream;
  };

  void step(Random &random) {
    switch (everything_ ? random() % 100 : 99) {
      case 0: return trim(random);
      case 1: case 2: return capture(random);
      case 3: case 4: return renew_stream(random() % stream_count);
      case 5: case 6: case 7: return use_tag(random);
      case 8: return spills_ ? promote() : replace_block(random);
      case 9: case 10: case 11: return free_from_host_function(random);
      case 12: return work_under_waiting_kernel(random);
      case 13: case 14: case 15: case 16: case 17: case 18: return spills_ ? replace_block(random) : resize_block(random);
      case 19: return slabs_ ? replace_block(random) : use_through_an_import(random);
      default: return replace_block(random);
    }
  }

  template <class Use>
  void on_stream(size_t index, Use use) {
    const std::shared_lock lock(streams_[index].mutex);
    use(static_cast<cudaStream_t>(*streams_[index].stream));
  }

  // Odd streams are registered. The old stream is destroyed with its work still queued.
  void renew_stream(size_t index) {
    const std::unique_lock lock(streams_[index].mutex);
    std::optional<Stream> &stream = streams_[index].stream;
    if (stream && index % 2) OK(gpuarena_unregister_stream(pool_, *stream));
    stream.emplace();
    if (index % 2) OK(gpuarena_register_stream(pool_, *stream));
  }

  // A call may fail only on slabs, or for want of the context-wide fence that a capture forbids.
  template <class Call>
  bool attempt(Call call) {
    const size_t before = capture_edges_;
    const gpuarena_status status = call();
    const bool excused = before % 2 == 1 || capture_edges_ != before || slabs_;
    if (!excused || (status != GPUARENA_OUT_OF_MEMORY && status != GPUARENA_CAPTURING)) OK(status);
    refusals_ += status != GPUARENA_OK;
    return status == GPUARENA_OK;
  }

  // Its pointer is null where that was excused.
  Block try_filled(size_t size, void *told, cudaStream_t stream, uint32_t flags = 0) {
    Block block{nullptr, size, ++seeds_};
    gpuarena_request request = request_for(size, told, flags);
    const uint32_t kinds[] = {GPUARENA_KIND_WORKING, GPUARENA_KIND_TEXTURE, GPUARENA_KIND_IMAGE};
    if (spills_ && !(flags & GPUARENA_HOST)) request.kind = kinds[block.seed % 3];
    if (attempt([&] { return pool_.try_allocate(request, &block.pointer); })) launch(&Kernels::fill, block, stream);
    return block;
  }

  void launch(void (Kernels::*kernel)(const Block &, cudaStream_t) const, const Block &block, cudaStream_t stream) {
    const auto still = hold_moves();
    (kernels_.*kernel)(block, stream);
  }

  std::optional<gpuarena::move_guard> hold_moves() const {
    if (!spills_) return std::nullopt;
    return std::optional<gpuarena::move_guard>(std::in_place, gpuarena::pool::borrow(pool_));
  }

  size_t take_from_budget(size_t wanted) {
    size_t live = live_, size;
    do size = std::min(wanted, budget_ - live);
    while (!live_.compare_exchange_weak(live, live + size));
    return size;
  }

  void replace_block(Random &random) {
    const size_t index = random() % slots_.size();
    Slot &slot = slots_[index];
    const std::lock_guard lock(slot.mutex);
    if (slot.block.pointer) retire(slot, random);
    const size_t size = take_from_budget(1 + random() % (index < large_slots ? 400 * MiB : 64 * KiB));
    if (size == 0) return;
    on_stream(random() % stream_count, [&](cudaStream_t stream) {
      slot.block = try_filled(size, everything_ && random() % 8 == 0 ? no_stream : stream, stream);
      CUDA(cudaEventRecord(slot.filled, stream));
    });
    if (!slot.block.pointer) live_ -= size;
  }

  // Only blocks that keep their pages, and small ones, because the budget leaves no room for a large copy.
  void resize_block(Random &random) {
    Slot &slot = slots_[random() % slots_.size()];
    const std::lock_guard lock(slot.mutex);
    const Block old = slot.block;
    if (!old.pointer || (old.size > MiB && old.size < 32 * MiB)) return;
    const size_t kept = old.size - random() % (old.size / 2 + 1), size = kept + take_from_budget(random() % old.size);
    on_stream(random() % stream_count, [&](cudaStream_t stream) {
      CUDA(cudaStreamWaitEvent(stream, slot.filled, 0));
      kernels_.verify(old, stream);
      if (attempt([&] { return gpuarena_reallocate(pool_, old.pointer, size, stream, &slot.block.pointer); })) {
        kernels_.verify({slot.block.pointer, std::min(size, old.size) / 8 * 8, old.seed}, stream);
        slot.block = {slot.block.pointer, size, ++seeds_};
        kernels_.fill(slot.block, stream);
        ++resizes_;
      }
      CUDA(cudaEventRecord(slot.filled, stream));
    });
    live_ -= old.size + (size - kept) - slot.block.size;
  }

  // Verifies the block on some stream, and frees it there, on a second stream, or on none.
  void retire(Slot &slot, Random &random) {
    const size_t index = random() % stream_count, way = random() % 8;
    void *pointer = slot.block.pointer;
    on_stream(index, [&](cudaStream_t reader) {
      CUDA(cudaStreamWaitEvent(reader, slot.filled, 0));
      launch(&Kernels::verify, slot.block, reader);
      if (way != 0) return pool_.free(pointer, everything_ && way == 1 ? no_stream : reader);
      OK(gpuarena_record_stream(pool_, pointer, reader));
      on_stream((index + 1) % stream_count, [&](cudaStream_t other) { pool_.free(pointer, other); });
    });
    live_ -= slot.block.size;
    slot.block = {};
  }

  void use_tag(Random &random) {
    const std::unique_lock lock(tag_mutex_, std::try_to_lock);
    if (!lock) return;
    OK(gpuarena_push_tag(pool_, 1));
    for (int i = 0; i < 6; ++i) {
      on_stream(random() % stream_count, [&](cudaStream_t stream) {
        const uint32_t flags = GPUARENA_STACK | (i == 0 ? GPUARENA_HOST : 0);
        const Block block = try_filled(1 + random() % (4 * MiB), no_stream, stream, flags);
        if (!block.pointer) return;
        launch(&Kernels::verify, block, stream);
        if (random() % 3 == 0) pool_.free(block.pointer, no_stream);
      });
    }
    OK(gpuarena_pop_tag(pool_, 1));
  }

  // Says whether it got its block.
  bool use_briefly(size_t size, cudaStream_t stream) {
    const Block block = try_filled(size, stream, stream);
    if (!block.pointer) return false;
    launch(&Kernels::verify, block, stream);
    pool_.free(block.pointer, stream);
    return true;
  }

  // The stream frees the block itself, once it has verified it.
  void free_from_host_function(Random &random) {
    struct Free {
      Soak *soak;
      void *pointer, *stream;
      size_t way;
    };
    const auto run = [](void *data) {
      const std::unique_ptr<Free> free(static_cast<Free *>(data));
      const Pool &pool = free->soak->pool_;
      if (free->way == 0) OK(gpuarena_deallocate_idle(pool, free->pointer));
      else pool.free(free->pointer, free->way == 1 ? no_stream : free->stream);
      ++free->soak->host_functions_;
    };
    on_stream(random() % stream_count, [&](cudaStream_t stream) {
      const Block block = try_filled(1 + random() % (4 * MiB), stream, stream);
      if (!block.pointer) return;
      launch(&Kernels::verify, block, stream);
      CUDA(cudaLaunchHostFunc(stream, run, new Free{this, block.pointer, stream, random() % 3}));
      // The stream must outlast a free that names it.
      CUDA(cudaStreamSynchronize(stream));
    });
  }

  // Only the import keeps the block while it is verified.
  void use_through_an_import(Random &random) {
    on_stream(random() % stream_count, [&](cudaStream_t stream) {
      Block block = try_filled(1 + random() % (8 * MiB), stream, stream);
      void *exported = block.pointer;
      if (!exported) return;
      gpuarena_ipc_handle handle;
      OK(gpuarena_export(pool_, exported, &handle, nullptr));
      OK(gpuarena_import(pool_, &handle, 0, &block.pointer, nullptr));
      pool_.free(exported, stream);
      launch(&Kernels::verify, block, stream);
      OK(gpuarena_close_import(pool_, block.pointer));
      ++imports_;
    });
  }

  // The pool is near its limit, where it may rightly wait for the kernel, so that gives up after a while.
  void work_under_waiting_kernel(Random &random) {
    const std::unique_lock lock(waiting_mutex_, std::try_to_lock);
    if (!lock) return;
    const Block block = try_filled(1 + random() % MiB, waiting_stream_, waiting_stream_);
    if (!block.pointer) return;
    {
      const auto still = hold_moves();
      kernels_.hold(block, waiting_stream_, 30);
    }
    pool_.free(block.pointer, random() % 2 ? no_stream : waiting_stream_);
    for (int i = 0; i < 8; ++i) replace_block(random);
    ++waiting_kernels_;
    kernels_.release();
    CUDA(cudaStreamSynchronize(waiting_stream_));
  }

  // Announced, because other threads make the pool fence the whole context, which spoils a capture it cannot see.
  void capture(Random &random) {
    const std::unique_lock lock(capture_mutex_, std::try_to_lock);
    if (!lock) return;
    const size_t size = 1 + random() % (32 * MiB);
    on_stream(random() % stream_count, [&](cudaStream_t stream) {
      use_briefly(size, stream);
      CUDA(cudaStreamSynchronize(stream));
    });
    ++capture_edges_;
    OK(gpuarena_set_stream_capturing(pool_, capture_stream_, 1));
    const auto record = [&] { graphs_ += use_briefly(size, capture_stream_); };
    const Graph graph(capture_stream_, record, cudaStreamCaptureModeThreadLocal);
    OK(gpuarena_set_stream_capturing(pool_, capture_stream_, 0));
    ++capture_edges_;
    for (int i = 0; i < 3; ++i) {
      const auto still = hold_moves();
      graph.launch(capture_stream_);
    }
    CUDA(cudaStreamSynchronize(capture_stream_));
  }

  void trim(Random &random) {
    attempt([&] { return gpuarena_trim(pool_, random() % (256 * MiB)); });
  }

  void promote() {
    attempt([&] { return gpuarena_promote(pool_, nullptr); });
  }

  const bool spills_;
  const Kernels kernels_;
  std::array<SharedStream, stream_count> streams_;
  const Stream capture_stream_, waiting_stream_;
  const Pool pool_{limit_of(limit) + (spills_ ? ",fallback" : "")};
  const bool slabs_ = pool_.has_slabs();
  const size_t budget_;
  const bool everything_;
  std::array<Slot, large_slots + small_slots> slots_;
  std::mutex tag_mutex_, capture_mutex_, waiting_mutex_;
  std::atomic<bool> saw_views_{false};
  // Odd during a capture.
  std::atomic<size_t> capture_edges_{0};
  std::atomic<size_t> live_{0}, seeds_{0}, refusals_{0}, graphs_{0}, host_functions_{0}, waiting_kernels_{0}, resizes_{0};
  std::atomic<size_t> imports_{0};
};

}  // namespace

CASE_WITH(Alone, eight_threads_free_across_sixteen_streams_at_95_percent_of_a_limit) { Soak(95, false).run(); }

CASE_WITH(Alone, soak_of_dying_streams_tags_captures_and_trims_near_the_limit) { Soak(93, true).run(); }

CASE_WITH(Alone, spill_soak_of_every_kind_of_block_past_the_limit) { Soak(115, true).run(); }
