//! Allocation traces: RMM's CSV format as people and spreadsheets save it, PyTorch's memory snapshots, and our own.

mod builder;
mod cells;
mod columns;
mod input;
mod lines;
mod pickle;
mod snapshot;
mod stacks;
#[cfg(test)]
mod tests;
mod torch;

pub use snapshot::PoolState;

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use gpuarena::internal::base::Stream;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

use builder::Builder;
use columns::Columns;
use input::Format;
use lines::Lines;

/// The path that means standard input.
pub const STANDARD_INPUT: &str = "-";

/// The arguments that name a command's trace.
#[derive(clap::Args)]
pub struct Source {
    /// A trace in RMM's CSV format, a memory snapshot from PyTorch or a dump from gpuarena. It may be gzipped, and - is
    /// standard input
    #[arg(id = "input", value_name = "TRACE")]
    pub path: PathBuf,
    /// Which device of a PyTorch snapshot to read [default: the one with the most events]
    #[arg(long, value_name = "ORDINAL")]
    snapshot_device: Option<usize>,
}

/// Every free is of a live block, whatever the file held.
#[derive(Debug, Default, PartialEq)]
pub struct Trace {
    pub calls: Vec<Call>,
    pub blocks: Vec<Block>,
    /// Handles of the traced process, which mean nothing in this one. `PER_THREAD` comes once per thread.
    pub streams: Vec<Stream>,
    /// Each free whose block was also in use on another stream, with that stream. Both are indices, and the frees are
    /// in order.
    pub other_uses: Vec<(usize, u32)>,
    /// Tags and labels. The first is empty.
    pub names: Vec<String>,
    /// `Options::policy` of the first pool that the trace names one for, as text.
    pub policy: String,
    pub skipped: Skipped,
    /// Each call stack as indices into `frames`, innermost first. The first stack is empty.
    pub stacks: Vec<Vec<u32>>,
    pub frames: Vec<String>,
    /// It is set if the file was a snapshot of a pool, so that the calls only allocate its live blocks.
    pub pool: Option<PoolState>,
    format: Format,
    remarks: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub is_free: bool,
    pub block: u32,
    pub stream: u32,
    /// Where the file has it, in units of `Trace::place_name`. It is 0 for a block from before a recording.
    pub line: u32,
    /// Since the first call; 0 throughout where the file has no readable times.
    pub microseconds: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Block {
    pub pointer: usize,
    pub size: usize,
    pub alignment: usize,
    pub tag: u32,
    pub label: u32,
    pub stack: u32,
    pub is_pinned: bool,
}

/// Rows that were not taken as they stood.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct Skipped {
    pub unknown_frees: Tally,
    pub failed_allocations: Tally,
    pub missing_frees: Tally,
    pub cut_rows: Tally,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Tally {
    pub rows: u64,
    pub first_line: u32,
}

impl Tally {
    fn add(&mut self, line: u32) {
        if self.rows == 0 {
            self.first_line = line;
        }
        self.rows += 1;
    }

    fn text(self, place: &str) -> String {
        match self.rows {
            1 => format!("1 row ({place} {})", self.first_line),
            rows => format!("{rows} rows (the first on {place} {})", self.first_line),
        }
    }
}

impl Source {
    /// Shows progress where standard error is a terminal.
    pub fn open(&self) -> Result<Trace> {
        let read = || {
            if self.path == Path::new(STANDARD_INPUT) {
                return Trace::read(io::stdin().lock(), self.snapshot_device);
            }
            let file = File::open(&self.path)?;
            let style = ProgressStyle::with_template("reading {wide_bar} {bytes}/{total_bytes}")?;
            let bar = ProgressBar::new(file.metadata()?.len()).with_style(style);
            Trace::read(bar.with_finish(ProgressFinish::AndClear).wrap_read(file), self.snapshot_device)
        };
        read().with_context(|| self.path.display().to_string())
    }
}

impl Trace {
    pub fn read(input: impl Read, snapshot_device: Option<usize>) -> Result<Self> {
        match input::open(input)? {
            (Format::Pickle, input) => torch::read(input, snapshot_device),
            _ if snapshot_device.is_some() => {
                bail!("--snapshot-device is only for a memory snapshot from PyTorch")
            }
            (Format::Json, input) => snapshot::read(input),
            (Format::Csv, input) => Self::read_rows(Lines::new(input)),
        }
    }

    fn read_rows(mut lines: Lines) -> Result<Self> {
        let mut columns = Columns::find(&mut lines)?;
        let mut builder = Builder::new(Format::Csv);
        while let Some(line) = lines.next()? {
            match columns.row(line.text) {
                Ok(Some(row)) => {
                    let stack = builder.stack_of(&row);
                    builder.add(&row, stack, line.number);
                }
                Ok(None) => {}
                // A crash or a full disk stops a writer anywhere in a row.
                Err(_) if !line.is_ended => builder.cut_at(line.number),
                Err(why) => bail!("line {}: {why}", line.number),
            }
        }
        Ok(builder.finish())
    }

    /// Returns what the file's calls are numbered by.
    pub fn place_name(&self) -> &'static str {
        match self.format {
            Format::Csv => "line",
            Format::Pickle => "event",
            Format::Json => "block",
        }
    }

    /// Returns a sentence for each way in which the file was not taken as it stood.
    pub fn notes(&self) -> Vec<String> {
        let Skipped { unknown_frees, failed_allocations, missing_frees, cut_rows } = self.skipped;
        let kinds = [
            (unknown_frees, "skipped", "a free of a block that is not live, as when a log starts mid-run"),
            (failed_allocations, "skipped", "an allocation that failed in the traced program"),
            (missing_frees, "added a free before", "an allocation at an address that was still live"),
            (cut_rows, "skipped", "the file ends in the middle of it"),
        ];
        let occurred = kinds.into_iter().filter(|(tally, ..)| tally.rows > 0);
        let skipped =
            occurred.map(|(tally, done, why)| format!("{done} {}: {why}", tally.text(self.place_name())));
        self.remarks.iter().cloned().chain(skipped).collect()
    }

    pub fn block_of(&self, call: &Call) -> &Block {
        &self.blocks[call.block as usize]
    }

    /// Returns what `call` adds to the live bytes.
    pub fn change_of(&self, call: &Call) -> i128 {
        let size = self.block_of(call).size as i128;
        if call.is_free { -size } else { size }
    }

    /// Like `change_of`, for device memory alone.
    pub fn device_change_of(&self, call: &Call) -> i128 {
        if self.block_of(call).is_pinned { 0 } else { self.change_of(call) }
    }
}
