// Hands out and takes back small blocks, with one lane acting for all of a warp's that want the same.
#pragma once

#include "chunks.cuh"

namespace gpuarena::device_detail {

// Up to 32 blocks: bit i stands for the block i places after `base`.
struct Batch {
  u64 base = 0;
  u32 bits = 0;
};

// The lowest `count` of the set bits, or all of them.
GPUARENA_ANYWHERE inline u32 lowest_bits(u32 bits, u32 count) {
  return count_bits(bits) <= count ? bits : bits & ((1u << nth_bit(bits, count)) - 1);
}

// Turns some of a reservation into blocks. They exist, so only a trampled header can make it time out.
GPUARENA_ANYWHERE inline Batch claim(const Layout &layout, u32 size_class, Reservation &reserved) {
  const u32 blocks = blocks_per_chunk(size_class);
  Patience patience = layout.patience();
  for (u32 turn = 1;; ++turn) {
    const u32 word = reserved.first / 32, in_word = blocks - word * 32;
    const u32 candidates = (in_word < 32 ? (1u << in_word) - 1 : ~0u) & ~0u << reserved.first % 32;
    reserved.first = in_word > 32 ? (word + 1) * 32 : 0;
    u32 *taken = reserved.chunk.taken(word);
    u32 bits = lowest_bits(candidates & ~load(taken), reserved.count);
    if (bits != 0) bits &= ~acquire_bits(taken, bits);
    if (bits != 0) {
      reserved.count -= count_bits(bits);
      return {reserved.chunk.address + word * 32 * size_of(size_class), bits};
    }
    if (turn % 256 == 0 && !patience.wait(1000)) {
      layout.report(timed_out, size_of(size_class));
      return {};
    }
  }
}

template <class Lanes = Group>
GPUARENA_ANYWHERE void *allocate_small(const Layout &layout, u32 size_class) {
  const Lanes group(reinterpret_cast<u64>(&layout.control()) + size_class);
  const u32 rank = group.rank();
  Reservation reserved;
  u64 address = 0;
  // `ahead` counts the waiting lanes before this one, and wraps around once it is served.
  for (u32 left = group.size(), ahead = rank; left != 0;) {
    Batch batch;
    if (rank == 0) {
      if (reserved.count == 0) reserved = Reserver(layout, size_class, left).reserve();
      if (reserved.count != 0) batch = claim(layout, size_class, reserved);
    }
    const u64 base = group.from_leader(batch.base);
    const u32 bits = group.from_leader(batch.bits);
    if (bits == 0) break;
    if (ahead < count_bits(bits)) address = base + nth_bit(bits, ahead) * size_of(size_class);
    left -= count_bits(bits);
    ahead -= count_bits(bits);
  }
  group.sync();
  return reinterpret_cast<void *>(address);
}

// `address` lies in one of the heap's segments.
template <class Lanes = Group>
GPUARENA_ANYWHERE void free_small(const Layout &layout, u64 address) {
  const u32 offset = static_cast<u32>(address % chunk_bytes);
  const Chunk chunk(address - offset);
  const u32 size_class = load(chunk.state()) >> class_shift;
  if (size_class == 0 || offset % size_of(size_class) != 0) return layout.report(bad_free, address);
  const u32 block = offset / size_of(size_class);
  u32 *taken = chunk.taken(block / 32);
  const Lanes group(reinterpret_cast<u64>(taken));
  const u32 bits = group.united(1u << block % 32);
  group.sync();
  if (group.rank() != 0) return;
  const u32 freed = count_bits(release_bits(taken, bits) & bits);
  if (freed != group.size()) layout.report(bad_free, address);
  if (freed != 0) unreserve(layout, chunk, freed);
}

}  // namespace gpuarena::device_detail
