//! Pairs each free with its allocation.

use std::borrow::Cow;
use std::collections::HashMap;

use gpuarena::internal::base::{Options, Stream};
use gpuarena::internal::inspect::text_of_cell;

use super::cells::Action;
use super::columns::Row;
use super::input::Format;
use super::stacks::{Stacks, by_number};
use super::{Block, Call, Trace};

const DAY: u64 = 24 * 3600 * 1_000_000;

#[derive(Default)]
pub struct Builder {
    trace: Trace,
    /// By pointer.
    live: HashMap<usize, u32>,
    /// By handle, and by thread where the handle means another stream in each.
    streams: HashMap<(Stream, Vec<u8>), u32>,
    names: HashMap<Vec<u8>, u32>,
    pub stacks: Stacks,
    /// By the cell that numbers them in a CSV file.
    numbered_stacks: HashMap<Vec<u8>, u32>,
    /// What every free of NULL refers to.
    null_block: Option<u32>,
    last_time_of_day: Option<u64>,
    elapsed: u64,
}

impl Builder {
    pub fn new(format: Format) -> Self {
        Self { trace: Trace { format, ..Trace::default() }, ..Self::default() }
    }

    /// Returns the call stack that a CSV row names. If the row with its frames was removed, its number stands in.
    pub fn stack_of(&mut self, row: &Row) -> u32 {
        let text = match self.numbered_stacks.get(row.call_stack) {
            _ if !row.frames.is_empty() => text_of_cell(&decoded(row.frames)),
            _ if row.call_stack.is_empty() => return 0,
            Some(&known) => return known,
            None => format!("call stack {}", decoded(row.call_stack)),
        };
        let stack = self.stacks.of_text(&text);
        if !row.call_stack.is_empty() {
            self.numbered_stacks.insert(row.call_stack.into(), stack);
        }
        stack
    }

    pub fn add(&mut self, row: &Row, stack: u32, line: u32) {
        if !row.options.is_empty() && self.trace.policy.is_empty() {
            // One by one, so that an option of a later version does not cost the others.
            let text = String::from_utf8_lossy(row.options);
            let known: Vec<_> = text.split(',').filter(|item| Options::parse(item).is_ok()).collect();
            self.trace.policy = Options::parse(&known.join(",")).unwrap_or_default().policy().to_string();
        }
        match (row.action, row.pointer, row.size) {
            (Action::Failure, ..) | (Action::Allocate, 0, 1..) => {
                self.trace.skipped.failed_allocations.add(line)
            }
            (Action::Allocate, ..) => self.allocate(row, stack, line),
            (Action::Free, 0, _) => {
                let block = self.null_block.unwrap_or_else(|| self.new_block(Block::default()));
                self.null_block = Some(block);
                self.call(true, block, row, line);
            }
            (Action::Free, pointer, _) => match self.live.remove(&pointer) {
                Some(block) => {
                    self.call(true, block, row, line);
                    for &stream in &row.used_on {
                        let stream = self.stream(stream, row);
                        self.trace.other_uses.push((self.trace.calls.len() - 1, stream));
                    }
                }
                None => self.trace.skipped.unknown_frees.add(line),
            },
        }
    }

    pub fn cut_at(&mut self, line: u32) {
        self.trace.skipped.cut_rows.add(line);
    }

    pub fn finish(mut self) -> Trace {
        let is_escaped = self.trace.format == Format::Csv;
        let name =
            |cell: &Vec<u8>| if is_escaped { text_of_cell(&decoded(cell)) } else { decoded(cell).into() };
        self.trace.names = by_number(self.names, 1).iter().map(name).collect();
        (self.trace.frames, self.trace.stacks) = self.stacks.finish();
        self.trace
    }

    fn allocate(&mut self, row: &Row, stack: u32, line: u32) {
        let Row { pointer, size, alignment, is_pinned, .. } = *row;
        let (tag, label) = (self.name(row.tag), self.name(row.label));
        let block = self.new_block(Block { pointer, size, alignment, tag, label, stack, is_pinned });
        if pointer != 0
            && let Some(earlier) = self.live.insert(pointer, block)
        {
            self.trace.skipped.missing_frees.add(line);
            self.call(true, earlier, row, line);
        }
        self.call(false, block, row, line);
    }

    fn new_block(&mut self, block: Block) -> u32 {
        self.trace.blocks.push(block);
        self.trace.blocks.len() as u32 - 1
    }

    fn stream(&mut self, handle: Stream, row: &Row) -> u32 {
        let thread = if handle == Stream::PER_THREAD { row.thread.to_vec() } else { Vec::new() };
        *self.streams.entry((handle, thread)).or_insert_with(|| {
            self.trace.streams.push(handle);
            self.trace.streams.len() as u32 - 1
        })
    }

    fn call(&mut self, is_free: bool, block: u32, row: &Row, line: u32) {
        let stream = self.stream(row.stream, row);
        if let Some(now) = row.microseconds {
            self.advance_clock(now);
        }
        self.trace.calls.push(Call { is_free, block, stream, line, microseconds: self.elapsed });
    }

    /// Times have no date, so a long step back is midnight. A short one is threads racing to the log.
    fn advance_clock(&mut self, now: u64) {
        let step = (now % DAY + DAY - self.last_time_of_day.unwrap_or(now) % DAY) % DAY;
        if step < DAY - DAY / 12 {
            self.elapsed += step;
            self.last_time_of_day = Some(now);
        }
    }

    fn name(&mut self, cell: &[u8]) -> u32 {
        if cell.is_empty() {
            return 0;
        }
        let next = self.names.len() as u32 + 1;
        self.names.get(cell).copied().unwrap_or_else(|| *self.names.entry(cell.to_vec()).or_insert(next))
    }
}

fn decoded(cell: &[u8]) -> Cow<'_, str> {
    str::from_utf8(cell)
        .map_or_else(|_| encoding_rs::WINDOWS_1252.decode_without_bom_handling(cell).0, Cow::from)
}
