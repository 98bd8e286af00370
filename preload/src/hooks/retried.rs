//! The driver's functions that take device memory as a side effect. We hook them only to call them again when they
//! run out of it.

use super::*;

retried! {
    // Contexts, streams and events.
    [cuCtxCreate_v2 @ 3020] (context: Word, flags: c_uint, device: c_int);
    [cuCtxCreate_v3 @ 11040] (context: Word, affinity: Word, count: c_int, flags: c_uint, device: c_int);
    [cuCtxCreate_v4 @ 12050] (context: Word, parameters: Word, flags: c_uint, device: c_int);
    [cuCtxSetLimit @ 3010] (limit: c_int, value: usize);
    [cuStreamCreate @ 2000, cuEventCreate @ 2000] (made: Word, flags: c_uint);
    [cuStreamCreateWithPriority @ 5050] (stream: Word, flags: c_uint, priority: c_int);
    [cuGreenCtxStreamCreate @ 12050] (stream: Word, green: Word, flags: c_uint, priority: c_int);

    // Mappings, which need page tables.
    [cuMemSetAccess @ 10020] (address: Word, size: usize, access: Word, count: usize);
    [cuMemMap @ 10020] (address: Word, size: usize, offset: usize, page: Word, flags: Word);
    [cuMemHostRegister_v2 @ 6050] (address: Word, size: usize, flags: c_uint);
    [cuMemPoolImportPointer @ 11020] (address: Word, pool: Word, shared: Word);
    [cuMemImportFromShareableHandle @ 10020] (page: Word, shared: Word, kind: c_int);

    // Code.
    [cuModuleLoad @ 2000, cuModuleLoadData @ 2000, cuModuleLoadFatBinary @ 2000] (module: Word, image: Word);
    [cuModuleLoadDataEx @ 2010] (module: Word, image: Word, count: c_uint, options: Word, values: Word);
    [cuLibraryLoadData @ 12000, cuLibraryLoadFromFile @ 12000] (
        library: Word, image: Word, jit_options: Word, jit_values: Word, jit_count: c_uint, options: Word,
        values: Word, count: c_uint
    );

    // With lazy loading, these are the calls that put code on the device.
    [cuModuleGetFunction @ 2000, cuLibraryGetKernel @ 12000, cuLibraryGetUnifiedFunction @ 12000]
        (found: Word, code: Word, name: Word);
    [cuModuleGetGlobal_v2 @ 3020, cuLibraryGetGlobal @ 12000, cuLibraryGetManaged @ 12000]
        (address: Word, size: Word, code: Word, name: Word);
    [cuLibraryGetModule @ 12000, cuKernelGetFunction @ 12000] (found: Word, code: Word);
    [cuKernelSetAttribute @ 12000] (attribute: c_int, value: c_int, kernel: Word, device: c_int);
    [cuKernelSetCacheConfig @ 12000] (kernel: Word, cache: c_int, device: c_int);
    [cuFuncLoad @ 12040] (function: Word);

    // Graphs.
    [cuGraphInstantiate @ 10000, cuGraphInstantiate_v2 @ 11000]
        (executable: Word, graph: Word, failed_node: Word, log: Word, log_size: usize);
    [cuGraphInstantiateWithFlags @ 11040,
        cuGraphInstantiateWithParams @ 12000, cuGraphInstantiateWithParams_ptsz @ 12000]
        (executable: Word, graph: Word, how: Word);
    [cuGraphUpload @ 11010, cuGraphUpload_ptsz @ 11010, cuGraphLaunch @ 10000, cuGraphLaunch_ptsz @ 10000]
        (executable: Word, stream: Stream);

    // Launches.
    [cuLaunchKernel @ 4000, cuLaunchKernel_ptsz @ 7000] (
        kernel: Word, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: Stream, arguments: Word, extra: Word
    );
    [cuLaunchCooperativeKernel @ 9000, cuLaunchCooperativeKernel_ptsz @ 9000] (
        kernel: Word, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: Stream, arguments: Word
    );
    [cuLaunchKernelEx @ 11060, cuLaunchKernelEx_ptsz @ 11060]
        (configuration: Word, kernel: Word, arguments: Word, extra: Word);
}
