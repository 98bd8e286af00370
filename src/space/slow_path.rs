//! The slow path: the stages that a request tries before it fails, cheapest first. Every wait happens with the locks
//! released, and the request then starts again from the first stage.

use std::time::Duration;

use super::Space;
use super::cold::ColdGuard;
use super::registry::Caller;
use crate::arena::{Bound, Pressure};
use crate::base::{Error, Location, Request, Result, Status};
use crate::blocks::Block;
use crate::fence::Fence;
use crate::heap::Need;

/// A request gives up after it has gathered all free memory this often, and other threads have taken it each time.
pub const MOST_ROUNDS: u32 = 64;

/// One attempt at a request, under the cold lock.
pub(super) struct Attempt<'a, 'r> {
    pub space: &'a Space,
    pub cold: ColdGuard<'a>,
    pub request: &'r Request<'r>,
    pub need: Need,
    pub caller: Caller<'a>,
    /// The arena that serves the request. A request that needs a clean block has none.
    pub home: Option<Bound<'a>>,
    /// How much that arena would like to get beyond the request.
    pub refill_size: usize,
    /// Other streams have freed memory that would serve the request, but their queued work still uses it.
    pub others_are_busy: bool,
    pub progress: &'r mut Progress,
}

/// What a request remembers from one attempt to the next.
#[derive(Default)]
pub(super) struct Progress {
    /// Another thread held the cold lock when the request arrived.
    pub met_another: bool,
    pub ran_short: bool,
    pub polled: bool,
    pub has_waited_to_split: bool,
    /// The request has moved the clean blocks of every arena to the heap.
    pub has_emptied_arenas: bool,
    pub capture_polls: u32,
    pub pauses: u32,
    pub rounds: u32,
    /// How far the block has shifted from owed addresses, and in how many steps.
    pub lead: usize,
    pub shifts: u32,
    /// The pool could not grow, so it may replace an idle slab with a new one. The driver often returns the same
    /// addresses, owed ones included. From then on a plain request therefore asks for `lead` more bytes, so that it can
    /// shift.
    is_short: bool,
    /// The fences that the request is waiting for, after it has drained every arena.
    pub gathered: Option<Vec<Fence>>,
    /// The error with which the driver refused to grow the pool.
    pub refusal: Option<Error>,
}

/// What to do after an attempt, once the locks are released.
pub(super) enum Step {
    Done(Block),
    /// Try again at once, because something has changed or the lock was released.
    Again,
    /// Poll the fences for at most this long, and no longer than their patience lasts.
    PollPatiently(Vec<Fence>, Duration),
    /// Wait until one of them completes, or their patience runs out.
    WaitBriefly(Vec<Fence>),
    /// Wait at most this long for the fence. A wait in vain uses up its patience.
    WaitOnce(Fence, Duration),
    /// Wait until one of them completes.
    Wait(Vec<Fence>),
    Sleep(Duration),
}

/// Ends the attempt if this stage has found its next step.
macro_rules! stage {
    ($step:expr) => {
        if let Some(step) = $step {
            return Ok(step);
        }
    };
}
pub(super) use stage;

impl Space {
    /// An out-of-memory error from here names only the last obstacle. The pool adds the figures.
    #[cold]
    pub(super) fn allocate_slowly(&self, request: &Request, need: Need) -> Result<Block> {
        self.run_attempts(request, need, |attempt| attempt.run())
    }

    /// Runs the `stages` of a request again and again, and waits in between as they say.
    pub(super) fn run_attempts(
        &self,
        request: &Request,
        need: Need,
        stages: impl Fn(Attempt) -> Result<Step>,
    ) -> Result<Block> {
        self.blocks.records.check_room()?;
        let (mut progress, mut notice) =
            (Progress { met_another: self.cold.is_locked(), ..Progress::default() }, None);
        loop {
            let mut cold = self.enter()?;
            let caller = cold.caller(request.stream)?;
            let home = caller.bound().filter(|_| self.location == Location::Device);
            let step = stages(Attempt {
                space: self,
                cold,
                request,
                need: Need {
                    lead: if request.stack || progress.is_short { progress.lead } else { 0 },
                    avoids_owed: request.stack && self.longest_shift(need.size) > 0,
                    ..need
                },
                caller,
                home,
                refill_size: 0,
                others_are_busy: false,
                progress: &mut progress,
            })?;
            match step {
                Step::Done(block) => return Ok(block),
                Step::Again => {}
                Step::PollPatiently(fences, time) => _ = self.fences.poll_patiently(&fences, time)?,
                Step::WaitBriefly(fences) => _ = self.fences.wait_briefly(&fences)?,
                Step::WaitOnce(fence, time) => self.fences.wait_once(fence, time)?,
                Step::Wait(fences) => _ = self.fences.wait_a_while(&fences, &mut notice)?,
                Step::Sleep(time) => self.fences.pause(time),
            }
            if progress.rounds > MOST_ROUNDS {
                return Err(exhausted("the memory that came free was taken by other threads"));
            }
        }
    }
}

pub fn exhausted(obstacle: &str) -> Error {
    Error::new(Status::OutOfMemory, obstacle)
}

impl Attempt<'_, '_> {
    fn run(mut self) -> Result<Step> {
        stage!(self.try_scratch()?);
        self.exchange()?;
        stage!(self.try_own_arena()?);
        stage!(self.try_heap(false)?);

        self.cold.reclaimer.collect(Pressure::Low)?;
        stage!(self.try_heap(false)?);
        let prospects = self.take_surplus()?;
        stage!(self.try_heap(false)?);
        if self.start_exchange()? {
            stage!(self.try_heap(false)?);
        }
        if self.join_neighbours() {
            stage!(self.try_own_arena()?);
        }
        stage!(self.try_stack_zone(false)?);
        stage!(self.try_kept_view()?);
        self.others_are_busy |= prospects.unclean >= self.need.size;
        stage!(self.poll_briefly(prospects.fences, prospects.unclean));
        stage!(self.wait_past_cap(prospects.unclean)?);
        stage!(self.grow(false)?);

        self.progress.has_emptied_arenas = true;
        self.cold.reclaimer.take_all_clean(self.caller.bound(), Pressure::High)?;
        stage!(self.try_heap(true)?);
        stage!(self.try_stack_zone(true)?);
        stage!(self.try_kept_view()?);
        stage!(self.take_behind_fence()?);
        (self.progress.is_short, self.need.lead) = (true, self.progress.lead);
        stage!(self.grow(true)?);
        stage!(self.try_other_zones()?);
        stage!(self.stop_moving());
        self.gather_and_wait()
    }
}
