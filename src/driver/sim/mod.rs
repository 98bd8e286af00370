//! A simulated machine for tests. Its GPUs finish work when the test says so, and record whatever would have gone wrong
//! on real ones. It is built only with the feature `sim`, and never ships.
//!
//! It is stricter than a GPU in one way: the legacy stream does not order itself with blocking streams.

mod binding;
mod failures;
mod memory;
mod report;
mod state;
mod timeline;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use self::binding::Binding;
use self::failures::Planned;
use self::memory::Home;
pub use self::report::{Call, Fault, Held, Violation};
use self::state::{Capture, GraphState, State, StreamState, unique_id};
use self::timeline::{Clock, QueueId, Use};
use super::host::per_thread_id;
use super::{Capabilities, Device, Driver};
use crate::base::{Address, GIB, Location, Span, Status, Stream};

#[derive(Clone, Debug)]
pub struct Config {
    pub devices: i32,
    /// The memory of each device.
    pub device_bytes: usize,
    /// How much can be pinned.
    pub host_bytes: usize,
    pub capabilities: Capabilities,
    /// Pairs of devices that cannot be peers.
    pub strangers: Vec<(i32, i32)>,
    pub largest_reservation: usize,
    /// How far past a page boundary slabs start. The contract allows any multiple of 256.
    pub slab_offset: usize,
    /// How long a wait for a held stream lasts before it counts as a deadlock.
    pub patience: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: 1,
            device_bytes: 16 * GIB,
            host_bytes: 64 * GIB,
            capabilities: Capabilities::ALL,
            strangers: Vec::new(),
            largest_reservation: usize::MAX,
            slab_offset: 0,
            patience: Duration::from_secs(30),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Context(usize);

/// One reference to a captured graph: the graph itself, or an executable.
#[derive(Debug)]
pub struct Graph(u64);

/// Clones share one machine. Its methods stand for the program's own driver calls, so they are not counted and never
/// made to fail. A default stream means that of the thread's current context.
#[derive(Clone)]
pub struct Machine(Arc<(Mutex<State>, Condvar)>);

/// Keeps a stream's work from finishing. Until it is dropped, a thread that waits for that work really blocks.
pub struct Hold(Machine, QueueId);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.state().timeline.let_go(self.1);
        self.0.0.1.notify_all();
    }
}

impl Default for Machine {
    fn default() -> Self {
        Self::new(Config::default())
    }
}

impl Machine {
    pub fn new(config: Config) -> Self {
        Self(Arc::new((Mutex::new(State::new(config)), Condvar::new())))
    }

    /// Binds to the current context if that is on `device`, else to the device's primary one.
    pub fn driver(&self, device: i32) -> Arc<dyn Driver> {
        let state = self.state();
        let current = state.current().filter(|&context| state.contexts[context].device == device);
        let description = Device {
            backend: "sim",
            ordinal: device,
            name: "simulated GPU".to_owned(),
            total_bytes: state.config.device_bytes,
            capabilities: state.config.capabilities,
        };
        Arc::new(Binding::new(self.clone(), description, current.unwrap_or(state.primaries[device as usize])))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock()
    }

    fn with_stream<T>(&self, handle: Stream, act: impl FnOnce(&mut State, StreamState) -> T) -> T {
        let mut state = self.state();
        let context = state.current_or_first();
        let stream = state.stream(handle, context).expect("the test used a stream that does not exist");
        act(&mut state, stream)
    }

    /// Simulates a wait by the host: blocks while a `Hold` stops the work before `clock`, then finishes that work.
    fn block_until(&self, state: &mut MutexGuard<'_, State>, clock: &Clock) {
        if state.timeline.is_reached(clock) {
            return;
        }
        state.stalls += 1;
        state.blocked_threads += 1;
        let deadline = Instant::now() + state.config.patience;
        if self.0.1.wait_while_until(state, |state| state.timeline.is_held(clock), deadline).timed_out() {
            state.flag(Violation::new(Fault::Deadlock, "the host waited for a stream that stayed held"));
        }
        state.blocked_threads -= 1;
        self.reach(state, clock);
    }

    fn reach(&self, state: &mut State, clock: &Clock) {
        state.timeline.finish(clock);
        state.bury_graphs();
        self.0.1.notify_all();
    }
}

/// Contexts and streams.
impl Machine {
    pub fn primary_context(&self, device: i32) -> Context {
        Context(self.state().primaries[device as usize])
    }

    /// Creates a context, without making it current.
    pub fn create_context(&self, device: i32) -> Context {
        Context(self.state().create_context(device))
    }

    /// Finishes the context's work, and destroys its streams and slabs. For a primary context this is a reset.
    pub fn destroy_context(&self, context: Context) {
        self.state().destroy_context(context.0);
        self.0.1.notify_all();
    }

    pub fn set_context(&self, context: Context) {
        self.state().set_current(context.0);
    }

    pub fn set_device(&self, device: i32) {
        self.set_context(self.primary_context(device));
    }

    pub fn current_context(&self) -> Option<Context> {
        self.state().current().map(Context)
    }

    /// Creates a non-blocking stream in the current context. Like a driver, it reuses the last destroyed handle.
    pub fn create_stream(&self) -> Stream {
        let state = &mut *self.state();
        state.create_stream(state.current_or_first(), false)
    }

    /// While one of these captures, calls on the legacy stream and on the whole context are refused.
    pub fn create_blocking_stream(&self) -> Stream {
        let state = &mut *self.state();
        state.create_stream(state.current_or_first(), true)
    }

    /// The stream's queued work keeps running.
    pub fn destroy_stream(&self, stream: Stream) {
        self.state().destroy_stream(stream);
    }
}

/// Work.
impl Machine {
    /// Queues or captures work that uses a range for the block `owner`. Work for one owner never races with itself. The
    /// call is slow if other streams have much unfinished work that is not ordered before it.
    pub fn launch(&self, stream: Stream, start: Address, size: usize, owner: u64) {
        let used = Use { start, size, owner };
        self.with_stream(stream, |state, stream| state.launch(used, stream));
    }

    /// Simulates an immediate access to pinned memory by the CPU.
    pub fn touch(&self, start: Address, size: usize, owner: u64) {
        self.state().run(Use { start, size, owner }, None);
    }

    /// Sets the number that stands for the contents of 2 MiB of a page. It starts as 0, and copies carry it along.
    pub fn set_mark(&self, address: Address, mark: u64) {
        *self.state().memory.mark(address).expect("the test marked an address without a page") = mark;
    }

    /// Returns the physical memory behind `size` bytes from `start`. Two mappings of a page give the same answer.
    pub fn physical(&self, start: Address, size: usize) -> Vec<Span> {
        self.state().memory.physical(Span::at(start, size))
    }

    /// Like `physical`, but for all of each page that the bytes touch.
    pub fn physical_pages(&self, start: Address, size: usize) -> Vec<Span> {
        let memory = &self.state().memory;
        memory.physical(memory.whole_pages(Span::at(start, size)))
    }

    /// `None` where no page is mapped.
    pub fn mark(&self, address: Address) -> Option<u64> {
        self.state().memory.mark(address).copied()
    }

    /// Makes later work on `waiter` wait for the work queued on `earlier`, as an event of the program would.
    pub fn order(&self, earlier: Stream, waiter: Stream) {
        let clock = self.with_stream(earlier, |state, stream| state.timeline.end_of(stream.queue));
        self.with_stream(waiter, |state, stream| state.timeline.order_after(stream.queue, &clock));
    }

    /// Finishes the stream's work and all that it waits for, held or not.
    pub fn finish(&self, stream: Stream) {
        self.with_stream(stream, |state, stream| self.reach(state, &state.timeline.end_of(stream.queue)));
    }

    pub fn finish_all(&self) {
        let state = &mut *self.state();
        self.reach(state, &state.timeline.end_of_contexts(|_| true));
    }

    /// Finishes the oldest work of the busy stream that `choice` picks, and the work that it waits for. Returns false
    /// if all work is finished or held.
    pub fn step(&self, choice: u64) -> bool {
        let mut state = self.state();
        state.timeline.next_step(choice).map(|clock| self.reach(&mut state, &clock)).is_some()
    }

    /// Runs `body` as a stream's host function: the driver refuses this thread's calls meanwhile.
    pub fn in_host_function<T>(&self, body: impl FnOnce() -> T) -> T {
        self.state().in_host_functions.push(per_thread_id());
        let result = body();
        self.state().in_host_functions.retain(|&thread| thread != per_thread_id());
        result
    }

    /// Makes the stream's work, present and later, wait for the host.
    #[must_use = "the stream is let go when the hold is dropped"]
    pub fn hold(&self, stream: Stream) -> Hold {
        self.with_stream(stream, |state, stream| {
            state.timeline.hold(stream.queue);
            Hold(self.clone(), stream.queue)
        })
    }
}

/// Graphs.
impl Machine {
    pub fn begin_capture(&self, handle: Stream) {
        self.with_stream(handle, |state, stream| {
            assert!(
                !handle.is_legacy() && state.capture_of(stream).is_none(),
                "this stream cannot begin a capture"
            );
            let id = unique_id();
            state.captures.push(Capture { id, stream, is_spoilt: false });
            state.graphs.insert(id, GraphState { references: 1, ..GraphState::default() });
        });
    }

    /// Returns `None` if a call invalidated the capture.
    pub fn end_capture(&self, stream: Stream) -> Option<Graph> {
        self.with_stream(stream, |state, stream| {
            let index = state.captures.iter().position(|capture| capture.stream.id == stream.id);
            let capture = state.captures.remove(index.expect("this stream is not capturing"));
            if capture.is_spoilt {
                state.graphs.remove(&capture.id).inspect(|graph| graph.life.end());
            }
            (!capture.is_spoilt).then_some(Graph(capture.id))
        })
    }

    pub fn instantiate(&self, graph: &Graph) -> Graph {
        self.state().graphs.entry(graph.0).and_modify(|graph| graph.references += 1);
        Graph(graph.0)
    }

    pub fn destroy_graph(&self, graph: Graph) {
        let state = &mut *self.state();
        state.graphs.entry(graph.0).and_modify(|graph| graph.references -= 1);
        state.dying.extend((state.graphs[&graph.0].references == 0).then_some(graph.0));
        state.bury_graphs();
    }

    /// As on a GPU, the launches of one graph run one after another.
    pub fn launch_graph(&self, graph: &Graph, stream: Stream) {
        self.with_stream(stream, |state, stream| {
            state.timeline.order_after(stream.queue, &state.graphs[&graph.0].launches);
            for used in state.graphs[&graph.0].work.clone() {
                state.run(used, Some(stream));
            }
            state
                .graphs
                .entry(graph.0)
                .and_modify(|graph| graph.launches = state.timeline.end_of(stream.queue));
        });
    }
}

/// Failures.
impl Machine {
    /// Lets `passing` calls succeed, then fails one. Calls that give memory back, or cannot fail, are not counted.
    /// `OutOfMemory` becomes `Driver` for a call that takes no memory.
    pub fn fail_after(&self, passing: u64, status: Status) {
        self.state().failures.planned = Some(Planned { kind: None, to_pass: passing, status });
    }

    /// Like `fail_after`, but counts and fails only calls of one kind.
    pub fn fail_call_after(&self, kind: Call, passing: u64, status: Status) {
        self.state().failures.planned = Some(Planned { kind: Some(kind), to_pass: passing, status });
    }

    /// Makes the planned failure last: from then on `fail_allocations` is in effect, and `record` fails too.
    pub fn keep_failing(&self) {
        let failures = &mut self.state().failures;
        (failures.is_lasting, failures.lacks_events) = (true, true);
    }

    /// Cancels the planned failure. Returns true if it had not happened yet.
    pub fn cancel_failure(&self) -> bool {
        self.state().failures.planned.take().is_some()
    }

    /// While set, every call of `Call::TAKING` is out of memory.
    pub fn fail_allocations(&self, fail: bool) {
        self.state().failures.is_exhausted = fail;
    }
}

/// What happened.
impl Machine {
    pub fn calls(&self, kind: Call) -> u64 {
        self.state().failures.counts[kind as usize]
    }

    pub fn total_calls(&self) -> u64 {
        self.state().failures.counts.iter().sum()
    }

    /// Calls that take, map, unmap or return memory.
    pub fn mapping_calls(&self) -> u64 {
        Call::TAKING.into_iter().chain(Call::RETURNING).map(|kind| self.calls(kind)).sum()
    }

    /// How often the host waited for work that had not finished.
    pub fn stalls(&self) -> u64 {
        self.state().stalls
    }

    /// Threads that wait for a held stream right now.
    pub fn blocked_threads(&self) -> usize {
        self.state().blocked_threads
    }

    pub fn unfinished_work(&self) -> usize {
        self.state().timeline.unfinished()
    }

    pub fn spoilt_captures(&self) -> usize {
        self.state().spoilt_captures
    }

    pub fn held(&self) -> Held {
        let state = self.state();
        Held { events: state.events.len(), ..state.memory.held() }
    }

    /// Physical bytes taken from `device`, or pinned.
    pub fn used_bytes(&self, device: i32, location: Location) -> usize {
        self.state().memory.used(Home::new(location, device))
    }

    /// `None` where nothing is mapped.
    pub fn location_of(&self, address: Address) -> Option<Location> {
        let home = self.state().memory.home_of(address)?;
        Some(if home == Home::Host { Location::Host } else { Location::Device })
    }

    pub fn take_violations(&self) -> Vec<Violation> {
        std::mem::take(&mut self.state().violations)
    }

    /// Asserts that there was no violation, and that no capture was invalidated.
    #[track_caller]
    pub fn assert_clean(&self) {
        let violations: Vec<_> = self.take_violations().iter().map(Violation::to_string).collect();
        assert!(violations.is_empty(), "on a GPU this would have gone wrong:\n{}", violations.join("\n"));
        assert_eq!(self.spoilt_captures(), 0, "captures were spoilt");
    }

    /// Like `assert_clean`, and also asserts that everything was given back.
    #[track_caller]
    pub fn assert_no_leaks(&self) {
        self.assert_clean();
        assert_eq!(self.held(), Held::default(), "something was not given back");
    }
}
