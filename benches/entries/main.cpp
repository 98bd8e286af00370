// What a warm allocate and free cost through each entry point, beside the plain one on the same kind of stream.
#include <atomic>
#include <barrier>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "../platforms.hpp"
#include "entries.hpp"

namespace bench {
namespace {

constexpr char usage[] = R"(Usage: bench_entries [--host] [FACTOR]
       bench_entries --count
--host needs no GPU. FACTOR multiplies every time slice. --count is for the script count-instructions.
)";

constexpr size_t most_threads = 16, pairs_to_count = 4096;
constexpr int rounds = 7;
constexpr double usual_slice = 0.015;

// The same threads make every measurement, each on its own stream, so that no stream's cache changes hands.
class Table {
 public:
  Table(const Platform &platform, double slice) : platform_(platform), slice_(slice) {}

  void work(size_t thread) {
    platform_.attach_thread();
    subjects_.for_each_kind(platform_.stream(thread),
                            [&](const char *title, Kind kind, void *stream) { section(title, kind, thread, stream); });
  }

 private:
  using Samples = std::vector<std::vector<double>>;

  void section(const char *title, Kind kind, size_t thread, void *stream) {
    const Samples one = measure(kind, 1, thread, stream), many = measure(kind, most_threads, thread, stream);
    if (thread != 0) return;
    std::printf("\n%-34s %9s %6s %6zu threads %6s\n", title, "1 thread", "ratio", most_threads, "ratio");
    for (size_t row = 0; row < entries_.size(); ++row) {
      if (!(entries_[row].kinds & kind)) continue;
      const double alone = quantile(one[row], 0.5), together = quantile(many[row], 0.5);
      std::printf("  %-32s %9.1f %6.2f %14.1f %6.2f\n", entries_[row].name, alone, alone / quantile(one[0], 0.5),
                  together, together / quantile(many[0], 0.5));
    }
  }

  // Each round visits every entry, so that a slow spell of the machine affects them alike. The first only warms up.
  Samples measure(Kind kind, size_t threads, size_t thread, void *stream) {
    Samples samples(entries_.size());
    for (int round = 0; round <= rounds; ++round) {
      for (size_t row = 0; row < entries_.size(); ++row) {
        if (!(entries_[row].kinds & kind)) continue;
        if (thread == 0) pairs_ = 0, watch_ = {};
        everyone_.arrive_and_wait();
        if (thread < threads) pairs_ += entries_[row].run(stream, SIZE_MAX, slice_ - watch_.seconds());
        everyone_.arrive_and_wait();
        if (thread == 0 && round > 0) samples[row].push_back(Lap{pairs_, watch_.seconds() * threads}.ns_per_call());
      }
    }
    return samples;
  }

  const Platform &platform_;
  const double slice_;
  Subjects subjects_;
  const std::vector<Entry> entries_ = entries(subjects_);
  std::barrier<> everyone_{most_threads};
  std::atomic<size_t> pairs_;
  Stopwatch watch_;
};

// A failure ends the process, since the other threads would wait at the barrier for ever.
template <class Body>
void or_exit(Body body) try {
  body();
} catch (const std::exception &failure) {
  std::fprintf(stderr, "bench_entries: %s\n", failure.what());
  std::_Exit(1);
}

void time_entries(const Platform &platform, const std::string &device, double factor) {
  std::printf("ns that a thread takes to allocate and free 4 KiB; %u CPUs, %s\n", std::thread::hardware_concurrency(),
              device.c_str());
  Table table(platform, usual_slice * factor);
  std::vector<std::jthread> threads;
  for (size_t i = 0; i < most_threads; ++i) threads.emplace_back([&, i] { or_exit([&] { table.work(i); }); });
}

// count-instructions has callgrind count each call of this function, which it finds by name.
extern "C" [[gnu::noipa]] size_t counted_pairs(const Entry &entry, void *stream) {
  return entry.run(stream, pairs_to_count, HUGE_VAL);
}

// Prints a line for each call of `counted_pairs`.
void count_entries(const Platform &platform) {
  Subjects subjects;
  subjects.for_each_kind(platform.stream(0), [&](const char *title, Kind kind, void *stream) {
    for (const Entry &entry : entries(subjects)) {
      if (!(entry.kinds & kind)) continue;
      entry.run(stream, pairs_to_count, HUGE_VAL);
      std::printf("%s\t%s\t%zu\n", title, entry.name, counted_pairs(entry, stream));
    }
  });
}

}  // namespace
}  // namespace bench

int main(int argc, char **argv) {
  using namespace bench;
  const std::string mode = argc > 1 ? argv[1] : "";
  const bool counts = mode == "--count", host = counts || mode == "--host";
  const double factor = argc > 1 + host ? std::atof(argv[1 + host]) : 1;
  if (argc > 2 + host - counts || !(factor > 0)) return std::fputs(usage, stderr), 2;
  const auto device = host ? "the host backend" : gpu_name();
  if (!device) return std::puts("skipped: no GPU; --host measures without one"), 77;
  // The default pool takes its options from the environment alone.
  const char *given = std::getenv("GPUARENA_OPTIONS");
  if (host) setenv("GPUARENA_OPTIONS", ("backend=host," + std::string(given ? given : "")).c_str(), 1);
  or_exit([&] {
    const auto platform = host ? host_platform() : cuda_platform();
    counts ? count_entries(*platform) : time_entries(*platform, *device, factor);
  });
}
