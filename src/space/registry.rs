//! The stream registry: identifies the stream of a call, gives it an arena, and knows which streams are registered.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::reclaim::Reclaimer;
use crate::arena::{Arena, Arenas, Bound, Pressure};
use crate::base::{Error, Location, Result, Status, Stream};
use crate::blocks::Blocks;
use crate::driver::Identity;
use crate::fence::{Capture, Fences, StreamKey, ThreadToken};

/// Beyond this many arenas, a pool makes one only for a stream that has come back after losing its own. The pool cannot
/// see a stream end, so a program that keeps replacing its streams would otherwise leave memory in ever more arenas.
const USUAL_ARENAS: usize = 128;

pub(super) enum Caller<'a> {
    NoStream,
    Stream(Bound<'a>),
    /// The capture, and a handle that tells this stream from the capture's other streams.
    Capturing(Arc<Capture>, Stream),
}

impl<'a> Caller<'a> {
    pub fn bound(&self) -> Option<Bound<'a>> {
        if let Self::Stream(bound) = self { Some(*bound) } else { None }
    }
}

pub(super) struct StreamRegistry {
    location: Location,
    max_idle: Option<usize>,
    blocks: Arc<Blocks>,
    fences: Arc<Fences>,
    /// Each registered stream, with whether its owner has said that it is capturing.
    registered: HashMap<Stream, bool>,
    /// Changes whenever a handle stops being trusted, because the handle may later mean another stream.
    pub era: u64,
    /// The `most_unfenced` that the arenas were last given.
    pub most_unfenced: usize,
    /// For each arena, its count of calls when last seen, and the value of `bindings` when that count last changed.
    activity: Vec<(u64, u64)>,
    bindings: u64,
    /// The streams that have lately lost their arena to another.
    displaced: HashSet<StreamKey>,
}

impl StreamRegistry {
    pub fn new(
        location: Location,
        max_idle: Option<usize>,
        blocks: Arc<Blocks>,
        fences: Arc<Fences>,
    ) -> Self {
        let (registered, era, activity, bindings, displaced) = Default::default();
        Self {
            location,
            max_idle,
            blocks,
            fences,
            registered,
            era,
            most_unfenced: usize::MAX,
            activity,
            bindings,
            displaced,
        }
    }

    pub fn caller<'a>(
        &mut self,
        arenas: &'a Arenas,
        reclaimer: &mut Reclaimer,
        stream: Stream,
    ) -> Result<Caller<'a>> {
        let driver = self.fences.driver();
        if stream == Stream::NONE {
            driver.adopt_current_context();
            return Ok(Caller::NoStream);
        }
        let stream = if stream.is_legacy() { Stream::LEGACY } else { stream };
        let thread = (stream == Stream::PER_THREAD).then(ThreadToken::current).transpose()?;
        let key = if stream.is_legacy() || self.registered.get(&stream) == Some(&false) {
            StreamKey::trusted(stream)
        } else {
            match (driver.identify(stream)?, &thread) {
                (Identity::Id(id), _) => StreamKey::id(id),
                (Identity::Anonymous, Some(thread)) => StreamKey::shared_thread(thread.serial()),
                (Identity::Anonymous, None) => StreamKey::shared_handle(stream),
                (Identity::Capturing(id), _) => {
                    // All per-thread streams have the same handle, so each gets one that is made from its thread.
                    let handle = thread.map_or(stream, |thread| Stream(!1 - thread.serial() as usize));
                    return Ok(Caller::Capturing(self.fences.capture(id, stream)?, handle));
                }
            }
        };
        let known = arenas.of_key(key);
        if known.is_none() || key.is_shared() {
            match driver.adopt(stream) {
                // The stream is another device's. That device reaches pinned memory, and context-wide fences cover it.
                Err(error)
                    if self.location == Location::Host && error.status() == Status::InvalidArgument =>
                {
                    return self.caller(arenas, reclaimer, Stream::NONE);
                }
                other => other?,
            }
        }
        if key.is_id() {
            self.fences.keep_promise(key, stream);
        }
        let arena = known.unwrap_or_else(|| {
            let arena = self.choose_arena(arenas, key);
            reclaimer.retire(arena);
            // While there is one stream, nobody else wants its memory, so it takes no fence until somebody asks.
            let is_alone = arenas.count() == 1 && self.location == Location::Device;
            let fence_threshold = if is_alone { self.max_idle.unwrap_or(usize::MAX) } else { 0 };
            arena.bind(key, stream, thread, fence_threshold, self.most_unfenced);
            arenas.list(key, arena);
            arena
        });
        Ok(Caller::Stream(Bound { arena, stream, key }))
    }

    pub fn register(&mut self, arenas: &Arenas, reclaimer: &mut Reclaimer, stream: Stream) -> Result<()> {
        if stream == Stream::NONE || stream == Stream::PER_THREAD {
            let message = "only a stream with a handle of its own can be registered";
            return Err(Error::new(Status::InvalidArgument, message));
        }
        if stream.is_legacy() || self.registered.contains_key(&stream) {
            return Ok(());
        }
        self.trust(arenas, reclaimer, stream)
    }

    pub fn unregister(&mut self, arenas: &Arenas, reclaimer: &mut Reclaimer, stream: Stream) -> Result<()> {
        if stream.is_legacy() {
            return Ok(());
        }
        match self.registered.remove(&stream).ok_or_else(|| not_registered(stream))? {
            true => self.fences.announce_capture(false),
            false => self.distrust(arenas, reclaimer, stream),
        }
        Ok(())
    }

    pub fn set_capturing(
        &mut self,
        arenas: &Arenas,
        reclaimer: &mut Reclaimer,
        stream: Stream,
        capturing: bool,
    ) -> Result<()> {
        if *self.registered.get(&stream).ok_or_else(|| not_registered(stream))? == capturing {
            return Ok(());
        }
        if capturing {
            self.registered.insert(stream, true);
            self.distrust(arenas, reclaimer, stream);
        } else {
            self.trust(arenas, reclaimer, stream)?;
        }
        self.fences.announce_capture(capturing);
        Ok(())
    }

    /// Returns the declared `streams` other than `own`. Returns `None` if one of them can no longer be told from
    /// another stream, so that only a context-wide fence covers it.
    pub fn fenceable(&self, streams: &[(StreamKey, u64)], own: StreamKey) -> Option<Vec<StreamKey>> {
        let is_certain = |&(key, era): &(StreamKey, u64)| {
            key.is_id() || key.trusted_stream().is_some_and(|stream| stream.is_legacy() || era == self.era)
        };
        let others = streams.iter().map(|&(key, _)| key).filter(|&key| key != own);
        streams.iter().all(is_certain).then(|| others.collect())
    }

    /// Returns the arena for the stream `key`: an orphan, else a new one, else the one that has been quiet the longest.
    fn choose_arena<'a>(&mut self, arenas: &'a Arenas, key: StreamKey) -> &'a Arena {
        self.bindings += 1;
        self.activity.resize(arenas.count(), (0, self.bindings));
        for (arena, (calls, since)) in arenas.iter().zip(&mut self.activity) {
            if std::mem::replace(calls, arena.counters.calls()) != *calls {
                *since = self.bindings;
            }
        }
        let deserves_one = self.displaced.remove(&key) || arenas.count() < USUAL_ARENAS;
        let orphan = arenas.iter().find(|arena| arena.lock().is_orphan());
        orphan.or_else(|| deserves_one.then(|| arenas.make(&self.blocks))?).unwrap_or_else(|| {
            let quietest = arenas.iter().zip(&mut self.activity).min_by_key(|(_, (_, since))| *since);
            let (arena, (_, since)) = quietest.expect("a pool may have at least one arena");
            *since = self.bindings;
            // A stream that stays away longer than this would lose its arena however many there were.
            if self.displaced.len() == arenas.capacity() {
                self.displaced.clear();
            }
            self.displaced.insert(arena.lock().key);
            arena
        })
    }

    /// From now on the stream's handle finds its arena without a driver call.
    fn trust(&mut self, arenas: &Arenas, reclaimer: &mut Reclaimer, stream: Stream) -> Result<()> {
        let Some(Bound { arena, key, .. }) = self.caller(arenas, reclaimer, stream)?.bound() else {
            let message =
                format!("stream {:#x} is being captured; call again after that has ended", stream.0);
            return Err(Error::new(Status::Capturing, message));
        };
        // An arena with a shared key may hold blocks that were freed on another stream, so it keeps that key.
        if !key.is_shared() {
            rekey(arenas, arena, StreamKey::trusted(stream));
        }
        self.registered.insert(stream, false);
        Ok(())
    }

    /// Fences the stream one last time. From then on its handle is checked with the driver, like any other.
    fn distrust(&mut self, arenas: &Arenas, reclaimer: &mut Reclaimer, stream: Stream) {
        self.era += 1;
        let Some(arena) = arenas.of_key(StreamKey::trusted(stream)) else { return };
        match self.fences.driver().identify(stream) {
            Ok(Identity::Id(id)) if arenas.of_key(StreamKey::id(id)).is_none() => {
                arena.lock().fence_if_possible(&self.fences, None, Pressure::Low);
                rekey(arenas, arena, StreamKey::id(id));
            }
            // The capture has begun already, so a fence would become part of its graph. The arena loses its key first,
            // which keeps `retire` from fencing the stream.
            Ok(Identity::Capturing(_)) => {
                arenas.unlist(std::mem::replace(&mut arena.lock().key, StreamKey::NONE));
                reclaimer.retire(arena);
            }
            _ => reclaimer.retire(arena),
        }
    }
}

fn rekey(arenas: &Arenas, arena: &Arena, key: StreamKey) {
    arenas.unlist(std::mem::replace(&mut arena.lock().key, key));
    arenas.list(key, arena);
}

fn not_registered(stream: Stream) -> Error {
    let message = format!("stream {:#x} is not registered with this pool", stream.0);
    Error::new(Status::InvalidArgument, message)
}
