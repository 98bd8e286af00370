//! Call stacks. A capture notes only addresses, and they get their names when a report or a trace first needs them.
//!
//! A capture runs wherever the program allocates: in constructors and destructors, in host functions, and while some
//! thread holds the loader's lock. So it takes no lock, opens no file, and has no thread-local with a destructor, whose
//! registration would wait for the loader. Everything here is kept once for the process and never freed.

mod interned;
mod modules;
mod names;
mod registers;
mod symbols;
mod unwind;

pub use names::{frame_text, is_library_frame, without_template_arguments};

use std::cell::Cell;
use std::cmp::Ordering;
use std::hash::{Hash, Hasher};
use std::ptr::{from_ref, null_mut};
use std::sync::Once;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicUsize};

use once_cell::race::OnceBox;

use crate::base::{Bytes, MIB, log};
use interned::{Interned, hash_text, mix};
use unwind::Site;

/// A deeper stack loses its outermost frames.
const MOST_FRAMES: usize = 128;
/// Recursion can make distinct stacks without end, so the memory for them is bounded.
const MOST_CAPTURE_BYTES: usize = 256 * MIB;
/// About what a capture takes beside its frames.
const CAPTURE_OVERHEAD: usize = 96;

/// A frame of a language runtime, as it prints.
pub struct Frame(String);

/// Fills the slice with the calling thread's frames, innermost first, and returns how many. Zero asks for the native
/// stack.
pub type Source = Box<dyn Fn(&mut [Option<&'static Frame>]) -> usize + Send + Sync>;

/// The frames of a call, innermost first.
pub struct Capture {
    frames: Frames,
    named: OnceBox<Option<&'static CallStack>>,
}

enum Frames {
    Native(Box<[Option<&'static Site>]>),
    Supplied(Box<[Option<&'static Frame>]>),
}

/// A call stack as people read it. Captures that read the same share one.
#[derive(Debug)]
pub struct CallStack {
    /// It names the stack in traces and snapshots, and is never zero.
    pub id: u32,
    /// One frame on each line, innermost first.
    pub text: String,
}

/// A replaced source is never freed, since another thread may still be in it.
static SOURCE: AtomicPtr<Source> = AtomicPtr::new(null_mut());

thread_local! {
    /// An allocation that the source makes must not call it again.
    static IN_SOURCE: Cell<bool> = const { Cell::new(false) };
}

pub fn set_source(source: Option<Source>) {
    SOURCE.store(source.map_or(null_mut(), |source| Box::into_raw(Box::new(source))), Release);
}

pub fn intern_frame(function: &str, file: &str, line: u32) -> &'static Frame {
    static FRAMES: Interned<Frame> = Interned::new();
    let text = frame_text(function, file, line);
    FRAMES.get_or_insert(hash_text(&text), |frame| frame.0 == text, || Frame(text.clone()))
}

/// Returns the calling thread's stack, unless there is no room for another. It may run the user's source, so the caller
/// must hold no lock.
#[inline(never)]
pub fn capture() -> Option<&'static Capture> {
    // SAFETY: the pointer is null or came from `Box::into_raw`, and is never freed.
    if let Some(source) = unsafe { SOURCE.load(Acquire).as_ref() }
        && !IN_SOURCE.replace(true)
    {
        let mut frames = [None; MOST_FRAMES];
        let count = source(&mut frames).min(MOST_FRAMES);
        IN_SOURCE.set(false);
        if count > 0 {
            let frames = &frames[..count];
            let is_it = |known: &Frames| matches!(known, Frames::Supplied(known) if are_same(known, frames));
            return intern(frames, is_it, Frames::Supplied);
        }
    }
    let mut sites = [None; MOST_FRAMES];
    let count = unwind::walk(&mut sites);
    let sites = &sites[..count];
    intern(sites, |known| matches!(known, Frames::Native(known) if are_same(known, sites)), Frames::Native)
}

fn word_of<T>(frame: &Option<&T>) -> u64 {
    frame.map_or(0, |frame| from_ref(frame).addr() as u64)
}

fn are_same<T>(first: &[Option<&T>], second: &[Option<&T>]) -> bool {
    first.iter().map(word_of).eq(second.iter().map(word_of))
}

fn intern<T>(
    frames: &[Option<&'static T>],
    is_it: impl Fn(&Frames) -> bool,
    keep: fn(Box<[Option<&'static T>]>) -> Frames,
) -> Option<&'static Capture> {
    static CAPTURES: Interned<Capture> = Interned::new();
    static BYTES: AtomicUsize = AtomicUsize::new(0);
    static WARNING: Once = Once::new();
    let (hash, is_it) = (frames.iter().map(word_of).fold(0, mix), |known: &Capture| is_it(&known.frames));
    CAPTURES.get(hash, is_it).or_else(|| {
        if BYTES.fetch_add(CAPTURE_OVERHEAD + size_of_val(frames), Relaxed) > MOST_CAPTURE_BYTES {
            let most = Bytes(MOST_CAPTURE_BYTES);
            WARNING.call_once(|| {
                log::warn_under_lock(&format!("call stacks fill {most}; new ones are left out"))
            });
            return None;
        }
        let new = || Capture { frames: keep(frames.into()), named: OnceBox::new() };
        Some(CAPTURES.get_or_insert(hash, is_it, new))
    })
}

impl Capture {
    /// Returns the stack with its names, unless all of its frames are hidden. The first call may read debug
    /// information, which takes a while, so the caller should hold no lock of a pool.
    pub fn named(&self) -> Option<&'static CallStack> {
        static STACKS: Interned<CallStack> = Interned::new();
        static LAST_ID: AtomicU32 = AtomicU32::new(0);
        *self.named.get_or_init(|| {
            let text = match &self.frames {
                Frames::Native(sites) => symbols::frames_of(sites).join("\n"),
                Frames::Supplied(frames) => {
                    frames.iter().flatten().map(|frame| frame.0.as_str()).collect::<Vec<_>>().join("\n")
                }
            };
            let new = || CallStack { id: LAST_ID.fetch_add(1, Relaxed) + 1, text: text.clone() };
            let stack = || STACKS.get_or_insert(hash_text(&text), |known| known.text == text, new);
            Box::new((!text.is_empty()).then(stack))
        })
    }
}

impl PartialEq for CallStack {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for CallStack {}

impl Hash for CallStack {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl Ord for CallStack {
    fn cmp(&self, other: &Self) -> Ordering {
        self.id.cmp(&other.id)
    }
}

impl PartialOrd for CallStack {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
