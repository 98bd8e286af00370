// Bad handles, other users, and memory that cannot be shared.
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cinttypes>
#include <cstring>

#include "processes.hpp"

using namespace ipc;

namespace {

constexpr uid_t nobody = 65534;

// The layout that src/ipc/handle.rs gives a handle.
struct Words {
  uint64_t mark, backend, process, exporter[2], secret[2], sum;
};

Words words_of(const gpuarena_ipc_handle &handle) {
  Words words;
  std::memcpy(&words, &handle, sizeof words);
  return words;
}

// Connects to the handle's exporter as the library would, and returns whether a request gets an answer.
bool is_answered(const gpuarena_ipc_handle &handle) {
  const Words words = words_of(handle);
  sockaddr_un name{};
  name.sun_family = AF_UNIX;
  const int length =
      std::snprintf(name.sun_path + 1, 100, "gpuarena-%016" PRIx64 "%016" PRIx64, words.exporter[0], words.exporter[1]);
  const int end = socket(AF_UNIX, SOCK_SEQPACKET, 0);
  CHECK_EQ(connect(end, reinterpret_cast<sockaddr *>(&name), offsetof(sockaddr_un, sun_path) + 1 + length), 0);
  uint64_t message[32] = {1, 1, 1, words.secret[0], words.secret[1]};
  const bool answered = send(end, message, 40, MSG_NOSIGNAL) == 40 && recv(end, message, sizeof message, 0) > 0;
  close(end);
  return answered;
}

void limit_descriptors(rlim_t most) {
  rlimit limit{};
  CHECK_EQ(getrlimit(RLIMIT_NOFILE, &limit), 0);
  limit.rlim_cur = most;
  CHECK_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

}  // namespace

CASE(a_handle_with_any_bit_changed_is_refused) {
  const TestPool pool;
  const Offer offered = offer(pool, pool.allocate(100), 100, 1);
  for (size_t bit = 0; bit < 512; ++bit) {
    gpuarena_ipc_handle damaged = offered.handle;
    damaged.bytes[bit / 8] ^= 1 << bit % 8;
    REFUSED(try_import(pool, damaged), INVALID_ARGUMENT, "damaged");
  }
  REFUSED(try_import(pool, gpuarena_ipc_handle{}), INVALID_ARGUMENT, "not gpuarena's");

  Words guess = words_of(offered.handle);
  ++guess.secret[1], ++guess.sum;
  gpuarena_ipc_handle guessed;
  std::memcpy(&guessed, &guess, sizeof guessed);
  REFUSED(try_import(pool, guessed), INVALID_POINTER, "stale");
}

CASE(bad_arguments_are_refused) {
  const TestPool pool;
  void *block = pool.allocate(1000), *imported = nullptr;
  gpuarena_ipc_handle handle;
  size_t distance = 0;
  uint64_t id = 0;
  REFUSED(gpuarena_export(pool, offset(block, 1), &handle, nullptr), INVALID_POINTER, "pass its start");
  REFUSED(gpuarena_export(pool, offset(block, 1000), &handle, &distance), INVALID_POINTER, "no live block");
  REFUSED(gpuarena_export(pool, nullptr, &handle, nullptr), INVALID_POINTER, "");
  REFUSED(gpuarena_export(pool, block, nullptr, nullptr), INVALID_ARGUMENT, "`handle` is NULL");
  REFUSED(gpuarena_export(nullptr, block, &handle, nullptr), INVALID_ARGUMENT, "`pool` is NULL");
  REFUSED(gpuarena_get_block_id(pool, &id, &id), INVALID_POINTER, "no live block");
  OK(gpuarena_export(pool, block, &handle, nullptr));
  REFUSED(try_import(pool, handle, 2), INVALID_ARGUMENT, "flags");
  REFUSED(gpuarena_import(pool, nullptr, 0, &imported, nullptr), INVALID_ARGUMENT, "`handle` is NULL");
  REFUSED(gpuarena_import(pool, &handle, 0, nullptr, nullptr), INVALID_ARGUMENT, "`ptr` is NULL");
  if (!has_option("backend=host")) REFUSED(try_import(Pool("backend=host"), handle), INVALID_ARGUMENT, "backend=cuda");
}

CASE(another_users_process_is_refused_at_both_ends) {
  if (geteuid() != 0) skip("only root can start another user's process");
  const Child child([](const Channel &parent) {
    const TestPool pool;
    const auto offered = parent.receive<Offer>();
    CHECK(is_answered(offered.handle));
    if (setuid(nobody) != 0) fail(__FILE__, __LINE__, "cannot become another user");
    REFUSED(try_import(pool, offered.handle), NOT_PERMITTED, "another user");
    CHECK(!is_answered(offered.handle));
    parent.signal();
  });
  const TestPool pool;
  child.send(offer(pool, pool.allocate(100), 100, 1));
  child.wait();
}

CASE(memory_that_is_private_to_a_process_is_refused) {
  const TestPool pool("pages=slabs,host_pages=slabs");
  gpuarena_ipc_handle handle;
  const char *why = has_option("backend=hip") ? "cannot share" : "private";
  REFUSED(gpuarena_export(pool, pool.allocate(100, nullptr, GPUARENA_HOST), &handle, nullptr), UNSUPPORTED, why);
  if (!has_option("backend=cuda")) REFUSED(gpuarena_export(pool, pool.allocate(100), &handle, nullptr), UNSUPPORTED, why);
  CHECK_EQ(named_sockets(), 0u);
}

CASE(the_drivers_own_ipc_refuses_our_handles) {
  if (!has_option("backend=cuda")) skip("it needs CUDA's legacy IPC");
  const Child child([](const Channel &parent) {
    Backend::get();
    for (int round = 0; round < 100; ++round) {
      void *block = nullptr;
      CHECK_NE(call_cuda("cuIpcOpenMemHandle_v2", &block, parent.receive<Offer>().handle, 1u), 0);
    }
    parent.signal();
  });
  const TestPool pool;
  for (size_t round = 0; round < 100; ++round) child.send(offer(pool, pool.allocate(100), 100, round));
  child.wait();
}

CASE(imports_need_few_descriptors_and_a_shortage_changes_nothing) {
  constexpr size_t blocks = 150, large = 16 * MiB;
  const Child child([](const Channel &parent) {
    const TestPool pool;
    const auto first = parent.receive<Offer>();
    OK(gpuarena_close_import(pool, accept(pool, first)));
    const size_t before = open_descriptors();
    if (!pool.has_slabs()) {
      limit_descriptors(before + 1);
      REFUSED(try_import(pool, first.handle), OUT_OF_MEMORY, "ulimit -n");
    }
    limit_descriptors(before + 48);
    std::vector<void *> imports = {accept(pool, first)};
    while (imports.size() <= blocks) imports.push_back(accept(pool, parent.receive<Offer>()));
    for (void *block : imports) OK(gpuarena_close_import(pool, block));
    CHECK_EQ(open_descriptors(), before);
    parent.signal();
  });
  const TestPool pool;
  child.send(offer(pool, pool.allocate(large), large, 0));
  for (size_t seed = 1; seed <= blocks; ++seed) child.send(offer(pool, pool.allocate(1000), 1000, seed));
  child.wait();
}
