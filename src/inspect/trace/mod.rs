//! Writes a trace in RMM's CSV format.
//!
//! A traced call only queues a few words. A writer thread formats and writes them. That keeps the call fast, and gets
//! the last rows to the file even if the program then hangs or is killed. The writer also names the call stacks.
//!
//! The locks are the standard ones. A thread that first waits for one of parking_lot's takes the loader's lock, which a
//! constructor may hold while it waits for the writer.

mod file;
mod rows;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crate::base::{Address, Error, Location, MIB, Options, Result, Status, Stream, log, spawn_detached};
use crate::stacks::Capture;
use file::TraceFile;
use rows::Batch;

/// The writer wakes early once this many rows are queued. Callers block at the next two bounds.
const ENOUGH_ROWS: usize = 4096;
const MOST_ROWS: usize = 8 * ENOUGH_ROWS;
const MOST_LABEL_BYTES: usize = MIB;
/// The longest that a row stays in the queue, and so the most that a crash can lose.
const LONGEST_DELAY: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allocate,
    Free,
    Failure,
}

#[derive(Clone, Copy)]
pub struct TracedCall {
    pub action: Action,
    pub address: Address,
    pub size: usize,
    pub stream: Stream,
    pub location: Location,
    /// 0 for the default.
    pub alignment: usize,
    pub tag: Option<u64>,
    pub call_stack: Option<&'static Capture>,
}

#[derive(Default)]
struct Queue {
    batch: Batch,
    /// How many rows were ever queued, and how many of those the writer has finished with.
    queued: u64,
    written: u64,
    is_urgent: bool,
    is_closed: bool,
    /// The writer's thread id, once it runs, and whether it has closed the file.
    writer: u32,
    is_finished: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    has_work: Condvar,
    made_progress: Condvar,
}

pub struct TraceWriter {
    shared: Arc<Shared>,
}

/// Every trace that this process began. `GPUARENA_OPTIONS` gives all its pools one path, so they share a
/// file, and a later pool continues it.
static TRACES: Mutex<BTreeMap<PathBuf, Begun>> = Mutex::new(BTreeMap::new());

struct Begun {
    actual_path: PathBuf,
    writer: Weak<TraceWriter>,
}

impl TraceWriter {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let refuse = |error| {
            Error::new(Status::InvalidOption, format!("trace: cannot write {}: {error}", path.display()))
        };
        let mut traces = TRACES.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = traces.get(path);
        if let Some(writer) = earlier.and_then(|begun| begun.writer.upgrade()) {
            return Ok(writer);
        }
        let file = TraceFile::open(earlier.map_or(path, |begun| &begun.actual_path), earlier.is_some());
        let file = file.map_err(refuse)?;
        let actual_path = file.path.clone();
        let shared = Arc::<Shared>::default();
        let theirs = shared.clone();
        spawn_detached(c"gpuarena-trace", move || theirs.write_until_closed(file)).map_err(refuse)?;
        let writer = Arc::new(Self { shared });
        traces.insert(path.into(), Begun { actual_path, writer: Arc::downgrade(&writer) });
        Ok(writer)
    }

    /// Like `open`, but it replaces a trace that has ended instead of continuing it.
    pub fn open_anew(path: &Path) -> Result<Arc<Self>> {
        TRACES
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|known, begun| known != path || begun.writer.strong_count() > 0);
        Self::open(path)
    }

    /// Puts a pool's options into the Options column of the next row.
    pub fn announce(&self, options: &Options) {
        self.shared.lock().batch.options = options.to_string();
    }

    /// Queues a row. To keep rows in order, call it before a block is freed, and after one is allocated. `text` is
    /// the label of an allocation, or the UsedOn cell of a free.
    #[inline]
    pub fn record(&self, call: TracedCall, text: &str) {
        let (time, thread) = (microseconds_now(), thread_id());
        let mut queue = self.shared.lock();
        while queue.batch.len() >= MOST_ROWS || queue.batch.label_bytes() >= MOST_LABEL_BYTES {
            queue = self.shared.hurry(queue);
        }
        if !queue.is_closed {
            queue.batch.push(call, text, time, thread);
            queue.queued += 1;
            if matches!(queue.batch.len(), 1 | ENOUGH_ROWS) {
                self.shared.has_work.notify_one();
            }
        }
    }

    /// Returns once the rows recorded so far are in the file. Not for a forked child, which has no writer.
    pub fn flush(&self) {
        let wanted = self.shared.lock().queued;
        self.shared.hurry_until(|queue| queue.written >= wanted);
    }
}

impl Drop for TraceWriter {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.hurry_until(|queue| queue.is_finished);
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn hurry<'a>(&self, mut queue: MutexGuard<'a, Queue>) -> MutexGuard<'a, Queue> {
        queue.is_urgent = true;
        self.has_work.notify_one();
        self.made_progress.wait(queue).unwrap_or_else(PoisonError::into_inner)
    }

    fn hurry_until(&self, is_done: impl Fn(&Queue) -> bool) {
        let mut queue = self.lock();
        // A log callback may call `exit` on the writer's own thread.
        while !is_done(&queue) && queue.writer != thread_id() {
            queue = self.hurry(queue);
        }
    }

    fn write_until_closed(&self, mut file: TraceFile) {
        self.lock().writer = thread_id();
        if let Some(notice) = file.notice() {
            log::warn(&notice);
        }
        let (mut batch, mut text, mut spelt_out) = (Batch::default(), Vec::new(), HashSet::new());
        // A trace without calls still gets its header.
        let _ = file.append(&[]);
        while let Some(mut done) = self.take_batch(&mut batch) {
            batch.drain_into(&mut text, &mut spelt_out);
            if let Err(message) = file.append(&text) {
                // The queue is closed first, so that a log callback that allocates does not wait for this thread.
                let mut queue = self.lock();
                (queue.is_closed, queue.batch, done) = (true, Batch::default(), queue.queued);
                drop(queue);
                log::warn(&message);
            }
            self.lock().written = done;
            self.made_progress.notify_all();
        }
        drop(file);
        self.lock().is_finished = true;
        self.made_progress.notify_all();
    }

    /// Waits for rows, and swaps them into the empty `batch`. Returns how many were ever queued, or `None` at the end.
    fn take_batch(&self, batch: &mut Batch) -> Option<u64> {
        let is_idle = |queue: &mut Queue| queue.batch.len() == 0 && !queue.is_closed;
        let can_wait =
            |queue: &mut Queue| queue.batch.len() < ENOUGH_ROWS && !queue.is_urgent && !queue.is_closed;
        let queue = self.has_work.wait_while(self.lock(), is_idle).unwrap_or_else(PoisonError::into_inner);
        let waited = self.has_work.wait_timeout_while(queue, LONGEST_DELAY, can_wait);
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        std::mem::swap(batch, &mut queue.batch);
        queue.is_urgent = false;
        self.made_progress.notify_all();
        (batch.len() > 0).then_some(queue.queued)
    }
}

#[inline]
fn microseconds_now() -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is live and writable.
    unsafe { libc::clock_gettime(libc::CLOCK_REALTIME, &mut time) };
    time.tv_sec * 1_000_000 + time.tv_nsec / 1000
}

#[inline]
fn thread_id() -> u32 {
    thread_local!(static ID: Cell<u32> = const { Cell::new(0) });
    ID.with(|id| {
        if id.get() == 0 {
            // SAFETY: the call takes no arguments. glibc has had a wrapper only since 2.30.
            id.set(unsafe { libc::syscall(libc::SYS_gettid) } as u32);
        }
        id.get()
    })
}
