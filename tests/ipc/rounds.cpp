// Many rounds with reuse, and deaths at random moments. `--soak N` gives 100 N rounds.
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <deque>
#include <random>
#include <thread>

#include "processes.hpp"

using namespace ipc;

namespace {

constexpr size_t largest = 5 * MiB, room = 32 * MiB;

size_t rounds() { return static_cast<size_t>(100 * soak_seconds()); }
size_t kills() { return 3 + rounds() / 1000; }

// Each power of two is as likely as the next.
size_t random_size(std::mt19937 &random) {
  return static_cast<size_t>(std::pow(largest, std::uniform_real_distribution<>()(random)));
}

void sleep_a_little(std::mt19937 &random) { usleep(random() % 5000); }

void expect_all_returned(const Pool &pool, size_t descriptors) {
  CHECK(eventually([&] { return OK(gpuarena_trim(pool, 0)), pool.stats().held_bytes == 0; }));
  CHECK(eventually([&] { return open_descriptors() == descriptors; }));
}

// Starts the exporter's thread, and whatever the driver starts at a first export.
size_t descriptors_after_an_export(const Pool &pool) {
  void *block = pool.allocate(1);
  const Offer offered = offer(pool, block, 1, 0);
  if (!pool.has_slabs()) OK(gpuarena_close_import(pool, accept(pool, offered)));
  CHECK(eventually([&] { return named_sockets() == 1; }));
  pool.free(block);
  return open_descriptors();
}

// Keeps its last two imports open, and checks each again before it closes it. An empty offer ends it.
void keep_two(const Channel &parent) {
  const TestPool pool;
  std::deque<std::pair<void *, Offer>> open;
  const auto close_down_to = [&](size_t count) {
    for (; open.size() > count; open.pop_front()) {
      CHECK(has_pattern(open[0].first, open[0].second.size, open[0].second.seed));
      OK(gpuarena_close_import(pool, open[0].first));
    }
  };
  size_t descriptors = 0;
  for (Offer next; (next = parent.receive<Offer>()).size != 0;) {
    open.emplace_back(accept(pool, next), next);
    parent.signal();
    close_down_to(descriptors ? 2 : 0);
    if (!descriptors) descriptors = open_descriptors();
  }
  close_down_to(0);
  CHECK_EQ(open_descriptors(), descriptors);
}

std::deque<Child> children(size_t count, const std::function<void(const Channel &)> &body) {
  std::deque<Child> made;
  while (made.size() < count) made.emplace_back(body);
  return made;
}

}  // namespace

CASE(soak_children_import_blocks_that_are_freed_and_reused) {
  std::deque<Child> importers = children(2, keep_two);
  const TestPool pool(limit_of(has_option("pages=slabs") ? capacity : 48 * MiB));
  const size_t descriptors = descriptors_after_an_export(pool);
  std::mt19937 random(1);
  size_t bytes = 0;
  for (size_t round = 0; round < rounds(); round += importers.size()) {
    std::vector<void *> blocks;
    for (const Child &child : importers) {
      const size_t size = random_size(random);
      blocks.push_back(pool.allocate(size));
      child.send(offer(pool, blocks.back(), size, bytes += size));
    }
    for (const Child &child : importers) child.wait();
    for (void *block : blocks) pool.free(block);
    if (round % 64 == 0) OK(gpuarena_trim(pool, 0));
  }
  for (Child &child : importers) child.send(Offer{}), child.join();
  expect_all_returned(pool, descriptors);
  std::printf("    %zu rounds, %zu MiB, through a pool that held at most %zu MiB\n", rounds(), bytes / MiB,
              static_cast<size_t>(pool.stats().peak_held_bytes / MiB));
}

CASE(soak_importers_are_killed_at_random_moments) {
  std::deque<Child> importers = children(kills(), [](const Channel &parent) { parent.wait(), keep_two(parent); });
  const TestPool pool;
  const size_t descriptors = descriptors_after_an_export(pool);
  std::mt19937 random(std::random_device{}());
  for (Child &child : importers) {
    child.signal();
    std::thread killer;
    for (bool is_alive = true; is_alive;) {
      const size_t size = random_size(random);
      void *block = pool.allocate(size);
      const Offer offered = offer(pool, block, size, size);
      is_alive = child.try_send(&offered, sizeof offered) && child.try_receive(&is_alive, sizeof is_alive);
      pool.free(block);
      if (!killer.joinable()) killer = std::thread([&child, wait = random() % 30000] { usleep(wait), child.kill(); });
    }
    killer.join();
    expect_all_returned(pool, descriptors);
  }
  std::printf("    %zu importers killed\n", kills());
}

CASE(soak_exporters_are_killed_at_random_moments) {
  std::deque<Child> exporters = children(kills(), [](const Channel &parent) {
    std::mt19937 random(parent.receive<unsigned>());
    for (const TestPool pool;;) {
      const size_t size = random_size(random);
      void *block = pool.allocate(size);
      parent.send(offer(pool, block, size, size));
      sleep_a_little(random);
      pool.free(block);
    }
  });
  const TestPool pool;
  if (pool.has_slabs()) skip("the driver leaves the use of a dead process's slab undefined");
  const size_t descriptors = descriptors_after_an_export(pool);
  std::mt19937 random(std::random_device{}());
  size_t right = 0, refused = 0;
  for (Child &child : exporters) {
    child.send<unsigned>(random());
    std::thread killer;
    std::vector<std::pair<void *, Offer>> open;
    for (Offer next; child.try_receive(&next, sizeof next);) {
      if (!killer.joinable() && !open.empty())
        killer = std::thread([&child, wait = random() % 30000] { usleep(wait), child.kill(); });
      void *block = nullptr;
      const gpuarena_status status = gpuarena_import(pool, &next.handle, 0, &block, nullptr);
      if (status == GPUARENA_OK) open.emplace_back(block, next);
      else REFUSED(status, INVALID_POINTER, "stale"), ++refused;
    }
    CHECK(killer.joinable());
    killer.join();
    for (const auto &[block, offered] : open) {
      CHECK(has_pattern(block, offered.size, offered.seed));
      OK(gpuarena_close_import(pool, block)), ++right;
    }
    expect_all_returned(pool, descriptors);
  }
  CHECK_GE(right, kills());
  std::printf("    %zu exporters killed: %zu imports right, %zu refused\n", kills(), right, refused);
}

CASE(soak_threads_export_import_free_and_trim_near_the_limit) {
  const TestPool pool(limit_of(room)), importer;
  pool.skip_on_slabs("a process cannot open its own slab");
  const size_t descriptors = descriptors_after_an_export(pool);
  std::atomic<size_t> served{0};
  on_threads(4, [&](size_t thread) {
    std::mt19937 random(thread);
    for (size_t round = 0; round < rounds() / 4; ++round) {
      const size_t size = largest - random_size(random) + 1;
      void *block = nullptr;
      const gpuarena_status status = gpuarena_allocate(pool, size, nullptr, &block);
      if (status != GPUARENA_OK) {
        REFUSED(status, OUT_OF_MEMORY, "");
        continue;
      }
      const Offer offered = offer(pool, block, size, ++served);
      void *imported = accept(importer, offered);
      pool.free(block, round % 2 ? nullptr : GPUARENA_NO_STREAM);
      round % 8 ? void(can_overwrite(pool, random_size(random))) : OK(gpuarena_trim(pool, 0));
      CHECK(has_pattern(imported, size, offered.seed));
      OK(gpuarena_close_import(importer, imported));
    }
  });
  CHECK_GE(served.load(), rounds() / 2);
  expect_all_returned(pool, descriptors);
}

CASE_WITH(Alone, closed_imports_leave_no_memory_on_the_device) {
  Child child(keep_two);
  const TestPool pool;
  const auto share = [&](size_t size) {
    void *block = pool.allocate(size);
    child.send(offer(pool, block, size, size));
    child.wait();
    pool.free(block);
    OK(gpuarena_trim(pool, 0));
  };
  share(1);
  const uint64_t free_before = pool.info().free_bytes;
  for (int round = 0; round < 12; ++round) share(8 * MiB);
  // The child closes the large blocks as these arrive.
  for (int round = 0; round < 4; ++round) share(1);
  CHECK_LE(pool.stats().held_bytes, 32 * MiB);
  CHECK_GE(pool.info().free_bytes + pool.stats().held_bytes + 16 * MiB, free_before);
  child.send(Offer{});
  child.join();
}
