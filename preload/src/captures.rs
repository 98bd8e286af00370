//! Follows the program's graph captures. Waiting for a whole context spoils every capture in it, in any mode,
//! where the driver's own allocations and frees may not. So the pools are left alone while one is open.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;

use crate::cuda::{self, Code, Handle, SUCCESS, Stream};
use crate::process;

/// Captures that are open or about to be, plus `PAUSE` for each pause.
static OPEN: AtomicUsize = AtomicUsize::new(0);
const PAUSE: usize = 1 << 32;
const NAP: Duration = Duration::from_micros(10);
/// Threads that hold a `NoCapture`.
static INSIDE: AtomicUsize = AtomicUsize::new(0);
static ORIGINS: Mutex<Vec<Origin>> = Mutex::new(Vec::new());

/// The stream on which a capture began.
struct Origin {
    stream: Stream,
    thread: libc::pthread_t,
    context: Option<Handle>,
}

impl Origin {
    fn new(stream: Stream, context: Option<Handle>) -> Self {
        // SAFETY: no precondition.
        let thread = if stream == Stream::PER_THREAD { unsafe { libc::pthread_self() } } else { 0 };
        Self { stream, thread, context }
    }

    fn is_same_stream(&self, other: &Self) -> bool {
        (self.stream, self.thread) == (other.stream, other.thread)
            && (self.stream != Stream::PER_THREAD || self.context == other.context)
    }
}

/// While this lives, no capture is open and none begins.
pub struct NoCapture(());

impl NoCapture {
    pub fn get() -> Option<Self> {
        if OPEN.load(SeqCst) > 0 {
            return None;
        }
        // Each side announces itself and then looks for the other, so at least one of them sees the other.
        INSIDE.fetch_add(1, SeqCst);
        Some(Self(())).filter(|_| OPEN.load(SeqCst) == 0)
    }

    /// A pause ends by itself, where a capture may be this thread's own.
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
        INSIDE.fetch_sub(1, SeqCst);
    }
}

fn open(weight: usize) {
    OPEN.fetch_add(weight, SeqCst);
    while INSIDE.load(SeqCst) > 0 {
        std::thread::sleep(NAP);
    }
}

/// Has the pools left alone during `call`, as during a capture.
pub fn pause_pools(call: impl FnOnce() -> Code) -> Code {
    open(PAUSE);
    let code = call();
    OPEN.fetch_sub(PAUSE, SeqCst);
    code
}

pub fn begin(stream: Stream, real: impl Fn() -> Code) -> Code {
    if !process::enter() {
        return real();
    }
    open(1);
    let origin = Origin::new(stream, cuda::context_of(stream.or(Stream::LEGACY)));
    let code = real();
    if code == SUCCESS {
        ORIGINS.lock().push(origin);
    } else {
        OPEN.fetch_sub(1, SeqCst);
    }
    code
}

/// The result does not tell whether the capture is over: ending a spoilt one fails too.
pub fn end(stream: Stream, real: impl Fn() -> Code) -> Code {
    close(stream, real, |_| cuda::is_capturing(stream) != Ok(true))
}

pub fn destroy_stream(stream: Stream, real: impl Fn() -> Code) -> Code {
    close(stream, real, |code| code == SUCCESS)
}

fn close(stream: Stream, real: impl Fn() -> Code, is_over: impl Fn(Code) -> bool) -> Code {
    if OPEN.load(SeqCst) == 0 || process::is_forked() {
        return real();
    }
    // Taken out first, because once the call is made another thread may get the handle and begin on it.
    let wanted = Origin::new(stream, cuda::current_context());
    let origin = ORIGINS.lock().extract_if(.., |origin| origin.is_same_stream(&wanted)).next();
    let code = real();
    match origin {
        Some(_) if is_over(code) => _ = OPEN.fetch_sub(1, SeqCst),
        Some(origin) => ORIGINS.lock().push(origin),
        None => {}
    }
    code
}

pub fn forget_context(context: Handle) {
    let ended = ORIGINS.lock().extract_if(.., |origin| origin.context == Some(context)).count();
    OPEN.fetch_sub(ended, SeqCst);
}
