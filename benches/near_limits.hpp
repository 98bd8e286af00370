// Workloads that keep a pool close to its limit. They take minutes, so they run only when they are named.
#pragma once

#include <cmath>

#include "one_thread.hpp"

namespace bench {

// Returns the mapping calls from the third pass on, or nothing if the allocator refuses a request.
template <class Allocator>
std::optional<size_t> try_limit(const Session &session, const Script &script, int percent_live, int passes) {
  Allocator allocator(session, limit_for(script, percent_live));
  try {
    return play_many(allocator, script, passes, INFINITY);
  } catch (const std::exception &) {
    return std::nullopt;
  }
}

template <class Allocator>
void fullest(Trial<Allocator> &trial, const Script &script) {
  for (int percent = 99; percent > 0; --percent) {
    if (const auto later_calls = try_limit<Allocator>(trial.session, script, percent, many_passes)) {
      trial.report("fullest", percent);
      return trial.report("fullest-mapping", static_cast<double>(*later_calls));
    }
  }
  throw std::runtime_error("it fails at every limit");
}

// On slabs a limit can fail where a smaller one completes, so the second figure is one that a user can rely on.
template <class Allocator>
void fullest_on_slabs(Trial<Allocator> &trial, const Script &script) {
  constexpr int passes = 5, wanted_in_a_row = 10;
  Session session = trial.session;
  session.pool_options += ",pages=slabs";
  for (int percent = 99, highest = 0, in_a_row = 0; percent > 0; --percent) {
    in_a_row = try_limit<Allocator>(session, script, percent, passes) ? in_a_row + 1 : 0;
    if (in_a_row > 0) highest = std::max(highest, percent);
    if (in_a_row == wanted_in_a_row) {
      trial.report("slabs", highest);
      return trial.report("slabs-steady", percent + wanted_in_a_row - 1);
    }
  }
  throw std::runtime_error("it keeps failing at every limit");
}

template <class Allocator>
void never_repeating(Trial<Allocator> &trial) {
  constexpr size_t limit = 4 * GiB, calls_between_looks = 256;
  const Script script = changing_sizes(static_cast<size_t>(1e6 * trial.session.patience), limit / 16, limit / 100 * 95);
  Allocator allocator(trial.session, limit);
  Blocks<Allocator> blocks(allocator, nullptr, script.slots);
  uint64_t views = 0, addresses = 0;
  const Lap lap = timed_loop(script.calls.size(), INFINITY, 1, [&](size_t i) {
    blocks.apply(script.calls[i]);
    if (i % calls_between_looks != 0) return;
    const auto stats = allocator.stats();
    views = std::max(views, stats.views);
    addresses = std::max(addresses, stats.view_address_bytes);
  });
  trial.report("changing", lap.ns_per_call() / 1e3, std::to_string(lap.calls) + " calls");
  trial.report("changing-mapping", static_cast<double>(*allocator.mapping_calls()) / static_cast<double>(lap.calls));
  trial.report("changing-views", static_cast<double>(views));
  trial.report("changing-addresses", static_cast<double>(addresses) / limit);
}

}  // namespace bench
