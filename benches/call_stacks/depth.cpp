// What the option call_stacks adds to a warm allocation and its free, at several depths.
#include <gpuarena/gpuarena.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>

namespace {

constexpr int pairs = 20'000, rounds = 15;

// Each depth is a function of its own, so that every frame has another return address, as in a real program.
template <int Depth>
[[gnu::noipa]] double nanoseconds_at(gpuarena_pool *pool) {
  if constexpr (Depth > 1) {
    const volatile double time = nanoseconds_at<Depth - 1>(pool);
    return time;
  }
  const auto start = std::chrono::steady_clock::now();
  for (int pair = 0; pair < pairs; ++pair) {
    void *block = nullptr;
    if (gpuarena_allocate(pool, 4096, nullptr, &block) || gpuarena_deallocate(pool, block, nullptr)) std::abort();
  }
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / pairs;
}

double median(double (*measure)(gpuarena_pool *), gpuarena_pool *pool) {
  double times[rounds];
  for (double &time : times) time = measure(pool);
  std::sort(times, times + rounds);
  return times[rounds / 2];
}

}  // namespace

int main(int argc, char **argv) {
  std::printf("%-32s ns for an allocation and its free, at depths of 5, 30 and 100\n", "options");
  for (const char *options : {"call_stacks=false", "call_stacks", "call_stacks,trace=/dev/null"}) {
    gpuarena_pool *pool = nullptr;
    const gpuarena_status status = gpuarena_pool_create((std::string(argc > 1 ? argv[1] : "") + "," + options).c_str(), &pool);
    if (status != GPUARENA_OK) {
      std::puts(gpuarena_last_error());
      return status == GPUARENA_NO_DRIVER || status == GPUARENA_NO_DEVICE ? 77 : 1;
    }
    std::printf("%-32s", options);
    for (const auto measure : {nanoseconds_at<5>, nanoseconds_at<30>, nanoseconds_at<100>}) std::printf(" %7.0f", median(measure, pool));
    std::puts("");
    gpuarena_pool_destroy(pool);
  }
}
