// Call stacks: what they name, and that taking one is safe wherever a program allocates.
#include <alloca.h>
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <ucontext.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <thread>

#include "conformance/backend.hpp"
#include "log.hpp"

using namespace conformance;

namespace {

gpuarena_pool *current_pool;
int line_of_request, line_of_call;
std::string message_of_thread;

struct StackPool : TestPool {
  explicit StackPool(const std::string &more = "") : TestPool("call_stacks,limit=64MiB" + more) { current_pool = *this; }
};

// The empty statement after a call keeps the compiler from making it a jump.
#define AS_A_CALL(call) (call), ({ asm volatile(""); })

[[gnu::always_inline]] inline void inlined_request(size_t size) {
  void *block = nullptr;
  line_of_request = __LINE__, gpuarena_allocate(current_pool, size, nullptr, &block);
}

[[gnu::noipa]] void make_grid(size_t size) { line_of_call = __LINE__, AS_A_CALL(inlined_request(size)); }

// `alloca` makes the frame's size depend on the frame pointer.
[[gnu::noipa]] void descend(int depth) {
  static_cast<volatile char *>(alloca(1 + depth % 3 * 40))[0] = 0;
  AS_A_CALL(depth == 1 ? make_grid(512) : descend(depth - 1));
}

// With an aligned local as well, GCC aligns the stack anew, and its tables find the caller by an expression.
[[gnu::noipa]] void realign(int depth) {
  alignas(64) char vector[64];
  asm volatile("" : : "r"(vector), "r"(alloca(depth)));
  AS_A_CALL(depth == 1 ? descend(1) : realign(depth - 1));
}

// Its name nests as deeply as those of Thrust's functions.
template <int Depth, class Inner = int>
[[gnu::noipa]] void *nest(void *) {
  if constexpr (Depth > 0) {
    return nest<Depth - 1, std::allocator<Inner>>(nullptr);
  } else {
    make_grid(100 * MiB);
    message_of_thread = gpuarena_last_error();
    return nullptr;
  }
}

std::string at(int line) { return "call_stacks.cpp:" + std::to_string(line) + ")"; }

// Each holder as its number of blocks, a colon and its frames.
std::vector<std::string> stacks() {
  const auto visit = [](const gpuarena_holder *holder, void *found) {
    const std::string text = std::to_string(holder->live_blocks) + ":" + (holder->name ? holder->name : "none");
    static_cast<std::vector<std::string> *>(found)->push_back(text);
  };
  std::vector<std::string> found;
  OK(gpuarena_visit_holders(current_pool, 0, GPUARENA_BY_CALL_STACK, visit, &found));
  return found;
}

size_t count(const std::string &text, const std::string &word) {
  size_t found = 0;
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++found;
  return found;
}

std::string all_stacks() {
  std::string all;
  for (const std::string &stack : stacks()) all += stack + "\n";
  return all;
}

int calls_from_plugins = 1;
const char *pool_of_plugins;

void load_and_unload(const char *plugin) {
  void *library = dlopen(plugin, RTLD_NOW);
  CHECK(library != nullptr);
  CHECK_EQ(dlclose(library), 0);
  CHECK(dlopen(plugin, RTLD_NOW | RTLD_NOLOAD) == nullptr);
}

}  // namespace

extern "C" void plugin_allocates() {
  if (pool_of_plugins) TestPool{pool_of_plugins};
  for (int call = 1; call < calls_from_plugins; ++call) {
    void *block = nullptr;
    OK(gpuarena_allocate(current_pool, 512, nullptr, &block));
    OK(gpuarena_deallocate(current_pool, block, nullptr));
  }
  AS_A_CALL(make_grid(512));
}

CASE(a_call_stack_names_functions_and_lines_and_none_of_ours) {
  const StackPool pool;
  for (int pass = 0; pass < 3; ++pass) make_grid(MiB);
  pool.allocate_and_free(4 * MiB);
  CHECK_EQ(stacks().size(), 1);
  const std::string stack = stacks()[0];
  CHECK_EQ(stack.substr(0, 19), std::string("3:inlined_request ("));
  expect_words(stack, {at(line_of_request) + "\n(anonymous namespace)::make_grid (",
                       at(line_of_call) + "\na_call_stack_names_functions_and_lines_and_none_of_ours (", "\nmain ("});
  CHECK_EQ(count(stack, "gpuarena_allocate") + count(stack, "libc.so") + count(stack, "_start"), 0);
}

CASE(without_the_option_blocks_have_no_call_stack) {
  const TestPool pool;
  current_pool = pool;
  make_grid(MiB);
  CHECK_EQ(all_stacks(), std::string("1:none\n"));
}

CASE(call_stacks_are_in_the_out_of_memory_message_and_the_leak_report) {
  Log log;
  {
    const StackPool pool(",leak_report");
    make_grid(40 * MiB);
    make_grid(30 * MiB);
    expect_words(gpuarena_last_error(), {"\n  requested at:\n    inlined_request (",
                                         "\n  by call stack:\n    40 MiB in 1 block\n      inlined_request ("});
  }
  log.expect_one({"never freed", "40 MiB in 1 block\n      inlined_request (", at(line_of_call)});
}

CASE(a_deep_call_stack_keeps_its_innermost_frames) {
  const StackPool pool;
  descend(30);
  CHECK_EQ(count(all_stacks(), "descend"), 30);
  CHECK_EQ(count(all_stacks(), "\nmain ("), 1);
  OK(gpuarena_release_all(pool));
  descend(5000);
  CHECK_EQ(count(all_stacks(), "descend"), 127);
}

CASE(a_call_stack_goes_on_past_functions_that_align_the_stack) {
  const StackPool pool;
  realign(3);
  CHECK_EQ(count(all_stacks(), "realign ("), 3);
  CHECK_EQ(count(all_stacks(), "\nmain ("), 1);
}

CASE_WITH(OwnProcess, a_call_stack_ends_at_a_signal_handler_or_a_coroutine) {
  const StackPool pool;
  std::signal(SIGUSR1, [](int) { descend(2); });
  std::raise(SIGUSR1);
  std::vector<char> stack(256 * KiB);
  ucontext_t caller, coroutine;
  getcontext(&coroutine);
  coroutine.uc_stack = {stack.data(), 0, stack.size()};
  coroutine.uc_link = &caller;
  makecontext(&coroutine, [] { descend(3); }, 0);
  swapcontext(&caller, &coroutine);
  CHECK_EQ(count(all_stacks(), "descend"), 5);
}

CASE_WITH(OwnProcess, a_refusal_names_a_deep_template_on_a_thread_with_a_small_stack) {
  const StackPool pool;
  pool.allocate_and_free(512);
  pthread_attr_t small;
  pthread_t thread;
  pthread_attr_init(&small);
  if (pthread_attr_setstacksize(&small, 64 * KiB)) skip("threads here have larger stacks");
  CHECK(!pthread_create(&thread, &small, nest<16>, nullptr) && !pthread_join(thread, nullptr));
  expect_words(message_of_thread, {"::nest<> ("});
}

CASE(a_host_function_has_a_call_stack) {
  const StackPool pool;
  const Stream stream;
  pool.free(pool.allocate(4096, stream), GPUARENA_NO_STREAM);
  pool.allocate(512, GPUARENA_NO_STREAM);
  Backend::get().queue(stream, [&] { pool.allocate(512, GPUARENA_NO_STREAM); });
  Backend::get().synchronize(stream);
  CHECK_EQ(stacks().size(), 2);
  CHECK_EQ(count(all_stacks(), "harness::Pool::allocate ("), 2);
}

CASE(a_runtime_supplies_its_own_call_stack_or_declines) {
  const StackPool pool;
  const gpuarena_frame *frames[] = {gpuarena_intern_frame("step\n", "train.py", 12), nullptr,
                                    gpuarena_intern_frame("<module>", "train.py", 30)};
  CHECK(frames[0] == gpuarena_intern_frame("step\n", "train.py", 12) && !gpuarena_intern_frame(nullptr, "", 0));
  const auto source = [](const gpuarena_frame **to, size_t, void *from) -> size_t {
    make_grid(512);
    std::copy_n(static_cast<const gpuarena_frame **>(from), 3, to);
    return 3;
  };
  gpuarena_set_call_stack_source(source, frames);
  make_grid(2 * MiB);
  gpuarena_set_call_stack_source([](const gpuarena_frame **, size_t, void *) -> size_t { return 0; }, nullptr);
  make_grid(MiB);
  gpuarena_set_call_stack_source(nullptr, nullptr);
  CHECK_EQ(stacks()[0], std::string("1:step  (train.py:12)\n<module> (train.py:30)"));
  CHECK_EQ(count(all_stacks(), "1:inlined_request"), 2);
}

// The second library takes the addresses of the first, and its frames have another size.
CASE_WITH(OwnProcess, call_stacks_are_taken_under_the_loaders_lock_and_outlive_their_library) {
  const StackPool pool;
  pool.allocate_and_free(512);
  for (const char *plugin : {"lib/libplugin_one.so", "lib/libplugin_two.so", "lib/libplugin_one.so"}) load_and_unload(plugin);
  const std::string all = all_stacks();
  CHECK_EQ(stacks().size(), count(all, "\nplugin_one (") + count(all, "\nplugin_two ("));
  CHECK_GE(count(all, "\nplugin_two ("), 3);
  CHECK_GE(count(all, "plugin.c:9)\nunder_the_loaders_lock ("), 4);
  CHECK_EQ(count(all, "load_and_unload ("), count(all, "\nunder_the_loaders_lock ("));
}

CASE_WITH(OwnProcess, a_trace_with_call_stacks_is_written_while_a_constructor_runs) {
  const StackPool pool(",trace=/dev/null");
  pool.allocate_and_free(512);
  calls_from_plugins = 20'000;
  load_and_unload("lib/libplugin_one.so");
  CHECK_GE(count(all_stacks(), "\nplugin_one ("), 3);
}

CASE_WITH(OwnProcess, a_constructor_destroys_a_pool_that_has_a_thread) {
  const StackPool pool;
  pool.allocate_and_free(512);
  pool_of_plugins = "limit=64MiB,trim_after=1h";
  load_and_unload("lib/libplugin_one.so");
  CHECK_GE(count(all_stacks(), "\nplugin_one ("), 3);
}

CASE(a_call_stack_is_taken_while_another_thread_walks_the_loaders_list) {
  if (!dlsym(RTLD_DEFAULT, "_dl_find_object")) skip("before glibc 2.35 this waits, as an exception does");
  const StackPool pool;
  pool.allocate_and_free(512);
  dl_iterate_phdr([](dl_phdr_info *, size_t, void *) { return std::thread(descend, 2).join(), 1; }, nullptr);
  CHECK_EQ(count(all_stacks(), "descend"), 2);
}
