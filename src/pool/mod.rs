//! A pool routes each call to the parts that serve it: its two spaces, its tags, its placement and its observer.

mod allocate;
mod free;
mod ipc;
mod preload;
mod query;
mod reallocate;
#[cfg(test)]
mod tests;
mod trimmer;

pub use allocate::OomCallback;

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::base::{Address, Location, Options, Result, Stream, barrier, ram_bytes};
use crate::driver::Driver;
use crate::fence::unless_capturing;
use crate::ipc::Imports;
use crate::observe::{Observer, Reports, adjust_for_checks};
use crate::placement::{Moves, Placement};
use crate::space::Spaces;
use crate::tags::Tags;
use trimmer::Trimmer;

/// A slow-path flag: the context is gone, and the memory with it.
const ABANDONED: u32 = 1;
/// A slow-path flag: several contexts use the pool, so every call must ask whose legacy stream it means.
const SEVERAL_CONTEXTS: u32 = 2;
/// A slow-path flag: a trace or a check has to see every call.
const OBSERVED: u32 = 4;

pub struct Pool {
    /// While this is zero, a plain call goes straight to its arena.
    slow_path_flags: AtomicU32,
    /// It comes before what its thread uses, so that it is dropped first.
    trimmer: Option<Trimmer>,
    spaces: Spaces,
    pub observer: Observer,
    tags: Arc<Tags>,
    placement: Placement,
    imports: Imports,
    options: Options,
    callback: Mutex<Option<OomCallback>>,
    /// The counts of failed device requests and of failed pinned requests.
    failures: [AtomicU64; 2],
}

impl Pool {
    pub fn new(driver: Arc<dyn Driver>, mut options: Options) -> Result<Self> {
        let marks = adjust_for_checks(driver.device(), &mut options)?;
        options.peers.iter().try_for_each(|&peer| driver.enable_peer(peer))?;
        if options.membarrier {
            barrier::prepare();
        }
        let ram = ram_bytes().unwrap_or(0);
        let spaces = Spaces::new(driver, &options, ram, marks)?;
        let observer = Observer::new(&spaces, &options, marks)?;
        let tags = Arc::new(Tags::new(spaces.blocks.clone(), options.late_frees));
        let placement = Placement::new(&spaces, tags.clone(), &options, ram);
        let imports = Imports::new(spaces.pages.shared_driver(), spaces.fences.clone());
        let flags = (u32::from(observer.is_on()) * OBSERVED)
            | (u32::from(!options.peers.is_empty()) * SEVERAL_CONTEXTS);
        let start_trimmer = |period| Trimmer::start(spaces.clone(), placement.movable.clone(), period);
        let trimmer = options.trim_after.map(start_trimmer).transpose()?;
        let (callback, failures) = Default::default();
        Ok(Self {
            slow_path_flags: flags.into(),
            trimmer,
            spaces,
            observer,
            tags,
            placement,
            imports,
            options,
            callback,
            failures,
        })
    }

    pub fn driver(&self) -> &dyn Driver {
        self.spaces.driver()
    }

    #[cfg(feature = "sim")]
    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn moves(&self) -> &Moves {
        &self.placement.moves
    }

    pub fn reports(&self) -> Reports<'_> {
        let Self { spaces, observer, tags, placement, options, .. } = self;
        Reports { spaces, observer, tags, placement, options }
    }

    /// Starts a trace into `path`, or with none stops the trace.
    pub fn set_trace(&self, path: Option<&Path>) -> Result<()> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _alone = ONE_AT_A_TIME.lock();
        match path {
            Some(path) => self.observer.start_trace(path, &self.options)?,
            None => self.observer.stop_trace(),
        }
        if self.observer.is_on() {
            self.slow_path_flags.fetch_or(OBSERVED, Relaxed);
        } else {
            self.slow_path_flags.fetch_and(!OBSERVED, Relaxed);
        }
        Ok(())
    }

    /// Sets the word by which `blocks::locate` names this pool. Zero hides the pool.
    pub fn set_owner(&self, owner: usize) {
        self.spaces.blocks.listing.set_owner(owner);
    }

    /// Declares that the block at `start` is also in use on `stream`.
    pub fn record_stream(&self, start: Address, stream: Stream) -> Result<()> {
        if start == Address::NULL {
            return Ok(());
        }
        let (block, stream) = (self.live_at(start)?, self.resolve(stream));
        self.spaces.at(block.state().location()).record_stream(block, start, stream)?;
        self.observer.trace_use(start, stream);
        Ok(())
    }

    pub fn register_stream(&self, stream: Stream) -> Result<()> {
        self.spaces.device.enter()?.register(stream)
    }

    /// It works after the context was lost too, so that a program can clean up.
    pub fn unregister_stream(&self, stream: Stream) -> Result<()> {
        self.spaces.fences.require_driver()?;
        self.spaces.device.lock().unregister(stream)
    }

    pub fn set_stream_capturing(&self, stream: Stream, capturing: bool) -> Result<()> {
        self.spaces.device.enter()?.set_capturing(stream, capturing)
    }

    /// Waits until what is free is clean, and keeps at most `keep` idle bytes of each kind of memory.
    pub fn trim(&self, keep: usize) -> Result<()> {
        self.trim_all(&[Location::Device, Location::Host], keep)
    }

    /// Like `trim`, for one kind of memory.
    pub fn trim_memory(&self, location: Location, keep: usize) -> Result<()> {
        self.trim_all(&[location], keep)
    }

    /// See `Space::set_limit`.
    pub fn set_limit(&self, location: Location, limit: usize) -> Result<()> {
        self.spaces.check_open()?;
        let space = self.spaces.at(location);
        if space.budget.held() > limit {
            self.spaces.fences.require_driver()?;
            self.observer.end_quarantine();
            self.placement.movable.give_up_idle(location, true)?;
        }
        space.set_limit(limit)
    }

    pub fn reset_peaks(&self) {
        [&self.spaces.device, &self.spaces.pinned].into_iter().for_each(|space| space.meter.reset_peaks());
    }

    /// Keeps the pool's own thread away from the driver, which is about to go.
    pub fn stop_trimming(&self) {
        self.trimmer.iter().for_each(Trimmer::stop);
    }

    pub fn enable_peer_access(&self, peer: i32) -> Result<()> {
        self.spaces.check_open()?;
        self.driver().enable_peer(peer)?;
        self.slow_path_flags.fetch_or(SEVERAL_CONTEXTS, Relaxed);
        self.refresh_access()
    }

    /// See `Driver::admit_peer`. Stream 0 still means the legacy stream of the pool's own context.
    pub fn admit_peer(&self, peer: i32) -> Result<()> {
        self.spaces.check_open()?;
        self.driver().admit_peer(peer).and_then(|()| self.refresh_access())
    }

    /// Takes the fences that let what is free now become clean without a later call, as far as that is safe.
    pub fn start_fences(&self, location: Location) -> Result<()> {
        self.spaces.at(location).enter()?.start_fences()
    }

    /// See `Spaces::quiesce`.
    pub fn quiesce(&self) -> Result<()> {
        self.spaces.quiesce().and_then(|()| self.imports.quiesce())
    }

    /// Returns whether the context is lost. If it is, the pool gives back its pages, which would outlive the context.
    /// From then on frees do nothing, and other calls fail.
    pub fn abandon_if_lost(&self) -> bool {
        let lost = self.driver().is_lost();
        if lost && self.slow_path_flags.fetch_or(ABANDONED, Relaxed) & ABANDONED == 0 {
            self.set_owner(0);
            self.spaces.blocks.notes.end_exports();
            self.imports.abandon();
            self.spaces.abandon();
            self.placement.movable.abandon();
            self.observer.abandon();
        }
        lost
    }

    fn refresh_access(&self) -> Result<()> {
        self.spaces.pages.refresh_access().and_then(|()| self.imports.refresh_access())
    }

    fn trim_all(&self, locations: &[Location], keep: usize) -> Result<()> {
        self.spaces.check_open()?;
        self.spaces.fences.require_driver()?;
        self.observer.end_quarantine();
        unless_capturing(self.imports.settle())?;
        locations.iter().try_for_each(|&location| self.spaces.at(location).trim(keep))?;
        self.placement.movable.trim(if locations.contains(&Location::Host) { keep } else { usize::MAX })
    }

    /// Returns the stream that the pool uses for the caller's. The legacy stream of another context counts as no
    /// stream, because only a context-wide fence covers it.
    pub fn resolve(&self, stream: Stream) -> Stream {
        let has_seen_several = self.slow_path_flags.load(Relaxed) & SEVERAL_CONTEXTS != 0;
        // A host function cannot ask the driver which context is current.
        let may_be_other = || has_seen_several && self.driver().is_in_host_function();
        if !stream.is_legacy() || !(self.driver().is_other_context_current() || may_be_other()) {
            return stream;
        }
        if !has_seen_several {
            self.slow_path_flags.fetch_or(SEVERAL_CONTEXTS, Relaxed);
        }
        Stream::NONE
    }
}
