//! Finds the header, and reads rows by it.

use std::ops::Range;

use anyhow::{Result, bail};
use csv_core::{ReadFieldResult, ReaderBuilder};
use gpuarena::internal::base::Stream;

use super::cells::{self, Action};
use super::lines::{DELIMITERS, Lines};

#[derive(Clone, Copy)]
enum Column {
    Action,
    Pointer,
    Size,
    Thread,
    Time,
    Stream,
    Memory,
    Alignment,
    Tag,
    Label,
    Options,
    UsedOn,
    CallStack,
    Frames,
}

/// In the order of `Column`.
const NAMES: [&str; 14] = [
    "Action",
    "Pointer",
    "Size",
    "Thread",
    "Time",
    "Stream",
    "Memory",
    "Alignment",
    "Tag",
    "Label",
    "Options",
    "UsedOn",
    "CallStack",
    "Frames",
];
const REQUIRED: usize = 3;
/// RMM's own columns. A row that lacks one of them is damaged, while editors drop empty cells at the end.
const ALWAYS_FILLED: usize = 6;
const USUAL_HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";

pub struct Row<'a> {
    pub action: Action,
    pub pointer: usize,
    pub size: usize,
    pub thread: &'a [u8],
    pub microseconds: Option<u64>,
    pub stream: Stream,
    pub is_pinned: bool,
    pub alignment: usize,
    pub tag: &'a [u8],
    pub label: &'a [u8],
    pub options: &'a [u8],
    /// The other streams on which a freed block was declared in use.
    pub used_on: Vec<Stream>,
    /// The number of the call stack, and its frames if no earlier row gave them.
    pub call_stack: &'a [u8],
    pub frames: &'a [u8],
}

impl Row<'_> {
    pub fn new(action: Action, pointer: usize, size: usize, stream: Stream) -> Self {
        let [thread, tag, label, options, call_stack, frames] = [&[][..]; 6];
        let (microseconds, is_pinned, alignment, used_on) = Default::default();
        Self {
            action,
            pointer,
            size,
            thread,
            microseconds,
            stream,
            is_pinned,
            alignment,
            tag,
            label,
            options,
            used_on,
            call_stack,
            frames,
        }
    }
}

pub struct Columns {
    splitter: Splitter,
    positions: [Option<usize>; NAMES.len()],
    widths: Range<usize>,
}

impl Columns {
    /// Passes over whatever stands above the header.
    pub fn find(lines: &mut Lines) -> Result<Self> {
        let mut splitters: Vec<_> = DELIMITERS.iter().map(|&delimiter| Splitter::new(delimiter)).collect();
        let mut complaint = "the file is empty".to_owned();
        let mut most_found = 0;
        while let Some(line) = lines.next()? {
            for index in 0..splitters.len() {
                let splitter = &mut splitters[index];
                if splitter.split(line.text).is_err() || splitter.is_blank() {
                    continue;
                }
                let positions = NAMES.map(|name| splitter.positions_of(name).next());
                let found = positions.iter().flatten().count();
                let Some(missing) = positions[..REQUIRED].iter().position(Option::is_none) else {
                    if let Some(name) = NAMES.iter().find(|name| splitter.positions_of(name).count() > 1) {
                        bail!("line {}: the header has two {name} columns; remove one", line.number);
                    }
                    let last = positions[..ALWAYS_FILLED].iter().flatten().max().unwrap_or(&0);
                    let widths = last + 1..splitter.cells.len();
                    return Ok(Self { splitter: splitters.swap_remove(index), positions, widths });
                };
                if found > most_found.max(1) {
                    most_found = found;
                    complaint = format!("line {}: the header has no {} column", line.number, NAMES[missing]);
                } else if most_found == 0 {
                    complaint = "no line is a header".into();
                }
            }
        }
        bail!("{complaint}; a trace starts with {USUAL_HEADER}")
    }

    /// `None` for a line that holds no call.
    pub fn row(&mut self, line: &[u8]) -> Result<Option<Row<'_>>, String> {
        let split = self.splitter.split(line);
        match split.and_then(|()| self.read_cells()) {
            Ok(row) => Ok(Some(row)),
            Err(_) if self.splitter.is_blank() || is_remark(line) => Ok(None),
            // Logs that were joined repeat the header.
            Err(_) if (0..REQUIRED).all(|at| is_named(self.cell_at(at), NAMES[at])) => Ok(None),
            Err(why) => Err(why),
        }
    }

    fn cell_at(&self, column: usize) -> &[u8] {
        self.positions[column].map_or(&[], |position| self.splitter.cell(position))
    }

    fn read<T>(&self, column: Column, parse: impl Fn(&[u8]) -> Result<T, &'static str>) -> Result<T, String> {
        let cell = self.cell_at(column as usize);
        parse(cell).map_err(|why| {
            let shown = String::from_utf8_lossy(&cell[..cell.len().min(60)]);
            format!("{} is {shown:?}, {why}", NAMES[column as usize])
        })
    }

    fn read_cells(&self) -> Result<Row<'_>, String> {
        let (width, expected) = (self.splitter.cells.len(), self.widths.end);
        if width < self.widths.start || (expected..width).any(|at| !self.splitter.cell(at).is_empty()) {
            return Err(format!("the header has {expected} cells, but this row has {width}"));
        }
        Ok(Row {
            action: self.read(Column::Action, cells::action)?,
            pointer: self.read(Column::Pointer, cells::pointer)?,
            size: self.read(Column::Size, |cell| cells::size(cell, self.splitter.delimiter))?,
            thread: self.cell_at(Column::Thread as usize),
            microseconds: cells::time_of_day(self.cell_at(Column::Time as usize)),
            stream: self.read(Column::Stream, cells::stream)?,
            is_pinned: self.cell_at(Column::Memory as usize).eq_ignore_ascii_case(b"pinned"),
            alignment: self
                .read(Column::Alignment, |cell| cells::alignment(cell, self.splitter.delimiter))?,
            tag: self.cell_at(Column::Tag as usize),
            label: self.cell_at(Column::Label as usize),
            options: self.cell_at(Column::Options as usize),
            used_on: self.read(Column::UsedOn, cells::streams)?,
            call_stack: self.cell_at(Column::CallStack as usize),
            frames: self.cell_at(Column::Frames as usize),
        })
    }
}

/// A comment, or the fence around a log that was pasted into a bug report.
fn is_remark(line: &[u8]) -> bool {
    matches!(line.trim_ascii_start(), [b'#', ..] | [b'`', b'`', b'`', ..])
}

/// Whatever its case, and whatever marks, such as a stray byte-order mark, stand around it.
fn is_named(cell: &[u8], name: &str) -> bool {
    let letters = cell.iter().filter(|byte| byte.is_ascii_alphanumeric()).map(u8::to_ascii_lowercase);
    letters.eq(name.bytes().map(|byte| byte.to_ascii_lowercase()))
}

/// Splits one line into cells. A row never spans lines, so a stray quote cannot swallow the rows after it.
struct Splitter {
    delimiter: u8,
    quoted: csv_core::Reader,
    text: Vec<u8>,
    cells: Vec<Range<usize>>,
}

impl Splitter {
    fn new(delimiter: u8) -> Self {
        let quoted = ReaderBuilder::new().delimiter(delimiter).build();
        Self { delimiter, quoted, text: Vec::new(), cells: Vec::new() }
    }

    fn split(&mut self, line: &[u8]) -> Result<(), String> {
        self.text.clear();
        self.text.extend_from_slice(line);
        self.cells.clear();
        if memchr::memchr(b'"', line).is_some() {
            return self.unquote(line);
        }
        let mut start = 0;
        for cell in line.split(|&byte| byte == self.delimiter) {
            self.cells.push(start..start + cell.len());
            start += cell.len() + 1;
        }
        Ok(())
    }

    fn unquote(&mut self, line: &[u8]) -> Result<(), String> {
        // With a delimiter after it the last cell ends like the others, unless its quote is still open.
        let line = [line, &[self.delimiter]].concat();
        self.text.push(0);
        self.quoted.reset();
        let (mut rest, mut start) = (&line[..], 0);
        while let Some(at) = rest.iter().position(|&byte| byte != b' ') {
            let (result, read, written) = self.quoted.read_field(&rest[at..], &mut self.text[start..]);
            self.cells.push(start..start + written);
            if !matches!(result, ReadFieldResult::Field { .. }) {
                return Err("a quote is not closed on this line".into());
            }
            (rest, start) = (&rest[at + read..], start + written);
        }
        Ok(())
    }

    fn cell(&self, position: usize) -> &[u8] {
        self.cells.get(position).map_or(&[], |range| cells::trim(&self.text[range.clone()]))
    }

    fn is_blank(&self) -> bool {
        (0..self.cells.len()).all(|position| self.cell(position).is_empty())
    }

    fn positions_of(&self, name: &str) -> impl Iterator<Item = usize> {
        (0..self.cells.len()).filter(move |&position| is_named(self.cell(position), name))
    }
}
