//! The stages that wait for the GPU. Each only says what to wait for, and the slow path waits with the locks released.

use std::sync::Arc;
use std::time::Duration;

use super::registry::Caller;
use super::slow_path::{Attempt, MOST_ROUNDS, Progress, Step, exhausted};
use crate::arena::Pressure;
use crate::base::{MIB, Result};
use crate::fence::Fence;
use crate::pages::{BIG_PAGE, PAGE};
use crate::supply::Supply;

/// Mapping one page takes about this long, so polling a fence for as long costs no more than growing.
const PAGE_TIME: Duration = Duration::from_micros(50);
const LONGEST_BRIEF_POLL: Duration = Duration::from_millis(1);
/// An event on an idle stream completes within this time.
const LONGEST_SHARING_POLL: Duration = Duration::from_micros(20);
/// How long a request that is out of memory waits for somebody's capture to end, and how often it looks.
const CAPTURE_PATIENCE: Duration = Duration::from_secs(1);
const CAPTURE_POLLS: u32 = 200;
/// How long, and how often, a request that is about to fail waits for something that it cannot hasten.
const PAUSE: Duration = Duration::from_micros(200);
const MOST_PAUSES: u32 = 100;
/// Without `max_unclean`, this much may always wait for fences.
pub const LEAST_UNCLEAN_CAP: usize = 256 * MIB;

impl Progress {
    pub fn may_pause(&mut self) -> bool {
        self.pauses += 1;
        self.pauses <= MOST_PAUSES
    }
}

impl Attempt<'_, '_> {
    /// Polls, once per request, for about as long as growing would take. `in_arenas` bytes wait for `fences`.
    pub fn poll_briefly(&mut self, mut fences: Vec<Fence>, in_arenas: usize) -> Option<Step> {
        let waiting = self.cold.reclaimer.waiting.bytes();
        // A stream that lives on what others free comes here often. Polling each time would slow it, so the pool grows
        // until enough memory for several of its refills is waiting for fences.
        if waiting + in_arenas < 4 * self.refill_size {
            return None;
        }
        if waiting >= self.need.size / 4 {
            fences.extend(self.cold.reclaimer.waiting.hopeful_fences());
        }
        if fences.is_empty() || self.request.no_wait || std::mem::replace(&mut self.progress.polled, true) {
            return None;
        }
        let pages = (self.need.size / BIG_PAGE + self.need.size % BIG_PAGE / PAGE).clamp(1, 1000);
        // Streams that share would poll again on every pass, while growth is paid for once.
        let longest = if self.cold.exchange.is_on { LONGEST_SHARING_POLL } else { LONGEST_BRIEF_POLL };
        Some(Step::PollPatiently(fences, (PAGE_TIME * pages as u32).min(longest)))
    }

    /// Waits instead of growing if too many bytes wait for fences. That bounds a host that runs far ahead of the GPU.
    /// But a kernel may be waiting for this thread. So unless the user set `max_unclean`, the host waits only while
    /// fences keep completing, and no stream is made to wait for another.
    pub fn wait_past_cap(&mut self, in_arenas: usize) -> Result<Option<Step>> {
        let space = self.space;
        let in_heap = self.unclean_in_heap();
        let cap = space.policy.max_unclean.unwrap_or(space.meter.highest().max(LEAST_UNCLEAN_CAP));
        let is_past_cap = in_heap + in_arenas > cap;
        // A driver without context events needs a thread for a context-wide fence, so no earlier stage has fenced the
        // frees with no stream. This one does so as soon as they could serve the request.
        if !is_past_cap && (space.fences.has_context_events() || in_heap < self.need.size.max(BIG_PAGE)) {
            return Ok(None);
        }
        let is_bound = is_past_cap && space.policy.max_unclean.is_some();
        if is_bound && let Some(step) = self.take_behind_fence()? {
            return Ok(Some(step));
        }
        if self.request.no_wait || self.progress.rounds > MOST_ROUNDS / 2 {
            return Ok(None);
        }
        self.wait_for_unclean(is_bound)?.map_or_else(|| self.try_heap(false), |step| Ok(Some(step)))
    }

    /// Returns the bytes that wait for a fence outside the arenas.
    pub fn unclean_in_heap(&self) -> usize {
        self.cold.reclaimer.waiting.bytes() + self.space.heap.lock().unfenced.bytes()
    }

    /// Fences what could serve the request, and says what to wait for, if anything. The wait is brief unless the pool
    /// `is_bound` by the user's `max_unclean`.
    pub fn wait_for_unclean(&mut self, is_bound: bool) -> Result<Option<Step>> {
        let space = self.space;
        for arena in space.arenas.iter().filter(|arena| !self.home.is_some_and(|home| home.is(arena))) {
            let mut state = arena.lock();
            if state.surplus() > 0 && state.cache.find(self.need, false).is_some() {
                let pressure = if is_bound { Pressure::High } else { Pressure::Low };
                state.fence_if_possible(&space.fences, self.caller.bound(), pressure);
                self.cold.reclaimer.drain(&mut state, self.need.size);
            }
        }
        // Requests may come here again and again while the GPU is stuck. A fence that takes a thread, or that may meet
        // a capture, is therefore not taken while another is under way.
        if space.fences.context_fence_is_cheap() || !self.cold.reclaimer.waiting.has_context_fence() {
            self.cold.reclaimer.fence_context()?;
        }
        let waiting = &self.cold.reclaimer.waiting;
        let fences: Vec<Fence> =
            if is_bound { waiting.next_fences().collect() } else { waiting.hopeful_fences().collect() };
        let step = if is_bound { Step::Wait } else { Step::WaitBriefly };
        Ok((!fences.is_empty()).then(|| step(fences)))
    }

    /// The last stage drains every arena, waits for the streams' fences, and then waits for the whole context.
    pub fn gather_and_wait(mut self) -> Result<Step> {
        let space = self.space;
        let frozen = self.cold.freeze().merged();
        let (outstanding, free) = (frozen.outstanding(), frozen.free_bytes());
        drop(frozen);
        let (room, may_wait) = (space.budget.room()?, !self.request.no_wait);
        // The figures leave out the slabs that other threads are taking or returning just now.
        if may_wait
            && let Supply::Slabs(slabs) = &self.cold.supply
            && let [taking, returning] = [&slabs.taking, &slabs.returning].map(|of| Arc::strong_count(of) > 1)
            && (returning || (taking && self.progress.may_pause()))
        {
            return Ok(Step::Sleep(PAUSE));
        }
        if outstanding == 0 || free + room < self.need.size {
            // The driver reports a moment late that a graph is gone.
            let in_graphs = self.cold.reclaimer.bytes_in_graphs();
            if may_wait
                && space.fences.driver().works_unaided()
                && in_graphs > 0
                && free + room + in_graphs >= self.need.size
                && self.progress.may_pause()
            {
                return Ok(Step::Sleep(PAUSE));
            }
            return Err(self.progress.refusal.take().unwrap_or_else(|| exhausted("")));
        }
        if !may_wait {
            // The fences are taken anyway, so that a later request finds the blocks clean.
            self.cold.reclaimer.drain_all(self.caller.bound(), Pressure::Low);
            if space.fences.has_context_events() {
                self.cold.reclaimer.fence_context()?;
            }
            return Err(exhausted("freed memory is still in use on the GPU, and the request may not wait"));
        }
        if let Some(mut fences) = self.progress.gathered.take() {
            fences.retain(|fence| !fence.is_known_complete());
            if !fences.is_empty() {
                return Ok(self.wait_for(fences));
            }
            // The streams' own fences were not enough.
            if self.cold.reclaimer.needs_context_fence() {
                return self.wait_for_context();
            }
        }
        self.progress.rounds += 1;
        self.cold.reclaimer.drain_all(self.caller.bound(), Pressure::High);
        if space.fences.context_fence_is_cheap() && self.cold.reclaimer.waiting.count() > 1 {
            self.cold.reclaimer.fence_context()?;
        }
        let fences = self.cold.reclaimer.waiting.fences().collect();
        Ok(self.wait_for(fences))
    }

    fn wait_for(&mut self, fences: Vec<Fence>) -> Step {
        self.progress.gathered = Some(fences.clone());
        if fences.is_empty() { Step::Again } else { Step::Wait(fences) }
    }

    fn wait_for_context(mut self) -> Result<Step> {
        if self.cold.reclaimer.fence_context()? {
            self.progress.rounds += 1;
            self.cold.reclaimer.drain_all(self.caller.bound(), Pressure::High);
            let fences = self.cold.reclaimer.waiting.fences().collect();
            return Ok(self.wait_for(fences));
        }
        self.progress.capture_polls += 1;
        if matches!(self.caller, Caller::Capturing(..))
            || self.progress.capture_polls > CAPTURE_POLLS
            || !self.space.fences.driver().works_unaided()
        {
            return Err(exhausted(
                "freed memory needs a context-wide fence, which would spoil a capture in progress (trim \
                 before capturing)",
            ));
        }
        self.progress.gathered = Some(Vec::new());
        Ok(Step::Sleep(CAPTURE_PATIENCE / CAPTURE_POLLS))
    }
}
