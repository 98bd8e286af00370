// gpuarena, through the C ABI of the shared library.
#include <gpuarena/gpuarena.h>

#include "workloads.hpp"

namespace bench {
namespace {

class Gpuarena : public ContenderDefaults {
 public:
  static constexpr bool is_gpuarena = true;

  Gpuarena(const Session &session, size_t limit) {
    std::string options = session.pool_options;
    if (limit != 0) options += ",limit=" + std::to_string(limit);
    check(gpuarena_pool_create(options.c_str(), &pool_));
  }
  Gpuarena(const Gpuarena &) = delete;
  ~Gpuarena() { gpuarena_pool_destroy(pool_); }

  void *allocate(size_t size, void *stream) {
    void *pointer;
    check(gpuarena_allocate(pool_, size, stream, &pointer));
    return pointer;
  }
  void deallocate(void *pointer, size_t, void *stream) { check(gpuarena_deallocate(pool_, pointer, stream)); }
  void register_stream(void *stream) { check(gpuarena_register_stream(pool_, stream)); }
  std::optional<size_t> peak_held() { return stats().peak_held_bytes; }
  std::optional<size_t> mapping_calls() { return stats().mapping_calls; }

  gpuarena_stats stats() {
    gpuarena_stats stats{};
    stats.struct_size = sizeof stats;
    check(gpuarena_get_stats(pool_, 0, &stats));
    return stats;
  }

 private:
  static void check(gpuarena_status status) {
    if (__builtin_expect(status != GPUARENA_OK, 0)) throw std::runtime_error(gpuarena_last_error());
  }

  gpuarena_pool *pool_ = nullptr;
};

}  // namespace

void run_gpuarena(const Session &session) {
  run_workloads<Gpuarena>(session);
  run_gpuarena_in_rmm(session);
}

}  // namespace bench
