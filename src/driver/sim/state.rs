//! The machine's contexts, streams and captures.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Config;
use super::failures::Failures;
use super::memory::{Access, Memory};
use super::report::{Fault, Violation};
use super::timeline::{Clock, QueueId, Timeline, Touch, Use};
use crate::base::{Error, Result, Span, Status, Stream};
use crate::driver::Event;
use crate::driver::gone::GraphLife;
use crate::driver::host::per_thread_id;

const FIRST_HANDLE: usize = 0x1000;
const HANDLE_STRIDE: usize = 0x10;
/// One fault usually causes many more, and the first ones say the most.
const VIOLATIONS_KEPT: usize = 100;

#[derive(Clone, Copy)]
pub(super) struct StreamState {
    pub id: u64,
    pub context: usize,
    pub queue: QueueId,
    /// Whether the legacy stream synchronises with it.
    pub is_blocking: bool,
}

pub(super) struct ContextState {
    pub device: i32,
    pub is_alive: bool,
    legacy: StreamState,
}

pub(super) struct Capture {
    pub id: u64,
    pub stream: StreamState,
    pub is_spoilt: bool,
}

#[derive(Default)]
pub(super) struct GraphState {
    pub work: Vec<Use>,
    /// One for the graph itself, and one for each executable made from it.
    pub references: usize,
    pub launches: Clock,
    pub life: Arc<GraphLife>,
}

#[derive(Default)]
pub(super) struct State {
    pub config: Config,
    pub memory: Memory,
    pub timeline: Timeline,
    pub failures: Failures,
    /// An index is never reused, so that a destroyed context stays destroyed.
    pub contexts: Vec<ContextState>,
    pub primaries: Vec<usize>,
    pub events: HashMap<Event, Clock>,
    pub captures: Vec<Capture>,
    pub graphs: HashMap<u64, GraphState>,
    /// Graphs that have no reference left, and whose launches may still run.
    pub dying: Vec<u64>,
    /// The threads that are running a host function.
    pub in_host_functions: Vec<u64>,
    pub violations: Vec<Violation>,
    pub spoilt_captures: usize,
    pub stalls: u64,
    pub blocked_threads: usize,
    current: HashMap<u64, usize>,
    per_thread: HashMap<(u64, usize), StreamState>,
    handles: Vec<Option<StreamState>>,
    spare_handles: Vec<usize>,
}

/// Returns an id for a stream, capture or event. No two are alike, even on different machines.
pub(super) fn unique_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

impl State {
    pub fn new(config: Config) -> Self {
        let mut state = Self { config, ..Self::default() };
        state.primaries = (0..state.config.devices).map(|device| state.create_context(device)).collect();
        state
    }

    /// Records the violation, and returns the error for the call that caused it.
    pub fn flag(&mut self, violation: Violation) -> Error {
        let error = Error::new(Status::Driver, violation.to_string());
        if self.violations.len() < VIOLATIONS_KEPT {
            self.violations.push(violation);
        }
        error
    }

    pub fn require(&mut self, holds: bool, otherwise: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.flag(Violation::new(Fault::Rejected, otherwise))) }
    }

    pub fn create_context(&mut self, device: i32) -> usize {
        let context = self.contexts.len();
        let legacy = self.new_stream(context, false);
        self.contexts.push(ContextState { device, is_alive: true, legacy });
        context
    }

    /// A destroyed primary context is replaced by a new one, which is current wherever the old one was.
    pub fn destroy_context(&mut self, context: usize) {
        self.timeline.finish(&self.timeline.end_of_contexts(|other| other == context));
        self.bury_graphs();
        self.memory.free_slabs(Some(context));
        self.contexts[context].is_alive = false;
        for index in 0..self.handles.len() {
            if self.handles[index].is_some_and(|stream| stream.context == context) {
                self.destroy_stream(Stream(FIRST_HANDLE + index * HANDLE_STRIDE));
            }
        }
        self.captures.retain(|capture| capture.stream.context != context);
        let device = self.contexts[context].device;
        if self.primaries[device as usize] == context {
            let successor = self.create_context(device);
            self.primaries[device as usize] = successor;
            self.current
                .values_mut()
                .filter(|current| **current == context)
                .for_each(|current| *current = successor);
        }
        self.current.retain(|_, current| *current != context);
    }

    pub fn current(&self) -> Option<usize> {
        self.current.get(&per_thread_id()).copied()
    }

    /// As the runtime does, a thread that has chosen nothing gets the first device.
    pub fn current_or_first(&self) -> usize {
        self.current().unwrap_or(self.primaries[0])
    }

    pub fn set_current(&mut self, context: usize) {
        self.current.insert(per_thread_id(), context);
    }

    fn new_stream(&mut self, context: usize, is_blocking: bool) -> StreamState {
        StreamState { id: unique_id(), context, queue: self.timeline.open(context), is_blocking }
    }

    pub fn create_stream(&mut self, context: usize, is_blocking: bool) -> Stream {
        let index = self.spare_handles.pop().unwrap_or_else(|| {
            self.handles.push(None);
            self.handles.len() - 1
        });
        self.handles[index] = Some(self.new_stream(context, is_blocking));
        Stream(FIRST_HANDLE + index * HANDLE_STRIDE)
    }

    pub fn destroy_stream(&mut self, handle: Stream) {
        let Ok((index, stream)) = self.created_stream(handle) else { return };
        self.handles[index] = None;
        self.spare_handles.push(index);
        self.timeline.close(stream.queue);
    }

    fn created_stream(&mut self, handle: Stream) -> Result<(usize, StreamState)> {
        let offset = handle.0.wrapping_sub(FIRST_HANDLE);
        match self.handles.get(offset / HANDLE_STRIDE) {
            Some(&Some(stream)) if offset.is_multiple_of(HANDLE_STRIDE) => {
                Ok((offset / HANDLE_STRIDE, stream))
            }
            _ => Err(self
                .flag(Violation::new(Fault::DeadHandle, format!("stream {:#x} does not exist", handle.0)))),
        }
    }

    /// Looks up a handle. The legacy stream is that of `context`, as is the per-thread one if no context is current.
    pub fn stream(&mut self, handle: Stream, context: usize) -> Result<StreamState> {
        if handle.is_legacy() {
            return Ok(self.contexts[context].legacy);
        }
        if handle != Stream::PER_THREAD {
            return Ok(self.created_stream(handle)?.1);
        }
        let key = (per_thread_id(), self.current().unwrap_or(context));
        if !self.per_thread.contains_key(&key) {
            let stream = self.new_stream(key.1, true);
            self.per_thread.insert(key, stream);
        }
        Ok(self.per_thread[&key])
    }

    pub fn capture_of(&self, stream: StreamState) -> Option<u64> {
        self.captures.iter().find(|capture| capture.stream.id == stream.id).map(|capture| capture.id)
    }

    /// Ends the dying graphs whose launches have finished.
    pub fn bury_graphs(&mut self) {
        for id in self
            .dying
            .extract_if(.., |id| self.timeline.is_reached(&self.graphs[id].launches))
            .collect::<Vec<_>>()
        {
            self.graphs.remove(&id).inspect(|graph| graph.life.end());
        }
    }

    pub fn is_in_host_function(&self) -> bool {
        self.in_host_functions.contains(&per_thread_id())
    }

    pub fn spoil_captures(&mut self, chosen: impl Fn(&StreamState) -> bool) {
        for capture in
            self.captures.iter_mut().filter(|capture| !capture.is_spoilt && chosen(&capture.stream))
        {
            capture.is_spoilt = true;
            self.spoilt_captures += 1;
        }
    }

    /// Fails if a blocking stream is capturing. A real backend sees only such captures, through the legacy stream.
    pub fn refuse_blocking_capture(&self, contexts: &[usize]) -> Result<()> {
        if self
            .captures
            .iter()
            .any(|capture| capture.stream.is_blocking && contexts.contains(&capture.stream.context))
        {
            return Err(Error::new(
                Status::Capturing,
                "a blocking stream is capturing; end the capture first",
            ));
        }
        Ok(())
    }

    /// Checks a use of memory by the stream `on` and queues it. With `None` it only checks a use by the CPU.
    pub fn run(&mut self, used: Use, on: Option<StreamState>) {
        let user = on.map_or(Access::CPU, |stream| Access::device(self.contexts[stream.context].device));
        let who = || on.map_or("the CPU".to_owned(), |stream| format!("the stream with id {}", stream.id));
        if !self.memory.is_accessible(used.start, used.size, user) {
            self.flag(Violation::new(Fault::Inaccessible, format!("{} cannot reach {used}", who())));
        }
        let touch = Touch { used, physical: self.memory.physical(Span::at(used.start, used.size)) };
        if let Some(earlier) = self.timeline.race(&touch, on.map(|stream| stream.queue)) {
            let message = format!("{} uses {used} under unfinished work on {earlier}", who());
            self.flag(Violation::new(Fault::Race, message));
        }
        if let Some(stream) = on {
            self.timeline.push(stream.queue, touch);
        }
    }

    /// Queues work on `stream`, or adds it to the graph that the stream is capturing.
    pub fn launch(&mut self, used: Use, stream: StreamState) {
        match self.capture_of(stream) {
            Some(capture) => self.graphs.entry(capture).or_default().work.push(used),
            None => self.run(used, Some(stream)),
        }
    }
}
