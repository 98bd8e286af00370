//! What gpuarena would hold for a trace, found by replaying it. The `host` backend has a GPU's pages and
//! policies, and takes no RAM for pages that nobody touches.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use gpuarena::internal::base::Bytes;
use gpuarena::internal::driver::PAGE;
use indicatif::{ProgressBar, ProgressFinish};
use serde::Serialize;

use super::history::History;
use crate::player::{Player, Script};
use crate::pool::UNOBSERVED;
use crate::trace::Trace;

const ROOM_TO_SPARE: &str = "backend=host,device=0,peers=default,fallback=false,headroom=0,host_limit=1TiB";
/// The limits to try for a replay with room. The first is that of `gpuarena replay`, so both choose the same page
/// sizes. The second is more than any GPU has, so that this machine's RAM does not bound what can be predicted.
const ROOMY_LIMITS: [&str; 2] = ["limit=default", "limit=1TiB"];
/// A long trace can take minutes to replay for every limit. So the search ends when the whole command has run this
/// long, though it always gets some time.
const PATIENCE: Duration = Duration::from_secs(20);
/// A limit must hold for this many passes, unless an earlier pass maps nothing, after which they repeat.
const MOST_PASSES: usize = 20;
/// The search looks at the clock after this many calls.
const CALLS_AT_ONCE: usize = 4096;
const SHORTEST_SEARCH: Duration = Duration::from_secs(5);

#[derive(Default, Serialize)]
pub struct Prediction {
    /// At the end of each stretch of the history, as far as the replay got.
    held: Vec<u64>,
    peak_held: Option<u64>,
    smallest_limit: Option<usize>,
}

impl Prediction {
    pub fn of(
        trace: &Trace,
        flags: &str,
        history: &History,
        started: Instant,
        notes: &mut Vec<String>,
    ) -> Result<Self> {
        let progress =
            ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear).with_message("replaying");
        let (script, options) = (Script::new(trace), format!("{UNOBSERVED},{ROOM_TO_SPARE},{flags}"));
        let (shown, all) = (&history.calls, 0..trace.calls.len());
        let mut this = Self::default();
        let mut with_room = |limit| {
            let mut player = Player::new(&script, &format!("{UNOBSERVED},{ROOM_TO_SPARE},{limit},{flags}"))?;
            this.held.clear();
            let within = stretches(shown, history.stride).map(|stretch| (stretch, true));
            for (stretch, is_shown) in
                [(0..shown.start, false)].into_iter().chain(within).chain([(shown.end..all.end, false)])
            {
                if let Err(refusal) = player.play(stretch) {
                    return Ok(Err(refusal));
                }
                if is_shown {
                    this.held.push(player.pool.stats()?.held_bytes);
                }
            }
            player.pool.stats().map(Ok)
        };
        let stats = match with_room(ROOMY_LIMITS[0])?
            .map_or_else(|_| with_room(ROOMY_LIMITS[1]), |stats| Ok(Ok(stats)))?
        {
            Ok(stats) => stats,
            Err(refusal) => {
                notes.push(format!("the replay stopped at {}", refusal.message));
                return Ok(this);
            }
        };
        this.peak_held = Some(stats.peak_held_bytes);

        let deadline = (started + PATIENCE).max(Instant::now() + SHORTEST_SEARCH);
        let mut pinned_refusal = None;
        let completes = |pages: usize| {
            progress.set_message(format!("trying a limit of {}", Bytes(pages * PAGE)));
            let options = format!("{options},reserve=0,trace=default,dump=default,limit={}", pages * PAGE);
            let mut player = Player::new(&script, &options)?;
            for _ in 0..MOST_PASSES {
                let mapped = player.pool.stats()?.mapping_calls;
                for stretch in stretches(&all, CALLS_AT_ONCE) {
                    match player.play(stretch) {
                        Err(refusal) if !refusal.is_out_of_memory => anyhow::bail!(refusal.message),
                        // No limit on device memory would help.
                        Err(refusal) if trace.block_of(&trace.calls[refusal.call]).is_pinned => {
                            pinned_refusal = Some(refusal.message);
                            return Ok(None);
                        }
                        Err(_) => return Ok(Some(false)),
                        Ok(()) if Instant::now() > deadline => return Ok(None),
                        Ok(()) => {}
                    }
                }
                if player.pool.stats()?.mapping_calls == mapped {
                    break;
                }
                player.free_leftovers()?;
            }
            Ok(Some(true))
        };
        let pages = |bytes: u64| (bytes as usize).div_ceil(PAGE);
        let (low, high) = search(pages(stats.peak_live_bytes), pages(stats.peak_held_bytes), completes)?;
        if let Some(message) = pinned_refusal {
            notes.push(format!("the search for the smallest limit stopped at {message}"));
        } else if high != Some(low) {
            let low = Bytes(low * PAGE);
            let bounds = high
                .map_or(format!("at least {low}"), |high| format!("from {low} to {}", Bytes(high * PAGE)));
            notes.push(format!("the search for the smallest limit ran out of time: it is {bounds}"));
        }
        this.smallest_limit = high.map(|high| high * PAGE);
        Ok(this)
    }
}

fn stretches(calls: &Range<usize>, stride: usize) -> impl Iterator<Item = Range<usize>> {
    calls.clone().step_by(stride).map(move |at| at..calls.end.min(at + stride))
}

/// Narrows `low..=high` until they meet or `completes` has no answer. It returns a `high` only if that has completed.
fn search(
    mut low: usize,
    mut high: usize,
    mut completes: impl FnMut(usize) -> Result<Option<bool>>,
) -> Result<(usize, Option<usize>)> {
    // Later passes have other layouts than the first, so even what that held may be too little.
    loop {
        match completes(high)? {
            Some(true) => break,
            Some(false) => (low, high) = (high + 1, high + high / 100 + 1),
            None => return Ok((low, None)),
        }
    }
    // The result is mostly within 1% of `low`, so that is tried first.
    let mut step = low / 100 + 1;
    while low < high {
        let tried = (low + step).min(low.midpoint(high));
        match completes(tried)? {
            Some(true) => high = tried,
            Some(false) => (low, step) = (tried + 1, 2 * step),
            None => break,
        }
    }
    Ok((low, Some(high)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_search_finds_the_first_limit_that_completes() {
        for (held, first) in
            [1400, 2400].into_iter().flat_map(|held| (1000..=2500).map(move |first| (held, first)))
        {
            assert_eq!(search(1000, held, |pages| Ok(Some(pages >= first))).unwrap(), (first, Some(first)));
        }
    }

    #[test]
    fn a_search_cut_short_gives_only_a_limit_that_has_completed() {
        let after = |answers: &[bool]| {
            let mut answers = answers.iter().copied();
            search(1000, 1400, |_| Ok(answers.next())).unwrap()
        };
        assert_eq!(after(&[]), (1000, None));
        assert_eq!(after(&[false]), (1401, None));
        assert_eq!(after(&[true, false]), (1012, Some(1400)));
    }
}
