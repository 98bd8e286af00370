//! Makes the calls of a trace on a pool.

use std::ffi::{CString, c_void};
use std::ops::Range;
use std::ptr::{null, null_mut};
use std::sync::Arc;

use anyhow::Result;
use gpuarena::internal::base::{Options, Stream};
use gpuarena::internal::driver::{self, Driver};
use gpuarena::internal::ffi::*;

use crate::pool::{Pool, check, last_error};
use crate::trace::Trace;

/// A program that makes a stream for each task leaves more handles in its trace than a driver can hold at
/// once. Beyond this many, they take turns.
const MOST_STREAMS: usize = 4096;

#[derive(Clone, Copy)]
enum Kind {
    Allocate,
    /// Pinned, aligned, labelled or tagged.
    AllocateEx,
    Free,
    /// The block is first declared in use on other streams.
    FreeAfterUses,
}

#[derive(Clone, Copy)]
struct Step {
    size: usize,
    slot: u32,
    stream: u16,
    kind: Kind,
}

/// A trace with its pointers resolved, so that a timed loop holds little but the calls.
pub struct Script<'a> {
    trace: &'a Trace,
    steps: Vec<Step>,
    /// Slots are reused, so there are only as many as blocks live at once, and they stay in the cache.
    slot_count: usize,
    names: Vec<CString>,
}

impl<'a> Script<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        // Slot 0 stays NULL, for the calls of zero bytes.
        let (mut slot_of_block, mut vacant, mut slot_count) = (vec![0; trace.blocks.len()], Vec::new(), 1);
        let steps = trace.calls.iter().map(|call| {
            let (block, slot) = (trace.block_of(call), &mut slot_of_block[call.block as usize]);
            if block.size > 0 && call.is_free {
                vacant.push(*slot);
            } else if block.size > 0 {
                *slot = vacant.pop().unwrap_or(slot_count);
                slot_count = slot_count.max(*slot + 1);
            }
            let is_plain = !block.is_pinned && block.alignment == 0 && block.label == 0 && block.tag == 0;
            let allocate = if is_plain { Kind::Allocate } else { Kind::AllocateEx };
            let kind = if call.is_free { Kind::Free } else { allocate };
            Step { size: block.size, slot: *slot, stream: (call.stream as usize % MOST_STREAMS) as u16, kind }
        });
        let names = trace.names.iter().map(|name| CString::new(name.replace('\0', "")).unwrap_or_default());
        let mut steps: Vec<Step> = steps.collect();
        trace.other_uses.iter().for_each(|&(call, _)| steps[call].kind = Kind::FreeAfterUses);
        Self { trace, steps, slot_count: slot_count as usize, names: names.collect() }
    }
}

/// A call that the pool refused.
#[derive(Debug)]
pub struct Refusal {
    /// The calls before it succeeded.
    pub call: usize,
    pub is_out_of_memory: bool,
    pub message: String,
}

pub struct Player<'a> {
    script: &'a Script<'a>,
    slots: Vec<*mut c_void>,
    /// Declared before `streams`, so that it goes first.
    pub pool: Pool,
    streams: Streams,
}

impl<'a> Player<'a> {
    pub fn new(script: &'a Script, options: &str) -> Result<Self> {
        let pool = Pool::create(options)?;
        let streams = Streams::like(&script.trace.streams, options)?;
        Ok(Self { script, slots: vec![null_mut(); script.slot_count], pool, streams })
    }

    /// Calls must be played in order, from the first or after `free_leftovers`.
    pub fn play(&mut self, calls: Range<usize>) -> Result<(), Refusal> {
        let pool = self.pool.handle();
        for (call, step) in calls.clone().zip(&self.script.steps[calls]) {
            let stream = self.streams.handles[usize::from(step.stream)].0 as *mut c_void;
            let slot = &mut self.slots[step.slot as usize];
            // SAFETY: the pool and the streams are live, and a slot holds NULL or a block of this pool.
            let status = unsafe {
                match step.kind {
                    Kind::Allocate => gpuarena_allocate(pool, step.size, stream, slot),
                    Kind::AllocateEx => gpuarena_allocate_ex(pool, &self.script.request(call, stream), slot),
                    Kind::Free => gpuarena_deallocate(pool, std::mem::replace(slot, null_mut()), stream),
                    Kind::FreeAfterUses => {
                        let others = self
                            .script
                            .other_uses(call)
                            .map(|other| self.streams.handles[other].0 as *mut c_void);
                        let refusal = others
                            .map(|other| gpuarena_record_stream(pool, *slot, other))
                            .find(|&status| status != GPUARENA_OK);
                        refusal.unwrap_or_else(|| {
                            gpuarena_deallocate(pool, std::mem::replace(slot, null_mut()), stream)
                        })
                    }
                }
            };
            if status != GPUARENA_OK {
                let trace = self.script.trace;
                let message = format!("{} {}: {}", trace.place_name(), trace.calls[call].line, last_error());
                return Err(Refusal { call, is_out_of_memory: status == GPUARENA_OUT_OF_MEMORY, message });
            }
        }
        Ok(())
    }

    /// Frees what the trace left live, each block on the stream that it was allocated on.
    pub fn free_leftovers(&mut self) -> Result<()> {
        for step in self.script.steps.iter().rev() {
            let block = std::mem::replace(&mut self.slots[step.slot as usize], null_mut());
            if !block.is_null() {
                let stream = self.streams.handles[usize::from(step.stream)].0 as *mut c_void;
                // SAFETY: as in `play`.
                check(unsafe { gpuarena_deallocate(self.pool.handle(), block, stream) })?;
            }
        }
        Ok(())
    }
}

impl Script<'_> {
    /// Returns the other streams on which the block that `call` frees was in use.
    fn other_uses(&self, call: usize) -> impl Iterator<Item = usize> {
        let later = &self.trace.other_uses[self.trace.other_uses.partition_point(|&(free, _)| free < call)..];
        later
            .iter()
            .take_while(move |&&(free, _)| free == call)
            .map(|&(_, stream)| stream as usize % MOST_STREAMS)
    }

    fn request(&self, call: usize, stream: *mut c_void) -> gpuarena_request {
        let block = self.trace.block_of(&self.trace.calls[call]);
        gpuarena_request {
            struct_size: size_of::<gpuarena_request>(),
            size: block.size,
            alignment: block.alignment,
            stream,
            // A pop is in the trace as its frees. The flag puts the block among its kind, as it was.
            flags: u32::from(block.is_pinned) * GPUARENA_HOST + u32::from(block.tag != 0) * GPUARENA_STACK,
            kind: 0,
            label: if block.label == 0 { null() } else { self.names[block.label as usize].as_ptr() },
        }
    }
}

/// A stream of this process for each of the trace's, whose handles would crash a driver.
#[derive(Default)]
struct Streams {
    handles: Vec<Stream>,
    driver: Option<Arc<dyn Driver>>,
}

fn is_universal(stream: Stream) -> bool {
    stream.is_legacy() || stream == Stream::NONE
}

impl Streams {
    fn like(traced: &[Stream], options: &str) -> Result<Self> {
        let mut this = Self::default();
        for &stream in traced.iter().take(MOST_STREAMS) {
            let handle = match &this.driver {
                _ if is_universal(stream) => stream,
                Some(driver) => driver.create_stream()?,
                None => this.driver.insert(driver::open(&Options::resolve(options)?)?).create_stream()?,
            };
            this.handles.push(handle);
        }
        Ok(this)
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        if let Some(driver) = &self.driver {
            self.handles
                .iter()
                .filter(|&&stream| !is_universal(stream))
                .for_each(|&s| driver.destroy_stream(s));
        }
    }
}
