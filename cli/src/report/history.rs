//! Device memory over a range of calls: its total, each site's share, and the lives of the large blocks.
//!
//! A short range is kept call by call. A long one is thinned out to bounds that keep the page small, and what is kept of
//! each stretch is its fullest moment, so that no peak is lost. A *moment* is a count of the calls made so far.

use std::cmp::Reverse;
use std::ops::Range;

use serde::Serialize;

use super::sites::Sites;
use crate::trace::Trace;

const MOST_POINTS: usize = 60_000;
const MOST_CHANGES: usize = 300_000;
/// This many blocks are drawn for their size, and as many for their size times their life.
const MOST_LIVES: usize = 15_000;

#[derive(Serialize)]
pub struct History {
    pub calls: Range<usize>,
    /// The calls in each stretch that a point stands for.
    pub stride: usize,
    points: Points,
    shares: Shares,
    lives: Lives,
}

/// The fullest moment of each stretch.
#[derive(Default, Serialize)]
struct Points {
    moments: Vec<usize>,
    live: Vec<i128>,
    microseconds: Vec<u64>,
}

/// What each site holds at some moments, as its changes from each moment to the next.
#[derive(Default, Serialize)]
struct Shares {
    moments: Vec<usize>,
    /// Where each moment's changes end in the three lists below.
    ends: Vec<usize>,
    sites: Vec<u32>,
    bytes: Vec<i128>,
    blocks: Vec<i32>,
}

/// In the order of allocation.
#[derive(Default, Serialize)]
struct Lives {
    blocks: Vec<Life>,
    left_out: usize,
}

/// The first moment at which a block is live, the first at which it is not, and its size, site and line. A block that is
/// never freed ends after the last call.
#[derive(Clone, Copy, Serialize)]
struct Life(usize, usize, usize, u32, u32);

impl History {
    pub fn of(trace: &Trace, sites: &Sites, calls: Range<usize>) -> Self {
        let stride = calls.len().div_ceil(MOST_POINTS).max(1);
        let points = Points::of(trace, calls.clone(), stride);
        let mut thinning = 1;
        let shares = loop {
            match Shares::at(trace, sites, points.fullest(thinning, calls.end)) {
                Ok(shares) => break shares,
                Err(changes) => thinning = (thinning * changes.div_ceil(MOST_CHANGES)).min(MOST_POINTS),
            }
        };
        Self { lives: Lives::of(trace, sites, &calls), calls, stride, points, shares }
    }
}

impl Points {
    fn of(trace: &Trace, calls: Range<usize>, stride: usize) -> Self {
        let (mut this, mut moment) = (Self::default(), calls.start);
        let mut live = trace.calls[..calls.start].iter().map(|call| trace.device_change_of(call)).sum();
        for stretch in trace.calls[calls].chunks(stride) {
            let mut fullest = (-1, 0, 0);
            for call in stretch {
                (live, moment) = (live + trace.device_change_of(call), moment + 1);
                if live > fullest.0 {
                    fullest = (live, moment, call.microseconds);
                }
            }
            this.live.push(fullest.0);
            this.moments.push(fullest.1);
            this.microseconds.push(fullest.2);
        }
        this
    }

    /// Returns the fullest moment of every `count` points, and then `end`.
    fn fullest(&self, count: usize, end: usize) -> Vec<usize> {
        let runs = self.live.chunks(count).zip(self.moments.chunks(count));
        let fullest = runs
            .filter_map(|(live, moments)| live.iter().zip(moments).min_by_key(|(live, _)| Reverse(**live)));
        let mut moments: Vec<_> = fullest.map(|(_, &moment)| moment).chain([end]).collect();
        moments.dedup();
        moments
    }
}

impl Shares {
    /// The error is the number of changes, if they are too many. Two moments never have too many, as sites are bounded.
    fn at(trace: &Trace, sites: &Sites, moments: Vec<usize>) -> Result<Self, usize> {
        let (mut this, mut count, mut done) = (Self::default(), 0, 0);
        let (mut changes, mut touched) = (vec![None; sites.sites.len()], Vec::new());
        for &moment in &moments {
            for call in &trace.calls[done..moment] {
                let (site, bytes) = (sites.of_block[call.block as usize], trace.device_change_of(call));
                let change = changes[site as usize].get_or_insert_with(|| {
                    touched.push(site);
                    (0, 0)
                });
                *change = (change.0 + bytes, change.1 + bytes.signum() as i32);
            }
            for site in touched.drain(..) {
                let Some((bytes, blocks)) = changes[site as usize].take().filter(|&change| change != (0, 0))
                else {
                    continue;
                };
                count += 1;
                if count <= MOST_CHANGES {
                    this.sites.push(site);
                    this.bytes.push(bytes);
                    this.blocks.push(blocks);
                }
            }
            this.ends.push(count);
            done = moment;
        }
        if count <= MOST_CHANGES { Ok(Self { moments, ..this }) } else { Err(count) }
    }
}

impl Lives {
    fn of(trace: &Trace, sites: &Sites, calls: &Range<usize>) -> Self {
        let mut ends = vec![trace.calls.len() + 1; trace.blocks.len()];
        let numbered = || (1..).zip(&trace.calls);
        numbered()
            .filter(|(_, call)| call.is_free)
            .for_each(|(moment, call)| ends[call.block as usize] = moment);
        let allocations = numbered().take(calls.end).filter(|(_, call)| trace.device_change_of(call) > 0);
        let lives = allocations.map(|(start, call)| {
            let block = call.block as usize;
            Life(start, ends[block], trace.blocks[block].size, sites.of_block[block], call.line)
        });
        let mut blocks: Vec<_> = lives.filter(|life| life.1 > calls.start + 1).collect();
        let left_out = blocks.len().saturating_sub(2 * MOST_LIVES);
        if left_out > 0 {
            // Among equals, a hash of the start picks, so that they are spread over the range.
            let lot = |life: &Life| life.0.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let area =
                |life: &Life| life.2 as u128 * (life.1.min(calls.end + 1) - life.0.max(calls.start)) as u128;
            let (.., rest) =
                blocks.select_nth_unstable_by_key(MOST_LIVES - 1, |life| (Reverse(area(life)), lot(life)));
            rest.select_nth_unstable_by_key(MOST_LIVES - 1, |life| (Reverse(life.2), lot(life)));
            blocks.truncate(2 * MOST_LIVES);
            blocks.sort_unstable_by_key(|life| life.0);
        }
        Self { blocks, left_out }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_trace_is_thinned_out_and_keeps_its_peak_and_its_sums() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = String::from("Action,Pointer,Size,Label\n");
        for block in 1..=220_000 {
            let size = if block == 77_777 { 1 << 40 } else { random.usize(1..9999) };
            text += &format!(
                "allocate,{block:x},{size},{}\nfree,{:x},0\n",
                random.u32(..5000),
                block.max(50) - 49
            );
        }
        let trace = Trace::read(text.as_bytes(), None).unwrap();
        let History { points, shares, lives, .. } =
            History::of(&trace, &Sites::of(&trace), 0..trace.calls.len());
        assert!(points.live.len() <= MOST_POINTS && shares.moments.len() < points.live.len());
        let live_at = |moment| trace.calls[..moment].iter().map(|call| trace.change_of(call)).sum::<i128>();
        let peak = (0..points.live.len()).max_by_key(|&at| points.live[at]).unwrap();
        let peak = shares.moments.binary_search(&points.moments[peak]).unwrap();
        for at in [0, peak, shares.moments.len() - 1] {
            assert_eq!(shares.bytes[..shares.ends[at]].iter().sum::<i128>(), live_at(shares.moments[at]));
        }
        assert_eq!((lives.blocks.len(), lives.left_out), (2 * MOST_LIVES, 220_000 - 2 * MOST_LIVES));
        assert!(lives.blocks.iter().any(|life| life.2 == 1 << 40));
    }
}
