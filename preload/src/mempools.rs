//! Follows the driver's memory pools whose allocations we serve.
//!
//! The driver still creates each mempool, checks the calls on it and stores its attributes. We keep only what gpuarena's
//! pool has to act on. All the mempools of a device draw on the pool of the stream's context.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use gpuarena_gpu_sys::{
    AccessDescriptor, Code, DECOMPRESSION_ALGORITHMS, FOR_DECOMPRESSION, MemPoolProperties, ON_DEVICE,
    Outcome, PINNED, SUCCESS, ask,
};
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use crate::allocator::Allocator;
use crate::captures::NoCapture;
use crate::link::Link;
use crate::pool::Pool;
use crate::{contexts, cuda, process, settings};

/// The driver rounds a mempool's `maxSize` up to this.
const SIZE_UNIT: usize = 32 << 20;
const MOST_DEVICES: usize = 128;
/// How many places of `NAMED` a mempool may take.
const PLACES: usize = 8;

/// Each handle that we have seen, with `None` if the driver must serve it. Changes to the links below hold this lock.
static KNOWN: Mutex<Known> = Mutex::new(BTreeMap::new());
type Known = BTreeMap<usize, Option<&'static MemPool>>;
/// For each device, its current mempool, if we have looked it up.
static CURRENT: [Link<MemPool>; MOST_DEVICES] = [const { Link::new() }; MOST_DEVICES];
/// The mempools that requests have named, as a hash table that is only ever emptied whole.
static NAMED: [Link<MemPool>; 1024] = [const { Link::new() }; 1024];

/// It is never freed, because its blocks may outlive it, and threads read the links without a lock.
#[derive(Default)]
pub struct MemPool {
    pub handle: usize,
    pub device: c_int,
    max_size: usize,
    /// The bytes of the live blocks that we have served, and their peak since the program last reset it.
    pub used: AtomicUsize,
    pub peak_used: AtomicUsize,
    /// A bound on all that `used` has been. It rises in steps, so that `apply` runs seldom.
    demand: AtomicUsize,
    threshold: AtomicUsize,
    peers: Mutex<BTreeSet<c_int>>,
    pub reserved: Mutex<Reserved>,
}

/// The state behind the peak of reserved bytes.
#[derive(Default)]
pub struct Reserved {
    pub peak: usize,
    /// The pools' own peak when the program last reset this one.
    pub peak_held_at_reset: usize,
}

impl MemPool {
    fn new(handle: usize, device: c_int, max_size: usize) -> &'static Self {
        let max_size = max_size.checked_next_multiple_of(SIZE_UNIT).filter(|&size| size > 0);
        Box::leak(Box::new(Self {
            handle,
            device,
            max_size: max_size.unwrap_or(usize::MAX),
            ..Self::default()
        }))
    }

    pub fn has_served(&self) -> bool {
        self.demand.load(Relaxed) > 0
    }

    pub fn has_room_for(&self, size: usize) -> bool {
        self.used.load(Relaxed).saturating_add(size) <= self.max_size
    }

    #[inline]
    pub fn count_allocation(&self, size: usize) {
        let used = self.used.fetch_add(size, Relaxed) + size;
        if used > self.peak_used.load(Relaxed) {
            self.peak_used.fetch_max(used, Relaxed);
        }
        if used > self.demand.load(Relaxed) {
            self.demand.fetch_max(used + used / 2, Relaxed);
            _ = apply(self.device);
        }
    }

    pub fn count_free(&self, size: usize) {
        self.used.fetch_sub(size, Relaxed);
    }

    /// The idle bytes that the driver would keep for it. A high threshold on a small mempool, such as NCCL's own, must
    /// not lift the cap for the whole program.
    fn keeps(&self) -> usize {
        self.threshold.load(Relaxed).min(2 * self.demand.load(Relaxed))
    }
}

/// Returns the mempool of an allocation on `device`: the `named` one, or else the device's current one. Returns `None`
/// if the driver must serve it, or if it belongs to another device.
#[inline]
pub fn of_request(named: Option<usize>, device: c_int) -> Option<&'static MemPool> {
    let link = named.map_or_else(|| CURRENT.get(device as usize), |handle| Some(link_of(handle)))?;
    let linked = link.get().filter(|mempool| named.is_none_or(|handle| handle == mempool.handle));
    let mempool = linked.or_else(|| {
        let mut known = KNOWN.lock();
        let handle = named.or_else(|| ask_about(device, cuda::driver().current_mempool))?;
        look_up(&mut known, handle).inspect(|&mempool| link.set(Some(mempool)))
    });
    mempool.filter(|mempool| mempool.device == device)
}

/// Returns the link that has `handle`, or else a free one. If its few places are taken, it replaces another.
#[inline]
fn link_of(handle: usize) -> &'static Link<MemPool> {
    let first = FxBuildHasher.hash_one(handle) as usize % (NAMED.len() - PLACES);
    let is_fit = |link: &&Link<MemPool>| link.get().is_none_or(|mempool| mempool.handle == handle);
    NAMED[first..first + PLACES].iter().find(is_fit).unwrap_or(&NAMED[first])
}

pub fn find(handle: usize) -> Option<&'static MemPool> {
    process::enter().then(|| look_up(&mut KNOWN.lock(), handle))?
}

/// A mempool whose creation we did not see is a device's default one, or else the driver's to serve.
fn look_up(known: &mut Known, handle: usize) -> Option<&'static MemPool> {
    *known.entry(handle).or_insert_with(|| {
        let is_its_default =
            |&device: &c_int| ask_about(device, cuda::driver().default_mempool) == Some(handle);
        let mut devices =
            contexts::allocators().map(|allocator| allocator.device).chain(0..cuda::device_count());
        devices.find(is_its_default).map(|device| MemPool::new(handle, device, 0))
    })
}

fn ask_about(device: c_int, query: Option<extern "C" fn(&mut usize, c_int) -> Code>) -> Option<usize> {
    query.and_then(|query| ask(|handle| query(handle, device)).ok())
}

fn served_on(known: &Known, device: c_int) -> impl Iterator<Item = &'static MemPool> {
    known.values().flatten().copied().filter(move |mempool| mempool.device == device)
}

pub fn allocators_on(device: c_int) -> impl Iterator<Item = &'static Allocator> {
    contexts::allocators().filter(move |allocator| allocator.device == device)
}

/// Gives the device's pools the access and the cap on idle memory that its mempools ask for.
#[cold]
pub fn apply(device: c_int) -> Outcome {
    let known = KNOWN.lock();
    let peers: BTreeSet<_> =
        served_on(&known, device).flat_map(|mempool| mempool.peers.lock().clone()).collect();
    allocators_on(device).try_for_each(|allocator| {
        allocator.with_pool(|pool| pool.set_max_idle(idle_cap(&known, allocator)));
        let mut closed = peers.iter().filter(|&&peer| !allocator.is_open_to(peer));
        closed.try_for_each(|&peer| allocator.open_to(peer, Pool::admit))
    })
}

fn idle_cap(known: &Known, allocator: &Allocator) -> usize {
    let kept: usize = served_on(known, allocator.device).map(MemPool::keeps).sum();
    if kept > allocator.options.max_idle && !settings::caps_idle() {
        kept
    } else {
        allocator.options.max_idle
    }
}

/// Lowers the cap after a mempool has come to keep less, and returns the excess at once.
fn lower_cap(device: c_int) {
    _ = apply(device);
    for allocator in allocators_on(device) {
        let cap = idle_cap(&KNOWN.lock(), allocator);
        allocator.trim_to(cap, NoCapture::get().as_ref());
    }
}

/// Notes a mempool that the driver has created. Memory that can be exported, or is of a special kind, is the driver's.
pub fn created(handle: usize, properties: &MemPoolProperties) {
    let &MemPoolProperties { kind, handle_types, place, max_size, usage, .. } = properties;
    // RMM asks for decompression on every device. Where there is no engine for it, that means nothing.
    let can_decompress = || cuda::common().attribute(DECOMPRESSION_ALGORITHMS, place.id) != 0;
    let usage = if usage == FOR_DECOMPRESSION && !can_decompress() { 0 } else { usage };
    let is_plain = (kind, place.kind, handle_types, usage) == (PINNED, ON_DEVICE, 0, 0);
    if process::enter() {
        KNOWN.lock().insert(handle, is_plain.then(|| MemPool::new(handle, place.id, max_size)));
    }
}

/// Makes a call that may change which mempool is current. The lock keeps other threads from noting the old one.
pub fn change_current(real: impl FnOnce() -> Code) -> Code {
    let _known = process::enter().then(forget_links);
    real()
}

fn forget_links() -> parking_lot::MutexGuard<'static, Known> {
    let known = KNOWN.lock();
    CURRENT.iter().chain(&NAMED).for_each(|link| link.set(None));
    known
}

/// The mempool's live blocks stay good.
pub fn destroy(handle: usize, real: impl FnOnce() -> Code) -> Code {
    if !process::enter() {
        return real();
    }
    let mut known = forget_links();
    let code = real();
    let destroyed = (code == SUCCESS).then(|| known.remove(&handle)).flatten().flatten();
    drop(known);
    destroyed.filter(|mempool| mempool.keeps() > 0).inspect(|mempool| lower_cap(mempool.device));
    code
}

pub fn set_threshold(mempool: &MemPool, threshold: usize) {
    let before = mempool.keeps();
    mempool.threshold.store(threshold, Relaxed);
    if mempool.keeps() < before { lower_cap(mempool.device) } else { _ = apply(mempool.device) }
}

/// Opens the device's present and later pages to the devices that the driver has just let in. Pages are never closed.
pub fn set_access(handle: usize, descriptors: &[AccessDescriptor]) -> Outcome {
    let Some(mempool) = find(handle) else { return Ok(()) };
    let granted = descriptors.iter().filter(|access| access.place.kind == ON_DEVICE && access.flags != 0);
    mempool.peers.lock().extend(granted.map(|access| access.place.id));
    apply(mempool.device)
}

/// Has the driver give up what it caches for the requests that we passed on, which our pools could not otherwise have.
pub fn trim_in_driver(device: c_int, _: &NoCapture) {
    if let Some(trim) = cuda::driver().trim_mempool {
        served_on(&KNOWN.lock(), device).for_each(|mempool| _ = trim(mempool.handle, 0));
    }
}
