// The O2 adapter on the host backend, through a pointer to each version of its base class.
#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "adapters/throws.hpp"
#include "adapters/framework_bases.hpp"
#include "docs/o2/top.h"

using namespace gpuarena;

namespace {

constexpr std::uint64_t iteration = make_tag("ITSITER0"), sorting = make_tag("ITSSORT");
const char* const small_host = "backend=host,limit=64MiB,host_limit=64MiB";

template <class Base>
struct fixture {
  o2_allocator<Base> adapter{small_host};
  Base& base = adapter;
  pool memory = adapter.get_pool();

  char* take(std::size_t size, unsigned type) { return static_cast<char*>(base.allocate(size, type)); }
  std::uint64_t live() const { return memory.stats().live_blocks + memory.stats(GPUARENA_HOST).live_blocks; }
};

}  // namespace

#define CASE_ON_BOTH_BASES(name)  \
  template <class Fixture>        \
  static void name##_on(Fixture); \
  CASE(name) {                    \
    name##_on(fixture<its_base>{});    \
    name##_on(fixture<itsmft_base>{}); \
  }                               \
  template <class Fixture>        \
  static void name##_on(Fixture o2)

CASE_ON_BOTH_BASES(the_type_chooses_the_memory) {
  const auto flags = [&](void* ptr) { return o2.memory.block_info(ptr).flags; };
  // With no type set, the newer base asks for host memory. The older leaves that to the adapter.
  const std::uint32_t unset = std::is_same_v<decltype(o2.base), its_base&> ? 0 : GPUARENA_HOST;
  CHECK_EQ(flags(o2.base.allocate(4)), unset);
  o2.base.setType(o2_gpu);
  CHECK_EQ(flags(o2.adapter.allocate(4)), 0);
  o2.base.pushTagOnStack(iteration);
  CHECK_EQ(flags(o2.take(4, o2_gpu)), 0);
  CHECK_EQ(flags(o2.take(4, o2_host)), GPUARENA_HOST);
  CHECK_EQ(flags(o2.take(4, o2_gpu | o2_stack)), GPUARENA_STACK);
  CHECK_EQ(flags(o2.adapter.allocate(4, o2_host | o2_stack)), GPUARENA_HOST | GPUARENA_STACK);
}

CASE_ON_BOTH_BASES(a_pop_frees_only_the_stack_blocks_of_its_scope) {
  o2.take(10, o2_gpu | o2_stack);
  o2.base.pushTagOnStack(iteration);
  o2.take(20, o2_gpu | o2_stack);
  o2.base.pushTagOnStack(iteration);
  o2.take(40, o2_gpu | o2_stack);
  o2.take(80, o2_host | o2_stack);
  o2.take(160, o2_gpu);
  o2.base.popTagOffStack(iteration);
  CHECK_EQ(o2.memory.stats().live_bytes, 190);
  CHECK_EQ(o2.memory.stats(GPUARENA_HOST).live_bytes, 0);
  o2.base.popTagOffStack(iteration);
  CHECK_EQ(o2.memory.stats().live_bytes, 170);
}

CASE_ON_BOTH_BASES(a_wrong_pop_throws_and_changes_nothing) {
  CHECK_THROWS(std::runtime_error, "ITSITER0", o2.base.popTagOffStack(iteration));
  o2.base.pushTagOnStack(iteration);
  o2.take(8, o2_gpu | o2_stack);
  CHECK_THROWS(std::runtime_error, "ITSSORT", o2.base.popTagOffStack(sorting));
  CHECK_EQ(o2.live(), 1);
  o2.base.popTagOffStack(iteration);
  CHECK_EQ(o2.live(), 0);
}

CASE_ON_BOTH_BASES(freeing_what_is_not_a_block_is_silent) {
  char foreign = 0;
  char* block = o2.take(4096, o2_gpu);
  for (char* wrong : {static_cast<char*>(nullptr), &foreign, block + 512}) o2.base.deallocate(wrong, 1);
  CHECK_EQ(o2.live(), 1);
  o2.base.deallocate(block, 4096);
  o2.base.deallocate(block, 4096);
  CHECK(o2.take(4096, o2_gpu) != o2.take(4096, o2_gpu));
}

CASE_ON_BOTH_BASES(failure_to_allocate_is_a_runtime_error) {
  CHECK_THROWS(std::runtime_error, "limit", o2.take(65 * MiB, o2_gpu));
  CHECK_THROWS(std::runtime_error, "limit", o2.take(65 * MiB, o2_host));
  CHECK(o2.take(60 * MiB, o2_gpu));
  CHECK_THROWS(std::runtime_error, "limit", decltype(o2.adapter)("limt=1"));
}

CASE_ON_BOTH_BASES(release_all_frees_everything_and_clears_the_tags) {
  o2.base.pushTagOnStack(iteration);
  for (unsigned type : {o2_gpu, o2_host, o2_gpu | o2_stack, o2_host | o2_stack}) o2.take(MiB, type);
  o2.adapter.releaseAll();
  CHECK_EQ(o2.live(), 0);
  CHECK_THROWS(std::runtime_error, "", o2.base.popTagOffStack(iteration));
}

CASE_ON_BOTH_BASES(early_late_and_missing_frees_lose_and_leak_nothing) {
  struct block {
    char* ptr;
    std::size_t size;
    char mark;
  };
  std::mt19937 random(1);
  std::vector<block> late;
  for (int frame = 0; frame < 1000; ++frame) {
    o2.base.pushTagOnStack(iteration);
    std::vector<block> kept;
    for (int i = 1; i <= 24; ++i) {
      const std::size_t size = 512 << random() % 4;
      const block made{o2.take(size, o2_stack | (i % 4 ? o2_gpu : o2_host)), size, static_cast<char>(i)};
      std::memset(made.ptr, made.mark, size);
      if (random() % 3 == 0) {
        o2.base.deallocate(made.ptr, size);
      } else {
        kept.push_back(made);
      }
      // By now the last frame's addresses belong to this frame's blocks.
      if (i >= 8 && !late.empty()) {
        o2.base.deallocate(late.back().ptr, late.back().size);
        late.pop_back();
      }
    }
    for (const block& live : kept) {
      CHECK(o2.memory.block_info(live.ptr).base == live.ptr);
      CHECK_EQ(std::count(live.ptr, live.ptr + live.size, live.mark), live.size);
      if (random() % 2) late.push_back(live);
    }
    o2.base.popTagOffStack(iteration);
    CHECK_EQ(o2.live(), 0);
  }
  CHECK(o2.memory.stats().peak_held_bytes <= 4 * MiB);
}

CASE_ON_BOTH_BASES(threads_share_one_tag_stack) {
  o2.base.pushTagOnStack(iteration);
  harness::on_threads(4, [&](size_t) {
    // On the adapter, because the older base passes the type through a member that threads would share.
    for (int i = 0; i < 1000; ++i) o2.adapter.allocate(4, o2_gpu | o2_stack);
  });
  CHECK_EQ(o2.live(), 4000);
  o2.base.popTagOffStack(iteration);
  CHECK_EQ(o2.live(), 0);
}

namespace o2::its {
using ExternalAllocator = its_base;
}

CASE(the_port_on_the_page_gives_the_tracker_an_allocator) {
  struct {
    void setGPUAllocator(std::shared_ptr<its_base> given) { allocator = std::move(given); }
    std::shared_ptr<its_base> allocator;
  } storage, *tracker = &storage;
#include "docs/o2/top.inc"
  void* block = tracker->allocator->allocate(100);
  gpuarena_pool* owner = nullptr;
  OK(gpuarena_pool_of(block, &owner));
  // The base class has no virtual destructor, but the shared pointer knows the adapter's.
  tracker->allocator.reset();
  CHECK(gpuarena_pool_of(block, &owner) != GPUARENA_OK);
}
