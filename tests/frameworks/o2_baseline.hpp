// An O2-style allocator without gpuarena, which takes each block from a `Source` and keeps the scopes itself.
#pragma once

#include <algorithm>
#include <gpuarena/o2.hpp>
#include <mutex>
#include <unordered_map>

#include "adapters/framework_bases.hpp"

namespace frameworks {

// A `Source` has `allocate(size, pinned)` and `release(ptr, pinned)`. Its `wait()` is called before a free or a pop, and
// must wait for the GPU unless `release` does.
template <class Source>
class Baseline final : public its_base {
 public:
  explicit Baseline(Source source) : source_(std::move(source)) {}

  void* allocate(size_t size) override {
    const bool pinned = getType() & gpuarena::o2_host;
    void* ptr = source_.allocate(size, pinned);
    const std::lock_guard lock(mutex_);
    is_pinned_[ptr] = pinned;
    if (getType() & gpuarena::o2_stack) scopes_.back().push_back(ptr);
    return ptr;
  }
  void deallocate(char* ptr, size_t) override {
    const std::lock_guard lock(mutex_);
    for (auto& scope : scopes_) scope.erase(std::remove(scope.begin(), scope.end(), ptr), scope.end());
    if (is_pinned_.count(ptr) != 0) source_.wait();
    release(ptr);
  }
  void pushTagOnStack(uint64_t) override {
    const std::lock_guard lock(mutex_);
    scopes_.emplace_back();
  }
  void popTagOffStack(uint64_t) override {
    const std::lock_guard lock(mutex_);
    source_.wait();
    for (void* ptr : scopes_.back()) release(ptr);
    scopes_.pop_back();
  }

 private:
  void release(void* ptr) {
    if (const auto block = is_pinned_.extract(ptr)) source_.release(ptr, block.mapped());
  }

  Source source_;
  std::mutex mutex_;
  std::unordered_map<void*, bool> is_pinned_;
  std::vector<std::vector<void*>> scopes_;
};

}  // namespace frameworks
