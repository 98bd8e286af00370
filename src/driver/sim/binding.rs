//! `Driver` for one context of the simulated machine.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use parking_lot::{Mutex, MutexGuard};

use super::Machine;
use super::memory::{Access, Home};
use super::report::{Call, Fault, Violation};
use super::state::{State, StreamState, unique_id};
use super::timeline::{Clock, Use};
use crate::base::{Address, Bytes, Error, Location, Result, Status, Stream};
use crate::driver::contract::foreign_stream;
use crate::driver::gone::GraphLife;
use crate::driver::{
    AccessFlags, CaptureWatch, Device, Driver, Event, GoneList, Identity, PAGE, PageHandle, in_host_function,
};

pub(super) struct Binding {
    machine: Machine,
    device: Device,
    context: usize,
    /// Locked only under the machine's lock.
    reach: Mutex<Reach>,
    /// This replaces the process-wide counter, since each simulated machine has its own RAM.
    pinning: AtomicUsize,
}

struct Reach {
    devices: Access,
    adopted: Vec<usize>,
}

impl Binding {
    pub fn new(machine: Machine, device: Device, context: usize) -> Self {
        let reach = Reach { devices: Access::device(device.ordinal), adopted: vec![context] };
        Self { machine, device, context, reach: Mutex::new(reach), pinning: AtomicUsize::new(0) }
    }

    /// Counts a call and locks the machine, or fails as planned. `enter` also requires a living context.
    fn admit(&self, call: Call) -> Result<MutexGuard<'_, State>> {
        let mut state = self.machine.state();
        state.failures.admit(call)?;
        if state.is_in_host_function() {
            return Err(in_host_function());
        }
        Ok(state)
    }

    fn enter(&self, call: Call) -> Result<MutexGuard<'_, State>> {
        let state = self.admit(call)?;
        if !state.contexts[self.context].is_alive {
            return Err(Error::new(
                Status::ContextLost,
                "the pool's context was destroyed; create a new pool",
            ));
        }
        Ok(state)
    }

    fn home(&self, location: Location) -> Home {
        Home::new(location, self.device.ordinal)
    }

    fn access(&self, location: Location) -> Access {
        if location == Location::Host { Access::ALL } else { self.reach.lock().devices }
    }

    fn room(&self, state: &State, location: Location) -> usize {
        let total =
            if location == Location::Host { state.config.host_bytes } else { state.config.device_bytes };
        total - state.memory.used(self.home(location))
    }

    fn require_room(&self, state: &State, size: usize, location: Location) -> Result<()> {
        if size > self.room(state, location) {
            return Err(Error::new(
                Status::OutOfMemory,
                format!("the simulated driver has not {} left", Bytes(size)),
            ));
        }
        Ok(())
    }

    fn add_context(&self, context: usize) {
        let adopted = &mut self.reach.lock().adopted;
        if !adopted.contains(&context) {
            adopted.push(context);
        }
    }

    /// Starts a context-wide call, and returns the contexts covered: the primary and adopted ones, as on a GPU.
    fn cover(&self, state: &mut State, location: Location) -> Result<Vec<usize>> {
        let access = self.access(location);
        let mut contexts = [&self.reach.lock().adopted[..], &state.primaries].concat();
        contexts.sort_unstable();
        contexts.dedup();
        contexts.retain(|&index| {
            let context = &state.contexts[index];
            context.is_alive && access.includes(Access::device(context.device))
        });
        state.refuse_blocking_capture(&contexts)?;
        state.spoil_captures(|stream| contexts.contains(&stream.context));
        Ok(contexts)
    }

    /// Looks up a stream that is about to record or wait. That invalidates a capture on it, and is a violation.
    fn ordering_stream(&self, state: &mut State, handle: Stream) -> Result<StreamState> {
        let stream = state.stream(handle, self.context)?;
        if handle.is_legacy() {
            state.refuse_blocking_capture(&[self.context])?;
        }
        state.spoil_captures(|other| other.id == stream.id);
        state.require(state.capture_of(stream).is_none(), "a capturing stream recorded or waited")?;
        Ok(stream)
    }
}

impl State {
    fn new_event(&mut self, clock: Clock) -> Event {
        let event = Event(unique_id());
        self.events.insert(event, clock);
        event
    }

    fn event(&mut self, event: Event) -> Result<Clock> {
        let clock = self.events.get(&event).cloned();
        clock.ok_or_else(|| self.flag(Violation::new(Fault::DeadHandle, format!("{event:?} does not exist"))))
    }

    fn check_idle(&mut self, start: Address, size: usize) {
        if let Some(used) = self.timeline.user_of(start, size) {
            let message = format!("{start}..{} was taken from under unfinished work on {used}", start + size);
            self.flag(Violation::new(Fault::UnmappedInUse, message));
        }
    }
}

impl Driver for Binding {
    fn works_unaided(&self) -> bool {
        false
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn free_bytes(&self) -> Result<usize> {
        Ok(self.room(&*self.enter(Call::FreeBytes)?, Location::Device))
    }

    fn free_host_bytes(&self) -> Option<usize> {
        Some(self.room(&self.machine.state(), Location::Host))
    }

    fn pinning(&self) -> &AtomicUsize {
        &self.pinning
    }

    fn is_lost(&self) -> bool {
        let state = self.machine.state();
        !state.contexts[self.context].is_alive && !state.is_in_host_function()
    }

    fn is_in_host_function(&self) -> bool {
        self.machine.state().is_in_host_function()
    }

    fn enable_peer(&self, peer: i32) -> Result<()> {
        let mut state = self.enter(Call::EnablePeer)?;
        let own = self.device.ordinal;
        if !(0..state.config.devices).contains(&peer) {
            return Err(Error::new(Status::NoDevice, format!("there is no device {peer}")));
        }
        if state.config.strangers.iter().any(|&pair| pair == (own, peer) || pair == (peer, own)) {
            return Err(Error::new(
                Status::Unsupported,
                format!("device {peer} cannot be a peer of device {own}"),
            ));
        }
        self.reach.lock().devices.add(Access::device(peer));
        state.memory.open_slabs(self.context, Access::device(peer));
        Ok(())
    }

    fn reserve(&self, size: usize, alignment: usize) -> Result<Address> {
        let mut state = self.enter(Call::Reserve)?;
        state.require(self.device.capabilities.virtual_memory, "reserve without virtual memory")?;
        state.require(size > 0 && size.is_multiple_of(PAGE), "reserve of other than whole pages")?;
        state.require(alignment == 0 || alignment.is_power_of_two(), "reserve at an odd alignment")?;
        if size > state.config.largest_reservation {
            return Err(Error::new(
                Status::OutOfMemory,
                format!("the simulated driver will not reserve {}", Bytes(size)),
            ));
        }
        state.memory.reserve(size, alignment)
    }

    unsafe fn unreserve(&self, start: Address, size: usize) -> Result<()> {
        let mut state = self.admit(Call::Unreserve)?;
        state.memory.unreserve(start, size).map_err(|violation| state.flag(violation))
    }

    fn create_page(&self, size: usize, location: Location) -> Result<PageHandle> {
        let mut state = self.enter(Call::CreatePage)?;
        let can = self.device.capabilities;
        let is_offered = can.virtual_memory && (location == Location::Device || can.host_pages);
        state.require(is_offered, "create_page of a kind that the backend lacks")?;
        state.require(size > 0 && size.is_multiple_of(PAGE), "create_page of an odd size")?;
        self.require_room(&state, size, location)?;
        Ok(state.memory.create_page(size, self.home(location)))
    }

    fn release_page(&self, page: PageHandle) -> Result<()> {
        let mut state = self.admit(Call::ReleasePage)?;
        state.memory.release_page(page).map_err(|violation| state.flag(violation))
    }

    unsafe fn map(&self, start: Address, size: usize, page: PageHandle) -> Result<()> {
        let mut state = self.enter(Call::Map)?;
        state.memory.map(start, size, page).map_err(|violation| state.flag(violation))
    }

    unsafe fn unmap(&self, start: Address, size: usize) -> Result<()> {
        let mut state = self.admit(Call::Unmap)?;
        state.check_idle(start, size);
        state.memory.unmap(start, size).map_err(|violation| state.flag(violation))
    }

    unsafe fn set_access(&self, start: Address, size: usize, location: Location) -> Result<()> {
        let mut state = self.enter(Call::SetAccess)?;
        let outcome = state.memory.set_access(start, size, self.home(location), self.access(location));
        outcome.map_err(|violation| state.flag(violation))
    }

    unsafe fn set_host_access(&self, start: Address, size: usize, access: AccessFlags) -> Result<()> {
        let mut state = self.enter(Call::SetAccess)?;
        let access = self.access(access.reach()).with_cpu(access.cpu);
        let outcome = state.memory.set_access(start, size, Home::Host, access);
        outcome.map_err(|violation| state.flag(violation))
    }

    fn allocate_slab(&self, size: usize, location: Location) -> Result<Address> {
        let mut state = self.enter(Call::AllocateSlab)?;
        state.require(size > 0, "allocate_slab of nothing")?;
        self.require_room(&state, size, location)?;
        let offset = state.config.slab_offset;
        state.memory.allocate_slab(size, offset, self.home(location), self.context, self.access(location))
    }

    unsafe fn free_slab(&self, start: Address, size: usize, location: Location) -> Result<()> {
        let mut state = self.admit(Call::FreeSlab)?;
        let queued = state.timeline.end_of_contexts(|context| context == self.context);
        self.machine.block_until(&mut state, &queued);
        if !state.contexts[self.context].is_alive {
            return Ok(());
        }
        state.check_idle(start, size);
        state.memory.free_slab(start, size, self.home(location)).map_err(|violation| state.flag(violation))
    }

    fn create_stream(&self) -> Result<Stream> {
        Ok(self.enter(Call::CreateStream)?.create_stream(self.context, false))
    }

    fn destroy_stream(&self, stream: Stream) {
        let mut state = self.machine.state();
        if state.contexts[self.context].is_alive {
            state.destroy_stream(stream);
        }
    }

    unsafe fn fill(&self, _: Address, _: usize, _: u8, _: Stream) -> Result<()> {
        Err(no_contents())
    }

    unsafe fn read(&self, _: Address, _: &mut [u8], _: Stream) -> Result<()> {
        Err(no_contents())
    }

    unsafe fn copy(&self, to: Address, from: Address, size: usize, handle: Stream) -> Result<()> {
        let mut state = self.enter(Call::Copy)?;
        let (stream, owner) = (state.stream(handle, self.context)?, u64::MAX - unique_id());
        [from, to].into_iter().for_each(|start| state.launch(Use { start, size, owner }, stream));
        for offset in (0..size).step_by(PAGE) {
            let mark = state.memory.mark(from + offset).map_or(0, |mark| *mark);
            state.memory.mark(to + offset).into_iter().for_each(|copied| *copied = mark);
        }
        Ok(())
    }

    fn drain(&self, handle: Stream) -> Result<()> {
        let mut state = self.enter(Call::Wait)?;
        let stream = self.ordering_stream(&mut state, handle)?;
        let queued = state.timeline.end_of(stream.queue);
        self.machine.block_until(&mut state, &queued);
        Ok(())
    }

    fn identify(&self, handle: Stream) -> Result<Identity> {
        let mut state = self.admit(Call::Identify)?;
        state.require(!handle.is_legacy(), "identify of the legacy stream")?;
        let stream = state.stream(handle, self.context)?;
        Ok(match state.capture_of(stream) {
            Some(capture) => Identity::Capturing(capture),
            None if self.device.capabilities.stream_ids => Identity::Id(stream.id),
            None => Identity::Anonymous,
        })
    }

    fn adopt(&self, handle: Stream) -> Result<()> {
        let mut state = self.enter(Call::Adopt)?;
        let stream = state.stream(handle, self.context)?;
        let is_capturing = state.capture_of(stream).is_some();
        state.require(!is_capturing, "adopt of a capturing stream")?;
        let (theirs, ours) = (state.contexts[stream.context].device, self.device.ordinal);
        if !self.access(Location::Device).includes(Access::device(theirs)) {
            return Err(foreign_stream(theirs, ours));
        }
        self.add_context(stream.context);
        Ok(())
    }

    fn is_other_context_current(&self) -> bool {
        self.machine.state().current().is_some_and(|current| current != self.context)
    }

    fn adopt_current_context(&self) {
        let mut state = self.machine.state();
        state.failures.count(Call::AdoptCurrentContext);
        if let Some(context) = state.current() {
            self.add_context(context);
        }
    }

    fn watch_capture(&self, handle: Stream) -> Result<Box<dyn CaptureWatch>> {
        let mut state = self.enter(Call::WatchCapture)?;
        let stream = state.stream(handle, self.context)?;
        let Some(capture) = state.capture_of(stream) else {
            return Err(state
                .flag(Violation::new(Fault::Rejected, "watch_capture of a stream that is not capturing")));
        };
        Ok(Box::new(Watch {
            machine: self.machine.clone(),
            capture,
            life: state.graphs[&capture].life.clone(),
        }))
    }

    fn is_legacy_stream_idle(&self) -> Result<bool> {
        let mut state = self.enter(Call::IsIdle)?;
        let stream = self.ordering_stream(&mut state, Stream::LEGACY)?;
        Ok(state.timeline.is_reached(&state.timeline.end_of(stream.queue)))
    }

    fn record(&self, handle: Stream) -> Result<Event> {
        let mut state = self.enter(Call::Record)?;
        let stream = self.ordering_stream(&mut state, handle)?;
        let clock = state.timeline.end_of(stream.queue);
        Ok(state.new_event(clock))
    }

    fn record_all(&self, location: Location) -> Result<Vec<Event>> {
        let mut state = self.enter(Call::RecordAll)?;
        let events = self.cover(&mut state, location)?.into_iter().map(|context| {
            let clock = state.timeline.end_of_contexts(|other| other == context);
            state.new_event(clock)
        });
        Ok(events.collect())
    }

    fn synchronize(&self, location: Location) -> Result<()> {
        let mut state = self.enter(Call::Synchronize)?;
        let contexts = self.cover(&mut state, location)?;
        let queued = state.timeline.end_of_contexts(|context| contexts.contains(&context));
        self.machine.block_until(&mut state, &queued);
        Ok(())
    }

    fn is_complete(&self, event: Event) -> Result<bool> {
        let mut state = self.enter(Call::IsComplete)?;
        let clock = state.event(event)?;
        Ok(state.timeline.is_reached(&clock))
    }

    fn wait(&self, event: Event) -> Result<()> {
        let mut state = self.enter(Call::Wait)?;
        let clock = state.event(event)?;
        self.machine.block_until(&mut state, &clock);
        Ok(())
    }

    fn stream_wait(&self, handle: Stream, event: Event) -> Result<()> {
        let mut state = self.enter(Call::StreamWait)?;
        let stream = self.ordering_stream(&mut state, handle)?;
        let clock = state.event(event)?;
        state.timeline.order_after(stream.queue, &clock);
        Ok(())
    }

    fn let_run(&self, event: Event) {
        let mut state = self.machine.state();
        if let Some(clock) = state.event(event).ok().filter(|clock| !state.timeline.is_held(clock)) {
            self.machine.block_until(&mut state, &clock);
        }
    }

    fn recycle(&self, event: Event) {
        let mut state = self.machine.state();
        state.failures.count(Call::Recycle);
        if state.events.remove(&event).is_none() {
            state.flag(Violation::new(Fault::DeadHandle, format!("{event:?} was recycled twice")));
        }
    }
}

fn no_contents() -> Error {
    Error::new(Status::Unsupported, "simulated memory has no contents; use the host backend")
}

struct Watch {
    machine: Machine,
    capture: u64,
    life: Arc<GraphLife>,
}

impl CaptureWatch for Watch {
    fn is_open(&self) -> bool {
        self.machine.state().captures.iter().any(|capture| capture.id == self.capture)
    }

    fn is_gone(&self) -> bool {
        self.machine.state().failures.count(Call::IsGone);
        self.life.is_over()
    }

    fn tell_when_gone(&self, list: &GoneList, id: u64) -> bool {
        self.life.tell_when_over(list, id);
        true
    }
}
