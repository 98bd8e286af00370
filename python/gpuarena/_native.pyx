# cython: language_level=3, auto_pickle=False, binding=False
"""The C functions, with failures as exceptions. A call that may wait for the GPU releases the GIL."""

import atexit
import os
import threading

cimport cython
from libc.stdint cimport uint32_t, uintptr_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memset, strdup

from gpuarena._c cimport *

from gpuarena._errors import Error, OptionError, OutOfMemoryError

VERSION = gpuarena_version().decode()
NO_STREAM = <uintptr_t>GPUARENA_NO_STREAM
GROUPINGS = {
    "label": GPUARENA_BY_LABEL,
    "call_stack": GPUARENA_BY_CALL_STACK,
    "stream": GPUARENA_BY_STREAM,
    "tag": GPUARENA_BY_TAG,
}

cdef extern from *:
    """
    static __thread struct { const char *label; int is_movable, may_take_gil; } this_thread;
    """
    const char *thread_label "this_thread.label"
    bint thread_is_movable "this_thread.is_movable"
    bint thread_may_take_gil "this_thread.may_take_gil"

include "_call_stacks.pxi"
include "_dlpack.pxi"


cdef str decoded(const char *text):
    return text.decode("utf8", "replace")


cdef check(gpuarena_status status):
    if status != GPUARENA_OK:
        kinds = {GPUARENA_OUT_OF_MEMORY: OutOfMemoryError, GPUARENA_INVALID_OPTION: OptionError}
        raise kinds.get(status, Error)(decoded(gpuarena_last_error()))


# Owns the text that `thread_label` points at.
labels = threading.local()


def swap_label(bytes label, bint movable):
    """Sets the label of this thread's allocations, and returns the arguments that undo that."""
    global thread_label, thread_is_movable
    before = getattr(labels, "text", None), thread_is_movable
    labels.text = label
    thread_label = NULL if label is None else <char *>label
    thread_is_movable = movable
    return before


cdef gpuarena_status allocate_labelled(gpuarena_pool *pool, gpuarena_request *request, void **ptr) noexcept nogil:
    global thread_may_take_gil
    request.label = thread_label
    if thread_is_movable and not request.flags & GPUARENA_HOST:
        request.kind = GPUARENA_KIND_TEXTURE
    thread_may_take_gil = True
    cdef gpuarena_status status = gpuarena_allocate_ex(pool, request, ptr)
    thread_may_take_gil = False
    return status


cdef gpuarena_status allocate_for_framework(size_t size, int device, void *stream, void **ptr) noexcept nogil:
    global thread_may_take_gil
    cdef gpuarena_pool *pool
    cdef gpuarena_request request
    # A request for no bytes still opens the device's pool to its peers.
    thread_may_take_gil = True
    cdef gpuarena_status status = gpuarena_framework_allocate(0 if thread_label else size, device, stream, ptr)
    thread_may_take_gil = False
    if status != GPUARENA_OK or not thread_label:
        return status
    memset(&request, 0, sizeof(request))
    request.size, request.stream = size, stream
    return gpuarena_default_pool(device, &pool) or allocate_labelled(pool, &request, ptr)


# PyTorch's allocator calls it without the GIL.
ALLOCATE_FOR_FRAMEWORK = <uintptr_t>&allocate_for_framework


def set_default_options(bytes options):
    check(gpuarena_set_default_options(options))


@cython.no_gc
@cython.final
cdef class Block:
    """Frees its memory on `stream` when it goes, and keeps `kept` alive until then.

    With `stream_may_go`, the handle is not used again, and the free is in the order of the allocation's stream.
    """

    cdef gpuarena_pool *pool
    cdef Handle owner
    cdef readonly uintptr_t address
    cdef public uintptr_t stream
    cdef public bint stream_may_go
    cdef public object kept

    def __dealloc__(self):
        if self.address:
            with nogil:
                if self.stream_may_go and <void *>self.stream != GPUARENA_NO_STREAM:
                    gpuarena_deallocate_on_own_stream(self.pool, <void *>self.address)
                else:
                    gpuarena_deallocate(self.pool, <void *>self.address, <void *>self.stream)


def framework_block(size_t size, int device, uintptr_t stream):
    cdef Block block = Block.__new__(Block)
    cdef void *ptr = NULL
    with nogil:
        status = allocate_for_framework(size, device, <void *>stream, &ptr)
        if ptr:
            status = gpuarena_pool_of(ptr, &block.pool)
    check(status)
    block.address, block.stream = <uintptr_t>ptr, stream
    return block


def export_block(uintptr_t address):
    """Returns the handle of the block that includes `address` and the offset in it, or None if no pool has one."""
    cdef gpuarena_pool *pool
    cdef gpuarena_ipc_handle handle
    cdef size_t offset
    if gpuarena_pool_of(<void *>address, &pool) != GPUARENA_OK:
        return None
    with nogil:
        status = gpuarena_export(pool, <void *>address, &handle, &offset)
    check(status)
    return (<char *>handle.bytes)[:sizeof(handle)], offset


@cython.no_gc
@cython.final
cdef class Import:
    """Another process's block, which is mapped into a default pool until this goes."""

    cdef gpuarena_pool *pool
    cdef readonly uintptr_t address

    def __cinit__(self, bytes exported, int device):
        cdef gpuarena_ipc_handle handle
        cdef void *ptr
        if len(exported) != sizeof(handle):
            raise ValueError(f"a handle has {sizeof(handle)} bytes")
        memcpy(&handle, <char *>exported, sizeof(handle))
        with nogil:
            status = gpuarena_default_pool(device, &self.pool) or gpuarena_import(self.pool, &handle, 0, &ptr, NULL)
        check(status)
        self.address = <uintptr_t>ptr

    def __dealloc__(self):
        if self.address:
            with nogil:
                gpuarena_close_import(self.pool, <void *>self.address)


# The visitor runs inside the library, where a thread must not ask for the GIL, so it only copies.
cdef struct Copies:
    gpuarena_holder *holders
    size_t count
    bint is_cut


cdef void copy_holder(const gpuarena_holder *holder, void *user) noexcept nogil:
    cdef Copies *copies = <Copies *>user
    cdef void *grown = realloc(copies.holders, (copies.count + 1) * sizeof(gpuarena_holder))
    if not grown:
        copies.is_cut = True
        return
    copies.holders = <gpuarena_holder *>grown
    memcpy(&copies.holders[copies.count], holder, sizeof(gpuarena_holder))
    copies.holders[copies.count].name = strdup(holder.name) if holder.name else NULL
    copies.count += 1


@cython.no_gc
@cython.final
cdef class Handle:
    """A new pool with `options`, which is destroyed when this goes, or with None the default pool of `device`."""

    cdef gpuarena_pool *pool
    cdef bint is_owned

    def __cinit__(self, bytes options, int device):
        cdef const char *text = NULL if options is None else <char *>options
        with nogil:
            status = gpuarena_pool_create(text, &self.pool) if text else gpuarena_default_pool(device, &self.pool)
        check(status)
        self.is_owned = text != NULL

    def __dealloc__(self):
        if self.is_owned:
            with nogil:
                gpuarena_pool_destroy(self.pool)

    def allocate(self, size_t size, uintptr_t stream, size_t alignment, bint pinned):
        cdef Block block = Block.__new__(Block)
        cdef gpuarena_request request
        cdef void *ptr
        memset(&request, 0, sizeof(request))
        request.size, request.stream, request.alignment = size, <void *>stream, alignment
        request.flags = GPUARENA_HOST if pinned else 0
        with nogil:
            status = allocate_labelled(self.pool, &request, &ptr)
        check(status)
        block.pool, block.owner, block.address, block.stream = self.pool, self, <uintptr_t>ptr, stream
        return block

    def trim(self, size_t keep):
        with nogil:
            status = gpuarena_trim(self.pool, keep)
        check(status)

    def set_limit(self, size_t size, bint pinned):
        with nogil:
            status = gpuarena_set_limit(self.pool, GPUARENA_HOST if pinned else 0, size)
        check(status)

    def reset_peaks(self):
        with nogil:
            status = gpuarena_reset_peaks(self.pool)
        check(status)

    def move(self, bytes label, bint back, bint discard):
        cdef gpuarena_selection selection
        cdef const gpuarena_selection *chosen = NULL
        cdef size_t moved = 0
        if label is not None:
            memset(&selection, 0, sizeof(selection))
            selection.struct_size, selection.by = sizeof(selection), GPUARENA_BY_LABEL
            selection.label, chosen = label, &selection
        with nogil:
            if back:
                status = gpuarena_restore(self.pool, chosen, &moved)
            else:
                status = gpuarena_offload(self.pool, chosen, GPUARENA_DISCARD if discard else 0, &moved)
        check(status)
        return moved

    def stats(self, bint pinned):
        cdef gpuarena_stats stats
        stats.struct_size = sizeof(stats)
        with nogil:
            status = gpuarena_get_stats(self.pool, GPUARENA_HOST if pinned else 0, &stats)
        check(status)
        cdef dict fields = stats
        del fields["struct_size"]
        return fields

    def info(self):
        cdef gpuarena_pool_info info
        info.struct_size = sizeof(info)
        with nogil:
            status = gpuarena_get_pool_info(self.pool, &info)
        check(status)
        return decoded(info.backend), info.device, decoded(info.device_name), info.total_bytes, info.free_bytes

    def holders(self, uint32_t by, bint pinned):
        cdef Copies copies = Copies(NULL, 0, False)
        cdef gpuarena_holder each
        with nogil:
            status = gpuarena_visit_holders(self.pool, GPUARENA_HOST if pinned else 0, by, copy_holder, &copies)
        holders = []
        for each in copies.holders[:copies.count]:
            holders.append((decoded(each.name) if each.name else None, each.live_bytes, each.live_blocks))
            free(<void *>each.name)
        free(copies.holders)
        check(status)
        if copies.is_cut:
            raise MemoryError()
        return holders

    def snapshot(self):
        cdef char *json
        with nogil:
            status = gpuarena_get_snapshot(self.pool, &json)
        check(status)
        try:
            return decoded(json)
        finally:
            free(json)

    def set_trace(self, bytes path):
        cdef const char *text = NULL if path is None else <char *>path
        with nogil:
            status = gpuarena_start_trace(self.pool, text) if text else gpuarena_stop_trace(self.pool)
        check(status)
