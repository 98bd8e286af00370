// The sequences of calls that the workloads play.
#pragma once

#include <string>
#include <vector>

#include "session.hpp"

namespace bench {

// Every log in RMM's CSV format at `path`, a file or a folder, as if it had run on one stream.
std::vector<Script> read_traces(const std::string &path);

// RMM's own benchmark: 53% of the calls allocate a uniformly random size, the rest free a random block.
Script random_allocations(size_t allocations, size_t max_size, size_t max_live);

// Sizes from 512 bytes up, spread evenly on a logarithmic scale. Random blocks are freed until the next fits in `max_live`.
Script changing_sizes(size_t calls, size_t max_size, size_t max_live);

// Free the block in `slot`, then allocate `size` bytes there.
struct Step {
  uint32_t slot, size;
};

// The first `live` steps name each slot in turn, to fill it; `steps` random ones follow.
std::vector<Step> churn_steps(size_t live, size_t steps, size_t max_size, uint64_t seed);

}  // namespace bench
