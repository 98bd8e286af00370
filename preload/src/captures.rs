//! Follows the program's graph captures, so that the pools can be left alone while one is open.
//!
//! A pool may wait for a whole context, which spoils every capture in that context, in any capture mode. The driver's
//! own allocations and frees do not always spoil one.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::Duration;

use gpuarena_gpu_sys::{Code, Contexts, Handle, SUCCESS, Stream};
use parking_lot::Mutex;

use crate::{cuda, process};

/// The number of captures that are open or about to begin, plus `PAUSE` for each pause.
static OPEN: AtomicUsize = AtomicUsize::new(0);
const PAUSE: usize = 1 << 32;
const NAP: Duration = Duration::from_micros(10);
/// Counts the live `NoCapture`s. Threads use different counters, so that they do not share a cache line.
static HOLDERS: [Counter; 64] = [const { Counter(AtomicUsize::new(0)) }; 64];
/// The open captures, each with its stream's context.
static ORIGINS: Mutex<BTreeMap<Origin, Option<Handle>>> = Mutex::new(BTreeMap::new());

#[repr(align(128))]
struct Counter(AtomicUsize);

fn this_threads_counter() -> &'static AtomicUsize {
    static THREADS: AtomicUsize = AtomicUsize::new(0);
    thread_local! {
        static MINE: Cell<Option<&'static AtomicUsize>> = const { Cell::new(None) };
    }
    MINE.get().unwrap_or_else(|| {
        let counter = &HOLDERS[THREADS.fetch_add(1, Relaxed) % HOLDERS.len()].0;
        MINE.set(Some(counter));
        counter
    })
}

/// What a capture records into. Each kind has its own call to end it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Graph,
    /// A command list of a graphics API, which CUDA calls CIG.
    Graphics,
}

/// The stream on which a capture began.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Origin {
    stream: Stream,
    kind: Kind,
    /// The thread and context, if `stream` is the per-thread handle, which names a different stream in each of them.
    owner: Option<(libc::pthread_t, Option<Handle>)>,
}

impl Origin {
    fn new(stream: Stream, kind: Kind) -> Self {
        // SAFETY: no precondition.
        let owner = || (unsafe { libc::pthread_self() }, cuda::driver().current());
        Self { stream, kind, owner: (stream == Stream::PER_THREAD).then(owner) }
    }

    /// Records an open capture. If the stream already has a record, the driver ended that capture by itself, as it does
    /// when a recapture fails, so it is no longer counted.
    fn record(self, context: Option<Handle>) {
        if ORIGINS.lock().insert(self, context).is_some() {
            OPEN.fetch_sub(1, SeqCst);
        }
    }
}

/// While this lives, no capture is open and none begins.
pub struct NoCapture(&'static AtomicUsize);

impl NoCapture {
    /// Returns `None` if a capture is open or the pools are paused.
    pub fn get() -> Option<Self> {
        if OPEN.load(SeqCst) > 0 {
            return None;
        }
        // This and `open` each raise their own count and then read the other's, so at least one sees the other.
        let counter = this_threads_counter();
        counter.fetch_add(1, SeqCst);
        Some(Self(counter)).filter(|_| OPEN.load(SeqCst) == 0)
    }

    /// Like `get`, but waits out any pause. It never waits for a capture, which may be this thread's own.
    pub fn after_pauses() -> Option<Self> {
        loop {
            match Self::get() {
                None if process::is_running() && OPEN.load(SeqCst).is_multiple_of(PAUSE) => {
                    std::thread::sleep(NAP)
                }
                got => return got,
            }
        }
    }
}

impl Drop for NoCapture {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Release);
    }
}

/// Makes `NoCapture::get` fail, and waits until the threads that already have one have dropped it.
fn open(weight: usize) {
    OPEN.fetch_add(weight, SeqCst);
    // A host function cannot wait, because those threads may be waiting for it.
    for counter in &HOLDERS {
        while counter.0.load(SeqCst) > 0 && !cuda::driver().is_in_host_function() {
            std::thread::sleep(NAP);
        }
    }
}

/// Keeps all threads out of the pools during `call`, as a capture does.
pub fn pause_pools(call: impl FnOnce() -> Code) -> Code {
    open(PAUSE);
    let code = call();
    OPEN.fetch_sub(PAUSE, SeqCst);
    code
}

pub fn begin(stream: Stream, kind: Kind, real: impl Fn() -> Code) -> Code {
    if !process::enter() {
        return real();
    }
    open(1);
    let context = cuda::context_of(stream.or(Stream::LEGACY), cuda::driver().current()).ok();
    let code = real();
    if code == SUCCESS {
        Origin::new(stream, kind).record(context);
    } else {
        OPEN.fetch_sub(1, SeqCst);
    }
    code
}

/// Ends a capture. Ending a spoilt one returns an error, so after an error the stream is asked whether it still
/// captures.
pub fn end(stream: Stream, real: impl Fn() -> Code) -> Code {
    close(stream, Kind::Graph, real, |code| {
        code == SUCCESS || cuda::unless_fatal(cuda::common().is_capturing(stream.0)) == Ok(false)
    })
}

pub fn end_for_graphics(stream: Stream, real: impl Fn() -> Code) -> Code {
    close(stream, Kind::Graphics, real, |code| code == SUCCESS)
}

pub fn destroy_stream(stream: Stream, real: impl Fn() -> Code) -> Code {
    close(stream, Kind::Graph, || end_for_graphics(stream, &real), |code| code == SUCCESS)
}

fn close(stream: Stream, kind: Kind, real: impl Fn() -> Code, is_over: impl Fn(Code) -> bool) -> Code {
    if OPEN.load(SeqCst) == 0 || process::is_forked() {
        return real();
    }
    // The record is removed before the call, because another thread may then get the handle and begin a capture on it.
    let origin = Origin::new(stream, kind);
    let context = ORIGINS.lock().remove(&origin);
    let code = real();
    match context {
        Some(_) if is_over(code) => _ = OPEN.fetch_sub(1, SeqCst),
        Some(context) => origin.record(context),
        None => {}
    }
    code
}

/// Makes the call that ends `context` and its captures. Their records are removed before the call, as in `close`.
pub fn end_context(context: Handle, real: impl FnOnce() -> Code) -> Code {
    let ending: Vec<_> = ORIGINS.lock().extract_if(.., |_, owner| *owner == Some(context)).collect();
    let code = real();
    if code == SUCCESS {
        OPEN.fetch_sub(ending.len(), SeqCst);
    } else {
        ending.into_iter().for_each(|(origin, context)| origin.record(context));
    }
    code
}
