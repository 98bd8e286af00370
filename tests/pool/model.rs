//! Seeded random programs against a shadow model. The machine checks promise 1; the shadow checks overlap, the
//! statistics, and that a request fails, or waits for a kernel that waits for it, only when the limit is really reached.
//!
//! `GPUARENA_MODEL_CALLS=100000000` makes it a soak, and `GPUARENA_MODEL_SEED` starts it elsewhere.

use std::collections::BTreeMap;
use std::time::Duration;

use gpuarena::internal::base::Kind;
use gpuarena::internal::driver::sim::{Fault, Graph, Hold};
use gpuarena::internal::driver::{Capabilities, PAGE};
use gpuarena::internal::tags::Tag;

use crate::rig::*;

const STEPS: u64 = 5000;
const STEPS_PER_VALIDATION: u64 = 50;
const HOST_LIMIT: usize = 64 * MIB;

#[derive(Clone, Copy)]
struct Live {
    buffer: Buffer,
    location: Location,
    /// Its work is ordered before this stream's end. `NONE` once only a context-wide fence covers it.
    stream: Stream,
    /// The stream that it was allocated on, unless other streams have used it since.
    sole_stream: Option<Stream>,
}

struct Program {
    rig: Rig,
    random: fastrand::Rng,
    limit: usize,
    injects_failures: bool,
    /// Most requests are large, so the pool lives at its limit, on views.
    favours_large: bool,
    /// Host fallback is on, and blocks have kinds.
    spills: bool,
    /// Each with whether it is registered.
    streams: Vec<(Stream, bool)>,
    live: BTreeMap<Address, Live>,
    /// The stack blocks of each open scope, freed early or not: an early free may be put off until the pop.
    scopes: Vec<Vec<Live>>,
    late: Vec<Address>,
    capturing: Option<Stream>,
    /// A stream whose work waits for this thread.
    waiting_kernel: Option<Hold>,
    /// Each with the blocks that it may hold. Those of destroyed graphs count until the GPU is next idle.
    graphs: Vec<(Option<Graph>, Vec<Live>)>,
}

impl Program {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let capabilities = Capabilities {
            stream_ids: random.u8(..4) > 0,
            context_events: random.u8(..4) > 0,
            ..Capabilities::ALL
        };
        let (slab_offset, patience) = (256 * random.usize(..2), Duration::ZERO);
        let device_bytes = 32 * GIB;
        let gpu =
            Machine::new(Config { capabilities, slab_offset, patience, device_bytes, ..Config::default() });
        let limit = [96 * MIB, 700 * MIB, 7 * GIB, 96 * MIB, 700 * MIB, 24 * GIB][random.usize(..6)];
        let extras = [
            "pages=slabs,host_pages=slabs",
            "max_arenas=2",
            "max_idle=20MiB",
            "free_waits=true",
            "reserve=40MiB",
            "max_unclean=8MiB",
            "max_page=32MiB",
            // A reserve of more than 3 GiB has large pages.
            if limit > 6 * GIB { "reserve=6GiB,max_page=8MiB" } else { "reserve=90MiB" },
        ];
        let extras: Vec<_> = extras.into_iter().filter(|_| random.u8(..5) == 0).collect();
        let streams =
            [Stream::LEGACY, Stream::PER_THREAD].into_iter().chain((0..3).map(|_| gpu.create_stream()));
        let spills = random.u8(..4) == 0;
        let limits = format!("limit={limit},host_limit={HOST_LIMIT},fallback={spills},ram_headroom=0");
        let rig = Rig::on(gpu.clone(), &format!("{limits},{}", extras.join(",")));
        rig.pool().moves().set_callback(Some(std::sync::Arc::new(|_| {})));
        Self {
            streams: streams.map(|stream| (stream, false)).collect(),
            rig,
            spills,
            injects_failures: random.u8(..3) == 0,
            favours_large: random.u8(..3) == 0,
            random,
            limit,
            live: BTreeMap::new(),
            scopes: Vec::new(),
            late: Vec::new(),
            capturing: None,
            waiting_kernel: None,
            graphs: Vec::new(),
        }
    }

    fn step(&mut self) {
        if self.injects_failures && self.random.u8(..20) == 0 {
            self.rig.gpu.fail_after(
                self.random.u64(..10),
                [Status::Driver, Status::OutOfMemory][self.random.usize(..2)],
            );
        }
        let choice = self.random.u16(..1000);
        match choice {
            0..370 => _ = self.allocate(None),
            370..418 => self.reallocate(),
            418..420 => self.change_limit(),
            420..720 => self.free(),
            720..750 => self.in_host_function(),
            750..758 => self.change_waiting_kernel(),
            758..760 => self.warm_up_and_capture(),
            760..790 => self.share(),
            790..800 if self.spills => self.move_blocks(),
            790..900 => (0..8).for_each(|_| _ = self.rig.gpu.step(self.random.u64(..))),
            900..915 => self.idle(),
            915..935 => self.change_stream(),
            935..960 => self.change_scope(),
            960..975 => {
                self.late.pop().into_iter().for_each(|start| self.rig.try_free(start, Stream::NONE).unwrap())
            }
            975..995 => self.change_graph(),
            995..998 => self.tolerate(self.rig.pool().trim(8 * MIB)),
            _ => self.tolerate(self.rig.pool().trim(0)),
        }
        // Moves and trims wait for the GPU, and so does every free with no stream if the options say so.
        self.check(matches!(choice, 418..420 | 790..800 | 995..) || self.rig.pool().options().free_waits);
    }

    /// Nothing has gone wrong on the machine, and only a call that `may_wait` has waited for the waiting kernel.
    fn check(&self, may_wait: bool) {
        let mut violations = self.rig.gpu.take_violations();
        violations.retain(|violation| !(may_wait && violation.fault == Fault::Deadlock));
        assert!(violations.is_empty(), "{violations:?}");
        self.rig.gpu.assert_clean();
    }

    /// Whether the pool may wait for the GPU to serve `request`: the user asked for that, or it cannot grow.
    fn may_wait_for(&self, request: &Request) -> bool {
        let usage = self.rig.pool().stats(request.location).usage;
        let needed = (request.size + request.alignment).next_multiple_of(PAGE) + 2 * PAGE;
        // A new slab may have popped addresses where the block would start. The request then needs a larger one.
        let tries = if self.rig.pool().has_virtual_memory(request.location) { 1 } else { 2 };
        let is_at_limit = usage.held_bytes + tries * needed > usage.limit_bytes;
        !request.no_wait
            && (is_at_limit || self.injects_failures || self.rig.pool().options().max_unclean.is_some())
    }

    fn change_waiting_kernel(&mut self) {
        let stream = self.running_stream();
        self.waiting_kernel = self.waiting_kernel.take().is_none().then(|| self.rig.gpu.hold(stream));
    }

    /// Frees a block there, as idle if it is, and asks for another.
    fn in_host_function(&mut self) {
        let Some(live) = self.any_live().filter(|live| self.capturing != Some(live.stream)) else { return };
        let (rig, start, way) = (&self.rig, live.buffer.start, self.random.u8(..3));
        rig.gpu.cancel_failure();
        if way == 0 {
            rig.gpu.finish_all();
        } else if let Ok(unused) = rig.request(&Request { no_wait: true, ..Request::new(MIB, live.stream) }) {
            rig.gpu.in_host_function(|| rig.pool().deallocate_idle(unused.start).unwrap());
        }
        let request = Request::new(self.random.usize(1..MIB), Stream::LEGACY);
        rig.gpu.in_host_function(|| {
            match way {
                0 => rig.pool().deallocate_idle(start).unwrap(),
                1 => rig.free(live.buffer, Stream::NONE),
                _ => rig.free(live.buffer, live.stream),
            }
            match rig.request(&request) {
                Ok(block) => rig.free(block, Stream::LEGACY),
                Err(error) => assert_eq!(error.status(), Status::NotPermitted),
            }
        });
        self.live.remove(&start);
    }

    /// A capture that follows its warm-up gets that memory.
    fn warm_up_and_capture(&mut self) {
        if self.capturing.is_some() || self.injects_failures || self.spills {
            return;
        }
        let (request, pool) = (Request::new(self.limit / 2, self.any_stream()), self.rig.pool());
        let (may_wait, warm_up) = (self.may_wait_for(&request), self.rig.request(&request));
        self.check(may_wait);
        let Ok(block) = warm_up else { return };
        self.rig.launch(block, request.stream);
        self.rig.free(block, request.stream);
        self.rig.gpu.finish_all();
        let stream = self.rig.gpu.create_stream();
        self.rig.gpu.begin_capture(stream);
        match self.rig.request(&Request { stream, ..request }) {
            Ok(block) => self.rig.free(block, stream),
            Err(error) => assert!(!pool.has_virtual_memory(Location::Device), "{error}"),
        }
        self.rig.gpu.destroy_graph(self.rig.gpu.end_capture(stream).expect("the capture was spoilt"));
        self.rig.gpu.destroy_stream(stream);
    }

    #[track_caller]
    fn tolerate(&self, result: Result<()>) {
        assert!(result.is_ok() || self.injects_failures, "{result:?}");
    }

    fn move_blocks(&mut self) {
        let evicted = self.random.usize(..HOST_LIMIT);
        match if self.random.bool() {
            self.rig.pool().moves().evict(evicted)
        } else {
            self.rig.pool().moves().promote()
        } {
            Err(error)
                if matches!(
                    error.status(),
                    Status::OutOfMemory | Status::Capturing | Status::Unsupported
                ) => {}
            other => self.tolerate(other.map(drop)),
        }
    }

    fn any_stream(&mut self) -> Stream {
        self.streams[self.random.usize(..self.streams.len())].0
    }

    fn running_stream(&mut self) -> Stream {
        let stream = self.any_stream();
        if self.capturing == Some(stream) { Stream::LEGACY } else { stream }
    }

    fn any_live(&mut self) -> Option<Live> {
        self.live.values().nth(self.random.usize(..self.live.len().max(1))).copied()
    }

    fn allocate(&mut self, on: Option<Stream>) -> Option<Live> {
        let location = if self.random.u8(..8) == 0 { Location::Host } else { Location::Device };
        let limit = if location == Location::Host { HOST_LIMIT } else { self.limit };
        let largest = [16 * KIB, MIB, limit / 40, limit / 6][self.random.usize(..4)];
        let largest = if self.favours_large && self.random.u8(..8) > 0 { limit / 6 } else { largest };
        let user = on.unwrap_or_else(|| self.any_stream());
        let captured = self.capturing == Some(user);
        let request = Request {
            location,
            alignment: if self.random.u8(..10) == 0 { 1 << self.random.u8(..23) } else { 1 },
            stack: !self.scopes.is_empty() && self.random.bool(),
            kind: Kind::ALL
                [self.random.usize(..if self.spills && location == Location::Device { 4 } else { 1 })],
            no_wait: self.random.u8(..20) == 0,
            label: (self.random.u8(..20) == 0).then_some("label"),
            ..Request::new(
                self.random.usize(1..largest),
                if !captured && self.random.u8(..5) == 0 { Stream::NONE } else { user },
            )
        };
        let (may_wait, result) = (self.may_wait_for(&request), self.rig.request(&request));
        self.check(may_wait);
        let buffer = result.inspect_err(|error| self.check_failure(&request, limit, error)).ok()?;
        assert!(buffer.start.is_aligned(request.alignment.max(512)));
        self.check_apart(buffer, location);
        if location == Location::Host {
            self.rig.gpu.touch(buffer.start, buffer.size, buffer.owner);
        }
        self.rig.launch(buffer, user);
        let live = Live { buffer, location, stream: user, sole_stream: Some(user).filter(|_| !captured) };
        self.live.insert(buffer.start, live);
        if request.stack {
            self.scopes.last_mut()?.push(live);
        }
        if captured {
            self.graphs.last_mut()?.1.push(live);
        }
        Some(live)
    }

    /// The new block shares no address and no memory with a live one.
    fn check_apart(&mut self, buffer: Buffer, location: Location) {
        let below = self.live.range(..buffer.start + buffer.size).next_back();
        assert!(below.is_none_or(|(_, other)| !overlap(buffer, other.buffer)), "two live blocks overlap");
        let memory = self.rig.gpu.physical(buffer.start, buffer.size);
        // The addresses of a view say nothing of its memory. Comparing that is slow, so only some blocks are compared.
        let is_checked = self.rig.pool().stats(location).usage.views > 0 && self.random.u8(..8) == 0;
        for other in self.live.values().filter(|_| is_checked) {
            let theirs = self.rig.gpu.physical(other.buffer.start, other.buffer.size);
            assert!(
                theirs.iter().all(|&a| memory.iter().all(|&b| a.intersect(b).is_none())),
                "two blocks share memory"
            );
        }
    }

    /// Most sizes stay near the old one, so that a block grows step by step.
    fn reallocate(&mut self) {
        let candidates = (0..3).filter_map(|_| self.any_live()).collect::<Vec<_>>();
        let Some(old) = candidates.into_iter().max_by_key(|live| live.buffer.size) else { return };
        if old.sole_stream != Some(old.stream) || self.capturing == Some(old.stream) {
            return;
        }
        let (start, stream) =
            (old.buffer.start, if self.random.bool() { old.stream } else { self.running_stream() });
        self.rig.gpu.order(old.stream, stream);
        let size = self.random.usize(old.buffer.size / 2..old.buffer.size * 2).clamp(1, self.limit);
        // The pool may copy the block, and then needs room for all of it.
        let request = Request::new(size, stream);
        let (may_wait, result) =
            (self.may_wait_for(&request), self.rig.pool().reallocate(start, size, stream));
        self.check(may_wait);
        match result {
            Ok(new_start) => {
                self.live.remove(&start);
                let buffer = Buffer { start: new_start, size, ..old.buffer };
                self.check_apart(buffer, Location::Device);
                self.rig.launch(buffer, stream);
                let sole_stream = Some(stream).filter(|_| size != old.buffer.size || stream == old.stream);
                self.live.insert(new_start, Live { buffer, stream, sole_stream, ..old });
            }
            Err(error) => {
                assert_eq!(self.rig.pool().block_info(start).map(|block| block.size), Some(old.buffer.size));
                // A copy may have been queued before the failure.
                self.rig.gpu.order(stream, old.stream);
                if error.status() != Status::Unsupported {
                    self.check_failure(&request, self.limit, &error);
                }
            }
        }
    }

    /// Lowers the limit if the live blocks allow it, and raises it again.
    fn change_limit(&mut self) {
        let (pool, lower) = (self.rig.pool(), self.random.usize(..self.limit));
        let result = pool.set_limit(Location::Device, lower);
        let usage = self.rig.usage();
        assert_eq!(usage.limit_bytes, if result.is_ok() { lower } else { self.limit });
        assert!(usage.held_bytes <= usage.limit_bytes);
        self.rig.gpu.cancel_failure();
        pool.set_limit(Location::Device, self.limit).unwrap();
    }

    fn check_failure(&self, request: &Request, limit: usize, error: &gpuarena::internal::base::Error) {
        if self.injects_failures {
            return;
        }
        assert!(error.is_out_of_memory(), "{error}");
        if request.no_wait
            || self.spills
            || self.capturing.is_some()
            || !self.rig.pool().has_virtual_memory(request.location)
        {
            return;
        }
        let held = self
            .live
            .values()
            .chain(self.scopes.iter().flatten())
            .chain(self.graphs.iter().flat_map(|graph| &graph.1));
        let pages = |Live { buffer, .. }: &Live| self.rig.gpu.physical_pages(buffer.start, buffer.size);
        let mut touched: Vec<_> =
            held.filter(|live| live.location == request.location).flat_map(pages).collect();
        touched.sort_unstable_by_key(|span| span.start);
        let (mut needed, mut counted_to) = (request.size.next_multiple_of(PAGE), Address::NULL);
        for span in touched {
            needed += span.end.max(counted_to) - span.start.max(counted_to);
            counted_to = counted_to.max(span.end);
        }
        assert!(needed > limit / 100 * 99, "{needed} bytes would have served {request:?}: {error}");
    }

    fn free(&mut self) {
        let Some(live) = self.any_live() else { return };
        let other = self.running_stream();
        let stream = match self.random.u8(..4) {
            0 => Stream::NONE,
            1 if live.stream != Stream::NONE && self.capturing != Some(live.stream) => {
                self.rig.gpu.order(live.stream, other);
                other
            }
            _ => live.stream,
        };
        if self.capturing == Some(stream) {
            self.graphs.last_mut().unwrap().1.push(live);
        }
        let is_own =
            live.sole_stream.is_some_and(|own| self.capturing != Some(own)) && self.random.u8(..4) == 0;
        let result = match is_own {
            true => self.rig.pool().deallocate_on_own_stream(live.buffer.start),
            false => self.rig.try_free(live.buffer.start, stream),
        };
        if result.is_ok() {
            self.live.remove(&live.buffer.start);
        }
        self.tolerate(result);
    }

    /// Uses a block on a second stream, and says so.
    fn share(&mut self) {
        let in_a_graph = |live: &Live, graphs: &[(_, Vec<Live>)]| {
            graphs.iter().flat_map(|graph| &graph.1).any(|held| held.buffer.owner == live.buffer.owner)
        };
        let other = self.running_stream();
        let Some(live) = self.any_live().filter(|live| !in_a_graph(live, &self.graphs)) else { return };
        if live.stream != Stream::NONE
            && self.capturing != Some(live.stream)
            && self.rig.pool().record_stream(live.buffer.start, other).is_ok()
        {
            self.rig.gpu.order(live.stream, other);
            self.rig.launch(live.buffer, other);
            self.live.insert(live.buffer.start, Live { sole_stream: None, ..live });
        }
    }

    fn idle(&mut self) {
        self.rig.gpu.finish_all();
        let open = self.capturing.map(|_| self.graphs.pop().unwrap());
        self.graphs.retain(|(graph, _)| graph.is_some());
        self.graphs.extend(open);
        let mut counted = 0;
        for location in [Location::Device, Location::Host] {
            let usage = self.rig.pool().stats(location).usage;
            assert_eq!(usage.held_bytes, self.rig.gpu.used_bytes(0, location));
            assert!(usage.peak_held_bytes <= usage.limit_bytes);
            counted += usage.live_bytes;
        }
        let live: usize = self.live.values().map(|live| live.buffer.size).sum();
        let deferred: usize = self.scopes.iter().flatten().map(|live| live.buffer.size).sum();
        assert!((live..=live + deferred).contains(&counted), "{live} bytes are live, and {counted} counted");
        for &start in self.live.keys() {
            assert_eq!(self.rig.pool().block_info(start).map(|block| block.start), Some(start));
        }
    }

    fn change_stream(&mut self) {
        let at = self.random.usize(2..self.streams.len());
        let (stream, registered) = self.streams[at];
        if self.capturing == Some(stream) {
            return;
        }
        if registered {
            self.rig.pool().unregister_stream(stream).unwrap();
        }
        if self.random.bool() {
            self.rig.gpu.destroy_stream(stream);
            self.live
                .values_mut()
                .filter(|live| live.stream == stream)
                .for_each(|live| live.stream = Stream::NONE);
            self.streams[at].0 = self.rig.gpu.create_stream();
        }
        self.streams[at].1 =
            self.random.bool() && self.rig.pool().register_stream(self.streams[at].0).is_ok();
    }

    fn change_scope(&mut self) {
        if self.scopes.len() < 3 && self.random.bool() {
            self.scopes.push(Vec::new());
            self.rig.pool().push_tag(Tag(1)).unwrap();
        } else if let Some(scope) = self.scopes.pop() {
            self.rig.pool().pop_tag(Tag(1)).unwrap();
            for Live { buffer, .. } in scope {
                if self.live.get(&buffer.start).is_some_and(|live| live.buffer.owner == buffer.owner) {
                    self.live.remove(&buffer.start);
                    self.late.extend(self.random.bool().then_some(buffer.start));
                }
            }
        }
    }

    fn change_graph(&mut self) {
        let at = self.random.usize(..self.graphs.len() + 1);
        if self.capturing.is_some() {
            self.end_capture();
        } else if at == self.graphs.len() {
            self.begin_capture();
        } else if let Some(graph) = self.graphs[at].0.take() {
            let stream = self.any_stream();
            self.rig.gpu.launch_graph(&graph, stream);
            if self.random.bool() {
                self.rig.gpu.destroy_graph(graph)
            } else {
                self.graphs[at].0 = Some(graph)
            }
        }
    }

    fn begin_capture(&mut self) {
        let (stream, registered) = self.streams[self.random.usize(2..self.streams.len())];
        self.rig.gpu.cancel_failure();
        if registered {
            self.rig.pool().set_stream_capturing(stream, true).unwrap();
        }
        self.rig.gpu.begin_capture(stream);
        self.capturing = Some(stream);
        self.graphs.push((None, Vec::new()));
        // From its first request on, the pool knows of the capture.
        self.allocate(Some(stream));
    }

    fn end_capture(&mut self) {
        let Some(stream) = self.capturing.take() else { return };
        self.rig.gpu.cancel_failure();
        self.graphs.last_mut().unwrap().0 =
            Some(self.rig.gpu.end_capture(stream).expect("the capture was spoilt"));
        if self.streams.contains(&(stream, true)) {
            self.rig.pool().set_stream_capturing(stream, false).unwrap();
        }
    }

    /// With everything freed, everything goes back to the driver.
    fn finish(mut self) {
        self.waiting_kernel = None;
        self.end_capture();
        self.rig.gpu.cancel_failure();
        self.graphs
            .drain(..)
            .filter_map(|(graph, _)| graph)
            .for_each(|graph| self.rig.gpu.destroy_graph(graph));
        self.rig.gpu.finish_all();
        self.rig.pool().release_all().unwrap();
        self.rig.pool().trim(0).unwrap();
        for location in [Location::Device, Location::Host] {
            let usage = self.rig.pool().stats(location).usage;
            assert_eq!((usage.live_bytes, usage.allocations), (0, usage.deallocations));
            assert!(usage.held_bytes == 0 || !self.rig.pool().has_virtual_memory(location), "{usage:?}");
        }
    }
}

#[test]
fn random_programs_keep_the_promises() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (wanted, mut calls) = (setting("GPUARENA_MODEL_CALLS", 400_000u64), 0);
    for seed in setting("GPUARENA_MODEL_SEED", 0).. {
        let outcome = std::panic::catch_unwind(|| {
            let mut program = Program::new(seed);
            // A validation visits every address that a view has had, and a large pool has many.
            let steps = STEPS_PER_VALIDATION * if program.limit > GIB { 10 } else { 1 };
            for _ in 0..STEPS / steps {
                (0..steps).for_each(|_| program.step());
                program.rig.pool().validate();
            }
            let of = |location| program.rig.pool().stats(location).usage;
            let calls =
                [Location::Device, Location::Host].map(|at| of(at).allocations + of(at).deallocations);
            program.finish();
            calls[0] + calls[1]
        });
        calls += outcome.unwrap_or_else(|_| panic!("with GPUARENA_MODEL_SEED={seed}"));
        if calls >= wanted {
            println!("{calls} calls, up to seed {seed}");
            break;
        }
    }
}
