//! Holds queued calls, and formats them as CSV rows.

use std::collections::HashSet;

use super::{Action, TracedCall};
use crate::base::Location;
use crate::inspect::{cell_of_text, tag_text};
use crate::stacks::Capture;

/// RMM's six columns, then ours. RMM's reader and ours find columns by name and skip unknown ones, so the format can
/// grow by adding columns, and needs no version.
pub const HEADER: &str =
    "Thread,Time,Action,Pointer,Size,Stream,Memory,Alignment,Tag,Label,Options,UsedOn,CallStack,Frames\n";

struct Row {
    call: TracedCall,
    microseconds: i64,
    thread: u32,
    label_length: u32,
}

#[derive(Default)]
pub struct Batch {
    rows: Vec<Row>,
    /// The labels of all rows, joined, so that queueing a label needs no allocation of its own. A free has its UsedOn
    /// cell in place of a label.
    labels: String,
    /// The text for the Options column of the first row.
    pub options: String,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.rows.len()
    }

    pub fn label_bytes(&self) -> usize {
        self.labels.len()
    }

    #[inline]
    pub fn push(&mut self, call: TracedCall, label: &str, microseconds: i64, thread: u32) {
        self.rows.push(Row { call, microseconds, thread, label_length: label.len() as u32 });
        if !label.is_empty() {
            self.labels.push_str(label);
        }
    }

    /// Empties the batch, and replaces the contents of `out` with the text of its rows. `spelt_out` has the call
    /// stacks whose frames an earlier row gave.
    pub fn drain_into(&mut self, out: &mut Vec<u8>, spelt_out: &mut HashSet<u32>) {
        out.clear();
        let mut labels = self.labels.as_str();
        // These three parts are slow to format, and mostly repeat from row to row, so each is cached.
        let (mut start, mut tag_cell, mut label_cell) = (Last::default(), Last::default(), Last::default());
        for Row { call, microseconds, thread, label_length } in self.rows.drain(..) {
            let second = microseconds.div_euclid(1_000_000);
            out.extend(start.text((thread, second), || format!("{thread},{}.", local_time(second))));
            out.extend(
                &itoa::Buffer::new().format(1_000_000 + microseconds.rem_euclid(1_000_000)).as_bytes()[1..],
            );
            out.extend_from_slice(match call.action {
                Action::Allocate => b",allocate,",
                Action::Free => b",free,",
                Action::Failure => b",allocate failure,",
            });
            push_hex(out, call.address.0);
            out.push(b',');
            out.extend(itoa::Buffer::new().format(call.size).as_bytes());
            out.push(b',');
            push_hex(out, call.stream.0);
            out.extend_from_slice(if call.location == Location::Host { b",pinned," } else { b",," });
            if call.alignment != 0 {
                out.extend(itoa::Buffer::new().format(call.alignment).as_bytes());
            }
            out.push(b',');
            if let Some(tag) = call.tag {
                out.extend(tag_cell.text(tag, || cell_of_text(&tag_text(tag))));
            }
            out.push(b',');
            let text;
            (text, labels) = labels.split_at(label_length as usize);
            let (label, used_on) = if call.action == Action::Free { ("", text) } else { (text, "") };
            if !label.is_empty() {
                out.extend(label_cell.text(label, || cell_of_text(label)));
            }
            out.push(b',');
            if !self.options.is_empty() {
                out.extend(cell_of_text(&std::mem::take(&mut self.options)).bytes());
            }
            out.push(b',');
            out.extend(used_on.as_bytes());
            out.push(b',');
            let stack = call.call_stack.and_then(Capture::named);
            if let Some(stack) = stack {
                out.extend(itoa::Buffer::new().format(stack.id).as_bytes());
            }
            out.push(b',');
            if let Some(stack) = stack.filter(|stack| spelt_out.insert(stack.id)) {
                out.extend(cell_of_text(&stack.text).bytes());
            }
            out.push(b'\n');
        }
        self.labels.clear();
    }
}

/// Caches the text of the most recent key.
#[derive(Default)]
struct Last<K>(Option<K>, String);

impl<K: PartialEq> Last<K> {
    #[inline]
    fn text(&mut self, key: K, make: impl FnOnce() -> String) -> &[u8] {
        if self.0.as_ref() != Some(&key) {
            *self = Self(Some(key), make());
        }
        self.1.as_bytes()
    }
}

/// `write!` would take several times as long as all the rest of a row.
#[inline]
fn push_hex(out: &mut Vec<u8>, value: usize) {
    out.extend(b"0x");
    let digits = (value | 1).ilog2() / 4 + 1;
    out.extend((0..digits).rev().map(|digit| b"0123456789abcdef"[(value >> (4 * digit)) & 15]));
}

fn local_time(second: i64) -> String {
    // SAFETY: `tm` is plain data, and both pointers are to live values.
    let time = unsafe {
        let mut time = std::mem::zeroed();
        libc::localtime_r(&second, &mut time);
        time
    };
    format!("{:02}:{:02}:{:02}", time.tm_hour, time.tm_min, time.tm_sec)
}
