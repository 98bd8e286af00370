//! A space allocates and frees one kind of memory. It has an arena per stream, a heap, and the supply behind them.
//!
//! The locks, outermost first, are the cold lock, the arenas in order of number, and the heap. A warm call takes one
//! arena's lock or the heap's. Blocks change owner only under the cold lock, so its holder sees all free memory. No
//! lock is held during a wait for the GPU.

mod allocate;
mod cold;
mod exchange;
mod free;
mod frozen;
mod grow;
mod limit;
mod meter;
mod owed;
mod pair;
mod reclaim;
mod registry;
mod resize;
mod route;
mod serve;
mod slow_path;
mod split;
mod surplus;
mod thresholds;
mod trim;
mod usage;
mod waits;

pub use free::not_live;
pub use pair::{Spaces, headroom};
pub use usage::{Place, Usage};
pub use waits::LEAST_UNCLEAN_CAP;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

use crate::arena::Arenas;
use crate::base::{Error, Location, MIB, Result, Status};
use crate::blocks::Blocks;
use crate::fence::Fences;
use crate::heap::Heap;
use crate::pages::Budget;
use crate::supply::{PageSizes, Ranges, Slabs, Supply, Views};
use cold::{Cold, ColdGuard};
use meter::Meter;
use reclaim::Reclaimer;
use registry::StreamRegistry;

/// The options that concern a space, with sizes in bytes.
#[derive(Clone, Copy)]
pub struct Policy {
    pub virtual_memory: bool,
    /// How much of this kind of memory the device or the machine has.
    total_bytes: usize,
    pub reserve: usize,
    /// The first value of `Space::max_idle`.
    max_idle: Option<usize>,
    pub max_unclean: Option<usize>,
    pub max_arenas: usize,
    pub max_page: Option<usize>,
    /// A thread of the pool gives idle memory back, and relies on the fences that frees take.
    pub trims_when_quiet: bool,
}

/// A clone refers to the same space.
#[derive(Clone)]
pub struct Space {
    pub location: Location,
    pub policy: Policy,
    pub budget: Arc<Budget>,
    pub meter: Arc<Meter>,
    max_idle: Arc<AtomicUsize>,
    arenas: Arc<Arenas>,
    blocks: Arc<Blocks>,
    fences: Arc<Fences>,
    heap: Arc<Heap>,
    cold: Arc<Mutex<Cold>>,
}

impl Space {
    fn new(budget: Arc<Budget>, blocks: Arc<Blocks>, fences: Arc<Fences>, policy: Policy) -> Result<Self> {
        let (arenas, heap) = (Arc::new(Arenas::new(policy.max_arenas)), Arc::new(Heap::new(blocks.clone())));
        let location = budget.location();
        let supply = if policy.virtual_memory {
            let views =
                Views::new(budget.clone(), blocks.clone(), heap.clone(), arenas.clone(), fences.clone());
            Supply::Ranges(Box::new(Ranges::new(
                budget.clone(),
                blocks.clone(),
                heap.clone(),
                views,
                PageSizes::new(budget.limit(), policy.max_page),
            )))
        } else {
            Supply::Slabs(Slabs::new(blocks.clone(), heap.clone()))
        };
        let reclaimer = Reclaimer::new(location, arenas.clone(), heap.clone(), fences.clone());
        let streams = StreamRegistry::new(location, policy.max_idle, blocks.clone(), fences.clone());
        let (exchange, splits) = Default::default();
        let cold = Arc::new(Mutex::new(Cold { supply, reclaimer, streams, exchange, splits }));
        let meter = Arc::new(Meter::new(arenas.clone(), heap.clone(), budget.clone()));
        let max_idle = Arc::new(policy.max_idle.unwrap_or(usize::MAX).into());
        let space = Self { location, policy, budget, meter, max_idle, arenas, blocks, fences, heap, cold };
        space.lock().take_reserve()?;
        Ok(space)
    }

    /// Takes the cold lock for a call that needs the driver and the context.
    pub fn enter(&self) -> Result<ColdGuard<'_>> {
        self.fences.require_driver()?;
        if self.fences.driver().is_lost() {
            return Err(context_lost());
        }
        Ok(self.lock())
    }

    /// Takes the cold lock.
    pub fn lock(&self) -> ColdGuard<'_> {
        ColdGuard { space: self, cold: self.cold.lock() }
    }

    pub fn max_idle(&self) -> Option<usize> {
        Some(self.max_idle.load(Relaxed)).filter(|&cap| cap != usize::MAX)
    }

    /// Later frees apply the new cap.
    pub fn set_max_idle(&self, cap: Option<usize>) {
        self.max_idle.store(cap.unwrap_or(usize::MAX), Relaxed);
    }

    /// Returns the most bytes that pass from one stream to another at a time. They share the cost of one fence.
    fn largest_batch(&self) -> usize {
        (self.budget.limit() / 128).min(32 * MIB)
    }
}

pub fn context_lost() -> Error {
    Error::new(Status::ContextLost, "the pool's context was destroyed or reset; get a new pool")
}
