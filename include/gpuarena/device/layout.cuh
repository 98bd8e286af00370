// Where a device heap keeps what. The library knows the mailbox, the sizes of the rest and the chunks' states;
// a change to any of those takes a new GPUARENA_HEAP_PROTOCOL.
#pragma once

#include <gpuarena/gpuarena.h>

#include "platform.cuh"

namespace gpuarena::device_detail {

// The host supplies segments, aligned to their size. The first chunk of each is its header; every other chunk
// holds blocks of one size class at a time.
constexpr u32 segment_bytes = 2 << 20, chunk_bytes = 64 << 10, chunks_per_segment = segment_bytes / chunk_bytes;
constexpr u32 smallest_block = 16, largest_small_block = 32 << 10;

// Steps of 16 bytes up to 128, then four to each doubling. Class 0 marks a chunk that was never used.
constexpr u32 class_count = 41;

// A size that is a multiple of a power of two gets a class whose size is one too, which is all alignment needs.
GPUARENA_ANYWHERE inline u32 class_of(u32 size) {
  if (size <= 128) return (size + 15) / 16;
  const u32 step_log2 = floor_log2(size - 1) - 2;
  return 4 * (step_log2 - 4) + ((size - 1) >> step_log2) + 1;
}

GPUARENA_ANYWHERE inline u32 size_of(u32 size_class) {
  return size_class <= 8 ? 16 * size_class : (5 + (size_class - 1) % 4) << ((size_class - 1) / 4 + 3);
}

GPUARENA_ANYWHERE inline u32 blocks_per_chunk(u32 size_class) { return chunk_bytes / size_of(size_class); }

// Sets of chunks: the empty ones, and two for each class.
constexpr u32 empty_set = 0, set_count = 2 * class_count;
// At least a quarter free, and so worth the search.
GPUARENA_ANYWHERE inline u32 roomy_set(u32 size_class) { return 2 * size_class; }
// Any block free. It is searched only when the heap cannot grow.
GPUARENA_ANYWHERE inline u32 unfilled_set(u32 size_class) { return 2 * size_class + 1; }

struct SegmentHeader {
  // A class above a count of reserved blocks. A sector each, so that atomics on neighbours do not queue.
  struct alignas(32) {
    u32 word;
  } states[chunks_per_segment];
  u32 number;
  // For each set, a bit for each chunk.
  u32 members[set_count];
  // For each chunk, a bit for each block that is handed out.
  alignas(128) u32 taken[chunks_per_segment][chunk_bytes / smallest_block / 32];
};

constexpr u32 class_shift = 24, count_mask = (1u << class_shift) - 1;

class Chunk {
 public:
  Chunk() = default;
  GPUARENA_ANYWHERE explicit Chunk(u64 start) : address(start) {}

  GPUARENA_ANYWHERE SegmentHeader &header() const { return *reinterpret_cast<SegmentHeader *>(address & ~u64{segment_bytes - 1}); }
  GPUARENA_ANYWHERE u32 index() const { return static_cast<u32>(address % segment_bytes / chunk_bytes); }
  GPUARENA_ANYWHERE u32 *state() const { return &header().states[index()].word; }
  GPUARENA_ANYWHERE u32 *taken(u32 word) const { return &header().taken[index()][word]; }

  u64 address = 0;
};

constexpr u32 ring_slots = 256, most_shards = 512, most_segments = 1 << 18;

// In pinned memory. PCIe has no atomics to rely on, so each word has one writer at a time, and says all it has
// to say at once.
struct Mailbox {
  // Written by kernels.
  u64 requests[ring_slots];
  u64 segments_adopted, fault;
  // Written by the host. The addresses of the segments follow, with 0 for those not supplied yet.
  alignas(128) u64 replies[ring_slots];
  alignas(128) u64 stopped;

  GPUARENA_ANYWHERE const u64 *supplied() const { return reinterpret_cast<const u64 *>(this + 1); }
};

// In device memory, and all zero in a new heap.
struct Control {
  // Twice the number of segments, plus 1 while a thread is adding one.
  alignas(128) u32 growth;
  // How often the heap has failed to grow, and the latest reason.
  alignas(128) u32 refusals;
  u32 refusal;
  struct alignas(128) {
    u32 chunks;
  } classes[class_count];
  struct alignas(32) {
    u32 word;
  } slots[ring_slots];
  // The chunk that each group of warps allocates from.
  u64 current[most_shards][class_count];
  // For each set, a bit for each 64 segments.
  u64 summaries[set_count][most_segments / 64 / 64];
  // The ring's two queues: how many tickets each has given out, and for each slot the round of tickets whose turn it is.
  struct alignas(128) {
    u32 tickets;
  } queues[2];
  u32 turns[ring_slots];
};

// Three tables follow the control block, in proportion to the most segments that the heap may have.
constexpr size_t control_bytes = 256 << 10, table_bytes_per_segment = 40;

static_assert(sizeof(SegmentHeader) <= chunk_bytes && sizeof(Control) <= control_bytes);
static_assert(3 * sizeof(u64) + (set_count + 7) / 8 <= table_bytes_per_segment);
static_assert(offsetof(Mailbox, replies) == 272 * 8 && offsetof(Mailbox, stopped) == 528 * 8 && sizeof(Mailbox) == 544 * 8);

// Why a call failed.
enum Fault : u32 { no_fault, refused, service_stopped, timed_out, absurd_size, bad_alignment, bad_free };

// Classes keep a copy: a reference that reached a rare path would put it on every thread's stack.
class Layout {
 public:
  GPUARENA_ANYWHERE explicit Layout(const gpuarena_heap_handle &handle) : handle_(handle) {}

  GPUARENA_ANYWHERE Control &control() const { return *static_cast<Control *>(handle_.control); }
  GPUARENA_ANYWHERE Mailbox &mailbox() const { return *static_cast<Mailbox *>(handle_.mailbox); }
  GPUARENA_ANYWHERE Patience patience() const { return Patience(handle_.timeout_ns); }
  // A power of two, and at least 64.
  GPUARENA_ANYWHERE u32 capacity() const { return handle_.capacity; }

  // Addresses by segment number.
  GPUARENA_ANYWHERE u64 *segments() const { return static_cast<u64 *>(handle_.control) + control_bytes / sizeof(u64); }
  // A bit for each segment.
  GPUARENA_ANYWHERE u64 *segments_in(u32 set) const { return segments() + 3 * capacity() + set * (capacity() / 64); }

  // Where `segment` is in the hash table of segments, or else the empty entry where it would go.
  GPUARENA_ANYWHERE u64 *directory_entry(u64 segment, bool &found) const {
    const u32 mask = 2 * capacity() - 1;
    for (u32 at = static_cast<u32>(segment / segment_bytes * 0x9e3779b97f4a7c15ull >> 40);; ++at) {
      u64 *entry = segments() + capacity() + (at & mask);
      const u64 value = load(entry);
      found = value != 0;
      if (value == segment || !found) return entry;
    }
  }

  // Leaves the reason for gpuarena_heap_check.
  GPUARENA_ANYWHERE void report(Fault fault, u64 detail) const {
    constexpr u64 largest = ~u64{0} >> 8;
    store(&mailbox().fault, (detail < largest ? detail : largest) << 8 | fault);
  }

 private:
  gpuarena_heap_handle handle_;
};

}  // namespace gpuarena::device_detail
