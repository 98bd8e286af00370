//! Numbered lines of text, with any line ends.

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, ensure};
use gpuarena::internal::base::{Bytes, MIB};

pub const DELIMITERS: &[u8] = b",;\t|";

/// Leaves room to number the blocks and calls in 32 bits too.
const MOST_LINES: u32 = u32::MAX / 2;
/// A line is held whole, and each of its cells takes two more words, so these two bound the memory of a line.
/// A real row has about a hundred bytes and a dozen cells.
const LONGEST_LINE: usize = 16 * MIB;
const MOST_DELIMITERS: usize = 250_000;

pub struct Line<'a> {
    pub text: &'a [u8],
    pub number: u32,
    /// A line end follows it.
    pub is_ended: bool,
}

pub struct Lines<'a> {
    input: BufReader<Box<dyn Read + 'a>>,
    text: Vec<u8>,
    number: u32,
    after_return: bool,
}

impl<'a> Lines<'a> {
    pub fn new(input: impl Read + 'a) -> Self {
        let input = BufReader::with_capacity(1 << 18, Box::new(input) as _);
        Self { input, text: Vec::new(), number: 0, after_return: false }
    }

    pub fn next(&mut self) -> Result<Option<Line<'_>>> {
        self.text.clear();
        self.number += 1;
        let number = self.number;
        ensure!(number <= MOST_LINES, "the trace has more than {MOST_LINES} lines; split it");
        let is_ended = loop {
            let bytes = self.input.fill_buf()?;
            if std::mem::take(&mut self.after_return) && bytes.first() == Some(&b'\n') {
                self.input.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', bytes);
            let length = end.unwrap_or(bytes.len());
            ensure!(
                self.text.len() + length <= LONGEST_LINE,
                "line {number}: it is longer than {}, the limit for a line of a trace",
                Bytes(LONGEST_LINE)
            );
            self.text.extend_from_slice(&bytes[..length]);
            self.after_return = bytes.get(length) == Some(&b'\r');
            self.input.consume(length + usize::from(end.is_some()));
            if end.is_some() || length == 0 {
                break end.is_some();
            }
        };
        let delimiters = self.text.iter().filter(|byte| DELIMITERS.contains(byte));
        ensure!(
            self.text.len() <= MOST_DELIMITERS || delimiters.count() <= MOST_DELIMITERS,
            "line {number}: it has more than {MOST_DELIMITERS} delimiters, the limit for a line of a trace"
        );
        let line = Line { text: &self.text, number, is_ended };
        Ok((is_ended || !line.text.is_empty()).then_some(line))
    }
}
