//! The memory that the preload keeps for one context: its pool, its whole blocks and its postponed frees.

use std::collections::{BTreeSet, HashMap};
use std::ffi::c_int;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpuarena_gpu_sys::{Contexts, INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Outcome, Stream, UNKNOWN};
use parking_lot::{Mutex, RwLock};

use crate::captures::NoCapture;
use crate::context::{Context, ContextSet};
use crate::fence::Fence;
use crate::pool::{self, Block, Failure, Memory, Options, Order, Pool};
use crate::postponed::Postponed;
use crate::summary::Peaks;
use crate::whole::{self, WholeBlocks};
use crate::{cuda, loader, process, settings};

/// Direct I/O needs this alignment, and no host page is smaller.
const DISK_BLOCK: usize = 4096;

/// A device stops counting as full once one part in this many is free.
const RELIEF: usize = 50;

/// A free on a stream stops querying fences once it has met this many that have not passed. It adds at most one fence,
/// so passed fences do not pile up.
const POLLS: usize = 2;

/// The stages of `make_room`, in the order in which they are tried.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// Give the pool the postponed blocks whose fences have passed.
    Collect,
    /// Give the driver the idle device memory that needs no wait for the program's work.
    Trim,
    /// Give the driver all freed device memory, after waiting for the work that uses it.
    Wait,
    /// Give the driver the idle pinned slabs, which waits for the whole device.
    Pinned,
}

/// What the driver would remember about an allocation of its own. Few blocks have any notes.
#[derive(Default)]
pub struct Notes {
    pub is_portable: bool,
}

pub struct Allocator {
    pub context: &'static Context,
    pub context_id: u64,
    pub device: c_int,
    pub is_primary: bool,
    pub options: Options,
    /// False in a green context, and if the pool could not be created.
    pub is_pooled: bool,
    /// Only mapped pages can outlive the context, as a stream-ordered block must.
    maps_pages: bool,
    pub whole: WholeBlocks,
    /// Every use of the pool or of the whole blocks holds this for reading. It is emptied when the context ends.
    pool: RwLock<Option<Pool>>,
    /// A call ran out of memory, and the device has had little to spare since.
    is_full: AtomicBool,
    /// A kernel faulted. The driver now fails every call with that error, and the program must see it.
    has_failed: AtomicBool,
    /// A free has been postponed. This is never cleared, because the pool may still be waiting to release the block.
    has_postponed: AtomicBool,
    /// Set once a block has notes. Until then a free skips that lock.
    has_notes: AtomicBool,
    notes: Mutex<HashMap<usize, Notes>>,
    postponed: Postponed,
    /// The imports that the program closed during a capture, when the pool could not wait for their uses.
    postponed_closes: Mutex<Vec<usize>>,
    /// The other devices that can reach the pool's pages.
    peers: Mutex<BTreeSet<c_int>>,
}

impl Allocator {
    /// `context` must be current. Returns `None` if the driver refuses to describe it.
    pub fn new(context: &'static Context, context_id: u64, _: &NoCapture) -> Option<Self> {
        let device = cuda::driver().current_device().ok()?;
        let options = settings::for_device(cuda::memory_info().ok()?.1)?;
        let is_primary = cuda::active_primary(device).ok()? == Some(context.handle);
        // Allocations in a green context belong to its primary context and outlive it, so the driver makes them.
        let pool = if !is_primary && current_is_green().ok()? { None } else { open_pool(device, is_primary) };
        Some(Self {
            context,
            context_id,
            device,
            is_primary,
            options,
            is_pooled: pool.is_some(),
            whole: WholeBlocks::new(context.handle, context_id, options.limit, options.max_idle),
            maps_pages: pool.as_ref().is_some_and(Pool::maps_pages),
            pool: RwLock::new(pool),
            is_full: false.into(),
            has_failed: false.into(),
            has_postponed: false.into(),
            has_notes: false.into(),
            notes: Mutex::default(),
            postponed: Postponed::default(),
            postponed_closes: Mutex::default(),
            peers: Mutex::default(),
        })
    }

    /// Runs `work` unless the pool is closed. The read is recursive, because a plain one would queue behind `close`,
    /// which may be waiting for a free whose GPU work waits for this thread.
    #[inline]
    pub fn with_pool<T>(&self, work: impl FnOnce(&Pool) -> T) -> Option<T> {
        self.pool.read_recursive().as_ref().map(work)
    }

    /// Makes our context current during a call that frees or waits. Otherwise the pool would remember the caller's
    /// context, and go on waiting for it without knowing when it ends.
    pub fn with_pool_in_context<T>(&self, work: impl FnOnce(&Pool) -> T) -> Option<T> {
        self.with_pool(|pool| cuda::within_if_possible(self.context.handle, || work(pool)))
    }

    /// Waits for the calls that are using the pool, and takes it out of use.
    pub fn close(&self) -> Option<Pool> {
        self.pool.write().take()
    }

    /// Undoes `close`.
    pub fn reopen(&self, pool: Option<Pool>) {
        *self.pool.write() = pool;
    }

    /// Drops the records of all blocks, after the context has ended.
    pub fn clear(&self) {
        *self.notes.lock() = HashMap::new();
        self.postponed.clear();
        self.whole.clear();
    }

    /// Has the pool report damage to its guard bytes, which it cannot read once the context has ended.
    pub fn check(&self, _: &NoCapture) {
        self.with_pool_in_context(Pool::run_checks);
    }

    pub fn serves(&self, size: usize) -> bool {
        let passed_through = self.options.pass_through_min..=self.options.pass_through_max;
        self.is_pooled && !passed_through.contains(&size) && !self.has_failed.load(Relaxed)
    }

    pub fn serves_in_stream_order(&self, size: usize) -> bool {
        self.options.stream_ordered != 0 && self.maps_pages && self.serves(size) && !self.wants_whole_blocks()
    }

    pub fn has_limit(&self, memory: Memory) -> bool {
        usize::MAX != if memory == Memory::Device { self.options.limit } else { self.options.host_limit }
    }

    fn wants_whole_blocks(&self) -> bool {
        if self.options.whole_blocks < 0 { loader::has_mpi() } else { self.options.whole_blocks > 0 }
    }

    pub fn allocate(&self, size: usize, memory: Memory, _: &NoCapture) -> Result<usize, Failure> {
        let failure = |code| if code == OUT_OF_MEMORY { Failure::OutOfMemory } else { Failure::Other };
        let allocate = |pool: &Pool| match memory {
            Memory::Device if self.wants_whole_blocks() => self.whole.allocate(size).map_err(failure),
            Memory::Device => pool.allocate(size, whole::unit_for(size), memory),
            Memory::Pinned => pool.allocate(size, pinned_alignment(size), memory),
        };
        self.with_pool(allocate).unwrap_or(Err(Failure::Other))
    }

    /// Our context must be current, and `stream` must belong to it.
    #[inline]
    pub fn allocate_on(&self, size: usize, stream: Stream, _: &NoCapture) -> Result<usize, Failure> {
        self.with_pool(|pool| pool.allocate_on(size, stream)).unwrap_or(Err(Failure::Other))
    }

    /// The order of a `cudaFree`.
    fn plain_order(&self) -> Order {
        if self.options.free_waits == 0 { Order::Fence } else { Order::Wait }
    }

    /// Frees a block as `cudaFree` does, and the postponed blocks too. `is_current` says that our context is current.
    pub fn free_plain(&self, address: usize, is_current: bool, no_capture: &NoCapture) -> Outcome {
        if self.has_postponed_besides(address)? {
            self.free_postponed(no_capture);
        }
        self.give_back(address, self.plain_order(), is_current)
    }

    /// Like `free_plain`, but waits for nothing, and frees only postponed blocks whose fences have passed.
    #[inline]
    pub fn free(&self, address: usize, order: Order, is_current: bool, no_capture: &NoCapture) -> Outcome {
        if self.has_postponed_besides(address)? {
            self.free_ready(POLLS, no_capture);
        }
        self.give_back(address, order, is_current)
    }

    /// Returns whether there may be postponed blocks. Fails if `address` is one, because this free is then its second.
    fn has_postponed_besides(&self, address: usize) -> Outcome<bool> {
        let has_postponed = self.has_ever_postponed();
        if has_postponed && self.postponed.contains(address) { Err(INVALID_VALUE) } else { Ok(has_postponed) }
    }

    #[inline]
    fn give_back(&self, address: usize, order: Order, is_current: bool) -> Outcome {
        self.drop_notes(address);
        let free = |pool: &Pool| pool.free(address, order);
        let result = if is_current { self.with_pool(free) } else { self.with_pool_in_context(free) };
        match result {
            Some(Ok(())) => Ok(()),
            Some(Err(Failure::InvalidPointer)) | None => Err(INVALID_VALUE),
            Some(Err(_)) => {
                // The pool's status lacks the driver's code. A kernel's fault is sticky, so a second wait returns it.
                let reason = pool::last_error();
                self.synchronize()?;
                process::say(&format!("a free failed: {reason}"));
                Err(UNKNOWN)
            }
        }
    }

    pub fn synchronize(&self) -> Outcome {
        cuda::synchronize(self.context.handle)
            .inspect_err(|code| _ = self.has_failed.fetch_or(code.is_fatal(), Relaxed))
    }

    /// Keeps a block of the pool out of use until `fence` has passed, or until a later call has waited for `users`.
    pub fn postpone_free(
        &self,
        address: usize,
        users: &ContextSet,
        fence: Option<Fence>,
        no_capture: Option<&NoCapture>,
    ) -> Outcome {
        self.has_postponed.store(true, Relaxed);
        self.postponed.add(address, users, fence)?;
        no_capture.inspect(|no_capture| _ = self.free_ready(POLLS, no_capture));
        Ok(())
    }

    pub fn has_ever_postponed(&self) -> bool {
        self.has_postponed.load(Relaxed)
    }

    /// Waits for the other contexts that may be using a postponed block.
    pub fn wait_for_postponed(&self) {
        if let Some(users) = self.postponed.users() {
            self.with_freeing_contexts(users).iter().for_each(Context::wait_beside_captures);
        }
        self.postponed.await_users();
    }

    fn with_freeing_contexts(&self, mut users: ContextSet) -> ContextSet {
        users.add(self.context.others().freeing.iter());
        users
    }

    /// Frees every postponed block, after waiting for the contexts that may be using one.
    fn free_postponed(&self, _: &NoCapture) {
        let is_done = |user: &Context| cuda::unless_fatal(user.synchronize()).is_ok();
        let wait = |users| self.with_freeing_contexts(users).iter().all(is_done);
        self.postponed.release(wait, |address| self.release(address, self.plain_order()));
    }

    /// Frees the postponed blocks whose fences have passed, and returns whether there were any.
    fn free_ready(&self, patience: usize, _: &NoCapture) -> bool {
        self.postponed.release_ready(patience, |address| self.release(address, Order::Idle))
    }

    /// Gives a postponed block to the pool. Returns false if the block must stay postponed.
    fn release(&self, address: usize, order: Order) -> bool {
        self.drop_notes(address);
        self.with_pool_in_context(|pool| pool.free(address, order)) != Some(Err(Failure::Other))
    }

    /// Undoes one opening of the import at `base`. During a capture that is left to a later call.
    pub fn close_import(&self, base: usize) {
        self.postponed_closes.lock().push(base);
        NoCapture::get().inspect(|no_capture| self.close_postponed(no_capture));
    }

    /// A close fails only if its import has been closed too often, and then changes nothing.
    pub fn close_postponed(&self, _: &NoCapture) {
        let bases = std::mem::take(&mut *self.postponed_closes.lock());
        bases.into_iter().for_each(|base| _ = self.with_pool_in_context(|pool| pool.close_import(base)));
    }

    /// Returns false if this certainly released nothing. After a trim the device counts as full.
    pub fn make_room(&self, effort: Effort, no_capture: Option<&NoCapture>) -> bool {
        match (effort, no_capture) {
            (Effort::Collect, Some(no_capture)) => return self.free_ready(usize::MAX, no_capture),
            (Effort::Trim, _) => self.trim(None),
            (Effort::Wait, Some(_)) => self.trim(no_capture),
            (Effort::Pinned, Some(_)) => {
                return self.with_pool_in_context(|pool| pool.trim(Memory::Pinned)).is_some();
            }
            (_, None) => return false,
        }
        self.is_full.store(true, Relaxed);
        true
    }

    /// While the device is full, each free returns memory to the driver. Some of what needs that memory, such as the
    /// driver's own loading of a kernel, is not a call that we could see and retry.
    pub fn relieve_if_full(&self, no_capture: &NoCapture) {
        if self.is_full.load(Relaxed) {
            self.trim(Some(no_capture));
            let info = cuda::within(self.context.handle, cuda::memory_info);
            if info.is_ok_and(|(free, total)| free >= total / RELIEF) {
                self.is_full.store(false, Relaxed);
            }
        }
    }

    /// Returns idle device memory to the driver. Without `no_capture`, it skips whatever would wait for the program's
    /// work or fence the whole context, because that would spoil a capture.
    fn trim(&self, no_capture: Option<&NoCapture>) {
        if let Some(no_capture) = no_capture {
            self.free_postponed(no_capture);
            self.postponed.await_releases();
            self.close_postponed(no_capture);
        }
        self.with_pool_in_context(|pool| {
            self.whole.trim();
            if no_capture.is_some() { pool.trim(Memory::Device) } else { pool.trim_gently(0, false) }
        });
    }

    /// Returns the pool's free memory beyond `keep` bytes, but none that the GPU is still using.
    pub fn trim_to(&self, keep: usize, no_capture: Option<&NoCapture>) {
        no_capture.inspect(|no_capture| _ = self.free_ready(usize::MAX, no_capture));
        self.with_pool_in_context(|pool| pool.trim_gently(keep, no_capture.is_some()));
    }

    /// Lets `device` reach the pool's pages, by `Pool::open_to` or `Pool::admit`. The driver does that itself for whole
    /// blocks.
    pub fn open_to(&self, device: c_int, open: fn(&Pool, c_int) -> Result<(), Failure>) -> Outcome {
        self.with_pool(|pool| open(pool, device)).unwrap_or(Ok(())).map_err(|failure| {
            let (owner, reason) = (self.device, pool::last_error());
            process::say(&format!("device {device} cannot reach the pool of device {owner}: {reason}"));
            if failure == Failure::OutOfMemory { OUT_OF_MEMORY } else { UNKNOWN }
        })?;
        self.peers.lock().insert(device);
        Ok(())
    }

    pub fn is_open_to(&self, device: c_int) -> bool {
        device == self.device || self.peers.lock().contains(&device)
    }

    /// Returns the live block that contains `address`. The pool is asked only if `may_be_pooled` is true.
    pub fn block(&self, address: usize, may_be_pooled: bool) -> Option<Block> {
        self.with_pool(|pool| {
            self.whole.block(address).or_else(|| may_be_pooled.then(|| pool.block(address))?)
        })?
    }

    /// Whether `address` is in our memory, in a live block or not.
    pub fn holds(&self, address: usize) -> bool {
        self.with_pool(|pool| self.whole.holds(address) || pool.holds(address)) == Some(true)
    }

    pub fn with_notes<T>(&self, base: usize, work: impl FnOnce(&mut Notes) -> T) -> T {
        self.has_notes.store(true, Relaxed);
        work(self.notes.lock().entry(base).or_default())
    }

    fn drop_notes(&self, base: usize) {
        if self.has_notes.load(Relaxed) {
            self.notes.lock().remove(&base);
        }
    }

    /// Returns the bytes of device memory that are held, and those of them that are idle.
    pub fn held_and_idle(&self) -> (usize, usize) {
        let stats = self.with_pool(|pool| pool.stats(Memory::Device)).unwrap_or_default();
        let (held, idle) = self.whole.held_and_idle();
        (held + stats.held_bytes as usize, idle + stats.idle_bytes as usize)
    }

    pub fn peaks(&self, memory: Memory) -> Peaks {
        let stats = self.with_pool(|pool| pool.stats(memory)).unwrap_or_default();
        let peaks = Peaks { live: stats.peak_live_bytes, held: stats.peak_held_bytes };
        if memory == Memory::Device { peaks + self.whole.peaks() } else { peaks }
    }
}

/// Returns whether the current context is green. No capture may be open, because the query is on the legacy stream, and
/// would spoil the capture of a blocking stream.
fn current_is_green() -> Outcome<bool> {
    match cuda::driver().green_of(Stream::LEGACY.0) {
        Err(NOT_SUPPORTED) => Ok(false),
        green => green.map(|green| green.is_some()),
    }
}

fn open_pool(device: c_int, is_primary: bool) -> Option<Pool> {
    static SAID: Once = Once::new();
    let complain = |_: &Failure| {
        process::say_once(&SAID, &format!("device {device} runs unpooled: {}", pool::last_error()));
    };
    Pool::open(&settings::pool_text(device)?, is_primary).inspect_err(complain).ok()
}

/// The driver's pinned blocks start on a host page, and programs rely on that for direct I/O and for calls on whole
/// pages. A block that is too small for those is aligned less.
fn pinned_alignment(size: usize) -> usize {
    // SAFETY: the call has no precondition.
    let host_page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    [host_page, DISK_BLOCK].into_iter().find(|&unit| size >= unit).unwrap_or(whole::SMALL_UNIT)
}
