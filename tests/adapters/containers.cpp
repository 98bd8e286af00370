// vector.hpp, allocator.hpp and the controls of a live pool, on the host backend.
#include <cstdio>
#include <list>
#include <map>
#include <numeric>
#include <string>

#include "adapters/throws.hpp"
#include "docs/cpp/a_vector_that_grows.h"
#include "docs/cpp/standard_allocators.h"

using gpuarena::MiB;

namespace {

void* const stream = nullptr;

gpuarena::pool small_pool(const std::string& more = "") { return gpuarena::pool("limit=256MiB,host_limit=64MiB," + more); }

// Gives each element its index, in steps of `step` elements.
void count_up(gpuarena::vector<std::uint32_t>& numbers, std::size_t count, std::size_t step) {
  while (numbers.size() < count) {
    const std::size_t size = numbers.size();
    numbers.resize(std::min(count, size + step));
    std::iota(numbers.begin() + size, numbers.end(), size);
  }
}

// Checks the last element of each kilobyte.
void check_counts_up(const gpuarena::vector<std::uint32_t>& numbers) {
  for (std::size_t i = numbers.size(); i > 256; i -= 256) CHECK_EQ(numbers.data()[i - 1], i - 1);
}

}  // namespace

CASE(the_version_macros_name_the_library_that_was_built_with_them) {
#if GPUARENA_VERSION_MAJOR * 1000 + GPUARENA_VERSION_MINOR < 1
#error "the macros must work in the preprocessor"
#endif
  const auto text = [](int number) { return std::to_string(number); };
  CHECK_EQ(text(GPUARENA_VERSION_MAJOR) + "." + text(GPUARENA_VERSION_MINOR) + "." + text(GPUARENA_VERSION_PATCH),
           std::string(gpuarena_version()));
}

CASE(two_vectors_grow_in_turn_to_95_percent_of_a_limit_and_shrink_again) {
  const auto pool = small_pool();
  gpuarena::vector<std::uint32_t> first(pool, stream), second(pool, stream);
  for (std::size_t percent = 1; percent <= 95; ++percent) {
    count_up(first, 64 * MiB * percent / 400, 77777);
    count_up(second, 64 * MiB * percent / 400 * 3, 77777);
  }
  second.resize(MiB + 1);
  second.shrink_to_fit();
  count_up(first, 58 * MiB, MiB);
  check_counts_up(first);
  check_counts_up(second);
  CHECK_EQ(second.capacity(), MiB + 1);
}

CASE(a_vector_on_slabs_doubles) {
  const auto pool = small_pool("pages=slabs");
  gpuarena::vector<std::uint32_t> numbers(pool, stream);
  count_up(numbers, 15 * MiB, 4096);
  check_counts_up(numbers);
  CHECK_EQ(pool.stats().allocations, 13);
}

CASE(a_vector_that_cannot_grow_stays_as_it_was) {
  const auto pool = small_pool();
  gpuarena::vector<std::uint32_t> numbers(pool, stream);
  count_up(numbers, 10 * MiB, MiB);
  const auto* before = numbers.data();
  CHECK_THROWS(gpuarena::out_of_memory, "is unchanged", numbers.resize(65 * MiB));
  CHECK_THROWS(std::length_error, "that many", numbers.append(before, SIZE_MAX));
  CHECK_THROWS(gpuarena::out_of_memory, "are live", pool.set_limit(8 * MiB));
  CHECK(numbers.data() == before && numbers.size() == 10 * MiB);
  check_counts_up(numbers);
  numbers.push_back(7);
  CHECK_EQ(numbers.data()[10 * MiB], 7);
}

CASE(a_vector_appends_its_own_elements_and_can_be_used_after_a_move) {
  const auto pool = small_pool();
  gpuarena::vector<char> letters(pool, stream);
  letters.append("abc", 3);
  for (int i = 0; i < 12; ++i) letters.append(letters.data(), letters.size());
  letters.append(letters.end() - 2, 2);
  gpuarena::vector<char> taken = std::move(letters);
  CHECK_EQ(std::string(taken.end() - 8, taken.end()), "abcabcbc");
  letters.push_back('x');
  taken = std::move(letters);
  CHECK_EQ(pool.stats().live_bytes, 1);
  taken.clear();
  taken.shrink_to_fit();
  CHECK(taken.data() == nullptr && pool.stats().live_blocks == 0);
}

CASE(standard_containers_take_the_allocators) {
  struct alignas(4096) Wide {
    char byte;
  };
  const auto pool = small_pool();
  const gpuarena::pinned_allocator<int> pinned(pool);
  {
    std::list<int, gpuarena::pinned_allocator<int>> list({1, 2, 3}, pinned), moved = std::move(list);
    list.push_back(4);
    std::map<int, int, std::less<>, gpuarena::pinned_allocator<std::pair<const int, int>>> map({{1, 2}}, pinned);
    const std::vector<Wide, gpuarena::allocator<Wide>> wide(3, pool);
    CHECK_EQ(reinterpret_cast<std::uintptr_t>(wide.data()) % 4096, 0);
    CHECK(pool.stats(GPUARENA_HOST).live_blocks == 5 && pool.stats().live_blocks == 1);
  }
  CHECK_EQ(pool.stats(GPUARENA_HOST).live_blocks + pool.stats().live_blocks, 0);
  CHECK(pinned == gpuarena::pinned_allocator<char>(pool) && pinned != gpuarena::pinned_allocator<int>());
  CHECK_THROWS(std::bad_alloc, "limit", pinned.allocate(64 * MiB));
  CHECK_THROWS(std::bad_array_new_length, "", pinned.allocate(SIZE_MAX / 2));
}

CASE(the_page_on_vectors) {
  const auto memory = small_pool();
  const std::vector<float> batch{1, 2, 3};
  const std::size_t found = 5;
#include "docs/cpp/a_vector_that_grows.inc"
  CHECK(hits.size() == 8 && hits.capacity() == 8 && hits.data()[2] == 3);
}

CASE(the_page_on_allocators) {
  const auto memory = small_pool();
  const std::size_t count = 10;
#include "docs/cpp/standard_allocators.inc"
  CHECK(data && memory.stats(GPUARENA_HOST).live_bytes == 40 && memory.stats().allocations == 1);
}

CASE(the_page_on_growth) {
  const auto memory = small_pool();
  gpuarena_pool* pool = memory.get();
  const std::size_t size = 64 * MiB;
  void* block = memory.allocate(size, stream);
#include "docs/c-api/changing_a_block_s_size.inc"
  CHECK_EQ(memory.block_info(block).size, 2 * size);
  memory.deallocate_on_own_stream(block);
  memory.reset_peaks();
  CHECK_EQ(memory.stats().peak_live_bytes, 0);
}
