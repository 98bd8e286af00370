//! The hooks that serve, correct or follow the program's calls.

use super::*;

hooks! {
    unless_nested, real;

    // Pooled.
    [cuMemAlloc_v2 @ 3020] (address: *mut usize, size: usize) =>
        memory::allocate(address.as_mut(), size).unwrap_or_else(|| memory::pass_on(real));
    [cuMemAllocPitch_v2 @ 3020]
        (address: *mut usize, pitch: *mut usize, width: usize, height: usize, element: c_uint) =>
        memory::allocate_pitched(address.as_mut(), pitch.as_mut(), (width, height), element)
            .unwrap_or_else(|| memory::pass_on(real));
    [cuMemAllocHost_v2 @ 3020] (address: *mut usize, size: usize) =>
        memory::allocate_pinned(address.as_mut(), size, 0).unwrap_or_else(|| memory::pass_on_pinned(real));
    [cuMemHostAlloc @ 2020] (address: *mut usize, size: usize, flags: c_uint) =>
        memory::allocate_pinned(address.as_mut(), size, flags).unwrap_or_else(|| memory::pass_on_pinned(real));
    [cuMemAllocAsync @ 11020] (address: *mut usize, size: usize, stream: Stream) =>
        stream_ordered::allocate(address.as_mut(), size, None, stream.or(Stream::LEGACY))
            .unwrap_or_else(|| memory::pass_on(real));
    [cuMemAllocAsync_ptsz @ 11020] (address: *mut usize, size: usize, stream: Stream) =>
        stream_ordered::allocate(address.as_mut(), size, None, stream.or(Stream::PER_THREAD))
            .unwrap_or_else(|| memory::pass_on(real));
    [cuMemAllocFromPoolAsync @ 11020] (address: *mut usize, size: usize, mempool: usize, stream: Stream) =>
        stream_ordered::allocate(address.as_mut(), size, Some(mempool), stream.or(Stream::LEGACY))
            .unwrap_or_else(|| memory::pass_on(real));
    [cuMemAllocFromPoolAsync_ptsz @ 11020] (address: *mut usize, size: usize, mempool: usize, stream: Stream) =>
        stream_ordered::allocate(address.as_mut(), size, Some(mempool), stream.or(Stream::PER_THREAD))
            .unwrap_or_else(|| memory::pass_on(real));
    [cuMemFree_v2 @ 3020] (address: usize) => frees::free(address, Memory::Device, real);
    [cuMemFreeHost @ 2000] (address: usize) => frees::free(address, Memory::Pinned, real);
    [cuMemFreeAsync @ 11020] (address: usize, stream: Stream) =>
        frees::free_on_stream(address, stream.or(Stream::LEGACY), real);
    [cuMemFreeAsync_ptsz @ 11020] (address: usize, stream: Stream) =>
        frees::free_on_stream(address, stream.or(Stream::PER_THREAD), real);

    // Allocations that the driver still makes.
    [cuMemAllocManaged @ 6000] (address: Word, size: usize, flags: c_uint) => memory::pass_on(real);
    [cuMemCreate @ 10020] (page: Word, size: usize, properties: Word, flags: Word) => memory::pass_on(real);
    [cuArrayCreate_v2 @ 3020, cuArray3DCreate_v2 @ 3020] (array: Word, shape: Word) => memory::pass_on(real);
    [cuMipmappedArrayCreate @ 5000] (array: Word, shape: Word, levels: c_uint) => memory::pass_on(real);

    // Mempools.
    [cuMemPoolCreate @ 11020] (mempool: *mut usize, properties: *const MemPoolProperties) =>
        outside_host_functions(|| after(shortage::retry(real), || mempools::created(*mempool, &*properties)));
    [cuMemPoolDestroy @ 11020] (mempool: usize) => outside_host_functions(|| mempools::destroy(mempool, real));
    [cuDeviceSetMemPool @ 11020] (device: c_int, mempool: usize) =>
        outside_host_functions(|| mempools::change_current(real));
    [cuMemSetMemPool @ 13000] (place: Word, kind: c_int, mempool: usize) =>
        outside_host_functions(|| mempools::change_current(real));
    [cuMemPoolSetAccess @ 11020] (mempool: usize, access: *const AccessDescriptor, count: usize) =>
        outside_host_functions(|| match real() {
            SUCCESS if count > 0 => Code::of(mempools::set_access(mempool, std::slice::from_raw_parts(access, count))),
            code => code,
        });
    [cuMemPoolGetAttribute @ 11020] (mempool: usize, attribute: c_int, value: *mut c_void) =>
        outside_host_functions(|| after(real(), || mempool_stats::correct_attribute(mempool, attribute, value)));
    [cuMemPoolSetAttribute @ 11020] (mempool: usize, attribute: c_int, value: *mut c_void) =>
        outside_host_functions(|| after(real(), || mempool_stats::follow_attribute(mempool, attribute, value)));
    [cuMemPoolTrimTo @ 11020] (mempool: usize, keep: usize) =>
        outside_host_functions(|| after(real(), || mempool_stats::trim(mempool, keep)));

    // Copies that may be between devices.
    [cuMemcpy @ 4000, cuMemcpy_ptds @ 7000, cuMemcpyDtoD_v2 @ 3020, cuMemcpyDtoD_v2_ptds @ 7000]
        (to: usize, from: usize, size: usize) => copies::linear(to, from, size, None, real);
    [cuMemcpyAsync @ 4000, cuMemcpyDtoDAsync_v2 @ 3020] (to: usize, from: usize, size: usize, stream: Stream) =>
        copies::linear(to, from, size, Some(stream.or(Stream::LEGACY)), real);
    [cuMemcpyAsync_ptsz @ 7000, cuMemcpyDtoDAsync_v2_ptsz @ 7000] (to: usize, from: usize, size: usize, stream: Stream) =>
        copies::linear(to, from, size, Some(stream.or(Stream::PER_THREAD)), real);
    [cuMemcpy2D_v2 @ 3020, cuMemcpy2D_v2_ptds @ 7000, cuMemcpy2DUnaligned_v2 @ 3020, cuMemcpy2DUnaligned_v2_ptds @ 7000]
        (copy: *const Copy2D) => copies::rectangle(copy.as_ref(), None, real);
    [cuMemcpy2DAsync_v2 @ 3020] (copy: *const Copy2D, stream: Stream) =>
        copies::rectangle(copy.as_ref(), Some(stream.or(Stream::LEGACY)), real);
    [cuMemcpy2DAsync_v2_ptsz @ 7000] (copy: *const Copy2D, stream: Stream) =>
        copies::rectangle(copy.as_ref(), Some(stream.or(Stream::PER_THREAD)), real);
    [cuMemcpy3D_v2 @ 3020, cuMemcpy3D_v2_ptds @ 7000] (copy: *const Copy3D) => copies::cuboid(copy.as_ref(), None, real);
    [cuMemcpy3DAsync_v2 @ 3020] (copy: *const Copy3D, stream: Stream) =>
        copies::cuboid(copy.as_ref(), Some(stream.or(Stream::LEGACY)), real);
    [cuMemcpy3DAsync_v2_ptsz @ 7000] (copy: *const Copy3D, stream: Stream) =>
        copies::cuboid(copy.as_ref(), Some(stream.or(Stream::PER_THREAD)), real);

    // Queries.
    [cuMemGetInfo_v2 @ 3020] (free: *mut usize, total: *mut usize) =>
        after(real(), || _ = free.as_mut().map(|free| queries::correct_free_bytes(free, total.as_ref().copied())));
    [cuMemGetAddressRange_v2 @ 3020] (base: *mut usize, size: *mut usize, address: usize) => match real() {
        NOT_PERMITTED => NOT_PERMITTED,
        code => queries::address_range(base.as_mut(), size.as_mut(), address).unwrap_or(code),
    };
    [cuPointerGetAttribute @ 4000] (result: *mut c_void, attribute: c_int, address: usize) => match real() {
        code if code == SUCCESS || (!result.is_null() && queries::knows_better(code, attribute, address)) => {
            queries::correct_attributes(1, &attribute, &result, address);
            SUCCESS
        }
        code => code,
    };
    [cuPointerGetAttributes @ 7000]
        (count: c_uint, attributes: *const c_int, results: *const *mut c_void, address: usize) =>
        after(real(), || queries::correct_attributes(count, attributes, results, address));
    [cuMemHostGetFlags @ 2030] (flags: *mut c_uint, address: usize) =>
        after(real(), || queries::correct_host_flags(&mut *flags, address));
    [cuPointerSetAttribute @ 6000] (value: *const c_void, attribute: c_int, address: usize) => match real() {
        code @ (SUCCESS | NOT_PERMITTED) => code,
        code => queries::set_refused_attribute(value, attribute, address).unwrap_or(code),
    };
    [cuMemRetainAllocationHandle @ 11000] (page: Word, address: usize) =>
        outside_host_functions(|| queries::refuse_page_handle(address).unwrap_or_else(real));

    // Sharing with other processes.
    [cuIpcGetMemHandle @ 4010] (handle: *mut CUipcMemHandle, address: usize) =>
        outside_host_functions(|| ipc::export(handle.as_mut(), address).unwrap_or_else(real));
    [cuIpcOpenMemHandle @ 4010, cuIpcOpenMemHandle_v2 @ 11000]
        (address: *mut usize, handle: CUipcMemHandle, flags: c_uint) =>
        outside_host_functions(|| ipc::open(address.as_mut(), handle).unwrap_or_else(|| shortage::retry(real)));
    [cuIpcCloseMemHandle @ 4010] (address: usize) =>
        outside_host_functions(|| ipc::close(address).unwrap_or_else(real));

    // Contexts.
    [cuCtxEnablePeerAccess @ 4000] (owner: Handle, flags: c_uint) =>
        outside_host_functions(|| Code::of(peers::enable(owner, real)));
    [cuCtxDisablePeerAccess @ 4000] (owner: Handle) => after(real(), || peers::disable(owner));
    [cuCtxDestroy @ 2000, cuCtxDestroy_v2 @ 4000] (context: Handle) =>
        outside_host_functions(|| lifecycle::destroy(context, real));
    [cuGreenCtxCreate @ 12040] (green: *mut usize, resources: Word, device: c_int, flags: c_uint) =>
        outside_host_functions(|| primaries::create_green(device, real, || *green));
    [cuGreenCtxDestroy @ 12040] (green: usize) => outside_host_functions(|| primaries::destroy_green(green, real));
    [cuCtxAttach @ 2000] (context: *mut Handle, flags: c_uint) => after(real(), || lifecycle::attach(*context));
    [cuCtxDetach @ 2000] (context: Handle) => outside_host_functions(|| lifecycle::detach(context, real));
    [cuDevicePrimaryCtxRetain @ 7000] (context: Word, device: c_int) =>
        outside_host_functions(|| primaries::retain(device, real));
    [cuDevicePrimaryCtxRelease @ 7000, cuDevicePrimaryCtxRelease_v2 @ 11000] (device: c_int) =>
        outside_host_functions(|| primaries::release(device, real));
    [cuDevicePrimaryCtxReset @ 7000, cuDevicePrimaryCtxReset_v2 @ 11000] (device: c_int) =>
        outside_host_functions(|| primaries::reset(device, real));

    // Captures.
    [cuStreamBeginCapture @ 10000] (stream: Stream) => captures::begin(stream, Graph, real);
    [cuStreamBeginCapture_ptsz @ 10000] (stream: Stream) =>
        captures::begin(stream.or(Stream::PER_THREAD), Graph, real);
    [cuStreamBeginCapture_v2 @ 10010] (stream: Stream, mode: c_int) => captures::begin(stream, Graph, real);
    [cuStreamBeginCapture_v2_ptsz @ 10010] (stream: Stream, mode: c_int) =>
        captures::begin(stream.or(Stream::PER_THREAD), Graph, real);
    [cuStreamBeginCaptureToGraph @ 12030]
        (stream: Stream, graph: Word, nodes: Word, edges: Word, count: usize, mode: c_int) =>
        captures::begin(stream, Graph, real);
    [cuStreamBeginCaptureToGraph_ptsz @ 12030]
        (stream: Stream, graph: Word, nodes: Word, edges: Word, count: usize, mode: c_int) =>
        captures::begin(stream.or(Stream::PER_THREAD), Graph, real);
    [cuStreamBeginRecaptureToGraph @ 13030] (stream: Stream, mode: c_int, graph: Word, callback: Word, data: Word) =>
        captures::begin(stream, Graph, real);
    [cuStreamBeginRecaptureToGraph_ptsz @ 13030]
        (stream: Stream, mode: c_int, graph: Word, callback: Word, data: Word) =>
        captures::begin(stream.or(Stream::PER_THREAD), Graph, real);
    [cuStreamBeginCaptureToCig @ 13010] (stream: Stream, parameters: Word) => captures::begin(stream, Graphics, real);
    [cuStreamBeginCaptureToCig_ptsz @ 13010] (stream: Stream, parameters: Word) =>
        captures::begin(stream.or(Stream::PER_THREAD), Graphics, real);
    [cuStreamEndCaptureToCig @ 13010] (stream: Stream) => captures::end_for_graphics(stream, real);
    [cuStreamEndCaptureToCig_ptsz @ 13010] (stream: Stream) =>
        captures::end_for_graphics(stream.or(Stream::PER_THREAD), real);
    [cuStreamEndCapture @ 10000] (stream: Stream, graph: Word) => captures::end(stream, real);
    [cuStreamEndCapture_ptsz @ 10000] (stream: Stream, graph: Word) =>
        captures::end(stream.or(Stream::PER_THREAD), real);
    [cuStreamDestroy @ 2000, cuStreamDestroy_v2 @ 4000] (stream: Stream) => {
        streams::forget_all();
        captures::destroy_stream(stream, real)
    };
}
