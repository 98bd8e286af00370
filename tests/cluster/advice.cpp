// A pool that maps pages names `pages=slabs` once MPI is loaded. An empty library stands in for MPI.
#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include "harness/pool.hpp"

using namespace harness;

namespace {

void load_mpi() { CHECK(dlopen("libmpi.so.40", RTLD_NOW)); }

// Returns what `body` writes to standard error.
std::string said_by(const std::function<void()> &body) {
  int ends[2];
  CHECK(pipe2(ends, O_NONBLOCK) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
  body();
  char text[1000] = {};
  return read(ends[0], text, sizeof text - 1) > 0 ? text : "";
}

bool is_advice(const std::string &text) { return text.find("GPUARENA_OPTIONS=pages=slabs") != std::string::npos; }

}  // namespace

CASE(the_first_page_brings_the_advice_and_no_later_one) {
  load_mpi();
  CHECK(is_advice(said_by([] { Pool("reserve=8MiB"); })));
  CHECK(dlopen("libanl.so.1", RTLD_NOW));
  CHECK(said_by([] { Pool().allocate(64 * MiB); }).empty());
}

CASE(mpi_that_is_loaded_later_is_seen_when_the_pool_grows) {
  const Pool pool;
  CHECK(said_by([&] { pool.allocate(100); }).empty());
  load_mpi();
  CHECK(is_advice(said_by([&] { pool.allocate(64 * MiB); })));
}

CASE(a_pool_that_chose_or_needs_nothing_gets_none) {
  load_mpi();
  for (const char *options : {"pages=slabs", "pages=virtual", "backend=host"})
    CHECK(said_by([&] { Pool(options).allocate(100); }).empty());
}

CASE(under_the_preload_only_a_pool_of_the_programs_own_gets_it) {
  if (!dlopen("libgpuarena_preload.so", RTLD_NOW | RTLD_NOLOAD)) skip("it needs the preload");
  load_mpi();
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context = nullptr, *block = nullptr;
  const auto call = [&](const char *name, auto... arguments) {
    CHECK(reinterpret_cast<int (*)(decltype(arguments)...)>(dlsym(driver, name))(arguments...) == 0);
  };
  call("cuInit", 0u), call("cuDevicePrimaryCtxRetain", &context, 0), call("cuCtxSetCurrent", context);
  CHECK(said_by([&] { call("cuMemAlloc_v2", &block, MiB); }).empty());
  gpuarena_pool *owner = nullptr;
  OK(gpuarena_pool_of(block, &owner));
  CHECK(is_advice(said_by([] { Pool().allocate(100); })));
}
