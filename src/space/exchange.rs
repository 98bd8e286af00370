//! Lets streams share their large free blocks, so that the pool does not grow while another arena has what is needed.
//!
//! Sharing starts when a request misses while the other arenas cache much. From then on an arena keeps a large block
//! only until it is clean. Every stream then chooses among the same blocks, which packs them as tightly as one
//! stream's, and gives a program that repeats itself the same layout each time. The price is that large calls are not
//! warm.

use super::slow_path::Attempt;
use super::surplus::{MOST_TAKEN, clean_blocks};
use crate::arena::Pressure;
use crate::base::{MIB, Result};
use crate::blocks::{Block, Zone};

/// With room, sharing starts when the other arenas cache this much, and a sixteenth of what is held.
const WORTH_SHARING: usize = 64 * MIB;
/// It ends when one stream has made this many large requests in a row.
const LONGEST_RUN: u32 = 4096;
/// With room, it also ends when threads keep meeting at the cold lock. A request that meets another adds `MEETING` to
/// the contention, and any other takes one off.
const MEETING: u32 = 8;
/// Growing because other streams are busy adds this. Streams that overlap then get warm in arenas of their own.
/// Taking what those keep, without sharing, saves memory only at first: it scatters the free blocks, so the pool maps
/// views on every pass and in the end holds more.
const OVERLAP: u32 = 256;
const MOST_CONTENTION: u32 = 1024;

#[derive(Default)]
pub(super) struct Exchange {
    pub is_on: bool,
    /// The arena of the latest large request, and how many it has made in a row.
    run: (u32, u32),
    contention: u32,
}

impl Exchange {
    /// Counts a request that has come as far as growth. While sharing is off, only these wear the contention off, so a
    /// program that has stopped growing stays warm.
    pub fn count_growth(&mut self, others_are_busy: bool) {
        if !self.is_on {
            self.relax();
        } else if others_are_busy {
            self.add_contention(OVERLAP);
        }
    }

    fn relax(&mut self) {
        self.contention = self.contention.saturating_sub(1);
    }

    fn add_contention(&mut self, amount: u32) {
        let sum = self.contention + amount;
        self.contention = if sum >= MOST_CONTENTION { 2 * MOST_CONTENTION } else { sum };
    }
}

impl Attempt<'_, '_> {
    /// While streams share large blocks, moves all clean ones to the heap before a large request chooses.
    pub fn exchange(&mut self) -> Result<()> {
        if !self.cold.exchange.is_on || self.need.zone != Zone::LARGE {
            return Ok(());
        }
        if self.progress.met_another {
            self.cold.exchange.add_contention(MEETING)
        } else {
            self.cold.exchange.relax()
        }
        let is_crowded = self.is_crowded();
        let (exchange, arena) = (&mut self.cold.exchange, self.home.map_or(0, |home| home.arena.number));
        exchange.run = (arena, if exchange.run.0 == arena { exchange.run.1 + 1 } else { 0 });
        exchange.is_on = exchange.run.1 < LONGEST_RUN && !is_crowded;
        self.take_large_blocks()
    }

    /// Starts sharing if the pool would otherwise grow beside much idle memory, or cannot grow. Returns whether it did.
    pub fn start_exchange(&mut self) -> Result<bool> {
        let budget = &self.space.budget;
        if self.cold.exchange.is_on || self.need.zone != Zone::LARGE || self.home.is_none() {
            return Ok(false);
        }
        let others = self.space.arenas.iter().filter(|arena| !self.is_home(arena));
        let cached: usize =
            others.filter_map(|arena| arena.try_lock()).map(|state| state.cache.bytes()).sum();
        let is_short = budget.known_room() < self.need.size;
        let enough = if is_short { self.need.size / 2 } else { WORTH_SHARING.max(budget.held() / 16) };
        if cached < enough || self.is_crowded() {
            return Ok(false);
        }
        (self.cold.exchange.is_on, self.cold.exchange.run) = (true, (0, 0));
        self.take_large_blocks().map(|()| true)
    }

    /// Returns whether threads meet, or streams overlap, so often that the pool should grow instead.
    fn is_crowded(&self) -> bool {
        let budget = &self.space.budget;
        self.cold.exchange.contention >= MOST_CONTENTION && budget.known_room() > budget.held() / 4
    }

    /// Moves the clean large blocks of all arenas to the heap, and tells the arenas whether sharing is on.
    fn take_large_blocks(&mut self) -> Result<()> {
        let (space, is_on, reclaimer) = (self.space, self.cold.exchange.is_on, &mut self.cold.reclaimer);
        let mut unclean_elsewhere = 0;
        if !is_on {
            // No later request tells an arena, so a failure below must not leave one out.
            space.arenas.iter().for_each(|arena| arena.lock().share_large_blocks(false));
        }
        for arena in space.arenas.iter() {
            let mut state = arena.lock();
            state.share_large_blocks(is_on);
            if state.cache.at_least(Zone::LARGE, 0).next().is_some() {
                state.fence_if_possible(&space.fences, self.caller.bound(), Pressure::Low);
                state.timeline.poll()?;
                let clean = clean_blocks(&state, Zone::LARGE, 0);
                clean.iter().for_each(|&block| state.cache.remove(block));
                reclaimer.take_clean(&mut state, clean.into_iter().collect());
                if !self.home.is_some_and(|home| home.is(arena)) {
                    unclean_elsewhere +=
                        state.cache.at_least(Zone::LARGE, 0).take(MOST_TAKEN).map(Block::size).sum::<usize>();
                }
            }
        }
        self.others_are_busy = unclean_elsewhere >= self.need.size;
        if reclaimer.waiting.awaits_context_fence() && space.fences.context_fence_is_cheap() {
            reclaimer.fence_context()?;
        }
        reclaimer.collect(Pressure::Low)
    }
}
