//! The whole state of a pool, as JSON.

use std::fmt::{self, Display, Formatter, Write};

use super::{Grouping, Holder, LiveBlock, Owner, tag_text};
use crate::base::{Options, Result, Span, Stream, VERSION};
use crate::driver::Device;
use crate::space::{Place, Usage};
use crate::stacks::{CallStack, Capture};

/// Fields may be added within a version. It rises only when one is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

pub struct SpaceSnapshot {
    usage: Usage,
    holders: Vec<Vec<Holder>>,
    live: Vec<LiveBlock>,
    free: Vec<(Span, Place)>,
}

impl SpaceSnapshot {
    pub fn new(usage: Usage, live: Vec<LiveBlock>, free: Vec<(Span, Place)>) -> Result<Self> {
        let holders = Grouping::ALL.iter().map(|grouping| grouping.holders(&live)).collect::<Result<_>>()?;
        Ok(Self { usage, holders, live, free })
    }
}

pub struct Snapshot<'a> {
    pub device: &'a Device,
    pub device_free_bytes: Option<usize>,
    pub options: &'a Options,
    /// The error message, if a failed request caused this snapshot.
    pub failure: Option<&'a str>,
    pub device_memory: SpaceSnapshot,
    pub pinned_memory: SpaceSnapshot,
}

/// The JSON is streamed, since a tree of values for a million blocks would be large just when memory is short.
/// Addresses, handles and tags are strings, because many JSON readers hold numbers as floats.
impl Display for Snapshot<'_> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Device { backend, ordinal, name, total_bytes, .. } = self.device;
        writeln!(
            f,
            r#"{{"format": "gpuarena-snapshot", "version": {FORMAT_VERSION}, "gpuarena": "{VERSION}","#
        )?;
        writeln!(f, r#""options": {},"#, Text(Some(self.options.to_string())))?;
        writeln!(f, r#""failure": {},"#, Text(self.failure))?;
        write!(
            f,
            r#""device": {{"backend": "{backend}", "ordinal": {ordinal}, "name": {}, "#,
            Text(Some(name))
        )?;
        let free_bytes = self.device_free_bytes.map_or("null".into(), |bytes| bytes.to_string());
        writeln!(f, r#""total_bytes": {total_bytes}, "free_bytes": {free_bytes}}},"#)?;
        writeln!(f, r#""device_memory": {},"#, self.device_memory)?;
        writeln!(f, r#""pinned_memory": {}}}"#, self.pinned_memory)
    }
}

impl Display for SpaceSnapshot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let usage = &self.usage;
        f.write_str("{")?;
        for (key, value) in [
            ("live_bytes", usage.live_bytes),
            ("peak_live_bytes", usage.peak_live_bytes),
            ("held_bytes", usage.held_bytes),
            ("peak_held_bytes", usage.peak_held_bytes),
            ("waiting_bytes", usage.waiting_bytes),
            ("limit_bytes", usage.limit_bytes),
            ("arenas", usage.arenas),
        ] {
            write!(f, "\n  \"{key}\": {value},")?;
        }
        for (grouping, holders) in Grouping::ALL.iter().zip(&self.holders) {
            list(f, &format!("by_{}", grouping.name().replace(' ', "_")), holders, |f, holder| {
                let Holder { owner, bytes, blocks } = holder;
                if let Owner::CallStack(stack) = owner {
                    write!(f, r#""id": {}, "#, id_of(*stack))?;
                }
                write!(f, r#""name": {}, "bytes": {bytes}, "blocks": {blocks}"#, Text(owner.name()))
            })?;
            f.write_str(",")?;
        }
        list(
            f,
            "live_blocks",
            &self.live,
            |f, LiveBlock { start, size, stream, tag, label, call_stack }| {
                let (stream, tag, label) = (handle(*stream), Text(tag.map(tag_text)), Text(label.as_ref()));
                write!(
                    f,
                    r#""address": "{start}", "size": {size}, "stream": {stream}, "tag": {tag}, "label": {label}"#
                )?;
                write!(f, r#", "call_stack": {}"#, id_of(call_stack.and_then(Capture::named)))
            },
        )?;
        f.write_str(",")?;
        list(f, "free_blocks", &self.free, |f, (span, place)| {
            let (state, stream) = match *place {
                Place::Arena(stream) => ("arena", stream),
                Place::Heap => ("clean", Stream::NONE),
                Place::Waiting => ("waiting", Stream::NONE),
            };
            let (start, size, stream) = (span.start, span.size(), handle(stream));
            write!(f, r#""address": "{start}", "size": {size}, "state": "{state}", "stream": {stream}"#)
        })?;
        f.write_str("}")
    }
}

/// Writes a JSON array with one object on each line, so that grep works on it.
fn list<T>(
    f: &mut Formatter,
    key: &str,
    items: &[T],
    fields: impl Fn(&mut Formatter, &T) -> fmt::Result,
) -> fmt::Result {
    write!(f, "\n  \"{key}\": [")?;
    for (index, item) in items.iter().enumerate() {
        f.write_str(if index == 0 { "\n    {" } else { ",\n    {" })?;
        fields(f, item)?;
        f.write_str("}")?;
    }
    f.write_str("]")
}

fn id_of(stack: Option<&CallStack>) -> String {
    stack.map_or("null".into(), |stack| stack.id.to_string())
}

fn handle(stream: Stream) -> Text<String> {
    Text((stream != Stream::NONE).then(|| format!("{:#x}", if stream.is_legacy() { 0 } else { stream.0 })))
}

/// A JSON string, or null.
struct Text<T>(Option<T>);

impl<T: AsRef<str>> Display for Text<T> {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Some(text) = &self.0 else { return f.write_str("null") };
        f.write_char('"')?;
        text.as_ref().chars().try_for_each(|c| match c {
            '"' | '\\' => write!(f, "\\{c}"),
            '\0'..' ' => write!(f, "\\u{:04x}", c as u32),
            _ => f.write_char(c),
        })?;
        f.write_char('"')
    }
}
