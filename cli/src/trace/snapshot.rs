//! Reads gpuarena's own snapshot, such as an out-of-memory dump, as a trace that allocates its live blocks.

use std::collections::HashMap;
use std::io::{BufReader, Read};

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::Trace;
use super::builder::Builder;
use super::cells::{self, Action};
use super::columns::Row;
use super::input::Format;

const FORMAT: &str = "gpuarena-snapshot";
const VERSION: u32 = 1;

/// What a snapshot says of its pool, beyond the blocks. The figures are of device memory.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PoolState {
    pub failure: Option<String>,
    pub held: u64,
    pub waiting: u64,
    pub limit: u64,
}

#[derive(Deserialize)]
struct Snapshot {
    format: String,
    version: u32,
    failure: Option<String>,
    device_memory: Memory,
    pinned_memory: Memory,
}

#[derive(Deserialize)]
struct Memory {
    held_bytes: u64,
    waiting_bytes: u64,
    limit_bytes: u64,
    #[serde(default)]
    by_call_stack: Vec<CallStack>,
    live_blocks: Vec<LiveBlock>,
}

#[derive(Deserialize)]
struct CallStack {
    id: Option<u64>,
    name: Option<String>,
}

#[derive(Deserialize)]
struct LiveBlock {
    address: String,
    size: usize,
    stream: Option<String>,
    tag: Option<String>,
    label: Option<String>,
    call_stack: Option<u64>,
}

pub fn read(input: impl Read) -> Result<Trace> {
    let snapshot: Snapshot =
        serde_json::from_reader(BufReader::new(input)).map_err(|error| match error.classify() {
            serde_json::error::Category::Io => anyhow!(std::io::Error::from(error)),
            serde_json::error::Category::Eof => anyhow!("the JSON is cut short on line {}", error.line()),
            _ => anyhow!("the JSON is damaged, or no snapshot from gpuarena: {:.200}", error.to_string()),
        })?;
    let Snapshot { format, version, failure, device_memory, pinned_memory } = snapshot;
    ensure!(
        format == FORMAT,
        "the JSON's `format` is {:?}, not {FORMAT:?}",
        format.chars().take(60).collect::<String>()
    );
    ensure!(
        version == VERSION,
        "the snapshot has version {version}, and this release reads version {VERSION}"
    );
    let (mut builder, mut number) = (Builder::new(Format::Json), 0);
    for (memory, is_pinned) in [(&device_memory, false), (&pinned_memory, true)] {
        let named = memory.by_call_stack.iter().filter_map(|stack| stack.id.zip(stack.name.as_ref()));
        let stacks: HashMap<_, _> = named.map(|(id, text)| (id, builder.stacks.of_text(text))).collect();
        for block in &memory.live_blocks {
            number += 1;
            let refuse = |field, why| anyhow!("block {number}: its `{field}` is {why}");
            let pointer = cells::pointer(block.address.as_bytes()).map_err(|why| refuse("address", why))?;
            let stream = cells::stream(block.stream.as_deref().unwrap_or("-1").as_bytes())
                .map_err(|why| refuse("stream", why))?;
            let [tag, label] =
                [&block.tag, &block.label].map(|text| text.as_deref().unwrap_or("").as_bytes());
            let row =
                Row { tag, label, is_pinned, ..Row::new(Action::Allocate, pointer, block.size, stream) };
            builder.add(&row, block.call_stack.and_then(|id| stacks.get(&id).copied()).unwrap_or(0), number);
        }
    }
    let Memory { held_bytes: held, waiting_bytes: waiting, limit_bytes: limit, .. } = device_memory;
    Ok(Trace { pool: Some(PoolState { failure, held, waiting, limit }), ..builder.finish() })
}
