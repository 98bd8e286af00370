// Who holds the memory: statistics, the out-of-memory message and the leak report.
#include <cstdio>

#include "conformance/backend.hpp"
#include "log.hpp"

using namespace conformance;

namespace {

constexpr uint64_t frame_tag = 0x31454d415246;  // "FRAME1"

// 30 MiB of weights on the default stream, and 8 MiB in a tag on `stream`.
void populate(const Pool &pool, void *stream) {
  gpuarena_request weights = request_for(10 * MiB);
  weights.label = "weights";
  void *block = nullptr;
  for (int count = 0; count < 4; ++count) OK(pool.try_allocate(weights, &block));
  pool.free(block);
  OK(gpuarena_push_tag(pool, frame_tag));
  pool.allocate(8 * MiB, stream, GPUARENA_STACK);
}

struct Seen {
  std::string text;
  gpuarena_holder last{};
};

Seen holders(const Pool &pool, uint32_t by, uint32_t flags = 0) {
  const auto visit = [](const gpuarena_holder *holder, void *user) {
    Seen &seen = *static_cast<Seen *>(user);
    seen.text += std::string(holder->name ? holder->name : "-") + " " + std::to_string(holder->live_bytes / MiB) + " " +
                 std::to_string(holder->live_blocks) + ";";
    seen.last = *holder;
  };
  Seen seen;
  OK(gpuarena_visit_holders(pool, flags, by, visit, &seen));
  return seen;
}

}  // namespace

CASE(holders_come_largest_first_by_tag_label_and_stream) {
  const TestPool pool;
  const Stream stream;
  populate(pool, stream);
  pool.allocate(MiB, nullptr, GPUARENA_HOST);
  CHECK_EQ(holders(pool, GPUARENA_BY_LABEL).text, std::string("weights 30 3;- 8 1;"));
  CHECK_EQ(holders(pool, GPUARENA_BY_TAG).text, std::string("- 30 3;FRAME1 8 1;"));
  CHECK_EQ(holders(pool, GPUARENA_BY_TAG).last.tag, frame_tag);
  expect_words(holders(pool, GPUARENA_BY_STREAM).text, {"default stream 30 3;stream 0x", " 8 1;"});
  CHECK(holders(pool, GPUARENA_BY_STREAM).last.stream == stream);
  CHECK_EQ(holders(pool, GPUARENA_BY_LABEL, GPUARENA_HOST).text, std::string("- 1 1;"));
  OK(gpuarena_release_all(pool));
  CHECK(holders(pool, GPUARENA_BY_LABEL).text.empty());
}

CASE(bad_arguments_to_inspection_are_refused) {
  const TestPool pool;
  const auto ignore = [](const gpuarena_holder *, void *) {};
  char *json = nullptr;
  REFUSED(gpuarena_visit_holders(pool, 0, 9, ignore, nullptr), INVALID_ARGUMENT, "GPUARENA_BY_TAG");
  REFUSED(gpuarena_visit_holders(pool, 8, GPUARENA_BY_TAG, ignore, nullptr), INVALID_ARGUMENT, "flags");
  REFUSED(gpuarena_visit_holders(pool, 0, GPUARENA_BY_TAG, nullptr, nullptr), INVALID_ARGUMENT, "visitor");
  REFUSED(gpuarena_get_snapshot(pool, nullptr), INVALID_ARGUMENT, "json");
  REFUSED(gpuarena_get_snapshot(nullptr, &json), INVALID_ARGUMENT, "pool");
  REFUSED(gpuarena_check(pool, nullptr), INVALID_ARGUMENT, "faults");
}

CASE(running_out_of_memory_names_the_request_the_figures_the_holders_and_a_remedy) {
  const TestPool pool(limit_of(64 * MiB));
  const Stream stream;
  populate(pool, stream);
  gpuarena_request request = request_for(40 * MiB);
  request.label = "two\nlines";
  void *block = nullptr;
  REFUSED(pool.try_allocate(request, &block), OUT_OF_MEMORY, "");
  std::puts(gpuarena_last_error());
  expect_words(gpuarena_last_error(),
               {"request of 40 MiB (\"two\\nlines\", default stream)", "38 MiB is live", " is held", " is waiting",
                "the limit is 64 MiB", "the device has ", "Free 14 MiB, or raise the option `limit` to at least 78 MiB",
                "by tag: no tag 30 MiB in 3 blocks; FRAME1 8 MiB in 1 block", "by label: \"weights\" 30 MiB in 3 blocks",
                "by stream: default stream 30 MiB"});
}

CASE(leaks_are_reported_at_destroy_only_on_request) {
  const Stream stream;
  Log log;
  populate(TestPool(), stream);
  TestPool("leak_report").allocate_and_free(100);
  CHECK_EQ(log.size(), 0);
  populate(TestPool("leak_report"), stream);
  log.expect_one({"38 MiB in 4 blocks", "never freed before the pool was destroyed", "\"weights\" 30 MiB", "FRAME1 8 MiB"});
}

CASE(the_limit_that_a_refusal_advises_is_enough) {
  const TestPool pool("limit=8MiB");
  void *block = nullptr;
  REFUSED(gpuarena_allocate(pool, 8 * MiB + 1, nullptr, &block), OUT_OF_MEMORY, "to at least 10 MiB");
  TestPool("limit=10MiB").allocate_and_free(8 * MiB + 1);
}
