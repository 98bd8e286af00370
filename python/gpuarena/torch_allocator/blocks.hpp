// The live blocks that PyTorch has from the default pools. Its deleter gets only an address.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <mutex>
#include <optional>

#include "brief_lock.hpp"
#include "forwarding.hpp"

namespace gpuarena::pytorch {

using Context = std::shared_ptr<c10::GatheredContext>;

struct Block {
  void *ptr;
  size_t size;
  DeviceIndex device;
  cudaStream_t stream;
  // The call stack of the allocation, while PyTorch records its history.
  Context context = nullptr;
  // Whether the handle stays valid, as those of the streams that PyTorch has made do.
  bool stream_lasts = false;

  // PyTorch counts a block as its own allocator would round it, and calls it small up to 1 MiB.
  size_t rounded() const { return (size + 511) / 512 * 512; }
  bool is_large() const { return size > 1 << 20; }
};

class Blocks {
 public:
  void add(const Block &block) {
    Shard &shard = shard_of(block.ptr);
    const std::lock_guard lock(shard.mutex);
    shard.blocks.emplace(block.ptr, block);
  }

  std::optional<Block> find(const void *ptr) {
    Shard &shard = shard_of(ptr);
    const std::lock_guard lock(shard.mutex);
    const auto found = shard.blocks.find(ptr);
    return found == shard.blocks.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<Block> take(const void *ptr) {
    Shard &shard = shard_of(ptr);
    const std::lock_guard lock(shard.mutex);
    const auto found = shard.blocks.find(ptr);
    if (found == shard.blocks.end()) return std::nullopt;
    Block block = std::move(found->second);
    shard.blocks.erase(found);
    return block;
  }

  // Adds each block to a snapshot as a segment of its own, since a pool has no segments.
  void describe(std::vector<SegmentInfo> &segments) {
    for (Shard &shard : shards) {
      const std::lock_guard lock(shard.mutex);
      for (const auto &[ptr, block] : shard.blocks) {
        SegmentInfo &segment = segments.emplace_back();
        BlockInfo &info = segment.blocks.emplace_back();
        segment.device = block.device;
        segment.address = reinterpret_cast<size_t>(ptr);
        segment.stream = block.stream;
        segment.is_large = block.is_large();
        segment.total_size = segment.allocated_size = segment.active_size = info.size = block.rounded();
        segment.requested_size = info.requested_size = block.size;
        segment.context_when_allocated = info.context_when_allocated = block.context;
        info.allocated = info.active = true;
      }
    }
  }

 private:
  struct alignas(64) Shard {
    BriefLock mutex;
    ska::flat_hash_map<const void *, Block> blocks;
  };

  // The count is a prime, so that aligned addresses spread evenly.
  std::array<Shard, 61> shards;

  Shard &shard_of(const void *ptr) { return shards[reinterpret_cast<uintptr_t>(ptr) % shards.size()]; }
};

}  // namespace gpuarena::pytorch
