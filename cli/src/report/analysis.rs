//! What a trace shows at its peak and at its end. Every list is bounded, so the page is small whatever the trace.

use std::collections::HashMap;
use std::hash::Hash;

use gpuarena::internal::base::{Bytes, MIB};
use gpuarena::internal::inspect::stream_text;
use serde::Serialize;

use super::sites::{Sites, shortened, size_class};
use crate::trace::{Block, Call, Trace};

const TABLE_ROWS: usize = 100;
const MAP_CELLS: u128 = 10_000;

#[derive(Debug, PartialEq, Serialize)]
pub struct Holder {
    pub name: String,
    pub bytes: u128,
    pub blocks: usize,
    /// These two are the largest block's.
    pub line: u32,
    pub site: u32,
}

#[derive(Serialize)]
pub struct Table {
    pub rows: Vec<Holder>,
    /// All that the rows leave out.
    pub rest: Option<Holder>,
}

/// One block, or neighbours too small to tell apart, with the site of the largest.
#[derive(Serialize)]
pub struct Cell {
    pub offset: u128,
    pub length: u128,
    pub address: String,
    #[serde(flatten)]
    pub holder: Holder,
}

#[derive(Serialize)]
pub struct Analysis {
    pub peak_live: u128,
    pub peak_call: usize,
    pub peak_line: u32,
    pub peak_pinned: u128,
    pub map: Vec<Cell>,
    pub by_label: Table,
    pub by_tag: Table,
    pub by_size: Table,
    pub by_stream: Table,
    pub never_freed: Table,
}

impl Analysis {
    /// All but `peak_pinned` and `never_freed` is about device memory.
    pub fn of(trace: &Trace, sites: &Sites) -> Self {
        let (mut live, mut peaks, mut peak_call) = ([0; 2], [0; 2], 0);
        for (calls, call) in (1..).zip(&trace.calls) {
            let space = usize::from(trace.block_of(call).is_pinned);
            live[space] += trace.change_of(call);
            if live[0] > peaks[0] {
                peak_call = calls;
            }
            peaks[space] = peaks[space].max(live[space]);
        }
        let peaks = peaks.map(i128::unsigned_abs);
        let mut at_peak = live_after(trace, peak_call);
        at_peak.retain(|call| !trace.block_of(call).is_pinned);
        let name = |index: u32| shortened(&trace.names[index as usize]);
        let block = |call: &Call| *trace.block_of(call);
        // The blocks of one call stack count together, whatever their sizes.
        let kind = |call: &Call| {
            let Block { size, tag, label, stack, is_pinned, .. } = block(call);
            (
                if stack == 0 { Err(size) } else { Ok(sites.of_block[call.block as usize]) },
                tag,
                label,
                is_pinned,
            )
        };
        let describe = |(site_or_size, tag, label, is_pinned): (Result<u32, usize>, _, _, _)| {
            let what =
                site_or_size.map_or_else(|size| Bytes(size).to_string(), |site| sites.name(site).into());
            [what + if is_pinned { " pinned" } else { "" }, name(tag), name(label)]
                .into_iter()
                .filter(|part| !part.is_empty())
                .collect::<Vec<_>>()
                .join(" · ")
        };
        Self {
            peak_live: peaks[0],
            peak_call,
            peak_line: trace.calls[..peak_call].last().map_or(0, |call| call.line),
            peak_pinned: peaks[1],
            by_label: group(trace, sites, &at_peak, |call| block(call).label, name),
            by_tag: group(trace, sites, &at_peak, |call| block(call).tag, name),
            by_size: group(trace, sites, &at_peak, |call| block(call).size.ilog2(), size_class),
            by_stream: group(
                trace,
                sites,
                &at_peak,
                |call| call.stream,
                |at| stream_text(trace.streams[at as usize]),
            ),
            never_freed: group(trace, sites, &live_after(trace, trace.calls.len()), kind, describe),
            map: address_map(trace, sites, at_peak, peaks[0]),
        }
    }
}

/// The allocations whose blocks are live after `count` calls.
fn live_after(trace: &Trace, count: usize) -> Vec<&Call> {
    let mut is_live = vec![false; trace.blocks.len()];
    let calls = &trace.calls[..count];
    calls.iter().for_each(|call| is_live[call.block as usize] = !call.is_free);
    calls.iter().filter(|call| is_live[call.block as usize] && trace.block_of(call).size > 0).collect()
}

#[derive(Clone, Copy, Default)]
struct Sum {
    bytes: u128,
    blocks: usize,
    /// Its size, line and index.
    largest: (usize, u32, u32),
}

impl Sum {
    fn of(trace: &Trace, call: &Call) -> Self {
        let size = trace.block_of(call).size;
        Self { bytes: size as u128, blocks: 1, largest: (size, call.line, call.block) }
    }

    fn plus(self, other: Self) -> Self {
        let largest = if other.largest.0 > self.largest.0 { other.largest } else { self.largest };
        Self { bytes: self.bytes + other.bytes, blocks: self.blocks + other.blocks, largest }
    }

    fn named(self, name: String, sites: &Sites) -> Holder {
        Holder {
            name,
            bytes: self.bytes,
            blocks: self.blocks,
            line: self.largest.1,
            site: sites.of_block[self.largest.2 as usize],
        }
    }
}

fn group<K: Eq + Hash>(
    trace: &Trace,
    sites: &Sites,
    calls: &[&Call],
    key: impl Fn(&Call) -> K,
    name: impl Fn(K) -> String,
) -> Table {
    let mut sums = HashMap::<K, Sum>::new();
    for call in calls {
        let sum = sums.entry(key(call)).or_default();
        *sum = sum.plus(Sum::of(trace, call));
    }
    let mut sums: Vec<_> = sums.into_iter().collect();
    sums.sort_unstable_by_key(|(_, sum)| (std::cmp::Reverse(sum.bytes), sum.largest.1));
    let others = sums.split_off(sums.len().min(TABLE_ROWS));
    let rest = others.iter().map(|other| other.1).reduce(Sum::plus);
    Table {
        rows: sums.into_iter().map(|(key, sum)| sum.named(name(key), sites)).collect(),
        rest: rest.map(|sum| sum.named(format!("{} others", others.len()), sites)),
    }
}

/// Lays the blocks out by address. Long gaps shrink, or a terabyte of unused addresses would hide them all.
fn address_map(trace: &Trace, sites: &Sites, mut calls: Vec<&Call>, live: u128) -> Vec<Cell> {
    calls.sort_unstable_by_key(|call| trace.block_of(call).pointer);
    let longest_gap = (live / 100).max(2 * MIB as u128).min(live / 10);
    let (mut end, mut address_end) = (0, None);
    let mut placed = Vec::with_capacity(calls.len());
    for call in calls {
        let (address, size) = (trace.block_of(call).pointer as u128, trace.block_of(call).size as u128);
        let offset = end + address.saturating_sub(address_end.unwrap_or(address)).min(longest_gap);
        (end, address_end) = (offset + size, Some(address + size));
        placed.push((offset, end, call));
    }
    let finest = (end / MAP_CELLS).max(1);
    let cell = |run: &[(u128, u128, &Call)]| {
        let sum = run.iter().map(|block| Sum::of(trace, block.2)).fold(Sum::default(), Sum::plus);
        let (offset, address) = (run[0].0, format!("{:#x}", trace.block_of(run[0].2).pointer));
        Cell {
            offset,
            length: run[run.len() - 1].1 - offset,
            address,
            holder: sum.named(String::new(), sites),
        }
    };
    placed.chunk_by(|a, b| a.0 / finest == b.0 / finest && b.1 - b.0 < finest).map(cell).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn analyse(rows: &str) -> Analysis {
        let text = format!("Action,Pointer,Size,Memory,Tag,Label\n{rows}");
        let trace = Trace::read(text.as_bytes(), None).unwrap();
        Analysis::of(&trace, &Sites::of(&trace))
    }

    fn summary(table: &Table) -> Vec<(&str, u128, usize)> {
        table.rows.iter().map(|row| (row.name.as_str(), row.bytes, row.blocks)).collect()
    }

    #[test]
    fn holders_are_those_of_the_peak_and_leaks_those_of_the_end() {
        let analysis = analyse(
            "allocate,1000,100,,T,a\nallocate,7f0000000000,300,,,b\nallocate,9000,999,pinned,,p\n\
             allocate,2000,120,,T,a\nfree,7f0000000000,300\nfree,1000,100\nallocate,1000,8,,,c\n",
        );
        assert_eq!((analysis.peak_live, analysis.peak_line, analysis.peak_pinned), (520, 5, 999));
        assert_eq!(summary(&analysis.by_label), [("b", 300, 1), ("a", 220, 2)]);
        assert_eq!(summary(&analysis.by_tag), [("", 300, 1), ("T", 220, 2)]);
        assert_eq!(summary(&analysis.by_size), [("256 B to 512 B", 300, 1), ("64 B to 128 B", 220, 2)]);
        let leaks = [("999 B pinned · p", 999, 1), ("120 B · T · a", 120, 1), ("8 B · c", 8, 1)];
        assert_eq!(summary(&analysis.never_freed), leaks);
        let map: Vec<_> = analysis.map.iter().map(|cell| (cell.offset, cell.length)).collect();
        assert_eq!(map, [(0, 100), (152, 120), (324, 300)]);
    }

    #[test]
    fn many_blocks_make_bounded_lists_that_still_add_up() {
        let rows: String =
            (1..=50_000).map(|n| format!("allocate,{:x},512,,,label {n}\n", n * 512)).collect();
        let Analysis { map, by_label, peak_live, .. } = analyse(&rows);
        assert!(map.len() <= 2 * MAP_CELLS as usize && by_label.rows.len() == TABLE_ROWS);
        assert_eq!(map.iter().map(|cell| cell.holder.bytes).sum::<u128>(), peak_live);
        assert_eq!(by_label.rows.iter().chain(&by_label.rest).map(|row| row.bytes).sum::<u128>(), peak_live);
    }
}
