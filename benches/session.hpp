// What a contender is given, and what it hands back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace bench {

constexpr size_t KiB = size_t{1} << 10, MiB = size_t{1} << 20, GiB = size_t{1} << 30;

// The peers have no registered streams, so their raw figures stand for both.
enum class StreamKind { Default, Registered, Raw };

inline const char *name_of(StreamKind kind) {
  return kind == StreamKind::Default ? "default" : kind == StreamKind::Registered ? "registered" : "raw";
}

// One call, on the block in `slot`. A free carries its size because RMM asks for it.
struct Call {
  uint64_t size;
  uint32_t slot;
  bool frees;
};

// Calls worked out beforehand, so that a timed loop does nothing else. Every block is freed by the end.
struct Script {
  std::string name;
  std::vector<Call> calls;
  uint32_t slots = 0;
  size_t peak_live = 0;
};

// Streams and kernels: a GPU's, or none.
class Platform {
 public:
  static constexpr size_t most_streams = 1024;

  virtual ~Platform() = default;
  virtual bool has_gpu() const = 0;
  // Creates the stream at the first call, which no other call for that index may overlap.
  virtual void *stream(size_t index) const = 0;
  // Makes the device current on a new thread.
  virtual void attach_thread() const = 0;
  // Queues a kernel that writes the whole block, narrow enough for four to run side by side.
  virtual void launch_writer(void *block, size_t size, void *stream) const = 0;
  // Queues a write of the whole block at the full rate of the device.
  virtual void fill(void *block, size_t size, void *stream) const = 0;
  virtual void synchronize() const = 0;
};

struct Figure {
  std::string metric, subject, stream;
  std::optional<double> value;
  std::string note;
};

struct Session {
  const Platform &platform;
  std::string pool_options;
  const std::vector<Script> &traces;
  std::function<bool(const std::string &workload)> wants;
  std::vector<StreamKind> kinds;
  // Multiplies every time slice.
  double patience;
  std::function<void(const Figure &)> report;
};

// What a contender can do, and what it may tell. Each one hides the members that differ for it.
struct ContenderDefaults {
  // It keeps freed memory, so it has a warm state and a limit.
  static constexpr bool caches = true;
  // It takes all its memory at creation, so that it has no cold state and no footprint to speak of.
  static constexpr bool preallocates = false;
  static constexpr bool is_gpuarena = false;

  void register_stream(void *) {}
  std::optional<size_t> peak_held() { return std::nullopt; }
  std::optional<size_t> mapping_calls() { return std::nullopt; }
};

void run_gpuarena(const Session &);
void run_gpuarena_in_rmm(const Session &);
void run_cuda_malloc(const Session &);
void run_cuda_malloc_async(const Session &);
void run_rmm_pool(const Session &);
void run_rmm_arena(const Session &);

}  // namespace bench
