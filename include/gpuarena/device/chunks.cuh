// Finds room for small blocks: reserves it in a chunk, and grows the heap when no chunk has any.
//
// Safety rests on each chunk's state word alone. A thread adds to its count, keeps what fitted if the class was
// right, and gives the rest back, so the count is never below the number of blocks out. The class changes only
// at a count of 0. An add, unlike a compare-and-swap, serves any number of warps in one round trip.
#pragma once

#include "chunk_set.cuh"
#include "ring.cuh"

namespace gpuarena::device_detail {

// `count` blocks of `chunk` are free for the holder to find. They are likely to start at `first`.
struct Reservation {
  Chunk chunk;
  u32 first = 0, count = 0;
};

// Gives back `count` reserved blocks, and tells the sets which the chunk has thereby joined.
GPUARENA_ANYWHERE inline void unreserve(const Layout &layout, Chunk chunk, u32 count) {
  const u32 state = fetch_add(chunk.state(), 0u - count);
  const u32 size_class = state >> class_shift, before = state & count_mask, after = before - count;
  const u32 blocks = blocks_per_chunk(size_class), roomy = blocks - (blocks + 3) / 4;
  if (before >= blocks && after < blocks) ChunkSet(layout, unfilled_set(size_class)).add(chunk);
  if (before > roomy && after <= roomy) ChunkSet(layout, roomy_set(size_class)).add(chunk);
  if (after == 0) ChunkSet(layout, empty_set).add(chunk);
}

GPUARENA_ANYWHERE inline void adopt_segment(const Layout &layout, u32 number, u64 address) {
  struct alignas(16) Zeros {
    u32 words[4];
  };
  for (size_t i = 0; i < sizeof(SegmentHeader) / sizeof(Zeros); ++i) reinterpret_cast<Zeros *>(address)[i] = Zeros{};
  full_fence();
  SegmentHeader &header = Chunk(address).header();
  bool found;
  store(&header.number, number);
  store(layout.directory_entry(address, found), address);
  store(layout.segments() + number, address);
  ChunkSet(layout, empty_set).add(header, ~1u);
  store(&layout.mailbox().segments_adopted, u64{number} + 1);
}

// Adds a segment, unless another thread is doing so or has since `growth` was read. The host has usually
// supplied it already. A refusal is counted, so that one question answers all the threads that are waiting.
GPUARENA_ANYWHERE inline void grow(const Layout &layout, u32 growth) {
  Control &control = layout.control();
  if (growth % 2 != 0 || !replace(&control.growth, growth, growth + 1)) return;
  const u32 number = growth / 2;
  Reply reply{load(layout.mailbox().supplied() + number), no_fault};
  host_fence();
  if (reply.address == 0) reply = Ring(layout).segment(number);
  if (reply.address != 0) {
    adopt_segment(layout, number, reply.address);
    growth += 2;
  } else {
    store(&control.refusal, u32{reply.fault});
    full_fence();
    fetch_add(&control.refusals, 1u);
  }
  full_fence();
  store(&control.growth, growth);
}

// One search for up to `wanted` blocks of a class.
class Reserver {
 public:
  GPUARENA_ANYWHERE Reserver(const Layout &layout, u32 size_class, u32 wanted)
      : layout_(layout), class_(size_class), blocks_(blocks_per_chunk(size_class)), wanted_(wanted < blocks_ ? wanted : blocks_) {}

  // At least one block, or none and a report.
  GPUARENA_ANYWHERE Reservation reserve() const {
    u64 *current = shard();
    const Reservation quick = in_current(load(current));
    return quick.count != 0 ? quick : reserve_slowly(current);
  }

 private:
  // In place of a chunk: some thread is looking for the shard's next one.
  static constexpr u64 being_replaced = 1;

  // A class gets more shards as it gets more chunks, so the half-used ones stay under an eighth of them.
  GPUARENA_ANYWHERE u64 *shard() const {
    const u32 earned = load(&layout_.control().classes[class_].chunks) / 8;
    const u32 shards = earned >= most_shards ? most_shards : 1u << floor_log2(earned | 1);
    return &layout_.control().current[warp_number() & (shards - 1)][class_];
  }

  GPUARENA_ANYWHERE bool has_room(u32 state) const { return state >> class_shift == class_ && (state & count_mask) < blocks_; }

  GPUARENA_ANYWHERE Reservation in(Chunk chunk) const {
    const u32 state = fetch_add(chunk.state(), wanted_), first = state & count_mask;
    const u32 room = has_room(state) ? blocks_ - first : 0, kept = room < wanted_ ? room : wanted_;
    if (kept < wanted_) unreserve(layout_, chunk, wanted_ - kept);
    return {chunk, first, kept};
  }

  // Looks before it adds, since a crowd of futile adds would hide the blocks that are freed meanwhile.
  GPUARENA_ANYWHERE Reservation in_current(u64 address) const {
    return address > being_replaced && has_room(load(Chunk(address).state())) ? in(Chunk(address)) : Reservation{};
  }

  // No thread waits for another while it holds a shard, so lanes of one warp cannot block each other.
  GPUARENA_RARELY Reservation reserve_slowly(u64 *current) const {
    Control &control = layout_.control();
    const u32 refusals = load(&control.refusals);
    Patience patience = layout_.patience();
    Dice dice;
    for (;;) {
      const u64 seen = load(current);
      Reservation found = in_current(seen);
      if (found.count != 0) return found;
      const bool replaces = seen != being_replaced && replace(current, seen, being_replaced);
      if (replaces) {
        const u32 growth = load(&control.growth);
        found = in_current(seen);
        if (found.count == 0) found = in_another_chunk(dice);
        store(current, found.chunk.address);
        if (found.count != 0) return found;
        grow(layout_, growth);
      }
      if (replaces || patience.is_due()) {
        if (load(&control.refusals) != refusals) return in_any_gap(dice);
        current = shard();
      }
      if (!patience.wait(20'000)) return give_up(timed_out);
    }
  }

  // Rare, but as a call within a call it would cost every kernel eight registers or more.
  GPUARENA_ANYWHERE Reservation in_another_chunk(Dice &dice) const {
    const ChunkSet roomy(layout_, roomy_set(class_)), empty(layout_, empty_set);
    for (Chunk chunk; (chunk = roomy.take(dice)).address != 0;) {
      // Spares others a stale hint. The add that follows brings it back if the chunk stays empty.
      if (load(chunk.state()) == class_ << class_shift) empty.remove(chunk);
      const Reservation found = in(chunk);
      if (found.count != 0) return found;
    }
    for (Chunk chunk; (chunk = empty.take(dice)).address != 0;) {
      const u32 state = load(chunk.state()), old_class = state >> class_shift;
      if ((state & count_mask) != 0 || !replace(chunk.state(), state, class_ << class_shift | wanted_)) continue;
      if (old_class != class_) {
        fetch_add(&layout_.control().classes[class_].chunks, 1u);
        if (old_class != 0) fetch_add(&layout_.control().classes[old_class].chunks, 0u - 1);
        if (old_class != 0) ChunkSet(layout_, roomy_set(old_class)).remove(chunk);
      }
      ChunkSet(layout_, unfilled_set(class_)).add(chunk);
      return {chunk, 0, wanted_};
    }
    return {};
  }

  // The heap cannot grow. It looks a few times, because a chunk that is changing hands is in no set.
  GPUARENA_ANYWHERE Reservation in_any_gap(Dice &dice) const {
    const ChunkSet unfilled(layout_, unfilled_set(class_));
    for (u32 look = 0; look < 4; ++look) {
      if (look != 0) pause(8000);
      for (Chunk chunk; (chunk = unfilled.any(dice)).address != 0;) {
        const Reservation found = in_current(chunk.address);
        if (found.count != 0) return found;
        if (unfilled.remove(chunk) && has_room(load(chunk.state()))) unfilled.add(chunk);
      }
      const Reservation found = in_another_chunk(dice);
      if (found.count != 0) return found;
    }
    return give_up(static_cast<Fault>(load(&layout_.control().refusal)));
  }

  GPUARENA_ANYWHERE Reservation give_up(Fault fault) const {
    layout_.report(fault, size_of(class_));
    return {};
  }

  Layout layout_;
  u32 class_, blocks_, wanted_;
};

}  // namespace gpuarena::device_detail
