// The C++ programs that whole_programs.py compares, and the memory that they have without gpuarena.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace bench {

// Blocks in the order of the default stream. Those that are live go with it.
class Memory {
 public:
  virtual ~Memory() = default;
  // Throws past the limit.
  virtual void *allocate(size_t size) = 0;
  virtual void release(void *block) = 0;
};

// `allocator` is one of gpuarena_bench's names, and a `limit` of 0 means none.
std::shared_ptr<Memory> device_memory_of(const std::string &allocator, size_t limit);
std::shared_ptr<Memory> pinned_memory_of(const std::string &allocator);

// Runs a program from its start to its end, and returns a digest of its result. The allocator lasts from run to run.
using Run = std::function<uint64_t()>;

Run o2_frames(const std::string &allocator, size_t limit);
Run cycles_render(const std::string &allocator, size_t limit);
Run thrust_sorts(const std::string &allocator, size_t limit);

}  // namespace bench
