// Every workload, on one contender.
#pragma once

#include "many_streams.hpp"
#include "near_limits.hpp"

namespace bench {

// The warm replay of each trace, for an `Allocator` that is called through a framework's interface.
template <class Allocator>
void replay_through(const Session &session, const char *workload) {
  for (const Script &trace : session.traces) {
    on_streams<Allocator>(session, {StreamKind::Default, StreamKind::Registered, StreamKind::Raw}, workload, trace.name,
                          [&](auto &trial) { warm_replay(trial, workload, trace, false); });
  }
}

// An `Allocator` extends `ContenderDefaults`. It is made from a session and a limit, 0 for none, and has
// `allocate(size, stream)`, which throws on failure, and `deallocate(pointer, size, stream)`.
template <class Allocator>
void run_workloads(const Session &session) {
  using Kinds = std::vector<StreamKind>;
  const Kinds any = {StreamKind::Default, StreamKind::Registered, StreamKind::Raw};
  const Kinds created = {StreamKind::Registered, StreamKind::Raw}, just_default = {StreamKind::Default};
  const auto on = [&](const Kinds &kinds, const char *workload, auto body, const std::string &subject = "") {
    on_streams<Allocator>(session, kinds, workload, subject, body);
  };

  on(any, "pair-4k", [](auto &trial) { pairs(trial, "pair-4k", 4 * KiB); });
  on(any, "pair-64m", [](auto &trial) { pairs(trial, "pair-64m", 64 * MiB); });
  on(any, "churn-1k", warm_churn<Allocator>);
  if (Allocator::caches) on(any, "churn-100k", cold_churn<Allocator>);
  for (const Script &trace : session.traces) {
    on(any, "replay", [&](auto &trial) { warm_replay(trial, "replay", trace, true); }, trace.name);
  }
  const Script random = random_allocations(10'000, 16 * MiB, 4 * GiB);
  on(any, "random", [&](auto &trial) { warm_replay(trial, "random", random, false); });

  on(created, "threads", [](auto &trial) { sixteen_threads(trial, "threads", false); });
  on(any, "one-stream", [](auto &trial) { sixteen_threads(trial, "one-stream", true); });
  on(created, "producer", producer_and_consumer<Allocator>);
  if (session.platform.has_gpu()) on(created, "kernels", four_streams_of_kernels<Allocator>);
  for (const size_t count : {128, 129, 1024}) {
    if (Allocator::caches) on(created, "in-turn", [&](auto &trial) { streams_in_turn(trial, count); }, std::to_string(count) + " streams");
  }

  if (Allocator::is_gpuarena) on(just_default, "million", million_blocks<Allocator>);
  if (!Allocator::preallocates) {
    on(just_default, "cold-1g", [](auto &trial) { cold_blocks(trial, "cold-1g", std::vector(16, Step{0, GiB})); });
    for (const size_t mib : {1, 4, 32}) {
      const auto steps = churn_steps(400, 0, mib * MiB, 6);
      on(just_default, "cold-400", [&](auto &trial) { cold_blocks(trial, "cold-400", steps); }, "up to " + std::to_string(mib) + " MiB");
    }
  }
  if (Allocator::is_gpuarena) on(just_default, "reserve", large_reserve<Allocator>);
  if (!Allocator::caches) return;
  for (const Script &trace : session.traces) {
    if (!Allocator::preallocates) on(just_default, "room", [&](auto &trial) { with_room(trial, trace); }, trace.name);
    if (!Allocator::preallocates && session.platform.has_gpu()) {
      on(just_default, "passes", [&](auto &trial) { first_and_later_passes(trial, trace); }, trace.name);
    }
    if (session.wants("tight")) at_the_limit<Allocator>(session, trace);
    if (Allocator::is_gpuarena) on(just_default, "fullest", [&](auto &trial) { fullest(trial, trace); }, trace.name);
    if (!Allocator::preallocates) on(just_default, "slabs", [&](auto &trial) { fullest_on_slabs(trial, trace); }, trace.name);
  }
  if constexpr (Allocator::is_gpuarena) on(just_default, "changing", never_repeating<Allocator>);
}

}  // namespace bench
