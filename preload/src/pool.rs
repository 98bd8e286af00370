//! A safe wrapper for the part of gpuarena's C ABI that the preload uses.

use std::ffi::{CStr, c_char, c_int, c_void};

use gpuarena_abi::*;
use gpuarena_gpu_sys::Stream;

pub type Options = gpuarena_preload_options;
pub type IpcHandle = gpuarena_ipc_handle;

/// The values are the ABI's request flags.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Device = 0,
    Pinned = GPUARENA_HOST,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Failure {
    OutOfMemory,
    InvalidPointer,
    Other,
}

/// How a free is ordered against the GPU's work.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// The host waits for every stream.
    Wait,
    /// The host goes on, and the block waits for every stream.
    Fence,
    /// The block waits for this stream, which belongs to the pool's context.
    Stream(Stream),
    /// No work uses the block any more.
    Idle,
}

/// A block as the program allocated it.
#[derive(Clone, Copy)]
pub struct Block {
    pub base: usize,
    pub size: usize,
    pub memory: Memory,
    /// It is an allocation of the driver's, from `WholeBlocks`, and not part of a pool.
    pub is_whole: bool,
}

/// The preload's use of a `gpuarena_pool *`, which linked code may share. `close` ends it.
pub struct Pool(usize);

type Status = gpuarena_status;

// Pools and addresses are passed as numbers, because the preload never reads through them.
unsafe extern "C" {
    safe fn gpuarena_version() -> *const c_char;
    safe fn gpuarena_last_error() -> *const c_char;
    safe fn gpuarena_pool_of(address: usize, pool: &mut usize) -> Status;
    fn gpuarena_read_preload_options(
        text: *const c_char,
        device_bytes: usize,
        options: &mut Options,
    ) -> Status;
    fn gpuarena_preload_open(text: *const c_char, is_primary: c_int, pool: &mut usize) -> Status;
    safe fn gpuarena_preload_default_device(address: usize) -> c_int;
    fn gpuarena_preload_close(pool: usize, survivors: *const usize, count: usize) -> Status;
    safe fn gpuarena_preload_free_survivor(address: usize) -> Status;
    fn gpuarena_preload_free(pool: usize, address: usize, waits: c_int) -> Status;
    fn gpuarena_preload_trim(pool: usize, keep_bytes: usize, may_fence: c_int) -> Status;
    fn gpuarena_preload_set_max_idle(pool: usize, bytes: usize) -> Status;
    fn gpuarena_preload_admit_peer(pool: usize, device: c_int) -> Status;
    fn gpuarena_allocate(pool: usize, size: usize, stream: Stream, address: &mut usize) -> Status;
    fn gpuarena_allocate_ex(pool: usize, request: &gpuarena_request, address: &mut usize) -> Status;
    fn gpuarena_deallocate(pool: usize, address: usize, stream: Stream) -> Status;
    fn gpuarena_deallocate_idle(pool: usize, address: usize) -> Status;
    fn gpuarena_trim_memory(pool: usize, flags: u32, keep_bytes: usize) -> Status;
    fn gpuarena_check(pool: usize, faults: &mut u64) -> Status;
    fn gpuarena_enable_peer_access(pool: usize, device: c_int) -> Status;
    fn gpuarena_get_stats(pool: usize, flags: u32, stats: &mut gpuarena_stats) -> Status;
    fn gpuarena_get_pool_info(pool: usize, info: &mut gpuarena_pool_info) -> Status;
    fn gpuarena_get_block_info(pool: usize, address: usize, info: &mut gpuarena_block_info) -> Status;
    fn gpuarena_get_block_id(pool: usize, address: usize, id: &mut u64) -> Status;
    fn gpuarena_export(
        pool: usize,
        address: usize,
        handle: &mut IpcHandle,
        offset: Option<&mut usize>,
    ) -> Status;
    safe fn gpuarena_is_ipc_handle(handle: &IpcHandle) -> c_int;
    fn gpuarena_import(
        pool: usize,
        handle: &IpcHandle,
        flags: u32,
        address: &mut usize,
        size: Option<&mut usize>,
    ) -> Status;
    fn gpuarena_find_import(
        pool: usize,
        address: usize,
        base: &mut usize,
        size: &mut usize,
        id: &mut u64,
    ) -> Status;
    fn gpuarena_close_import(pool: usize, address: usize) -> Status;
    fn gpuarena_holds(pool: usize, address: usize, held: &mut c_int) -> Status;
}

/// Makes a struct of the ABI with its `struct_size` set, and zeros in the other fields.
macro_rules! sized {
    ($type:ident) => {
        $type { struct_size: size_of::<$type>(), ..Default::default() }
    };
}

fn check(status: Status) -> Result<(), Failure> {
    match status {
        GPUARENA_OK => Ok(()),
        GPUARENA_OUT_OF_MEMORY => Err(Failure::OutOfMemory),
        GPUARENA_INVALID_POINTER => Err(Failure::InvalidPointer),
        _ => Err(Failure::Other),
    }
}

/// Returns an address inside libgpuarena. A function's address would not do, because it may be a stub in the program.
pub fn address_in_library() -> *const c_void {
    gpuarena_version().cast()
}

/// Returns why this thread's last call to the library failed.
pub fn last_error() -> String {
    // SAFETY: the library always returns a string, valid until this thread's next call.
    unsafe { CStr::from_ptr(gpuarena_last_error()) }.to_string_lossy().into_owned()
}

/// Parses options. Percentages are shares of `device_bytes`.
pub fn read_options(text: &CStr, device_bytes: usize) -> Result<Options, Failure> {
    let mut options = sized!(Options);
    // SAFETY: the text ends in NUL.
    check(unsafe { gpuarena_read_preload_options(text.as_ptr(), device_bytes, &mut options) })
        .map(|()| options)
}

/// Whether any pool of the process, ours or the program's own, has a live block at `address`.
pub fn any_has_block(address: usize) -> bool {
    gpuarena_pool_of(address, &mut 0) == GPUARENA_OK
}

/// Returns the device of the block at `address`, if that is in a default pool.
pub fn default_device(address: usize) -> Option<c_int> {
    Some(gpuarena_preload_default_device(address)).filter(|&device| device >= 0)
}

/// Whether the bytes are, or were before some damage, a handle from `Pool::export`.
pub fn is_our_handle(handle: &IpcHandle) -> bool {
    gpuarena_is_ipc_handle(handle) != 0
}

/// Frees a block that `Pool::close` has spared. No GPU work may use it any more.
pub fn free_survivor(address: usize) {
    gpuarena_preload_free_survivor(address);
}

impl Pool {
    /// The pool binds to the current context. If that `is_primary`, it is also the default pool of linked code.
    pub fn open(options: &CStr, is_primary: bool) -> Result<Self, Failure> {
        let mut pool = 0;
        // SAFETY: the text ends in NUL.
        check(unsafe { gpuarena_preload_open(options.as_ptr(), is_primary.into(), &mut pool) })
            .map(|()| Self(pool))
    }

    /// Once the context has ended, this frees all of the pool's blocks but the `survivors`.
    pub fn close(self, survivors: &[usize]) {
        // SAFETY: this is our last use of the handle, and the pointer and length are those of a slice.
        unsafe { gpuarena_preload_close(self.0, survivors.as_ptr(), survivors.len()) };
    }

    /// Whether device memory is in mapped pages, and not in slabs.
    pub fn maps_pages(&self) -> bool {
        let mut info = sized!(gpuarena_pool_info);
        // SAFETY: the pool lives as long as `self`. A failure leaves zeros.
        unsafe { gpuarena_get_pool_info(self.0, &mut info) };
        info.capabilities & GPUARENA_HAS_VIRTUAL_MEMORY != 0
    }

    #[inline]
    pub fn allocate_on(&self, size: usize, stream: Stream) -> Result<usize, Failure> {
        let mut address = 0;
        // SAFETY: the pool lives as long as `self`.
        check(unsafe { gpuarena_allocate(self.0, size, stream, &mut address) }).map(|()| address)
    }

    pub fn allocate(&self, size: usize, alignment: usize, memory: Memory) -> Result<usize, Failure> {
        let (stream, flags) = (GPUARENA_NO_STREAM, memory as u32);
        let request = gpuarena_request { size, alignment, stream, flags, ..sized!(gpuarena_request) };
        let mut address = 0;
        // SAFETY: the pool lives as long as `self`, and the label may be null.
        check(unsafe { gpuarena_allocate_ex(self.0, &request, &mut address) }).map(|()| address)
    }

    #[inline]
    pub fn free(&self, address: usize, order: Order) -> Result<(), Failure> {
        // SAFETY: the pool lives as long as `self`, and the library checks the address.
        check(unsafe {
            match order {
                Order::Stream(stream) => gpuarena_deallocate(self.0, address, stream),
                Order::Idle => gpuarena_deallocate_idle(self.0, address),
                Order::Wait | Order::Fence => {
                    gpuarena_preload_free(self.0, address, (order == Order::Wait).into())
                }
            }
        })
    }

    /// A failure is ignored, because it only leaves the memory cached.
    pub fn trim(&self, memory: Memory) {
        // SAFETY: the pool lives as long as `self`.
        unsafe { gpuarena_trim_memory(self.0, memory as u32, 0) };
    }

    /// Trims device memory, and waits at most briefly for the GPU. Without `may_fence` it spoils no capture.
    pub fn trim_gently(&self, keep: usize, may_fence: bool) {
        // SAFETY: the pool lives as long as `self`.
        unsafe { gpuarena_preload_trim(self.0, keep, may_fence.into()) };
    }

    pub fn set_max_idle(&self, bytes: usize) {
        // SAFETY: the pool lives as long as `self`.
        unsafe { gpuarena_preload_set_max_idle(self.0, bytes) };
    }

    /// If guard bytes, poison or another check is on, this runs the checks, which waits for the context.
    pub fn run_checks(&self) {
        // SAFETY: the pool lives as long as `self`.
        unsafe { gpuarena_check(self.0, &mut 0) };
    }

    /// Like `open_to`, but leaves the driver's own peer access as it is.
    pub fn admit(&self, device: c_int) -> Result<(), Failure> {
        // SAFETY: the pool lives as long as `self`.
        check(unsafe { gpuarena_preload_admit_peer(self.0, device) })
    }

    pub fn open_to(&self, device: c_int) -> Result<(), Failure> {
        // SAFETY: the pool lives as long as `self`.
        check(unsafe { gpuarena_enable_peer_access(self.0, device) })
    }

    pub fn stats(&self, memory: Memory) -> gpuarena_stats {
        let mut stats = sized!(gpuarena_stats);
        // SAFETY: the pool lives as long as `self`. A failure leaves zeros.
        unsafe { gpuarena_get_stats(self.0, memory as u32, &mut stats) };
        stats
    }

    /// Returns the live block that contains `address`.
    pub fn block(&self, address: usize) -> Option<Block> {
        let mut info = sized!(gpuarena_block_info);
        // SAFETY: the pool lives as long as `self`.
        check(unsafe { gpuarena_get_block_info(self.0, address, &mut info) }).ok()?;
        let memory = if info.flags & GPUARENA_HOST == 0 { Memory::Device } else { Memory::Pinned };
        Some(Block { base: info.base.addr(), size: info.size, memory, is_whole: false })
    }

    /// Returns a number that only the live block or the import at `address` ever has.
    pub fn id(&self, address: usize) -> Option<u64> {
        let mut id = 0;
        // SAFETY: the pool lives as long as `self`.
        let of_block = check(unsafe { gpuarena_get_block_id(self.0, address, &mut id) });
        of_block.ok().map(|()| id).or_else(|| Some(self.import_at(address)?.1))
    }

    pub fn export(&self, base: usize) -> Result<IpcHandle, Failure> {
        let mut handle = IpcHandle::default();
        // SAFETY: the pool lives as long as `self`.
        check(unsafe { gpuarena_export(self.0, base, &mut handle, None) }).map(|()| handle)
    }

    /// The import does not hold the block, because MPI's caches keep their mappings long after the exporter's free.
    pub fn import(&self, handle: &IpcHandle) -> Result<usize, Failure> {
        let mut address = 0;
        // SAFETY: the pool lives as long as `self`.
        check(unsafe { gpuarena_import(self.0, handle, GPUARENA_IMPORT_WEAK, &mut address, None) })
            .map(|()| address)
    }

    /// Returns the open import that contains `address`, and its id.
    pub fn import_at(&self, address: usize) -> Option<(Block, u64)> {
        let (mut base, mut size, mut id) = (0, 0, 0);
        // SAFETY: the pool lives as long as `self`.
        check(unsafe { gpuarena_find_import(self.0, address, &mut base, &mut size, &mut id) }).ok()?;
        Some((Block { base, size, memory: Memory::Device, is_whole: false }, id))
    }

    /// The last close waits for the whole context.
    pub fn close_import(&self, base: usize) -> Result<(), Failure> {
        // SAFETY: the pool lives as long as `self`.
        check(unsafe { gpuarena_close_import(self.0, base) })
    }

    /// Whether `address` is in the pool's memory, in a live block or not.
    pub fn holds(&self, address: usize) -> bool {
        let mut held = 0;
        // SAFETY: the pool lives as long as `self`.
        unsafe { gpuarena_holds(self.0, address, &mut held) };
        held != 0
    }
}
