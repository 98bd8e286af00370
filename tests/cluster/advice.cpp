// A pool that maps pages names `pages=slabs` once MPI is loaded. An empty library stands in for MPI.
#include <dlfcn.h>

#include <vector>

#include "harness/pool.hpp"

using namespace harness;

namespace {

std::vector<std::string> messages;

void start(bool with_mpi) {
  gpuarena_set_log_callback([](const char *message, void *) { messages.push_back(message); }, nullptr);
  if (with_mpi) CHECK(dlopen("libmpi.so.40", RTLD_NOW));
}

void expect_advice() {
  CHECK_EQ(messages.size(), 1u);
  CHECK(messages[0].find("GPUARENA_OPTIONS=pages=slabs") != std::string::npos);
}

}  // namespace

CASE(the_first_block_brings_the_advice_and_no_later_one) {
  start(true);
  const Pool pool("reserve=8MiB"), other;
  pool.allocate(100);
  expect_advice();
  pool.allocate(64 * MiB), other.allocate(100);
  expect_advice();
}

CASE(mpi_that_is_loaded_later_is_seen_when_the_pool_grows) {
  start(false);
  const Pool pool;
  pool.allocate(100);
  CHECK(messages.empty());
  start(true);
  pool.allocate(64 * MiB);
  expect_advice();
}

CASE(a_pool_that_chose_or_needs_nothing_gets_none) {
  start(true);
  for (const char *options : {"pages=slabs", "pages=virtual", "backend=host"}) Pool(options).allocate(100);
  CHECK(messages.empty());
}
