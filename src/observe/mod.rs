//! The observer adds what the inspection options ask for to a call: a trace row, a call stack, and the checks. While all
//! of those options are off, the warm path never comes here.

mod checks;
mod isolated;
mod ledger;
mod reports;

pub use checks::adjust_for_checks;
pub use reports::Reports;

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, PoisonError, RwLock};

use crate::base::{
    Address, BLOCK_ALIGNMENT, Error, Location, Options, PageMode, Request, Result, Size, Status, Stream,
};
use crate::blocks::Block;
use crate::driver::Device;
use crate::driver::nvtx::Marks;
use crate::inspect::{Action, TraceWriter, TracedCall, expand_path};
use crate::space::Spaces;
use crate::stacks::{self, Capture};
use crate::tags::Tag;
use checks::{Checks, Wait};
use ledger::Ledger;

pub struct Observer {
    spaces: Spaces,
    trace: RwLock<Option<Arc<TraceWriter>>>,
    /// Spares the calls of an untraced pool the lock.
    is_tracing: AtomicBool,
    checks: Option<Box<Checks>>,
    has_call_stacks: bool,
    ledger: Box<Ledger>,
}

impl Observer {
    /// `options` and `marks` come from `adjust_for_checks`.
    pub fn new(spaces: &Spaces, options: &Options, marks: Option<&'static Marks>) -> Result<Self> {
        let (checks, device) = (Checks::new(spaces, options, marks)?.map(Box::new), spaces.driver().device());
        let path = options.trace.as_ref().map(|path| expand_path(path, device.ordinal));
        let trace = path.map(|path| TraceWriter::open(&path)).transpose()?;
        trace.iter().for_each(|trace| trace.announce(&portable_policy(options, device)));
        let (is_tracing, has_call_stacks) = (trace.is_some().into(), options.call_stacks);
        let ledger = Box::new(Ledger::new());
        Ok(Self { spaces: spaces.clone(), is_tracing, trace: trace.into(), checks, has_call_stacks, ledger })
    }

    /// Returns whether the observer has to see every allocation and free.
    pub fn is_on(&self) -> bool {
        self.is_noting() || self.checks.is_some()
    }

    pub fn has_checks(&self) -> bool {
        self.checks.is_some()
    }

    /// Begins a trace of a pool that has none.
    pub fn start_trace(&self, pattern: &Path, options: &Options) -> Result<()> {
        let (mut slot, device) =
            (self.trace.write().unwrap_or_else(PoisonError::into_inner), self.spaces.driver().device());
        if slot.is_some() {
            return Err(Error::new(
                Status::InvalidArgument,
                "the pool is being traced already; stop that trace first",
            ));
        }
        let trace = TraceWriter::open_anew(&expand_path(pattern, device.ordinal))?;
        slot.insert(trace).announce(&portable_policy(options, device));
        self.is_tracing.store(true, Relaxed);
        Ok(())
    }

    /// Ends the trace, if there is one, and returns once its rows are in the file.
    pub fn stop_trace(&self) {
        self.is_tracing.store(false, Relaxed);
        let trace = self.trace.write().unwrap_or_else(PoisonError::into_inner).take();
        self.ledger.forget_uses();
        trace.iter().for_each(|trace| trace.flush());
    }

    #[inline]
    fn trace(&self) -> Option<Arc<TraceWriter>> {
        if self.is_tracing.load(Relaxed) { self.trace.read().ok()?.clone() } else { None }
    }

    /// Verifies guard bytes and poison now, and returns the count of faults found so far.
    pub fn check(&self) -> Result<u64> {
        self.spaces.check_open()?;
        let message = "the pool has no check on; create it with guard_bytes, poison or guard_pages";
        self.checks.as_ref().ok_or_else(|| Error::new(Status::Unsupported, message))?.verify_all()
    }

    /// Verifies the blocks in quarantine, and gives them back to their spaces.
    pub fn end_quarantine(&self) {
        if let Some(checks) = &self.checks {
            // If the wait is refused, the check only misses a write that is still queued.
            let _ = checks.settle(Stream::NONE);
            checks.release_quarantined(true);
        }
    }

    pub fn abandon(&self) {
        self.checks.iter().for_each(|checks| checks.abandon());
    }

    /// Allocates from the space that the request names, with the checks that are on.
    #[inline]
    pub fn allocate(&self, request: &Request) -> Result<Block> {
        match &self.checks {
            Some(checks) => checks.allocate(request),
            None => self.spaces.at(request.location).allocate(request),
        }
    }

    /// Sees a block that was just allocated. It may run the user's source of call stacks, so no lock may be held.
    #[inline]
    pub fn trace_request(&self, request: &Request, start: Address, tag: Option<Tag>) {
        if self.is_noting() {
            self.note_request(request, start, tag);
        }
    }

    /// Sees that the device block of `size` bytes at `start` has been resized. `trace_request` sees its new size next.
    pub fn trace_resize(&self, start: Address, size: usize, stream: Stream) {
        if self.is_noting() {
            self.note_free(start, size, Location::Device, stream);
        }
    }

    /// Sees that the live block at `start` was declared in use on `stream`.
    #[inline]
    pub fn trace_use(&self, start: Address, stream: Stream) {
        if self.is_tracing.load(Relaxed) {
            self.ledger.add_use(start, stream);
        }
    }

    /// Sees the live `block` before it is freed. Returns true if a check has taken the block, and will free it.
    #[inline]
    pub fn takes_free(&self, block: Block, stream: Stream) -> bool {
        self.trace_free(block, stream);
        self.checks.as_ref().is_some_and(|checks| checks.free(vec![block], stream).is_empty())
    }

    /// Like `takes_free`, for a free that may not wait for the GPU.
    pub fn takes_idle_free(&self, block: Block) -> bool {
        self.trace_free(block, Stream::NONE);
        self.checks.as_ref().is_some_and(|checks| checks.free_after(vec![block], Wait::Skipped).is_empty())
    }

    /// Sees the blocks of a scope before they are freed, and returns those that are left for the caller to free.
    pub fn free_scope(&self, blocks: Vec<Block>) -> Vec<Block> {
        if self.is_noting() {
            blocks.iter().for_each(|&block| self.trace_free(block, Stream::NONE));
        }
        match &self.checks {
            Some(checks) => checks.free(blocks, Stream::NONE),
            None => blocks,
        }
    }

    /// Like `free_scope`, for `stack_blocks` and every plain block. It returns only the stack blocks that are left.
    pub fn free_all(&self, mut stack_blocks: Vec<Block>) -> Vec<Block> {
        if self.is_on() {
            stack_blocks.extend(self.spaces.blocks.records.live().filter(|block| !block.state().is_stack()));
            stack_blocks = self.free_scope(stack_blocks);
            stack_blocks.retain(|block| block.state().is_stack());
        }
        stack_blocks
    }

    #[inline]
    fn is_noting(&self) -> bool {
        self.has_call_stacks || self.is_tracing.load(Relaxed)
    }

    /// Returns the request's call stack. `start` is NULL for a request that ran out of memory.
    #[inline(never)]
    fn note_request(&self, request: &Request, start: Address, tag: Option<Tag>) -> Option<&'static Capture> {
        let call_stack = self.has_call_stacks.then(stacks::capture).flatten();
        if self.has_call_stacks && start != Address::NULL {
            self.ledger.open(start, call_stack);
        }
        if let Some(trace) = self.trace() {
            let action = if start == Address::NULL { Action::Failure } else { Action::Allocate };
            let (Request { size, stream, location, .. }, tag) = (*request, tag.map(|tag| tag.0));
            let alignment = if request.alignment > BLOCK_ALIGNMENT { request.alignment } else { 0 };
            let call =
                TracedCall { action, address: start, size, stream, location, alignment, tag, call_stack };
            trace.record(call, request.label.unwrap_or_default());
        }
        call_stack
    }

    #[inline]
    fn trace_free(&self, block: Block, stream: Stream) {
        if self.is_noting() {
            self.note_free(block.start(), block.requested(), block.state().requested_location(), stream);
        }
    }

    #[inline(never)]
    fn note_free(&self, address: Address, size: usize, location: Location, stream: Stream) {
        let used_on = self.ledger.close(address).used_on;
        if let Some(trace) = self.trace() {
            let (action, alignment, tag, call_stack) = (Action::Free, 0, None, None);
            let call = TracedCall { action, address, size, stream, location, alignment, tag, call_stack };
            let others =
                used_on.iter().filter(|&&other| other != stream).map(|other| format!("{:#x}", other.0));
            trace.record(call, &others.collect::<Vec<_>>().join("+"));
        }
    }

    fn call_stack_of(&self, block: Block) -> Option<&'static Capture> {
        self.has_call_stacks.then(|| self.ledger.call_stack(block.start()))?
    }
}

/// Returns the options that shape a pool's layout, in terms that mean the same on another machine.
fn portable_policy(options: &Options, device: &Device) -> Options {
    let mut policy = options.policy();
    for cap in [&mut policy.max_idle, &mut policy.max_unclean].into_iter().flatten() {
        *cap = Size::Bytes(cap.of(device.total_bytes));
    }
    let has_slabs = options.pages == PageMode::Slabs || !device.capabilities.virtual_memory;
    Options { pages: if has_slabs { PageMode::Slabs } else { PageMode::Auto }, ..policy }
}
