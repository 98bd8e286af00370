# What the package uses of gpuarena.h. The C compiler checks it against the header.

from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t

cdef extern from "gpuarena/gpuarena.h" nogil:
    void *GPUARENA_NO_STREAM
    enum:
        GPUARENA_OK, GPUARENA_OUT_OF_MEMORY, GPUARENA_INVALID_OPTION
        GPUARENA_HOST, GPUARENA_KIND_TEXTURE, GPUARENA_DISCARD
        GPUARENA_BY_TAG, GPUARENA_BY_LABEL, GPUARENA_BY_STREAM, GPUARENA_BY_CALL_STACK

    ctypedef int32_t gpuarena_status
    ctypedef struct gpuarena_pool
    ctypedef struct gpuarena_frame

    ctypedef struct gpuarena_request:
        size_t size, alignment
        void *stream
        uint32_t flags, kind
        const char *label

    ctypedef struct gpuarena_selection:
        size_t struct_size
        uint32_t by
        const char *label

    ctypedef struct gpuarena_holder:
        const char *name
        uint64_t live_bytes, live_blocks

    ctypedef struct gpuarena_stats:
        size_t struct_size
        uint64_t live_bytes, peak_live_bytes, live_blocks, held_bytes, peak_held_bytes, limit_bytes, waiting_bytes
        uint64_t idle_bytes, allocations, deallocations, failures, mapping_calls, fences, waits

    ctypedef struct gpuarena_pool_info:
        size_t struct_size
        const char *backend
        const char *device_name
        uint64_t total_bytes, free_bytes
        int32_t device

    ctypedef struct gpuarena_ipc_handle:
        uint8_t bytes[64]

    const char *gpuarena_version()
    const char *gpuarena_last_error()

    gpuarena_status gpuarena_pool_create(const char *, gpuarena_pool **)
    gpuarena_status gpuarena_pool_destroy(gpuarena_pool *)
    gpuarena_status gpuarena_default_pool(int, gpuarena_pool **)
    gpuarena_status gpuarena_set_default_options(const char *)
    gpuarena_status gpuarena_pool_of(const void *, gpuarena_pool **)

    gpuarena_status gpuarena_allocate_ex(gpuarena_pool *, const gpuarena_request *, void **)
    gpuarena_status gpuarena_framework_allocate(size_t, int, void *, void **)
    gpuarena_status gpuarena_deallocate(gpuarena_pool *, void *, void *)
    gpuarena_status gpuarena_deallocate_on_own_stream(gpuarena_pool *, void *)

    gpuarena_status gpuarena_trim(gpuarena_pool *, size_t)
    gpuarena_status gpuarena_set_limit(gpuarena_pool *, uint32_t, size_t)
    gpuarena_status gpuarena_reset_peaks(gpuarena_pool *)
    gpuarena_status gpuarena_offload(gpuarena_pool *, const gpuarena_selection *, uint32_t, size_t *)
    gpuarena_status gpuarena_restore(gpuarena_pool *, const gpuarena_selection *, size_t *)

    gpuarena_status gpuarena_get_stats(gpuarena_pool *, uint32_t, gpuarena_stats *)
    gpuarena_status gpuarena_get_pool_info(gpuarena_pool *, gpuarena_pool_info *)
    gpuarena_status gpuarena_get_snapshot(gpuarena_pool *, char **)
    gpuarena_status gpuarena_visit_holders(
        gpuarena_pool *, uint32_t, uint32_t, void (*)(const gpuarena_holder *, void *) noexcept nogil, void *
    )
    gpuarena_status gpuarena_start_trace(gpuarena_pool *, const char *)
    gpuarena_status gpuarena_stop_trace(gpuarena_pool *)
    const gpuarena_frame *gpuarena_intern_frame(const char *, const char *, uint32_t)
    void gpuarena_set_call_stack_source(size_t (*)(const gpuarena_frame **, size_t, void *) noexcept nogil, void *)

    gpuarena_status gpuarena_export(gpuarena_pool *, const void *, gpuarena_ipc_handle *, size_t *)
    gpuarena_status gpuarena_import(gpuarena_pool *, const gpuarena_ipc_handle *, uint32_t, void **, size_t *)
    gpuarena_status gpuarena_close_import(gpuarena_pool *, void *)
