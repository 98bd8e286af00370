// What frees, closes, forks and deaths do to a shared block.
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "processes.hpp"

using namespace ipc;

namespace {

// A pool with this limit has room for one such block, and not for two.
constexpr size_t size = 6 * MiB, room = 8 * MiB;

// Imports each offer, and checks it again and closes it when told to. An empty offer ends it.
void hold(const Channel &parent) {
  const TestPool pool;
  for (Offer next; (next = parent.receive<Offer>()).size != 0; parent.signal()) {
    void *block = accept(pool, next);
    parent.signal();
    parent.wait();
    CHECK(has_pattern(block, next.size, next.seed));
    OK(gpuarena_close_import(pool, block));
  }
}

// Frees a block that `child` has imported. The pool must keep it until the child is killed, and no longer.
void expect_held_until_killed(Child &child, const std::function<void()> &after_free = [] {}) {
  const TestPool pool(limit_of(room));
  void *block = pool.allocate(size);
  child.send(offer(pool, block, size, 1));
  child.wait();
  pool.free(block);
  after_free();
  CHECK(!can_overwrite(pool, size));
  child.kill();
  CHECK(eventually([&] { return can_overwrite(pool, size); }));
}

// Offers one block, and runs `then` when told to.
std::function<void(const Channel &)> exporter(std::function<void(const Channel &)> then) {
  return [=](const Channel &parent) {
    const TestPool pool;
    parent.send(offer(pool, pool.allocate(size), size, 5));
    parent.wait();
    then(parent);
  };
}

// Forks a process that outlives this one, and ends when the case signals or ends.
void leave_a_fork(const Channel &parent) {
  if (fork() != 0) return;
  alarm(60);
  parent.signal();
  bool any = false;
  parent.try_receive(&any, sizeof any);
  _exit(0);
}

}  // namespace

CASE(an_import_holds_its_block_through_every_kind_of_free) {
  const Child child(hold);
  const TestPool pool(limit_of(room));
  const std::function<void(void *)> frees[] = {
      [&](void *block) { pool.free(block), OK(gpuarena_pop_tag(pool, 1)); },
      [&](void *block) { pool.free(block, GPUARENA_NO_STREAM), OK(gpuarena_pop_tag(pool, 1)); },
      [&](void *block) { OK(gpuarena_deallocate_idle(pool, block)), OK(gpuarena_pop_tag(pool, 1)); },
      [&](void *block) {
        void *smaller = nullptr;
        OK(gpuarena_reallocate(pool, block, MiB, nullptr, &smaller));
        pool.free(smaller), OK(gpuarena_pop_tag(pool, 1));
      },
      [&](void *) { OK(gpuarena_release_all(pool)); },
      [&](void *) { OK(gpuarena_pop_tag(pool, 1)); },
  };
  for (const auto &free : frees) {
    OK(gpuarena_push_tag(pool, 1));
    void *block = pool.allocate(size, nullptr, &free == std::end(frees) - 1 ? GPUARENA_STACK : 0);
    const Offer offered = offer(pool, block, size, &free - frees);
    child.send(offered);
    child.wait();
    free(block);
    REFUSED(try_import(pool, offered.handle), INVALID_POINTER, "stale");
    OK(gpuarena_trim(pool, 0));
    CHECK_GE(pool.stats().waiting_bytes, size);
    CHECK(!can_overwrite(pool, size));
    child.signal();
    child.wait();
    CHECK(can_overwrite(pool, size));
    OK(gpuarena_trim(pool, 0));
    CHECK_EQ(pool.stats().held_bytes, 0u);
  }
  child.send(Offer{});
}

CASE(an_import_outlasts_the_exporters_pool_and_its_checks) {
  const Child child(hold);
  for (const char *options : {"", "poison", "guard_pages"}) {
    {
      const TestPool pool(options);
      pool.skip_on_slabs("the driver leaves the use of a freed slab undefined");
      void *block = pool.allocate(size);
      child.send(offer(pool, block, size, 1));
      child.wait();
      if (*options) pool.free(block);
    }
    CHECK(can_overwrite(TestPool(), size));
    child.signal();
    child.wait();
  }
  child.send(Offer{});
}

CASE(a_weak_import_holds_nothing_and_may_be_closed_late) {
  const Child child([](const Channel &parent) {
    const TestPool pool;
    const auto first = parent.receive<Offer>();
    void *old = accept(pool, first, GPUARENA_IMPORT_WEAK);
    parent.signal();
    const auto second = parent.receive<Offer>();
    REFUSED(try_import(pool, first.handle, GPUARENA_IMPORT_WEAK), INVALID_POINTER, "stale");
    void *next = accept(pool, second, GPUARENA_IMPORT_WEAK);
    OK(gpuarena_close_import(pool, old));
    CHECK(has_pattern(next, second.size, second.seed));
    parent.signal();
    parent.wait();
    OK(gpuarena_close_import(pool, next));
  });
  const TestPool pool(limit_of(room));
  for (const size_t seed : {1, 2}) {
    void *block = pool.allocate(size);
    child.send(offer(pool, block, size, seed));
    child.wait();
    pool.free(block);
  }
  OK(gpuarena_trim(pool, 0));
  CHECK_EQ(pool.stats().held_bytes, 0u);
  child.signal();
}

CASE(a_killed_importer_lets_go_even_if_it_has_forked) {
  Child child([](const Channel &parent) {
    const TestPool pool;
    accept(pool, parent.receive<Offer>());
    leave_a_fork(parent);
    pause();
  });
  expect_held_until_killed(child);
  child.signal();
}

// A dying process's socket may close before the driver has stopped its kernels.
CASE(an_importer_that_has_hung_up_holds_its_block_until_it_has_ended) {
  Child child([](const Channel &parent) {
    const TestPool pool;
    accept(pool, parent.receive<Offer>());
    const std::vector<int> links = sockets_named_by(getpeername);
    CHECK(links.size() == 1 && shutdown(links[0], SHUT_RDWR) == 0);
    parent.signal();
    pause();
  });
  expect_held_until_killed(child, [] { CHECK(eventually([] { return named_sockets() == 1; })); });
}

CASE(containers_that_cannot_see_each_others_processes_share_both_ways) {
  if (has_option("pages=slabs")) skip("the driver's own IPC decides that for slabs");
  const Child container([](const Channel &parent) {
    if (unshare(CLONE_NEWPID | CLONE_NEWNS) != 0 || mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0)
      return parent.send(false);
    Child([&](const Channel &) {
      // A container has a /proc of its own, in which the driver looks for its process.
      const bool is_made =
          mount("proc", "/proc", "proc", 0, nullptr) == 0 && (!has_option("backend=cuda") || call_cuda("cuInit", 0u) == 0);
      parent.send(is_made);
      if (!is_made) return;
      const TestPool pool;
      OK(gpuarena_close_import(pool, accept(pool, parent.receive<Offer>())));
      parent.send(offer(pool, pool.allocate(size), size, 2));
      parent.wait();
    }).join();
  });
  if (!container.receive<bool>()) skip("it needs root, and a driver that starts in a new container");
  const TestPool pool;
  container.send(offer(pool, pool.allocate(size), size, 1));
  OK(gpuarena_close_import(pool, accept(pool, container.receive<Offer>())));
  container.signal();
}

CASE(an_import_outlasts_a_killed_exporter_whose_fork_takes_no_calls) {
  Child child(exporter([](const Channel &parent) { leave_a_fork(parent), pause(); }));
  const TestPool pool, other;
  const auto offered = child.receive<Offer>();
  void *block = accept(pool, offered);
  child.signal();
  child.wait();
  child.kill();
  REFUSED(try_import(other, offered.handle), INVALID_POINTER, "has ended");
  child.signal();
  CHECK(pool.has_slabs() || has_pattern(block, size, offered.seed));
  OK(gpuarena_close_import(pool, block));
}

CASE(an_exporter_exits_cleanly_while_it_is_being_asked) {
  Child child(exporter([](const Channel &) { std::exit(0); }));
  const TestPool pool;
  const auto offered = child.receive<Offer>();
  for (size_t round = 0;; ++round) {
    if (round == 3) child.signal();
    void *block = nullptr;
    if (gpuarena_import(pool, &offered.handle, 0, &block, nullptr) != GPUARENA_OK) {
      CHECK_GE(round, 3u);
      break;
    }
    OK(gpuarena_close_import(pool, block));
  }
  child.join();
  REFUSED(try_import(pool, offered.handle), INVALID_POINTER, "has ended");
}

CASE(a_forked_child_leaves_its_parents_sharing_alone) {
  const Child child(exporter([](const Channel &) {}));
  const TestPool pool;
  const auto offered = child.receive<Offer>();
  void *imported = accept(pool, offered), *own = pool.allocate(100);
  offer(pool, own, 100, 1);
  Child([&](const Channel &) {
    gpuarena_ipc_handle handle;
    REFUSED(gpuarena_export(pool, own, &handle, nullptr), SHUT_DOWN, "forked");
    REFUSED(try_import(pool, offered.handle), SHUT_DOWN, "forked");
    OK(gpuarena_close_import(pool, imported));
    // A second generation finds no lock held.
    Child([](const Channel &) {}).join();
  }).join();
  CHECK(has_pattern(imported, size, offered.seed));
  OK(gpuarena_close_import(pool, imported));
  OK(gpuarena_close_import(pool, accept(pool, offered)));
  child.signal();
}

CASE(a_close_keeps_the_block_until_queued_work_has_finished) {
  if (has_option("backend=host")) skip("the host backend queues no work");
  const Child child([](const Channel &parent) {
    const TestPool pool;
    const Stream stream;
    const auto offered = parent.receive<Offer>();
    void *block = accept(pool, offered);
    std::atomic<bool> has_finished{false};
    Backend::get().queue(stream, [&] { usleep(100000), has_finished = true; });
    OK(gpuarena_close_import(pool, block));
    CHECK(has_finished);

    block = accept(pool, offered);
    Backend::get().queue(stream, [&] { OK(gpuarena_close_import(pool, block)); });
    Backend::get().synchronize(stream);
    CHECK(has_pattern(block, size, offered.seed));
    parent.signal();
    parent.wait();
    OK(gpuarena_trim(pool, 0));
    parent.signal();
    parent.wait();
  });
  const TestPool pool(limit_of(room));
  void *block = pool.allocate(size);
  child.send(offer(pool, block, size, 1));
  child.wait();
  pool.free(block);
  CHECK(!can_overwrite(pool, size));
  child.signal();
  child.wait();
  CHECK(can_overwrite(pool, size));
  child.signal();
}

CASE(an_exporter_answers_while_it_captures_and_while_it_waits_for_the_importer) {
  if (!has_option("backend=cuda")) skip("it needs CUDA's captures");
  constexpr int global_mode = 0;
  const Child child([](const Channel &parent) {
    const TestPool pool;
    const Stream stream;
    void *graph = nullptr, *block = nullptr;
    const auto first = parent.receive<Offer>();
    CHECK_EQ(call_cuda("cuStreamBeginCapture_v2", static_cast<void *>(stream), global_mode), 0);
    pool.allocate_and_free(100, stream);
    OK(gpuarena_import(pool, &first.handle, 0, &block, nullptr));
    OK(gpuarena_close_import(pool, block));
    CHECK_EQ(call_cuda("cuStreamEndCapture", static_cast<void *>(stream), &graph), 0);
    parent.signal();
    const auto second = parent.receive<Offer>();
    usleep(50000);
    accept(pool, second);
    parent.signal();
  });
  const TestPool pool;
  const Stream stream;
  void *graph = nullptr, *block = pool.allocate(size);
  Offer offered{{}, size, 1};
  write_pattern(block, size, 1);
  CHECK_EQ(call_cuda("cuStreamBeginCapture_v2", static_cast<void *>(stream), global_mode), 0);
  OK(gpuarena_export(pool, block, &offered.handle, nullptr));
  child.send(offered);
  child.wait();
  CHECK_EQ(call_cuda("cuStreamEndCapture", static_cast<void *>(stream), &graph), 0);

  Backend::get().queue(stream, [&] { child.send(offered), child.wait(); });
  CHECK_EQ(call_cuda("cuCtxSynchronize"), 0);
}

CASE(a_lost_context_ends_its_exports_and_imports) {
  if (!has_option("backend=cuda")) skip("only CUDA has contexts");
  const Child child([](const Channel &parent) {
    void *context = Backend::get().create_context();
    const TestPool pool;
    void *imported = accept(pool, parent.receive<Offer>());
    parent.send(offer(pool, pool.allocate(size), size, 2));
    parent.wait();
    Backend::get().destroy_context(context);
    const TestPool next;
    OK(gpuarena_close_import(pool, imported));
    parent.signal();
    parent.wait();
  });
  const TestPool pool(limit_of(room));
  void *block = pool.allocate(size);
  child.send(offer(pool, block, size, 1));
  const auto theirs = child.receive<Offer>();
  pool.free(block);
  child.signal();
  child.wait();
  CHECK(can_overwrite(pool, size));
  REFUSED(try_import(pool, theirs.handle), INVALID_POINTER, "stale");
  child.signal();
}

CASE(nothing_listens_before_the_first_export) {
  const TestPool pool;
  void *block = pool.allocate(size);
  uint64_t id = 0;
  OK(gpuarena_get_block_id(pool, block, &id));
  CHECK_EQ(named_sockets(), 0u);
  offer(pool, block, size, 1);
  offer(pool, pool.allocate(100), 100, 1);
  CHECK_EQ(named_sockets(), 1u);
}

CASE(soak_a_stopped_exporter_costs_an_error_and_then_answers_again) {
  if (soak_seconds() < 30) skip("it takes half a minute; use --soak 30");
  const Child child(exporter([](const Channel &) {}));
  const TestPool pool;
  const auto offered = child.receive<Offer>();
  CHECK(kill(child.pid, SIGSTOP) == 0 && waitpid(child.pid, nullptr, WUNTRACED) == child.pid);
  REFUSED(try_import(pool, offered.handle), NO_ANSWER, "does not answer");
  CHECK_EQ(kill(child.pid, SIGCONT), 0);
  accept(pool, offered);
  child.signal();
}
