//! Gathers a pool's blocks and figures for lists of holders, snapshots, leak reports and out-of-memory messages.

use std::io::{BufWriter, Write};
use std::path::Path;

use parking_lot::Mutex;

use super::Observer;
use crate::base::fallible::try_push;
use crate::base::{Address, Bytes, Error, Location, Options, Request, Result, Status, Stream, log};
use crate::blocks::Block;
use crate::inspect::{LiveBlock, OutOfMemory, Snapshot, SpaceSnapshot, expand_path, leak_report};
use crate::placement::Placement;
use crate::space::Spaces;
use crate::stacks::Capture;
use crate::tags::Tags;

/// A refusal looks at every block of a pool that has at most this many records, and otherwise at a sample.
const MOST_EXAMINED: usize = 8192;
const SAMPLE: usize = 2048;

/// The parts of a pool that its reports read.
pub struct Reports<'a> {
    pub spaces: &'a Spaces,
    pub observer: &'a Observer,
    pub tags: &'a Tags,
    pub placement: &'a Placement,
    pub options: &'a Options,
}

impl<'a> Reports<'a> {
    /// Returns the live blocks in order of address. It calls no driver.
    pub fn live_blocks(&self, location: Location) -> Result<Vec<LiveBlock>> {
        let (mut live, mut result) = (Vec::new(), Ok(()));
        let mut add = |block: Block, stream| {
            if result.is_ok() {
                result = try_push(&mut live, self.describe(block, stream, block.requested()));
            }
        };
        if self.spaces.check_open().is_ok() {
            self.spaces.at(location).visit_live(&mut add);
            self.placement.movable.visit_live(location, usize::MAX, |block| add(block, Stream::NONE));
        }
        live.sort_unstable_by_key(|block| block.start);
        result.map(|()| live)
    }

    /// Returns the pool's state, which displays as JSON.
    pub fn snapshot(&self, failure: Option<&'a str>) -> Result<Snapshot<'a>> {
        let of = |location| {
            let usage = self.placement.movable.usage(location);
            SpaceSnapshot::new(usage, self.live_blocks(location)?, self.spaces.at(location).free_blocks()?)
        };
        let (device_memory, pinned_memory) = (of(Location::Device)?, of(Location::Host)?);
        let (device, device_free_bytes) =
            (self.spaces.driver().device(), self.spaces.driver().free_bytes().ok());
        Ok(Snapshot {
            device,
            device_free_bytes,
            options: self.options,
            failure,
            device_memory,
            pinned_memory,
        })
    }

    /// Logs the leak report, and flushes the trace. It calls no driver, so it works during exit too.
    pub fn sign_off(&self, when: &str) {
        if self.options.leak_report {
            let device = self.spaces.driver().device().ordinal;
            let report = |location| match self.live_blocks(location) {
                Ok(live) => leak_report(&live, location, device, when),
                Err(error) => {
                    let live = Bytes(self.placement.movable.usage(location).live_bytes);
                    Some(format!(
                        "{live} was never freed {when} (device {device}), but there is no report: {error}"
                    ))
                }
            };
            [Location::Device, Location::Host]
                .into_iter()
                .filter_map(report)
                .for_each(|text| log::warn(&text));
        }
        self.observer.trace().iter().for_each(|trace| trace.flush());
    }

    /// Returns the error for a request that has failed for good.
    #[cold]
    pub fn out_of_memory(&self, request: &Request, obstacle: &str) -> Error {
        let call_stack = self.observer.note_request(request, Address::NULL, None);
        let (space, total) = (self.spaces.at(request.location), self.spaces.driver().device().total_bytes);
        let free =
            (request.location == Location::Device).then(|| self.spaces.driver().free_bytes().ok()).flatten();
        // A request that may not wait expects to fail often, and must stay cheap.
        let is_sample = self.spaces.blocks.records.records() > MOST_EXAMINED;
        let live = match (request.no_wait, is_sample) {
            (true, _) => Vec::new(),
            (false, true) => self.sample_live(request.location),
            (false, false) => self.live_blocks(request.location).unwrap_or_default(),
        };
        let mut message = OutOfMemory {
            request,
            call_stack: call_stack.filter(|_| !request.no_wait).and_then(Capture::named),
            obstacle,
            usage: self.placement.movable.usage(request.location),
            host_too: self.placement.may_spill(request).then(|| self.placement.movable.usage(Location::Host)),
            live: &live,
            is_sample,
            free_and_total: free.map(|free| (free, total.max(free.saturating_add(space.budget.held())))),
            headroom: self.spaces.device.budget.headroom(),
            has_virtual_memory: space.policy.virtual_memory,
        }
        .to_string();
        if let Some(pattern) = self.options.dump.as_ref().filter(|_| !request.no_wait) {
            let path = expand_path(pattern, self.spaces.driver().device().ordinal);
            message += &match self.dump(&path, &message) {
                Ok(()) => format!("\n  the pool's state is in {}", path.display()),
                Err(error) => {
                    format!("\n  the pool's state could not be written to {}: {error}", path.display())
                }
            };
        }
        Error::new(Status::OutOfMemory, message)
    }

    fn dump(&self, path: &Path, failure: &str) -> std::io::Result<()> {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let state = self.snapshot(Some(failure)).map_err(std::io::Error::other)?;
        let _writing = ONE_AT_A_TIME.lock();
        let mut file = BufWriter::new(std::fs::File::create(path)?);
        write!(file, "{state}").and_then(|()| file.flush())
    }

    /// Returns a sample of the live blocks. It is cut short if host memory runs out.
    fn sample_live(&self, location: Location) -> Vec<LiveBlock> {
        let mut live = Vec::new();
        let mut add = |block, stream, bytes| _ = try_push(&mut live, self.describe(block, stream, bytes));
        self.spaces.at(location).sample_live(SAMPLE, &mut add);
        self.placement
            .movable
            .visit_live(location, SAMPLE, |block| add(block, Stream::NONE, block.requested()));
        live
    }

    fn describe(&self, block: Block, stream: Stream, size: usize) -> LiveBlock {
        let (tag, label) = (self.tags.tag_of(block).map(|tag| tag.0), self.spaces.blocks.notes.label(block));
        LiveBlock {
            start: block.start(),
            size,
            stream,
            tag,
            label,
            call_stack: self.observer.call_stack_of(block),
        }
    }
}
