// Every kind of block arrives in another process, under the rules that caches of handles rely on.
#include <cstring>
#include <gpuarena/ipc.hpp>

#include "docs/clusters/sharing_between_processes.h"
#include "processes.hpp"

using namespace ipc;

namespace {

// Checks each offer, and answers by writing the pattern of the next seed. An empty offer ends it.
void echo(const Channel &parent) {
  const TestPool pool(limit_of(2 * MiB));
  for (Offer next; (next = parent.receive<Offer>()).size != 0; parent.signal()) {
    void *block = accept(pool, next);
    write_pattern(block, next.size, next.seed + 1);
    CHECK_EQ(pool.stats().held_bytes, 0u);
    OK(gpuarena_close_import(pool, block));
  }
}

void expect_echo(const Child &child, const Pool &pool, void *block, size_t size) {
  child.send(offer(pool, block, size, size));
  child.wait();
  CHECK(has_pattern(block, size, size + 1));
}

bool are_equal(const gpuarena_ipc_handle &a, const gpuarena_ipc_handle &b) { return !std::memcmp(&a, &b, sizeof a); }

void *allocate_texture(const Pool &pool, size_t size) {
  gpuarena_request request = request_for(size);
  request.kind = GPUARENA_KIND_TEXTURE;
  void *block = nullptr;
  OK(pool.try_allocate(request, &block));
  return block;
}

}  // namespace

CASE(both_processes_read_and_write_blocks_of_every_size) {
  const Child child(echo);
  const TestPool pool;
  // The last has more pages than one message carries.
  for (const size_t size : {size_t{1}, size_t{300}, 20 * KiB, MiB + 1, 2 * MiB, 5 * MiB + 3, 67 * MiB}) {
    const size_t other_size = std::min(size, MiB + 1);
    void *neighbour = pool.allocate(other_size);
    write_pattern(neighbour, other_size, 0);
    expect_echo(child, pool, pool.allocate(size), size);
    CHECK(has_pattern(neighbour, other_size, 0));
  }
  child.send(Offer{});
}

CASE(a_view_arrives_with_its_pages_in_order) {
  const Child child(echo);
  const TestPool pool(limit_of(32 * MiB));
  pool.skip_on_slabs("they have no views");
  const std::vector<void *> blocks = fill(pool, 4 * MiB);
  for (size_t i = 0; i < blocks.size(); i += 2) pool.free(blocks[i]);
  void *view = pool.allocate(15 * MiB);
  CHECK_EQ(pool.stats().views, 1u);
  expect_echo(child, pool, view, 15 * MiB);
  child.send(Offer{});
}

CASE(blocks_under_each_check_are_shared) {
  const Child child(echo);
  for (const char *check : {"guard_bytes", "poison", "guard_pages"}) {
    if (has_option("pages=slabs") && !std::strcmp(check, "guard_pages")) continue;
    const TestPool pool(check);
    void *block = pool.allocate(3 * MiB + 5);
    expect_echo(child, pool, block, 3 * MiB + 5);
    pool.free(block);
  }
  child.send(Offer{});
}

CASE(a_pinned_block_is_shared) {
  const Child child(echo);
  const TestPool pool;
  if (!(pool.info().capabilities & GPUARENA_HAS_HOST_PAGES)) skip("the driver has no host pages");
  void *block = pool.allocate(3 * MiB, nullptr, GPUARENA_HOST);
  expect_echo(child, pool, block, 3 * MiB);
  child.send(Offer{});
}

CASE(an_exported_texture_stays_where_it_is) {
  const Child child(echo);
  const TestPool pool("fallback," + limit_of(capacity));
  if (!(pool.info().capabilities & GPUARENA_HAS_MOVES)) skip("blocks cannot move in this pool");
  void *exported = allocate_texture(pool, 4 * MiB), *other = allocate_texture(pool, 6 * MiB);
  expect_echo(child, pool, exported, 4 * MiB);
  size_t moved = 0;
  OK(gpuarena_evict(pool, capacity, &moved));
  CHECK_EQ(moved, 6 * MiB);
  OK(gpuarena_offload(pool, nullptr, 0, &moved));
  CHECK_EQ(moved, 0u);
  expect_echo(child, pool, exported, 4 * MiB);

  expect_echo(child, pool, other, 6 * MiB);
  OK(gpuarena_restore(pool, nullptr, &moved));
  CHECK_EQ(moved, 0u);
  child.send(Offer{});

  pool.free(exported);
  OK(gpuarena_trim(pool, SIZE_MAX));
  void *next = allocate_texture(pool, 4 * MiB);
  OK(gpuarena_offload(pool, nullptr, GPUARENA_DISCARD, &moved));
  CHECK_EQ(moved, 4 * MiB);
  gpuarena_ipc_handle handle;
  REFUSED(gpuarena_export(pool, next, &handle, nullptr), INVALID_ARGUMENT, "restore it");
}

CASE(a_handle_and_an_id_last_as_long_as_their_block) {
  const TestPool pool;
  gpuarena_ipc_handle first, again, next;
  uint64_t first_id = 0, id = 0;
  size_t distance = 0;
  void *block = pool.allocate(3 * MiB);
  OK(gpuarena_get_block_id(pool, block, &first_id));
  OK(gpuarena_export(pool, block, &first, nullptr));
  OK(gpuarena_export(pool, offset(block, 3 * MiB - 1), &again, &distance));
  OK(gpuarena_get_block_id(pool, offset(block, 77), &id));
  CHECK(are_equal(first, again) && distance == 3 * MiB - 1 && id == first_id && id != 0);
  CHECK(gpuarena_is_ipc_handle(&first) && !gpuarena_is_ipc_handle(nullptr));

  pool.free(block);
  CHECK(pool.allocate(3 * MiB) == block);
  OK(gpuarena_export(pool, block, &next, nullptr));
  OK(gpuarena_get_block_id(pool, block, &id));
  CHECK(!are_equal(first, next) && id != first_id);
  REFUSED(try_import(pool, first), INVALID_POINTER, "stale");
}

CASE(imports_of_one_handle_share_a_pointer_and_are_counted) {
  const Child child([](const Channel &parent) {
    const TestPool pool;
    const auto offered = parent.receive<Offer>();
    void *block = accept(pool, offered, GPUARENA_IMPORT_WEAK), *base = nullptr;
    CHECK(accept(pool, offered) == block && accept(pool, offered, GPUARENA_IMPORT_WEAK) == block);
    size_t size = 0;
    uint64_t id = 0;
    OK(gpuarena_find_import(pool, offset(block, offered.size - 1), &base, &size, &id));
    CHECK(base == block && size == offered.size && id != 0);
    REFUSED(gpuarena_find_import(pool, offset(block, size), nullptr, nullptr, nullptr), INVALID_POINTER, "no open import");
    REFUSED(gpuarena_deallocate(pool, block, nullptr), INVALID_POINTER, "");
    REFUSED(gpuarena_close_import(pool, offset(block, 1)), INVALID_POINTER, "not an open import");
    for (int opens = 3; opens > 0; --opens) {
      CHECK(has_pattern(block, size, offered.seed));
      OK(gpuarena_close_import(pool, block));
    }
    REFUSED(gpuarena_close_import(pool, block), INVALID_POINTER, "not an open import");
    OK(gpuarena_close_import(pool, nullptr));
    parent.signal();
  });
  const TestPool pool;
  child.send(offer(pool, pool.allocate(5000), 5000, 1));
  child.wait();
}

CASE(the_cpp_classes_export_and_import) {
  const auto make_pool = [] { return Backend::get(), gpuarena::pool(pool_options().c_str()); };
  const Child child([&](const Channel &parent) {
    const auto handle = parent.receive<gpuarena::ipc_handle>();
    gpuarena::imported_block first(make_pool(), handle);
    gpuarena::imported_block moved = std::move(first);
    CHECK(!first.data() && moved.size() == 4000 && has_pattern(moved.data(), 4000, 9));
    moved.reset();
    parent.signal();
    parent.wait();
    try {
      gpuarena::imported_block stale(make_pool(), handle);
      CHECK(!"an exception");
    } catch (const gpuarena::error &error) {
      CHECK_EQ(error.status(), GPUARENA_INVALID_POINTER);
    }
    parent.signal();
  });
  const gpuarena::pool pool = make_pool();
  gpuarena::buffer block(pool, 4000, nullptr);
  write_pattern(block.data(), 4000, 9);
  child.send(gpuarena::export_block(pool, block.data()));
  child.wait();
  block.reset();
  child.signal();
  child.wait();
}

CASE(the_page_on_clusters_shares_a_block) {
  TestPool().skip_on_slabs("a process cannot open its own slab");
  const gpuarena::pool pool(pool_options().c_str()), other_pool(pool_options().c_str());
  void *block = pool.allocate(4000, nullptr);
  write_pattern(block, 4000, 3);
#include "docs/clusters/sharing_between_processes.inc"
  CHECK(values != block && has_pattern(values, 4000, 3));
}
