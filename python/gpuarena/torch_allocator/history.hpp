// The history that torch.cuda.memory._record_memory_history asks for, of the blocks outside private pools.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>

#include "blocks.hpp"

namespace gpuarena::pytorch {

class History {
 public:
  struct Settings {
    bool on = false;
    CreateContextFn recorder = nullptr;
    size_t most_entries = 1;
    RecordContext when = RecordContext::NEVER;
    std::vector<TraceEntry::Action> skipped;
  };

  explicit History(CUDAAllocator *native) : native(native) {}

  void configure(const Settings &wanted, bool clear) {
    // A context may hold Python objects, so the entries are dropped outside the lock.
    decltype(entries) dropped;
    const std::lock_guard lock(mutex);
    settings = wanted;
    recorder = wanted.recorder;
    when = wanted.on ? wanted.when : RecordContext::NEVER;
    is_on = wanted.on;
    if (clear || !wanted.on) dropped.swap(entries);
  }

  // Takes the call stack if `level` is being recorded. That needs the GIL, so the caller holds no lock.
  Context context(RecordContext level) const {
    const CreateContextFn record = when >= level ? recorder.load() : nullptr;
    return record ? record() : nullptr;
  }

  void record(TraceEntry::Action action, const Block &block, const std::string *annotation = nullptr) {
    if (is_on) append(action, block, annotation);
  }

  [[gnu::noinline]] void append(TraceEntry::Action action, const Block &block, const std::string *annotation) {
    TraceEntry entry(action, block.device, reinterpret_cast<size_t>(block.ptr), block.size, block.stream,
#if TORCH_RELEASE >= 208
                     PoolId{0, 0},
#endif
                     0, when >= RecordContext::ALLOC ? block.context : nullptr);
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    entry.time_.t_ = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
#if TORCH_RELEASE >= 210
    entry.user_metadata_ = annotation ? *annotation : native->getUserMetadata();
#else
    (void)annotation;
#endif
    const std::lock_guard lock(mutex);
    if (std::count(settings.skipped.begin(), settings.skipped.end(), action)) return;
    auto &trace = entries[block.device];
    trace.push_back(std::move(entry));
    if (trace.size() > settings.most_entries) trace.pop_front();
  }

  // Merges the entries with those of the private pools, by time.
  void describe(std::vector<std::vector<TraceEntry>> &traces) {
    const std::lock_guard lock(mutex);
    for (const auto &[device, own] : entries) {
      if (size_t(device) >= traces.size()) continue;
      auto &trace = traces[device];
      trace.insert(trace.begin(), own.begin(), own.end());
      std::stable_sort(trace.begin(), trace.end(), [](auto &a, auto &b) { return a.time_.t_ < b.time_.t_; });
      trace.erase(trace.begin(), trace.end() - std::min(trace.size(), std::max<size_t>(settings.most_entries, 1)));
    }
  }

 private:
  [[maybe_unused]] CUDAAllocator *const native;
  std::mutex mutex;
  Settings settings;
  std::map<DeviceIndex, std::deque<TraceEntry>> entries;
  // Every call reads these, without the lock.
  std::atomic<bool> is_on{false};
  std::atomic<CreateContextFn> recorder{nullptr};
  std::atomic<RecordContext> when{RecordContext::NEVER};
};

}  // namespace gpuarena::pytorch
