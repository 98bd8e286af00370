#include "scripts.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <sstream>
#include <stdexcept>

namespace bench {
namespace {

// Reuses slots, which keeps the player's table of pointers in the cache.
class ScriptWriter {
 public:
  explicit ScriptWriter(std::string name) { script_.name = std::move(name); }

  size_t live_bytes() const { return live_bytes_; }

  uint32_t allocate(size_t size) {
    if (spare_.empty()) {
      spare_.push_back(script_.slots++);
      sizes_.push_back(0);
    }
    const uint32_t slot = spare_.back();
    spare_.pop_back();
    sizes_[slot] = size;
    script_.peak_live = std::max(script_.peak_live, live_bytes_ += size);
    script_.calls.push_back({size, slot, false});
    return slot;
  }

  void free(uint32_t slot) {
    script_.calls.push_back({sizes_[slot], slot, true});
    live_bytes_ -= sizes_[slot];
    sizes_[slot] = 0;
    spare_.push_back(slot);
  }

  Script finish() {
    for (uint32_t slot = 0; slot < script_.slots; ++slot) {
      if (sizes_[slot] != 0) free(slot);
    }
    return std::move(script_);
  }

 private:
  Script script_;
  std::vector<size_t> sizes_;
  std::vector<uint32_t> spare_;
  size_t live_bytes_ = 0;
};

void free_any(ScriptWriter &writer, std::vector<uint32_t> &live, std::mt19937_64 &random) {
  std::swap(live[random() % live.size()], live.back());
  writer.free(live.back());
  live.pop_back();
}

Script read_trace(const std::filesystem::path &path) {
  std::ifstream file(path);
  std::string line;
  if (!std::getline(file, line) || line.rfind("Thread,Time,Action,Pointer,Size,", 0) != 0) {
    throw std::runtime_error(path.string() + " is not a log as RMM writes it");
  }
  ScriptWriter writer(path.stem().string());
  std::map<std::string, uint32_t> slots;
  for (size_t number = 2; std::getline(file, line); ++number) {
    if (line.empty()) continue;
    std::istringstream row(line);
    std::string thread, time, action, pointer;
    for (std::string *field : {&thread, &time, &action, &pointer}) std::getline(row, *field, ',');
    size_t size = 0;
    if (!(row >> size)) throw std::runtime_error(path.string() + ", line " + std::to_string(number) + ": no size");
    const auto known = slots.find(pointer);
    if (action == "allocate" && size != 0) {
      slots[pointer] = writer.allocate(size);
    } else if (action == "free" && known != slots.end()) {
      writer.free(known->second);
      slots.erase(known);
    }
  }
  Script script = writer.finish();
  if (script.calls.empty()) throw std::runtime_error(path.string() + " allocates nothing");
  return script;
}

}  // namespace

std::vector<Script> read_traces(const std::string &path) {
  if (!std::filesystem::is_directory(path)) return {read_trace(path)};
  std::vector<Script> traces;
  for (const auto &entry : std::filesystem::directory_iterator(path)) {
    if (entry.path().extension() == ".csv") traces.push_back(read_trace(entry.path()));
  }
  std::sort(traces.begin(), traces.end(), [](const Script &a, const Script &b) { return a.name < b.name; });
  return traces;
}

Script random_allocations(size_t allocations, size_t max_size, size_t max_live) {
  std::mt19937_64 random(1);
  ScriptWriter writer("");
  std::vector<uint32_t> live;
  while (allocations != 0) {
    const size_t size = 1 + random() % max_size;
    if (live.empty() || (random() % 100 < 53 && writer.live_bytes() + size <= max_live)) {
      live.push_back(writer.allocate(size));
      --allocations;
    } else {
      free_any(writer, live, random);
    }
  }
  return writer.finish();
}

Script changing_sizes(size_t calls, size_t max_size, size_t max_live) {
  std::mt19937_64 random(1);
  std::uniform_real_distribution<double> exponent(std::log2(512), std::log2(max_size));
  ScriptWriter writer("");
  std::vector<uint32_t> live;
  for (size_t allocations = 0; allocations <= calls / 2; ++allocations) {
    const auto size = static_cast<size_t>(std::exp2(exponent(random)));
    while (writer.live_bytes() + size > max_live) free_any(writer, live, random);
    live.push_back(writer.allocate(size));
  }
  return writer.finish();
}

std::vector<Step> churn_steps(size_t live, size_t steps, size_t max_size, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::vector<Step> all(live + steps);
  for (size_t i = 0; i < all.size(); ++i) {
    all[i].slot = static_cast<uint32_t>(i < live ? i : random() % live);
    all[i].size = static_cast<uint32_t>(1 + random() % max_size);
  }
  return all;
}

}  // namespace bench
