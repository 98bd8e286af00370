/* gpuarena: a stream-ordered GPU memory allocator.
 *
 * Generated from src/ffi by `make header`. Do not edit. */

#ifndef GPUARENA_H
#define GPUARENA_H

#include <stddef.h>
#include <stdint.h>

/**
 * In place of a stream: the block may be in use on any.
 */
#define GPUARENA_NO_STREAM ((void *)-1)

/**
 * The version of this header. `gpuarena_version` gives that of the library, which may be later.
 */
#define GPUARENA_VERSION_MAJOR 0

#define GPUARENA_VERSION_MINOR 2

#define GPUARENA_VERSION_PATCH 0

/**
 * Pinned, portable host memory. The CPU may touch it at once.
 */
#define GPUARENA_HOST 1

/**
 * The block is freed when the innermost open tag is popped. With no tag open it lives until it is freed, or until
 * `gpuarena_release_all`.
 */
#define GPUARENA_STACK 2

/**
 * Fail rather than wait for the GPU, spill to the host or run the out-of-memory callback.
 */
#define GPUARENA_NO_WAIT 4

/**
 * Fail rather than place the new block in host memory. The request may still evict others, as its kind allows.
 */
#define GPUARENA_NO_SPILL 8

/**
 * The block never moves. With the option `fallback`, a request that finds the device full evicts textures and images,
 * and if that is not enough gets host memory.
 */
#define GPUARENA_KIND_WORKING 0

/**
 * The block never moves. A request evicts textures and images, and fails if that is not enough.
 */
#define GPUARENA_KIND_DEVICE_ONLY 1

/**
 * The block can move; use it for textures, weights and other long-lived data. A request evicts images, and if that is
 * not enough gets host memory.
 */
#define GPUARENA_KIND_TEXTURE 2

/**
 * The block can move, and is the first to be evicted. A request evicts nothing, and gets host memory instead.
 */
#define GPUARENA_KIND_IMAGE 3

/**
 * The block has no pages: its contents were discarded, and touching it faults.
 */
#define GPUARENA_NOWHERE 0

#define GPUARENA_ON_DEVICE 1

#define GPUARENA_ON_HOST 2

/**
 * A new block starts out on the host.
 */
#define GPUARENA_CAUSE_SPILL 1

/**
 * The block was moved to the host to make room for a request, or by `gpuarena_evict`.
 */
#define GPUARENA_CAUSE_EVICT 2

#define GPUARENA_CAUSE_PROMOTE 3

#define GPUARENA_CAUSE_OFFLOAD 4

#define GPUARENA_CAUSE_RESTORE 5

/**
 * For `gpuarena_offload`: the contents are not needed again.
 */
#define GPUARENA_DISCARD 1

/**
 * The version of the layout that kernels and the library share. Pass it to `gpuarena_heap_get_handle`.
 */
#define GPUARENA_HEAP_PROTOCOL 1

#define GPUARENA_BY_TAG 1

#define GPUARENA_BY_LABEL 2

/**
 * Groups blocks by the stream that they were allocated on. Pinned blocks count under `GPUARENA_NO_STREAM`.
 */
#define GPUARENA_BY_STREAM 3

/**
 * Groups blocks by the call stack of their allocation. It needs the option `call_stacks`.
 */
#define GPUARENA_BY_CALL_STACK 4

/**
 * The import does not hold the block: once the exporter frees it, its bytes may become another block's. The mapping
 * stays valid until it is closed. This is for a cache that keeps mappings for longer than their blocks live.
 */
#define GPUARENA_IMPORT_WEAK 1

/**
 * The driver can distinguish a new stream from a destroyed one that had the same handle.
 */
#define GPUARENA_HAS_STREAM_IDS 1

/**
 * The driver can fence a whole context without blocking.
 */
#define GPUARENA_HAS_CONTEXT_EVENTS 2

/**
 * The pool maps pages of device memory, rather than taking slabs.
 */
#define GPUARENA_HAS_VIRTUAL_MEMORY 4

/**
 * The pool maps pages of pinned memory, rather than taking slabs.
 */
#define GPUARENA_HAS_HOST_PAGES 8

/**
 * Blocks of a movable kind can move between the device and the host.
 */
#define GPUARENA_HAS_MOVES 16

/**
 * A frame of a language runtime's call stack. It lasts as long as the process.
 */
typedef struct gpuarena_frame gpuarena_frame;

/**
 * Memory that running kernels allocate from, through device.cuh. A service thread grows it from its pool while
 * they run. Any thread may use the handle.
 */
typedef struct gpuarena_heap gpuarena_heap;

/**
 * The memory of one device, and pinned host memory beside it. Any thread may call on a pool at any time.
 */
typedef struct gpuarena_pool gpuarena_pool;

/**
 * Device memory that grows at one end, so that consecutive blocks are contiguous. It is for an allocator that
 * fits its own blocks into large ones, such as TensorFlow's. Any thread may use the handle.
 */
typedef struct gpuarena_range gpuarena_range;

/**
 * What a call returns. After anything but `GPUARENA_OK`, `gpuarena_last_error` says why, and the call has
 * changed nothing. Later releases may add numbers.
 */
typedef int32_t gpuarena_status;

/**
 * The arguments of `gpuarena_allocate_ex`. A zero field means the default.
 */
typedef struct gpuarena_request {
  /**
   * `sizeof(gpuarena_request)`.
   */
  size_t struct_size;
  size_t size;
  /**
   * A power of two, up to 1 GiB. Every block is aligned to 512 bytes at least.
   */
  size_t alignment;
  void *stream;
  /**
   * Any of `GPUARENA_HOST`, `GPUARENA_STACK`, `GPUARENA_NO_WAIT` and `GPUARENA_NO_SPILL`.
   */
  uint32_t flags;
  /**
   * One of the `GPUARENA_KIND_` numbers. Zero with `GPUARENA_HOST`.
   */
  uint32_t kind;
  /**
   * A name for reports. It is copied.
   */
  const char *label;
} gpuarena_request;

typedef struct gpuarena_selection {
  /**
   * `sizeof(gpuarena_selection)`.
   */
  size_t struct_size;
  /**
   * `GPUARENA_BY_TAG` for the `GPUARENA_STACK` blocks of every open scope with `tag`, or `GPUARENA_BY_LABEL`
   * for the blocks with exactly `label`.
   */
  uint32_t by;
  /**
   * Zero.
   */
  uint32_t reserved;
  uint64_t tag;
  const char *label;
} gpuarena_selection;

/**
 * A block that has spilled or moved. It is valid during the callback.
 */
typedef struct gpuarena_move {
  size_t struct_size;
  void *ptr;
  /**
   * The size that was requested.
   */
  size_t size;
  /**
   * NULL if the block has no label.
   */
  const char *label;
  uint32_t kind;
  /**
   * One of the `GPUARENA_CAUSE_` numbers.
   */
  uint32_t cause;
  /**
   * `GPUARENA_ON_DEVICE`, `GPUARENA_ON_HOST` or `GPUARENA_NOWHERE`. A new block comes from `GPUARENA_NOWHERE`.
   */
  uint32_t from;
  uint32_t to;
} gpuarena_move;

/**
 * Called for each block that moved, on the thread that caused the move, once that thread has released the move guard
 * and every lock. So another thread may already have moved or freed the block. The callback may call the pool, and
 * must not throw.
 */
typedef void (*gpuarena_move_callback)(const struct gpuarena_move *moved, void *user);

/**
 * Statistics of host fallback. Bytes are counted as they were requested, before rounding.
 */
typedef struct gpuarena_fallback_stats {
  /**
   * Set by the caller to `sizeof(gpuarena_fallback_stats)`.
   */
  size_t struct_size;
  /**
   * The bytes of live blocks that asked for device memory and are on the host now.
   */
  uint64_t on_host_bytes;
  /**
   * The bytes of live blocks that have no pages now.
   */
  uint64_t discarded_bytes;
  /**
   * New blocks that started out on the host.
   */
  uint64_t spills;
  uint64_t spilled_bytes;
  /**
   * Blocks that left the device, including those that `gpuarena_offload` moved.
   */
  uint64_t evictions;
  uint64_t evicted_bytes;
  /**
   * Blocks that moved to the device, including those that `gpuarena_restore` moved.
   */
  uint64_t promotions;
  uint64_t promoted_bytes;
  /**
   * Moves that the driver failed midway, and that were undone.
   */
  uint64_t failed_moves;
} gpuarena_fallback_stats;

/**
 * A zero field means the default.
 */
typedef struct gpuarena_heap_config {
  /**
   * `sizeof(gpuarena_heap_config)`.
   */
  size_t struct_size;
  /**
   * The most bytes that the heap takes from its pool for blocks: at least 2 MiB. By default only the pool limits it.
   */
  size_t limit;
  /**
   * Bytes to take for small blocks when the heap is created, and again after a reset. None by default.
   */
  size_t initial;
  /**
   * How long a call in a kernel waits before it fails. 10 seconds by default.
   */
  uint64_t timeout_ms;
  /**
   * `GPUARENA_HOST`: the blocks are pinned memory, which the CPU can touch too.
   */
  uint64_t flags;
} gpuarena_heap_config;

/**
 * What a kernel takes by value, as a `gpuarena::device_heap`. Its fields are for device.cuh alone.
 */
typedef struct gpuarena_heap_handle {
  void *control;
  void *mailbox;
  uint64_t timeout_ns;
  uint32_t capacity;
  uint32_t reserved;
} gpuarena_heap_handle;

typedef struct gpuarena_heap_stats {
  /**
   * Set it to `sizeof(gpuarena_heap_stats)` before the call.
   */
  size_t struct_size;
  /**
   * The bytes of live blocks, each rounded up to what it occupies.
   */
  uint64_t live_bytes;
  uint64_t live_blocks;
  /**
   * Bytes taken from the pool, which count against the heap's limit.
   */
  uint64_t held_bytes;
  uint64_t peak_held_bytes;
  uint64_t limit_bytes;
  /**
   * Requests that kernels have sent to the host since the last reset.
   */
  uint64_t requests;
} gpuarena_heap_stats;

/**
 * The live blocks of one tag, label, stream or call stack. A later release may append fields.
 */
typedef struct gpuarena_holder {
  size_t struct_size;
  /**
   * The label, or the tag or stream as text, or a call stack with one frame on each line, innermost first. NULL
   * for the blocks that have none.
   */
  const char *name;
  /**
   * Set for `GPUARENA_BY_TAG`.
   */
  uint64_t tag;
  /**
   * Set for `GPUARENA_BY_STREAM`. The stream may have been destroyed since.
   */
  void *stream;
  /**
   * The bytes that were requested, before rounding.
   */
  uint64_t live_bytes;
  uint64_t live_blocks;
} gpuarena_holder;

/**
 * `holder` is valid during the call. No lock is held.
 */
typedef void (*gpuarena_holder_visitor)(const struct gpuarena_holder *holder, void *user);

/**
 * Writes at most `capacity` frames of the calling thread, innermost first, and returns how many. If it returns 0,
 * the native stack is used. No lock is held, and an allocation that it makes gets a native stack.
 */
typedef size_t (*gpuarena_call_stack_source)(const struct gpuarena_frame **frames, size_t capacity, void *user);

/**
 * `message` is valid during the call, and has no final newline. The call may come on any thread, also during exit.
 */
typedef void (*gpuarena_log_callback)(const char *message, void *user);

/**
 * Names an exported block. Copy it to another process in any way. It includes a secret, so do not log it.
 */
typedef struct gpuarena_ipc_handle {
  uint8_t bytes[64];
} gpuarena_ipc_handle;

/**
 * The user's own source of device memory, from which a pool takes slabs.
 */
typedef struct gpuarena_upstream {
  /**
   * `sizeof(gpuarena_upstream)`.
   */
  size_t struct_size;
  /**
   * Memory that is aligned to 256 bytes and usable on any stream at once, or NULL when there is none.
   */
  void *(*allocate)(size_t size, void *user);
  /**
   * Takes a slab back. No queued work uses it any more.
   */
  void (*deallocate)(void *ptr, size_t size, void *user);
  void *user;
} gpuarena_upstream;

/**
 * Called before a request fails for lack of memory, on the requesting thread, with no lock held. It may free blocks.
 * If it returns non-zero the request is tried again, and it is called again if that fails too. It must not throw.
 */
typedef int (*gpuarena_oom_callback)(size_t size, void *user);

/**
 * The options that libgpuarena_preload.so acts on itself. Sizes are in bytes.
 */
typedef struct gpuarena_preload_options {
  /**
   * Set by the caller to `sizeof(gpuarena_preload_options)`.
   */
  size_t struct_size;
  /**
   * The ends of the range `pass_through`, both included. If it is not set, the minimum is above the maximum.
   */
  size_t pass_through_min;
  size_t pass_through_max;
  /**
   * This and the next two are `SIZE_MAX` where they are not set.
   */
  size_t limit;
  size_t host_limit;
  size_t max_idle;
  /**
   * 1, 0, or -1 where it is not set.
   */
  int32_t whole_blocks;
  /**
   * This and the next two are 1 or 0.
   */
  int16_t summary;
  int16_t free_waits;
  int64_t stream_ordered;
} gpuarena_preload_options;

/**
 * Statistics of device memory or of pinned memory, all taken at the same moment.
 */
typedef struct gpuarena_stats {
  /**
   * Set by the caller to `sizeof(gpuarena_stats)`.
   */
  size_t struct_size;
  /**
   * The bytes of live blocks as they were requested, before rounding.
   */
  uint64_t live_bytes;
  /**
   * The peak of `live_bytes`. With several busy streams it may be too low by up to 4 MiB for each.
   */
  uint64_t peak_live_bytes;
  uint64_t live_blocks;
  /**
   * Physical memory taken from the driver.
   */
  uint64_t held_bytes;
  uint64_t peak_held_bytes;
  uint64_t limit_bytes;
  /**
   * Freed bytes that cannot be reused until a fence completes or a graph is destroyed.
   */
  uint64_t waiting_bytes;
  /**
   * Held bytes in wholly free pages or slabs. A trim would return at least this much.
   */
  uint64_t idle_bytes;
  uint64_t allocations;
  /**
   * Blocks freed, including those that the pop of a tag freed.
   */
  uint64_t deallocations;
  /**
   * Requests that failed.
   */
  uint64_t failures;
  /**
   * Driver calls that take, map, unmap or return memory.
   */
  uint64_t mapping_calls;
  /**
   * Fences taken, for device and pinned memory together.
   */
  uint64_t fences;
  /**
   * Times that a call blocked for the GPU, for device and pinned memory together.
   */
  uint64_t waits;
  /**
   * Streams that have a cache.
   */
  uint64_t arenas;
  /**
   * Second mappings of the pool's pages, each of which has served a request that no free range fitted. There are at
   * most 1,024.
   */
  uint64_t views;
  /**
   * The addresses that those take. They use no memory, and stay within 64 times the limit, or 64 GiB if that is more.
   */
  uint64_t view_address_bytes;
} gpuarena_stats;

typedef struct gpuarena_block_info {
  /**
   * Set by the caller to `sizeof(gpuarena_block_info)`.
   */
  size_t struct_size;
  void *base;
  /**
   * The size that was requested.
   */
  size_t size;
  /**
   * `GPUARENA_HOST` and `GPUARENA_STACK`, as in the request.
   */
  uint32_t flags;
  /**
   * As in the request.
   */
  uint32_t kind;
  /**
   * Where its bytes are now: `GPUARENA_ON_DEVICE`, `GPUARENA_ON_HOST` or `GPUARENA_NOWHERE`.
   */
  uint32_t location;
  /**
   * How many frees the block still needs: one, and one more for each `gpuarena_share` that no free has undone.
   */
  uint32_t references;
} gpuarena_block_info;

typedef struct gpuarena_pool_info {
  /**
   * Set by the caller to `sizeof(gpuarena_pool_info)`.
   */
  size_t struct_size;
  /**
   * "cuda", "hip" or "host". Both texts stay valid for the life of the process.
   */
  const char *backend;
  const char *device_name;
  uint64_t total_bytes;
  /**
   * Free device memory as the driver reports it. The pool's idle bytes are not included.
   */
  uint64_t free_bytes;
  int32_t device;
  /**
   * Any of the `GPUARENA_HAS_` bits.
   */
  uint32_t capabilities;
} gpuarena_pool_info;

/**
 * Told of memory that a range has mapped or is about to unmap. No lock is held. It must not throw.
 */
typedef void (*gpuarena_range_visitor)(void *ptr, int device, size_t size, void *user);

#define GPUARENA_OK 0

/**
 * Memory or some other resource ran out. No other failure gives this status.
 */
#define GPUARENA_OUT_OF_MEMORY 1

#define GPUARENA_INVALID_ARGUMENT 2

#define GPUARENA_INVALID_OPTION 3

/**
 * The pointer is not the start of a live block of this pool: it was freed, is foreign, or points inside a block.
 * For an import, the handle is stale.
 */
#define GPUARENA_INVALID_POINTER 4

#define GPUARENA_NO_DRIVER 5

#define GPUARENA_NO_DEVICE 6

#define GPUARENA_DRIVER_ERROR 7

/**
 * The driver or the device cannot do this.
 */
#define GPUARENA_UNSUPPORTED 8

/**
 * The tag is not the innermost open one.
 */
#define GPUARENA_WRONG_TAG 9

/**
 * The pool's context was destroyed or reset. Frees and `gpuarena_pool_destroy` still succeed.
 */
#define GPUARENA_CONTEXT_LOST 10

/**
 * The process is exiting, or is a forked child. Frees, pops and destroys succeed there, and do nothing.
 */
#define GPUARENA_SHUT_DOWN 11

/**
 * The call would invalidate a stream capture in progress.
 */
#define GPUARENA_CAPTURING 12

/**
 * A bug in gpuarena.
 */
#define GPUARENA_INTERNAL_ERROR 13

/**
 * A device heap's service was stopped, or did not answer a kernel in time. Or an exporter did not answer.
 */
#define GPUARENA_NO_ANSWER 14

/**
 * The call needs the driver, and was made from a stream's host function, where the driver refuses calls.
 * For an import, the block may also be another user's.
 */
#define GPUARENA_NOT_PERMITTED 15

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Allocates device memory that work on `stream` may use at once, and other streams once they are ordered after
 * it. `stream` is a `cudaStream_t`, a `hipStream_t`, or `GPUARENA_NO_STREAM` for memory that any stream may use
 * at once. Size 0 gives NULL and success. On failure `*ptr` is NULL. It ignores tags.
 */
gpuarena_status gpuarena_allocate(struct gpuarena_pool *pool,
                                  size_t size,
                                  void *stream,
                                  void **ptr);

/**
 * Like `gpuarena_allocate`, but takes a request, which can also give an alignment, flags, a kind and a label.
 */
gpuarena_status gpuarena_allocate_ex(struct gpuarena_pool *pool,
                                     const struct gpuarena_request *request,
                                     void **ptr);

/**
 * Frees a block of any kind. Work that is queued on `stream` may still use it. The allocation, and work on other
 * streams, must be ordered before `stream`, or those streams declared with `gpuarena_record_stream`. With
 * `GPUARENA_NO_STREAM`, queued work on any stream may still use it. Freeing NULL succeeds.
 *
 * A NULL stream is the legacy stream of the pool's context. From a context that the pool has not seen, pass a
 * stream's handle or `GPUARENA_NO_STREAM`.
 */
gpuarena_status gpuarena_deallocate(struct gpuarena_pool *pool,
                                    void *ptr,
                                    void *stream);

/**
 * Frees a block that none of your GPU work touches any more, so that it can be used again at once. It makes no driver
 * call and never waits for the GPU, whatever the options, so it is the free to use in a stream's host function. A
 * block that a graph has captured still stays until that graph is gone. Freeing NULL succeeds.
 */
gpuarena_status gpuarena_deallocate_idle(struct gpuarena_pool *pool,
                                         void *ptr);

/**
 * Frees a block in the order of the stream that it was allocated on, for a caller that has only the pointer. That
 * stream may have been destroyed, or be another thread's per-thread stream. The pool does not ask whether it is
 * capturing, so in a capture free with `gpuarena_deallocate`. Freeing NULL succeeds.
 */
gpuarena_status gpuarena_deallocate_on_own_stream(struct gpuarena_pool *pool,
                                                  void *ptr);

/**
 * Gives the device block at `ptr` a new `size`, and writes its address from now on to `*new_ptr`. Work that is queued
 * on `stream` may still use the old address, and later work there finds the block's bytes at the new one. All other
 * work on the block must be ordered before `stream`. A large block keeps its pages, so the pool needs room only for
 * what is added. Others are copied.
 *
 * The block keeps its label and kind, but not an alignment above 512 bytes. A NULL `ptr` allocates, and size 0 frees and
 * gives NULL. On failure the block is as it was, and `*new_ptr` is `ptr`. It refuses `GPUARENA_NO_STREAM`, and pinned,
 * stack, texture, image and shared blocks.
 */
gpuarena_status gpuarena_reallocate(struct gpuarena_pool *pool,
                                    void *ptr,
                                    size_t size,
                                    void *stream,
                                    void **new_ptr);

/**
 * Queues a copy on `stream` between any kinds of memory, as `cudaMemcpyAsync` does with `cudaMemcpyDefault`. It is for
 * code that includes no GPU runtime. The ranges must not overlap.
 */
gpuarena_status gpuarena_copy(struct gpuarena_pool *pool,
                              void *to,
                              const void *from,
                              size_t size,
                              void *stream);

/**
 * Allocates `rows` rows of `request->size` bytes, each padded to the option `pitch_alignment`. `*pitch` gets the
 * bytes from one row to the next.
 */
gpuarena_status gpuarena_allocate_pitched(struct gpuarena_pool *pool,
                                          const struct gpuarena_request *request,
                                          size_t rows,
                                          void **ptr,
                                          size_t *pitch);

/**
 * Takes the move guard. No block moves while any thread holds it. Many threads may hold it at once, and it
 * nests.
 *
 * Nothing may touch a block while it moves. A thread that moves blocks takes the guard exclusively, and then waits for
 * all queued work. So wherever another thread may cause a move, hold the guard while you queue work on a movable
 * block, or touch one from the CPU; the work itself may still run after you leave the guard. A thread that holds a
 * guard moves nothing: its requests spill or fail rather than evict. It must not wait for a thread that may be about
 * to move blocks. A stream's host function must not enter the guard, and need not, because it is queued work.
 */
gpuarena_status gpuarena_enter_guard(struct gpuarena_pool *pool);

/**
 * Undoes one `gpuarena_enter_guard` of this thread.
 */
gpuarena_status gpuarena_leave_guard(struct gpuarena_pool *pool);

/**
 * Moves images, then textures, to the host, the largest first, until `bytes` have left the device or no more can.
 *
 * This call and the next three keep every address. They wait for the guard and for the GPU, and fail under a guard
 * and during a capture that the pool knows of. `moved` is NULL, or gets the bytes of the pages that moved. If the
 * driver fails midway, some blocks have moved, and each of the others is whole where it was.
 */
gpuarena_status gpuarena_evict(struct gpuarena_pool *pool,
                               size_t bytes,
                               size_t *moved);

/**
 * Brings movable blocks that were evicted or spilled to the device, as far as there is room.
 */
gpuarena_status gpuarena_promote(struct gpuarena_pool *pool, size_t *moved);

/**
 * Gives the device memory of the selected movable blocks back to the driver; NULL selects them all. They live on
 * the host until they are restored, or with `GPUARENA_DISCARD` in `flags` must not be touched until then. It
 * needs no `fallback`. It fails, and moves nothing, if the host has no room, or if a tag or a label names only
 * blocks that cannot move.
 */
gpuarena_status gpuarena_offload(struct gpuarena_pool *pool,
                                 const struct gpuarena_selection *selection,
                                 uint32_t flags,
                                 size_t *moved);

/**
 * Brings the selected blocks back to the device; discarded ones have undefined contents. If they do not all fit,
 * it fails and moves nothing, or with `fallback` puts the rest on the host.
 */
gpuarena_status gpuarena_restore(struct gpuarena_pool *pool,
                                 const struct gpuarena_selection *selection,
                                 size_t *moved);

/**
 * Gives the address at which the CPU reaches `ptr`, or NULL if its block is not on the host. That is `ptr` itself
 * for a block that has been there from the start, and may be another address for one that moved there. It is
 * valid until the block is freed, or next promoted, restored or discarded.
 */
gpuarena_status gpuarena_get_host_address(struct gpuarena_pool *pool,
                                          const void *ptr,
                                          void **host);

/**
 * Adds a reference to a block that is on the host, and lets every device use it at `ptr`. It stays on the host
 * from then on. Each `gpuarena_deallocate` on this pool drops a reference, and the last frees the block as if
 * with `GPUARENA_NO_STREAM`. It refuses a `GPUARENA_STACK` block.
 */
gpuarena_status gpuarena_share(struct gpuarena_pool *pool,
                               void *ptr);

/**
 * Replaces the pool's move callback; NULL removes it. Without one, the first spill or eviction is logged.
 */
gpuarena_status gpuarena_set_move_callback(struct gpuarena_pool *pool,
                                           gpuarena_move_callback callback,
                                           void *user);

/**
 * Reports what has spilled and moved so far.
 */
gpuarena_status gpuarena_get_fallback_stats(struct gpuarena_pool *pool,
                                            struct gpuarena_fallback_stats *stats);

/**
 * Like `gpuarena_allocate` on the default pool of `device`, for a framework that enables peer access by itself: the
 * pool is opened to every device on which a framework has allocated.
 */
gpuarena_status gpuarena_framework_allocate(size_t size,
                                            int device,
                                            void *stream,
                                            void **ptr);

/**
 * Like `gpuarena_deallocate`, for a block from `gpuarena_framework_allocate`.
 */
gpuarena_status gpuarena_framework_deallocate(void *ptr, void *stream);

/**
 * The `alloc` of PyTorch's `CUDAPluggableAllocator`. On failure it throws PyTorch's exception if PyTorch is the
 * caller, and gives NULL to any other.
 */
void *gpuarena_torch_allocate(size_t size,
                              int device,
                              void *stream);

/**
 * The `free` of PyTorch's `CUDAPluggableAllocator`.
 */
void gpuarena_torch_deallocate(void *ptr, size_t _size, int _device, void *stream);

/**
 * The function for `set_record_stream_fn` of PyTorch's `CUDAPluggableAllocator`. Without it, the allocator is
 * not safe across streams.
 */
void gpuarena_torch_record_stream(void *ptr, void *stream);

/**
 * The allocating function of CuPy's `CFunctionAllocator`. It returns NULL on failure, which CuPy does not
 * check for. It gets no stream, so it is not safe in a graph capture: use `gpuarena_framework_allocate`
 * instead.
 */
void *gpuarena_cupy_allocate(void *_param, size_t size, int device);

/**
 * The freeing function of CuPy's `CFunctionAllocator`.
 */
void gpuarena_cupy_deallocate(void *_param, void *ptr, int _device);

/**
 * Makes a heap on `pool`, and starts its service. `config` may be NULL. Until the heap is destroyed, the pool
 * refuses `gpuarena_pool_destroy` and `gpuarena_release_all`. Destroy the heap before its context, too.
 */
gpuarena_status gpuarena_heap_create(struct gpuarena_pool *pool,
                                     const struct gpuarena_heap_config *config,
                                     struct gpuarena_heap **heap);

/**
 * Waits for the GPU, whose kernels are served meanwhile, and returns all of the heap's memory to the pool.
 */
gpuarena_status gpuarena_heap_destroy(struct gpuarena_heap *heap);

/**
 * Gives the handle to pass to kernels. It stays valid until the heap is destroyed. The call also wakes the
 * service, which after a long idle time may otherwise take 20 ms to see the first request. And it fences the
 * pool's free memory, so that the kernel can have it. Near the pool's limit that can spoil a capture that the
 * pool has not seen.
 */
gpuarena_status gpuarena_heap_get_handle(struct gpuarena_heap *heap,
                                         uint32_t protocol,
                                         struct gpuarena_heap_handle *handle);

/**
 * Allocates from the host, within the heap's limit. The block may be used on any stream, and a kernel may free
 * it. `alignment` is 0 or a power of two, and counts as at least 512. Size 0 gives NULL and success.
 */
gpuarena_status gpuarena_heap_allocate(struct gpuarena_heap *heap,
                                       size_t size,
                                       size_t alignment,
                                       void **ptr);

/**
 * Frees, as with `GPUARENA_NO_STREAM`, a block from `gpuarena_heap_allocate` or a kernel's block of over
 * 32 KiB. Only kernels can free their smaller ones. Freeing NULL succeeds.
 */
gpuarena_status gpuarena_heap_deallocate(struct gpuarena_heap *heap, void *ptr);

/**
 * Waits for the GPU, frees every block, and leaves the heap as it was created, with its service running.
 * Nothing else may use the heap meanwhile.
 */
gpuarena_status gpuarena_heap_reset(struct gpuarena_heap *heap);

/**
 * Ends the service thread without waiting for the GPU. Calls in kernels that need the service then fail at
 * once, including those that are pending. Small blocks still come from the memory that the heap already has.
 */
gpuarena_status gpuarena_heap_stop(struct gpuarena_heap *heap);

/**
 * Starts the service again, if it was stopped.
 */
gpuarena_status gpuarena_heap_start(struct gpuarena_heap *heap);

/**
 * Returns the latest failure of a call in a kernel, with its message, and forgets it. It does not wait for
 * kernels.
 */
gpuarena_status gpuarena_heap_check(struct gpuarena_heap *heap);

/**
 * Reports the heap's statistics. The live figures are exact while no kernel uses the heap. Reading them takes
 * a small copy for each 2 MiB that holds small blocks.
 */
gpuarena_status gpuarena_heap_get_stats(struct gpuarena_heap *heap, struct gpuarena_heap_stats *stats);

/**
 * Calls `visitor` for each holder, largest first. `flags` is 0 for device memory or `GPUARENA_HOST`, and `by`
 * is one of `GPUARENA_BY_*`. Other calls on the pool wait while its live blocks are counted.
 */
gpuarena_status gpuarena_visit_holders(struct gpuarena_pool *pool,
                                       uint32_t flags,
                                       uint32_t by,
                                       gpuarena_holder_visitor visitor,
                                       void *user);

/**
 * Describes the pool's figures, holders, and live and free blocks, as JSON. The caller releases `*json` with
 * `free`.
 */
gpuarena_status gpuarena_get_snapshot(struct gpuarena_pool *pool, char **json);

/**
 * Returns the frame that reads `function (file:line)`, for a `gpuarena_call_stack_source`. The texts are copied,
 * and equal arguments give the same frame. It is NULL if a text is NULL.
 */
const struct gpuarena_frame *gpuarena_intern_frame(const char *function,
                                                   const char *file,
                                                   uint32_t line);

/**
 * Lets a language runtime supply the call stacks of the process's allocations. Only pools with the option
 * `call_stacks` call `source`, on the thread that allocates. NULL removes it.
 */
void gpuarena_set_call_stack_source(gpuarena_call_stack_source source, void *user);

/**
 * Waits for the GPU, verifies the guard bytes of live blocks and the poison of freed ones, and logs what it
 * finds. `*faults` becomes the count of faults found in the pool's life, here or at frees. The pool needs one of
 * the options `guard_bytes`, `poison` and `guard_pages`, or this is `GPUARENA_UNSUPPORTED`.
 */
gpuarena_status gpuarena_check(struct gpuarena_pool *pool,
                               uint64_t *faults);

/**
 * Sends the process's messages, such as leak reports and the findings of checks, to `callback`. NULL sends them
 * to standard error again. The callback may call gpuarena.
 */
void gpuarena_set_log_callback(gpuarena_log_callback callback,
                               void *user);

/**
 * Gives the handle by which another process of the same user can import a whole block. The handle is the same for the
 * block's life, and stale after its free. From now on a movable block stays where it is.
 *
 * `ptr` may lie inside the block if `offset` is not NULL, which then gets its distance from the start. The call waits
 * for nothing: let the work on the block, and on the stream of its allocation, finish before an importer uses it. The
 * process's first export starts a thread that listens on a Unix socket.
 */
gpuarena_status gpuarena_export(struct gpuarena_pool *pool,
                                const void *ptr,
                                struct gpuarena_ipc_handle *handle,
                                size_t *offset);

/**
 * Maps an exported block for the pool's device and its peers, outside the pool's limit and statistics. `flags` is 0 or
 * `GPUARENA_IMPORT_WEAK`, and `size` may be NULL. The same handle gives the same `*ptr` until each import is closed.
 *
 * The import holds the block: if the exporter frees it or ends, its bytes stay until the import is closed or this
 * process ends. The status is `GPUARENA_INVALID_ARGUMENT` for a damaged handle, `GPUARENA_INVALID_POINTER` for a stale
 * one, `GPUARENA_NOT_PERMITTED` for another user's, and `GPUARENA_NO_ANSWER` if the exporter is silent for 30 seconds.
 */
gpuarena_status gpuarena_import(struct gpuarena_pool *pool,
                                const struct gpuarena_ipc_handle *handle,
                                uint32_t flags,
                                void **ptr,
                                size_t *size);

/**
 * Undoes one `gpuarena_import` that gave `ptr`. NULL does nothing. The last close waits for the GPU, as `cudaFree` does,
 * and unmaps the block. In a host function, or during a capture that the pool knows of, it leaves both to a later
 * close or trim. Destroying the pool closes its imports.
 */
gpuarena_status gpuarena_close_import(struct gpuarena_pool *pool,
                                      void *ptr);

/**
 * Describes the open import that includes `ptr`, or returns `GPUARENA_INVALID_POINTER`. Each output may be NULL. The
 * `id` is like those of `gpuarena_get_block_id`.
 */
gpuarena_status gpuarena_find_import(struct gpuarena_pool *pool,
                                     const void *ptr,
                                     void **base,
                                     size_t *size,
                                     uint64_t *id);

/**
 * Gives the id of the live block that includes `ptr`. No other block or import of the process ever has it, so a cache
 * can tell a new block from an old one at the same address.
 */
gpuarena_status gpuarena_get_block_id(struct gpuarena_pool *pool,
                                      const void *ptr,
                                      uint64_t *id);

/**
 * Returns 1 if `handle` begins as those of `gpuarena_export` do, and 0 for NULL or another library's 64 bytes.
 */
int gpuarena_is_ipc_handle(const struct gpuarena_ipc_handle *handle);

/**
 * Makes a pool. `options` is NULL or a text such as "device=0,limit=8GiB", which overrides the variable
 * GPUARENA_OPTIONS. The pool binds to the current context, else to the primary context of its device.
 */
gpuarena_status gpuarena_pool_create(const char *options, struct gpuarena_pool **pool);

/**
 * Makes a pool whose device memory comes from `upstream`, which is copied. Its functions are called on any
 * thread, with no lock held, until the pool is destroyed. They must not throw.
 */
gpuarena_status gpuarena_pool_create_upstream(const char *options,
                                              const struct gpuarena_upstream *upstream,
                                              struct gpuarena_pool **pool);

/**
 * Waits for the GPU, then frees all of the pool's memory, live blocks too. No other call on the pool may be in
 * progress. It refuses a default pool. During a capture in a context that it waits for, it fails, and may spoil
 * one that the pool does not know of. From a static object's destructor it leaves the memory to the end of the process,
 * so other threads may still be running.
 */
gpuarena_status gpuarena_pool_destroy(struct gpuarena_pool *pool);

/**
 * Gives the pool that the whole process shares for `device`; -1 is the current device. It is made on first
 * use, from GPUARENA_OPTIONS, and made anew when its context was destroyed or reset.
 */
gpuarena_status gpuarena_default_pool(int device, struct gpuarena_pool **pool);

/**
 * Sets options for the default pools, which override GPUARENA_OPTIONS, in place of those of an earlier call. It needs
 * no driver. Once a default pool exists, it refuses options that differ with `GPUARENA_INVALID_ARGUMENT`.
 */
gpuarena_status gpuarena_set_default_options(const char *options);

/**
 * Waits until queued work has finished with what is free, and returns idle memory to the driver until at most
 * `keep_bytes` of device memory, and as many of pinned memory, are idle.
 */
gpuarena_status gpuarena_trim(struct gpuarena_pool *pool, size_t keep_bytes);

/**
 * Like `gpuarena_trim` for device memory alone, or with `GPUARENA_HOST` in `flags` for pinned memory.
 * Returning a slab waits for the whole device. This call avoids that wait if only the other kind of memory has
 * slabs.
 */
gpuarena_status gpuarena_trim_memory(struct gpuarena_pool *pool,
                                     uint32_t flags,
                                     size_t keep_bytes);

/**
 * Changes the limit on device memory, or with `GPUARENA_HOST` in `flags` on pinned memory. A lower one first returns
 * idle memory to the driver, which may wait for the GPU. If the pool then still holds more than `bytes`, the call fails
 * with `GPUARENA_OUT_OF_MEMORY`, and the old limit stays. It never frees or moves a live block.
 */
gpuarena_status gpuarena_set_limit(struct gpuarena_pool *pool,
                                   uint32_t flags,
                                   size_t bytes);

/**
 * Sets `peak_live_bytes` and `peak_held_bytes` to the present figures, for both kinds of memory.
 */
gpuarena_status gpuarena_reset_peaks(struct gpuarena_pool *pool);

/**
 * Lets `peer_device` read and write the pool's blocks, present and future.
 */
gpuarena_status gpuarena_enable_peer_access(struct gpuarena_pool *pool, int peer_device);

/**
 * Replaces the pool's out-of-memory callback; NULL removes it. A request that is already in the old one
 * finishes with it.
 */
gpuarena_status gpuarena_set_oom_callback(struct gpuarena_pool *pool,
                                          gpuarena_oom_callback callback,
                                          void *user);

/**
 * Reads `GPUARENA_OPTIONS` and then `options`, as `gpuarena_pool_create` would, but needs no driver. A percentage
 * of the device is one of `device_bytes`.
 */
gpuarena_status gpuarena_read_preload_options(const char *options,
                                              size_t device_bytes,
                                              struct gpuarena_preload_options *values);

/**
 * For the preload library: gives a pool for the current context. If that `is_primary`, the pool is also its device's
 * default pool, and `options` apply only if that does not exist yet.
 */
gpuarena_status gpuarena_preload_open(const char *options,
                                      int is_primary,
                                      struct gpuarena_pool **pool);

/**
 * For the preload library: returns the device of the live block that includes `ptr`, if that is in a default pool.
 * Returns -1 otherwise.
 */
int gpuarena_preload_default_device(const void *ptr);

/**
 * For the preload library: undoes `gpuarena_preload_open`. If the context has ended, `count` live blocks may be named
 * as `survivors`. Each keeps its bytes and its address until `gpuarena_preload_free_survivor`.
 */
gpuarena_status gpuarena_preload_close(struct gpuarena_pool *pool,
                                       const void *const *survivors,
                                       size_t count);

/**
 * For the preload library: frees a block that has outlived its pool, and that no GPU work touches any more.
 */
gpuarena_status gpuarena_preload_free_survivor(const void *ptr);

/**
 * For the preload library: frees a block with no stream. `waits` takes the place of the option `free_waits`.
 */
gpuarena_status gpuarena_preload_free(struct gpuarena_pool *pool, void *ptr, int waits);

/**
 * For the preload library: trims device memory, but waits only briefly for queued work. Without `may_fence` it spoils
 * no capture, and returns only the memory that is known to be unused.
 */
gpuarena_status gpuarena_preload_trim(struct gpuarena_pool *pool,
                                      size_t keep_bytes,
                                      int may_fence);

/**
 * For the preload library: changes `max_idle` for device memory, unless linked code shares the pool.
 */
gpuarena_status gpuarena_preload_set_max_idle(struct gpuarena_pool *pool, size_t bytes);

/**
 * For the preload library: like `gpuarena_enable_peer_access`, but leaves the driver's own peer access to the program.
 */
gpuarena_status gpuarena_preload_admit_peer(struct gpuarena_pool *pool,
                                            int peer_device);

/**
 * Reports the figures of device memory if `flags` is 0, or of pinned memory if it is `GPUARENA_HOST`. The
 * pool's other calls wait for a moment meanwhile.
 */
gpuarena_status gpuarena_get_stats(struct gpuarena_pool *pool, uint32_t flags, struct gpuarena_stats *stats);

/**
 * Describes the live block that includes `ptr`, or returns `GPUARENA_INVALID_POINTER`.
 */
gpuarena_status gpuarena_get_block_info(struct gpuarena_pool *pool,
                                        const void *ptr,
                                        struct gpuarena_block_info *info);

/**
 * Describes the pool's device, and what the pool uses of it.
 */
gpuarena_status gpuarena_get_pool_info(struct gpuarena_pool *pool, struct gpuarena_pool_info *info);

/**
 * Finds the pool with a live block that includes `ptr`, or returns `GPUARENA_INVALID_POINTER`. It takes no lock.
 */
gpuarena_status gpuarena_pool_of(const void *ptr,
                                 struct gpuarena_pool **pool);

/**
 * Sets `*held` to 1 if `ptr` lies in the pool's addresses, whether or not a block is live there, else to 0.
 */
gpuarena_status gpuarena_holds(struct gpuarena_pool *pool, const void *ptr, int *held);

/**
 * Reserves `address_bytes` of addresses. Of the options, `backend`, `device`, `limit`, `headroom` and `peers`
 * apply. Without virtual memory it returns `GPUARENA_UNSUPPORTED`.
 */
gpuarena_status gpuarena_range_create(const char *options,
                                      size_t address_bytes,
                                      struct gpuarena_range **range);

/**
 * Waits for the GPU and frees the range, telling the visitors of each block that is left. During a capture in a
 * context that it waits for, it fails, and may spoil the capture.
 */
gpuarena_status gpuarena_range_destroy(struct gpuarena_range *range);

/**
 * Gives the unit to which sizes are rounded up.
 */
gpuarena_status gpuarena_range_granularity(struct gpuarena_range *range, size_t *bytes);

/**
 * Adds visitors, either of which may be NULL. They run in the order in which they were added.
 */
gpuarena_status gpuarena_range_add_visitors(struct gpuarena_range *range,
                                            gpuarena_range_visitor after_map,
                                            gpuarena_range_visitor before_unmap,
                                            void *user);

/**
 * Appends a block of `*received` bytes. `alignment` is 0 or a power of two up to the granularity. Size 0 gives
 * NULL and success. Running out is cheap, so a caller may retry with less.
 */
gpuarena_status gpuarena_range_allocate(struct gpuarena_range *range,
                                        size_t size,
                                        size_t alignment,
                                        void **ptr,
                                        size_t *received);

/**
 * Waits for the GPU, and frees one block or several consecutive ones. If no live block lies beyond them, the
 * end moves back to `ptr`; otherwise their addresses stay a hole. Freeing NULL succeeds.
 */
gpuarena_status gpuarena_range_deallocate(struct gpuarena_range *range, void *ptr, size_t size);

/**
 * Returns the message of this thread's last failing call, which is valid until its next one. It is never NULL.
 */
const char *gpuarena_last_error(void);

/**
 * Returns the library's version, such as "1.2.3".
 */
const char *gpuarena_version(void);

/**
 * Declares that the block at `ptr` is also in use on `stream`. After its free, nobody gets it until the work
 * queued on `stream` by then has finished. The stream may be destroyed before that.
 */
gpuarena_status gpuarena_record_stream(struct gpuarena_pool *pool, void *ptr, void *stream);

/**
 * Makes calls on `stream` as fast as those on the default stream. In return the caller promises to unregister
 * it before destroying it, and to call `gpuarena_set_stream_capturing` around any capture that it takes part
 * in. Registrations are not counted.
 */
gpuarena_status gpuarena_register_stream(struct gpuarena_pool *pool, void *stream);

/**
 * Undoes `gpuarena_register_stream`. It does not wait, and the stream may still be used with the pool.
 */
gpuarena_status gpuarena_unregister_stream(struct gpuarena_pool *pool, void *stream);

/**
 * For a registered stream: call with non-zero before a capture begins, and with zero after it has ended. In
 * between, the pool makes no context-wide call.
 */
gpuarena_status gpuarena_set_stream_capturing(struct gpuarena_pool *pool, void *stream, int capturing);

/**
 * Opens a scope, to which `GPUARENA_STACK` blocks belong. All threads share the stack, and equal tags nest.
 */
gpuarena_status gpuarena_push_tag(struct gpuarena_pool *pool, uint64_t tag);

/**
 * Closes the innermost scope, which must have `tag`, and frees its blocks as if with `GPUARENA_NO_STREAM`.
 * Each of them may still be freed once afterwards, which succeeds and harms no other block.
 */
gpuarena_status gpuarena_pop_tag(struct gpuarena_pool *pool, uint64_t tag);

/**
 * Frees every live block as if with `GPUARENA_NO_STREAM`, and closes all scopes. It refuses a default pool.
 */
gpuarena_status gpuarena_release_all(struct gpuarena_pool *pool);

/**
 * Writes the pool's calls from now on to the file at `path`, as the option `trace` does. It refuses a pool that is
 * being traced. The trace has no row for the allocation of a block that is live already.
 */
gpuarena_status gpuarena_start_trace(struct gpuarena_pool *pool,
                                     const char *path);

/**
 * Ends the pool's trace, if it has one, and returns once every row is in the file.
 */
gpuarena_status gpuarena_stop_trace(struct gpuarena_pool *pool);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* GPUARENA_H */

#ifndef GPUARENA_H_STREAMS
#define GPUARENA_H_STREAMS

/* To the library NULL is the legacy stream. Code that is built with per-thread default streams means its own
 * thread's, so there the calls that take a stream go through this. */
#if defined(CUDA_API_PER_THREAD_DEFAULT_STREAM) || defined(HIP_API_PER_THREAD_DEFAULT_STREAM)

static inline void *gpuarena_resolve_stream(void *stream) { return stream ? stream : (void *)2; }

static inline const gpuarena_request *gpuarena_resolve_request_(const gpuarena_request *request,
                                                                gpuarena_request *copy) {
  if (!request || (request->struct_size && request->struct_size != sizeof *copy) || request->stream)
    return request;
  *copy = *request;
  copy->stream = gpuarena_resolve_stream(copy->stream);
  return copy;
}

static inline gpuarena_status gpuarena_allocate_ex_per_thread(gpuarena_pool *pool,
                                                              const gpuarena_request *request,
                                                              void **ptr) {
  gpuarena_request copy;
  return gpuarena_allocate_ex(pool, gpuarena_resolve_request_(request, &copy), ptr);
}

static inline gpuarena_status gpuarena_allocate_pitched_per_thread(gpuarena_pool *pool,
                                                                   const gpuarena_request *request,
                                                                   size_t rows, void **ptr, size_t *pitch) {
  gpuarena_request copy;
  return gpuarena_allocate_pitched(pool, gpuarena_resolve_request_(request, &copy), rows, ptr, pitch);
}

#define GPUARENA_PER_THREAD_(name, parameters, arguments) \
  static inline gpuarena_status name##_per_thread parameters { return name arguments; }
GPUARENA_PER_THREAD_(gpuarena_allocate, (gpuarena_pool *pool, size_t size, void *stream, void **ptr),
                     (pool, size, gpuarena_resolve_stream(stream), ptr))
GPUARENA_PER_THREAD_(gpuarena_deallocate, (gpuarena_pool *pool, void *ptr, void *stream),
                     (pool, ptr, gpuarena_resolve_stream(stream)))
GPUARENA_PER_THREAD_(gpuarena_record_stream, (gpuarena_pool *pool, void *ptr, void *stream),
                     (pool, ptr, gpuarena_resolve_stream(stream)))
GPUARENA_PER_THREAD_(gpuarena_framework_allocate, (size_t size, int device, void *stream, void **ptr),
                     (size, device, gpuarena_resolve_stream(stream), ptr))
GPUARENA_PER_THREAD_(gpuarena_framework_deallocate, (void *ptr, void *stream), (ptr, gpuarena_resolve_stream(stream)))
GPUARENA_PER_THREAD_(gpuarena_reallocate, (gpuarena_pool *pool, void *ptr, size_t size, void *stream, void **new_ptr),
                     (pool, ptr, size, gpuarena_resolve_stream(stream), new_ptr))
GPUARENA_PER_THREAD_(gpuarena_copy, (gpuarena_pool *pool, void *to, const void *from, size_t size, void *stream),
                     (pool, to, from, size, gpuarena_resolve_stream(stream)))
#undef GPUARENA_PER_THREAD_

#define gpuarena_allocate(...) gpuarena_allocate_per_thread(__VA_ARGS__)
#define gpuarena_allocate_ex(...) gpuarena_allocate_ex_per_thread(__VA_ARGS__)
#define gpuarena_allocate_pitched(...) gpuarena_allocate_pitched_per_thread(__VA_ARGS__)
#define gpuarena_deallocate(...) gpuarena_deallocate_per_thread(__VA_ARGS__)
#define gpuarena_reallocate(...) gpuarena_reallocate_per_thread(__VA_ARGS__)
#define gpuarena_copy(...) gpuarena_copy_per_thread(__VA_ARGS__)
#define gpuarena_record_stream(...) gpuarena_record_stream_per_thread(__VA_ARGS__)
#define gpuarena_framework_allocate(...) gpuarena_framework_allocate_per_thread(__VA_ARGS__)
#define gpuarena_framework_deallocate(...) gpuarena_framework_deallocate_per_thread(__VA_ARGS__)

#else

static inline void *gpuarena_resolve_stream(void *stream) { return stream; }

#endif
#endif /* GPUARENA_H_STREAMS */
