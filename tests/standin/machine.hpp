// The machine behind the stand-in libcuda and libamdhip64: GPUs made of host memory and threads.
//
// It has STANDIN_DEVICES devices (4) of STANDIN_DEVICE_MIB each (8192), and devices 0 and 3 cannot be peers.
// It runs copies, fills and host functions in stream order, and no kernels. A host function that waits for a flag
// serves as a kernel that waits for the host. Using an event that is gone aborts.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>

namespace standin {

// Both vendors give these the same numbers.
enum Error {
  invalid_value = 1,
  out_of_memory = 2,
  no_device = 100,
  invalid_device = 101,
  invalid_context = 201,
  peer_unsupported = 217,
  invalid_handle = 400,
  illegal_state = 401,
  not_found = 500,
  not_ready = 600,
  illegal_address = 700,
  peer_already_enabled = 704,
  peer_not_enabled = 705,
  context_is_destroyed = 709,
  not_permitted = 800,
  not_supported = 801,
  capture_unsupported = 900,
  capture_invalidated = 901,
  capture_unjoined = 904,
  capture_isolation = 905,
  capture_implicit = 906,
  captured_event = 907,
};

// These are CUDA's. rocm.cpp has those of each release of ROCm.
struct Rules {
  bool forbidden_calls_spoil = true;
  bool copies_keep_user_objects = true;
  // Otherwise the streams of a spoilt or unjoined capture stay in it until the first of them is destroyed.
  bool failed_captures_end = true;
  bool spoilt_graphs_are_destroyed = true;
  bool dead_streams_crash = false;
  Error dead_stream_error = invalid_handle;
};

extern Rules rules;

// For what a real driver does not check, and may crash on.
void forbid(bool happened, const char *what);

inline void require(bool holds, Error otherwise) {
  if (!holds) throw otherwise;
}

using Handle = uintptr_t;
using Address = uintptr_t;
using HostFunction = void (*)(void *);

// This thread is running a stream's host function, or a user object's destructor.
extern thread_local bool is_in_host_function;
void run_host_function(HostFunction function, void *data);

// Every function below runs under this lock, and fails by throwing an Error.
extern std::mutex machine_lock;

// Calls `function` as an entry point would, converting the vendor's types to the machine's.
template <class... Parameters, class... Arguments>
int invoke(void (*function)(Parameters...), Arguments... arguments) {
  std::lock_guard<std::mutex> locked(machine_lock);
  try {
    function((Parameters)arguments...);
    return 0;
  } catch (Error error) {
    return error;
  }
}

// contexts.cpp
long setting(const char *variable, long otherwise);
void initialise();
int devices();
void require_device(int device);
size_t device_bytes();
void get_device_count(int *count);
void get_device_name(char *name, int size, int device);
void get_device_bytes(size_t *bytes, int device);
void can_access_peer(int *can, int device, int peer);
void enable_peer(Handle owner);
void disable_peer(Handle owner);
bool is_peer(Handle context, Handle owner);
Handle current_context();
Handle current_green();
int device_of(Handle context);
void get_current(Handle *context);
void get_device(int *device);
void get_context_id(Handle context, uint64_t *id);
void set_current(Handle context);
void push_context(Handle context);
void pop_context(Handle *context);
void create_context(Handle *context, int device);
void destroy_context(Handle context);
void create_green(Handle *green, int device);
void destroy_green(Handle green);
void retain_primary(Handle *context, int device);
void release_primary(int device);
void reset_primary(int device);
void get_primary_state(int device, unsigned *flags, int *active);

// streams.cpp
void create_stream(Handle *stream, unsigned flags);
void destroy_stream(Handle stream);
bool stream_exists(Handle stream);
void get_stream_id(Handle stream, uint64_t *id);
void get_stream_context(Handle stream, Handle *context);
void get_stream_green(Handle stream, Handle *green);
void enqueue(Handle stream, std::function<void()> work);
void launch_host_function(Handle stream, HostFunction function, void *data);
void query_stream(Handle stream);
void synchronize_stream(Handle stream);
void synchronize_context();
void wait_for_context(Handle context);
// With STANDIN_FREES_BLOCK_RECORDS, no event is recorded meanwhile, as on CUDA.
void wait_as_a_free(Handle context);
void destroy_streams_and_events(Handle context);
void create_event(Handle *event);
void destroy_event(Handle event);
void record_event(Handle event, Handle stream);
void record_context_event(Handle context, Handle event);
void query_event(Handle event);
void synchronize_event(Handle event);
void wait_event(Handle stream, Handle event);

// captures.cpp
void begin_capture(Handle stream, int mode);
void end_capture(Handle stream, Handle *graph);
void get_capture(Handle stream, int *status, uint64_t *id, Handle *graph);
void exchange_capture_mode(int *mode);
// What a call does first if it may not be made during a capture, except in relaxed mode.
void forbid_during_capture();
void instantiate_graph(Handle *executable, Handle graph);
void launch_graph(Handle executable, Handle stream);
void destroy_graph(Handle graph);
void create_user_object(Handle *object, void *data, HostFunction destructor);
void move_user_object(Handle graph, Handle object);

// memory.cpp
constexpr int on_host = -1;
constexpr size_t page_size = 2 << 20;

// A plain allocation, or one mapped page.
struct Extent {
  Address start;
  size_t size;
  int device;
  Handle context;  // none for a page
  Handle page;     // none for a plain allocation
  uint64_t buffer_id;
  unsigned host_flags;
  unsigned open_to;  // a bit for each device that may use a page
  Handle mempool = 0;  // of a stream-ordered allocation, which has no context
};

struct SharedAllocation {
  int process, file;
  size_t offset, size;
};

const Extent *find_extent(Address address);
// With STANDIN_PAGE_CACHE_MIB, devices 0 and 1 do not count that much as free, although it can be allocated.
size_t page_cache_bytes(int device);
void get_memory_info(size_t *free, size_t *total);
void allocate(Address *start, size_t size);
void allocate_pinned(Address *start, size_t size, unsigned flags);
void allocate_async(Address *start, size_t size, int device, Handle mempool);
size_t bytes_from(Handle mempool);
void free_allocation(Address start);
void free_pinned(Address start);
void free_async(Address start, Handle stream);
void free_allocations(Handle context);
void get_address_range(Address *start, size_t *size, Address address);
void export_allocation(SharedAllocation *shared, Address address);
void import_allocation(Address *start, const SharedAllocation *shared);
void reserve(Address *start, size_t size, size_t alignment);
void unreserve(Address start, size_t size);
void create_page(Handle *page, size_t size, int device);
Handle retain_page(Handle page);
void release_page(Handle page);
void export_page(int *descriptor, Handle page);
void import_page(Handle *page, uintptr_t descriptor);
void map(Address start, size_t size, size_t offset, Handle page);
void unmap(Address start, size_t size);
void set_access(Address start, size_t size, int device);
void copy_async(Address to, Address from, size_t size, Handle stream);
void copy(Address to, Address from, size_t size);
void fill_async(Address to, int byte, size_t size, Handle stream);
void fill(Address to, int byte, size_t size);

}  // namespace standin
