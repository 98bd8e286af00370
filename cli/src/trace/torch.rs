//! Reads a memory snapshot from PyTorch's `torch.cuda.memory._dump_snapshot`.
//!
//! It has the segments as they were at the end, and the latest events of each device. A block was live when those
//! events begin if its first event is a free, or if it is live at the end and has no event.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use gpuarena::internal::base::Stream;
use gpuarena::internal::stacks::{frame_text, without_template_arguments};

use super::Trace;
use super::builder::Builder;
use super::cells::Action;
use super::columns::Row;
use super::input::Format;
use super::pickle::{Pickle, Value};
use super::stacks::MOST_FRAMES;

/// Parts of the names of the native frames that record a stack, or belong to the allocator or the C library.
const HIDDEN_FUNCTIONS: [&str; 5] =
    ["torch::unwind::", "CapturedTraceback::gather", "gather_with_cpp", "CUDACachingAllocator::", "__libc_"];
/// The folders of the interpreter's C source, whose work the Python frames already show.
const INTERPRETER_FOLDERS: [&str; 4] = ["/Include/", "/Modules/", "/Objects/", "/Python/"];
const NATIVE_EXTENSIONS: [&str; 9] = ["c", "cc", "cpp", "cu", "cuh", "h", "hpp", "S", "so"];

struct Reader<'a> {
    pickle: &'a Pickle,
    builder: Builder,
    /// Events share their lists of frames, and those lists their frames, so each is read once.
    stacks: HashMap<Value, u32>,
    frames: HashMap<Value, Option<u32>>,
}

/// An allocation or a free, with the dict that has its frames.
struct Event {
    row: Row<'static>,
    source: Value,
}

/// With no `device`, it reads the one with the most events.
pub fn read(input: impl Read, device: Option<usize>) -> Result<Trace> {
    let (pickle, root) = Pickle::read(input)?;
    let list = |key| pickle.get(root, key).and_then(|list| pickle.list(list));
    let segments = list("segments")
        .context("the pickle has no list `segments`, so it is no memory snapshot from PyTorch")?;
    let events_of = |device: usize| pickle.list(*list("device_traces")?.get(device)?);
    let device_of = |&segment: &Value| pickle.number_at(segment, "device").unwrap_or(0);
    let mut activity = BTreeMap::<usize, (usize, usize)>::new();
    for device in 0..list("device_traces").map_or(0, <[_]>::len) {
        activity.extend(
            events_of(device).filter(|events| !events.is_empty()).map(|events| (device, (events.len(), 0))),
        );
    }
    segments.iter().for_each(|segment| activity.entry(device_of(segment)).or_default().1 += 1);
    let devices = activity.keys().take(64).map(usize::to_string).collect::<Vec<_>>().join(", ");
    let busiest = activity.iter().rev().max_by_key(|(_, counts)| **counts).map_or(0, |(&device, _)| device);
    let mut notes = Vec::new();
    match device {
        Some(device) if !activity.contains_key(&device) => bail!("the snapshot has nothing on device {device}, but on: {devices}"),
        None if activity.len() > 1 => {
            notes.push(format!("the snapshot has devices {devices}; this is device {busiest}, and --snapshot-device picks another"))
        }
        _ => {}
    }
    let device = device.unwrap_or(busiest);
    let events = events_of(device).unwrap_or_default();
    if events.is_empty() {
        notes.push(
            "the snapshot has no events; call torch.cuda.memory._record_memory_history() before the work"
                .into(),
        );
    }
    let mut reader = Reader {
        pickle: &pickle,
        builder: Builder::new(Format::Pickle),
        stacks: HashMap::new(),
        frames: HashMap::new(),
    };
    let at_end =
        reader.live_blocks(segments.iter().filter(|segment| device_of(segment) == device).copied())?;
    reader.add_all(at_end, events)?;
    Ok(Trace { remarks: notes, ..reader.builder.finish() })
}

impl Reader<'_> {
    fn add_all(&mut self, mut at_start: BTreeMap<usize, Event>, events: &[Value]) -> Result<()> {
        let pickle = self.pickle;
        let numbered = || (1..).zip(events).map(|(number, &event)| (number, event_of(pickle, event, number)));
        let mut seen = HashSet::new();
        for (_, event) in numbered() {
            let Some(Event { row, .. }) = event?.filter(|event| event.row.action != Action::Failure) else {
                continue;
            };
            if seen.insert(row.pointer) {
                at_start.remove(&row.pointer);
                if row.action == Action::Free {
                    // The frames of a free say nothing about the allocation.
                    let row = Row { action: Action::Allocate, microseconds: None, ..row };
                    at_start.insert(row.pointer, Event { row, source: Value::Other });
                }
            }
        }
        at_start.into_values().for_each(|event| self.add(event, 0));
        numbered().try_for_each(|(number, event)| {
            event.map(|event| event.into_iter().for_each(|event| self.add(event, number)))
        })
    }

    fn add(&mut self, Event { row, source }: Event, number: u32) {
        let frames = self.pickle.get(source, "frames").filter(|_| row.action == Action::Allocate);
        let (stack, label) =
            (frames.map_or(0, |frames| self.stack(frames)), self.pickle.text_at(source, "user_metadata"));
        self.builder.add(&Row { label: label.as_bytes(), ..row }, stack, number);
    }

    /// Returns the blocks that are live at the end, by address.
    fn live_blocks(&self, segments: impl Iterator<Item = Value>) -> Result<BTreeMap<usize, Event>> {
        let (pickle, mut live, mut seen) = (self.pickle, BTreeMap::new(), HashSet::new());
        for segment in segments {
            let number = |dict, key| {
                pickle.number_at(dict, key).with_context(|| format!("a segment or its block has no `{key}`"))
            };
            let (list, mut pointer) =
                (pickle.get(segment, "blocks").unwrap_or(Value::Other), number(segment, "address")?);
            let blocks = pickle.list(list).context("a segment has no list `blocks`")?;
            ensure!(blocks.is_empty() || seen.insert(list), "two segments have the same blocks");
            for &block in blocks {
                let whole = number(block, "size")?;
                if pickle.text_at(block, "state") == "active_allocated" {
                    let size = pickle.number_at(block, "requested_size").unwrap_or(whole);
                    let stream = Stream(pickle.number_at(segment, "stream").unwrap_or(0));
                    live.insert(
                        pointer,
                        Event { row: Row::new(Action::Allocate, pointer, size, stream), source: block },
                    );
                }
                pointer = pointer.wrapping_add(whole);
            }
        }
        Ok(live)
    }

    fn stack(&mut self, list: Value) -> u32 {
        let (pickle, stacks) = (self.pickle, &mut self.builder.stacks);
        *self.stacks.entry(list).or_insert_with(|| {
            let frames =
                pickle.list(list).unwrap_or_default().iter().take(MOST_FRAMES).filter_map(|&frame| {
                    *self
                        .frames
                        .entry(frame)
                        .or_insert_with(|| text_of_frame(pickle, frame).map(|text| stacks.frame(&text)))
                });
            let frames = frames.collect();
            stacks.of_frames(frames)
        })
    }
}

/// Returns `None` for an event that is no call of the program's, such as the mapping of a segment.
fn event_of(pickle: &Pickle, source: Value, number: u32) -> Result<Option<Event>> {
    let field = |key| pickle.number_at(source, key).with_context(|| format!("event {number} has no `{key}`"));
    let (action, pointer) = match &*pickle.text_at(source, "action") {
        "alloc" => (Action::Allocate, field("addr")?),
        "free_requested" => (Action::Free, field("addr")?),
        "oom" => (Action::Failure, 0),
        "" => bail!("event {number} has no `action`"),
        _ => return Ok(None),
    };
    let row = Row::new(action, pointer, field("size")?, Stream(field("stream")?));
    let microseconds = pickle.number_at(source, "time_us").map(|time| time as u64);
    Ok(Some(Event { row: Row { microseconds, ..row }, source }))
}

/// A native frame gets no line, so that a Python frame names the site. Its line is one of PyTorch's own, or an offset.
fn text_of_frame(pickle: &Pickle, frame: Value) -> Option<String> {
    let (name, file) = (pickle.text_at(frame, "name"), pickle.text_at(frame, "filename"));
    let line = pickle.number_at(frame, "line").and_then(|line| line.try_into().ok()).unwrap_or(0);
    if matches!(&*name, "" | "??") {
        return None;
    }
    let file_name = file.rsplit(['/', '\\']).next().unwrap_or_default();
    let extension = file_name.rsplit('.').find(|part| part.parse::<u32>().is_err()).unwrap_or_default();
    let is_in_python = matches!(extension, "python" | "python3") || file_name.starts_with("libpython");
    if (line != 0 || name.starts_with('<'))
        && !is_in_python
        && !NATIVE_EXTENSIONS.contains(&extension)
        && !name.contains("::")
    {
        return Some(frame_text(&name, &file, line));
    }
    let is_hidden = is_in_python
        || name.trim_start_matches('_').starts_with("Py")
        || INTERPRETER_FOLDERS.iter().any(|part| file.contains(part))
        || name == "_start"
        || HIDDEN_FUNCTIONS.iter().any(|part| name.contains(part));
    let file = if file_name.is_empty() { "??" } else { file_name };
    (!is_hidden).then(|| frame_text(without_parameters(&without_template_arguments(&name)), file, 0))
}

/// Cuts a C++ name at the parenthesis that its last one closes.
fn without_parameters(name: &str) -> &str {
    let mut depth = 0;
    let opens = |&(_, mark): &(usize, &str)| {
        depth += if mark == ")" { 1 } else { -1 };
        depth == 0
    };
    let has_parameters = name.trim_end_matches(" const").ends_with(')');
    name.rmatch_indices(['(', ')']).find(opens).filter(|_| has_parameters).map_or(name, |(at, _)| &name[..at])
}
