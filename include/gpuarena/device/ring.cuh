// The asking side of the request ring.
//
// A request is one word: a tag of 8 bits, an operation of 2, an alignment's logarithm of 6, and 48 of payload.
// A reply is an address with the request's tag in its low byte. A slot takes a new request only once the last
// is answered, with one exception: a thread that gives up overwrites its own request with a cancellation, and
// the host takes back whatever it gave.
//
// Threads queue for slots by ticket, so only those whose turn has come touch the bus, and the rest sleep. Lanes
// that ask together get adjacent slots, and cross the bus as one. The queue only sets the order. A slot's lock
// keeps it safe, since a thread that gives up leaves out of turn, and kernels of release 0.1 take no ticket.
#pragma once

#include "layout.cuh"

namespace gpuarena::device_detail {

struct Reply {
  u64 address;
  Fault fault;
};

class Ring {
 public:
  static constexpr u64 largest_payload = (u64{1} << 48) - 1;

  GPUARENA_ANYWHERE explicit Ring(const Layout &layout) : layout_(layout) {}

  template <class Lanes = Group>
  GPUARENA_ANYWHERE Reply allocate(u64 size, u32 alignment_log2) const {
    return send<Lanes>(allocate_op | alignment_log2 << 10 | size << 16);
  }

  GPUARENA_ANYWHERE Reply segment(u32 number) const { return send<Alone>(segment_op | u64{number} << 16); }

  // Does not wait for the reply.
  template <class Lanes = Group>
  GPUARENA_ANYWHERE Fault free(u64 address) const {
    if (address % 256 != 0 || address / 256 > largest_payload) return bad_free;
    host_fence();
    return send<Lanes>(free_op | address / 256 << 16).fault;
  }

 private:
  static constexpr u64 tag_mask = 0xff, op_mask = 3 << 8, allocate_op = 0 << 8, free_op = 1 << 8, segment_op = 2 << 8, cancel_op = 3 << 8;
  // A slot's word on the device: these, and its last request's tag.
  static constexpr u32 locked = 1 << 8, unanswered = 1 << 9;
  // Frees have a queue and half of the slots to themselves, so that no other request has to check on one of theirs.
  static constexpr u32 slots_per_queue = ring_slots / 2;

  GPUARENA_ANYWHERE static u32 next_tag(u32 word) { return (word + 1) & tag_mask; }
  GPUARENA_ANYWHERE static bool is_free(u64 request) { return (request & op_mask) == free_op; }

  template <class Lanes>
  GPUARENA_RARELY Reply send(u64 request) const {
    Control &control = layout_.control();
    u32 *tickets = &control.queues[is_free(request)].tickets;
    const Lanes group(reinterpret_cast<u64>(tickets));
    const u32 ticket = group.from_leader(group.rank() == 0 ? fetch_add(tickets, group.size()) : 0) + group.rank();
    const u32 slot = ticket % slots_per_queue + (is_free(request) ? slots_per_queue : 0);
    u32 *lock = &control.slots[slot].word;
    Patience patience = layout_.patience();
    Reply reply{0, await_turn(slot, ticket, patience)};
    group.sync();
    for (bool together = true;; together = false) {
      u32 word = reply.fault == no_fault ? fetch_or(lock, locked) : locked;
      const bool has_lock = !(word & locked);
      if (has_lock) reply = exchange(slot, request, word, patience);
      // One fence then serves all lanes. None waits for a lock before this point, so two groups cannot block each other.
      if (together) group.sync();
      if (has_lock) {
        // Also hands over a block that came, and keeps this thread's next request behind a free.
        host_fence();
        store(lock, word);
      }
      if (has_lock || reply.fault != no_fault) break;
      if (!patience.wait(20'000)) reply.fault = timed_out;
    }
    fetch_add(&control.turns[slot], slots_per_queue);
    return reply;
  }

  // A thread sleeps for a microsecond for each that is ahead of it at its slot, which is less than those need.
  GPUARENA_ANYWHERE Fault await_turn(u32 slot, u32 ticket, Patience &patience) const {
    for (;;) {
      const int ahead = static_cast<int>(ticket - load(&layout_.control().turns[slot])) / int{slots_per_queue};
      if (ahead <= 0) return no_fault;
      if (ahead > 1) pause(1000 * (ahead < 500 ? ahead : 500));
      if (!patience.wait(2000)) return timed_out;
    }
  }

  // The caller holds the slot's lock. `word` is the slot's, and is kept up to date.
  GPUARENA_ANYWHERE Reply exchange(u32 slot, u64 request, u32 &word, Patience &patience) const {
    handover_fence();
    if (word & unanswered) {
      if (const Fault fault = await_reply(slot, word & tag_mask, patience).fault) return {0, fault};
    }
    word = next_tag(word);
    store(&layout_.mailbox().requests[slot], request | word);
    if (is_free(request)) {
      word |= unanswered;
      return {0, no_fault};
    }
    const Reply reply = await_reply(slot, word, patience);
    if (reply.fault == no_fault) return {reply.address, reply.address == 0 ? refused : no_fault};
    store(&layout_.mailbox().requests[slot], cancel_op | next_tag(word));
    word = next_tag(word) | unanswered;
    return reply;
  }

  GPUARENA_ANYWHERE Reply await_reply(u32 slot, u32 tag, Patience &patience) const {
    for (;;) {
      const u64 reply = load(&layout_.mailbox().replies[slot]);
      if ((reply & tag_mask) == tag) return {reply - tag, no_fault};
      if (!patience.wait(2000)) return {0, timed_out};
      if (patience.is_due() && load(&layout_.mailbox().stopped) != 0) return {0, service_stopped};
    }
  }

  Layout layout_;
};

}  // namespace gpuarena::device_detail
