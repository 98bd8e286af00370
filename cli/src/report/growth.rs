//! Finds the sites that hold more from pass to pass.
//!
//! A trace does not mark its passes. So the calls from a site's first allocation on are cut into equal parts, and the
//! *floor* of a part is the least that the site holds during it. Temporaries do not lift a floor, and leaks do.

use std::cmp::Reverse;
use std::ops::Range;

use serde::Serialize;

use super::sites::Sites;
use crate::trace::Trace;

const PARTS: usize = 16;
const MOST_ROWS: usize = 100;

#[derive(Serialize)]
pub struct Growth {
    pub site: u32,
    /// Those of all parts but the last, in which a program may clean up.
    floors: Vec<i128>,
    /// From the first floor to the last.
    bytes: i128,
}

#[derive(Clone, Default)]
struct Track {
    first_call: Option<usize>,
    live: i128,
    floors: Vec<i128>,
}

/// Returns the sites that grow during `calls`, the fastest first.
pub fn growing_sites(trace: &Trace, sites: &Sites, calls: Range<usize>) -> Vec<Growth> {
    let mut tracks = vec![Track::default(); sites.sites.len()];
    for (number, call) in trace.calls[..calls.end].iter().enumerate() {
        let track = &mut tracks[sites.of_block[call.block as usize] as usize];
        let before = track.live;
        track.live += trace.change_of(call);
        // A block from before a recording has no time.
        if number >= calls.start && call.line != 0 {
            let first = *track.first_call.get_or_insert(number);
            let part = (number - first) * PARTS / (calls.end - first);
            track.floors.resize(part + 1, before);
            track.floors[part] = track.floors[part].min(track.live);
        }
    }
    let growing = (0..).zip(tracks).filter_map(|(site, Track { live, mut floors, .. })| {
        floors.resize(PARTS - 1, live);
        // A part must be about as long as a pass for its floor to mean much, so longer parts are tried too. So few floors
        // rise by chance, unless every step must.
        let long: Vec<_> = floors.chunks_exact(3).filter_map(|parts| parts.iter().copied().min()).collect();
        let rising = match long.is_sorted_by(|a, b| a < b) {
            _ if keeps_rising(&floors) => &floors,
            true => &long,
            false => return None,
        };
        Some(Growth { site, bytes: rising[rising.len() - 1] - rising[0], floors })
    });
    let mut growing: Vec<_> = growing.collect();
    growing.sort_by_key(|growth| Reverse(growth.bytes));
    growing.truncate(MOST_ROWS);
    growing
}

/// The first floor is from before the site's first allocation, so the step after it proves nothing. Of the others, none
/// may fall, and one must rise in each half. That rules out a short start-up, and a single late burst.
fn keeps_rising(floors: &[i128]) -> bool {
    let (middle, last) = (floors.len() / 2, floors.len() - 1);
    floors.is_sorted() && floors[1] < floors[middle] && floors[middle] < floors[last]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leaks_grow_and_weights_temporaries_and_caches_do_not() {
        for passes in [3, 4, 7, 20, 500] {
            let mut rows = String::from("Action,Pointer,Size,Label\n");
            let mut row =
                |action, pointer: usize, label| rows += &format!("{action},{pointer:x},100,{label}\n");
            (1..=80).for_each(|block| row("allocate", block, "weights"));
            for pass in 1..=passes {
                row("allocate", 1000 + pass, "leak");
                (1..=20).for_each(|block| row("allocate", 5000 + block, "activations"));
                row("allocate", 6000 + pass, "cache");
                (pass > 1).then(|| row("free", 6000 + pass - 1, ""));
                (1..=20).for_each(|block| row("free", 5000 + block, ""));
            }
            (1..=passes.min(20)).for_each(|pass| row("free", 1000 + pass, ""));
            let trace = Trace::read(rows.as_bytes(), None).unwrap();
            let sites = Sites::of(&trace);
            let growing = growing_sites(&trace, &sites, 0..trace.calls.len());
            assert_eq!(
                growing.iter().map(|growth| sites.name(growth.site)).collect::<Vec<_>>(),
                ["leak"],
                "{passes}"
            );
        }
    }
}
