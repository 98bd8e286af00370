//! Routes a request: checks its arguments, has it placed, and asks the user's callback before it fails.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Pool;
use crate::base::{Address, Bytes, Error, GIB, Request, Result, Status, Stream};
use crate::blocks::Block;
use crate::pages::LARGEST_LIMIT;

const LARGEST_ALIGNMENT: usize = GIB;

/// Gets the size of a request that is about to fail, and returns true to ask for another try.
pub type OomCallback = Arc<dyn Fn(usize) -> bool + Send + Sync>;

thread_local! {
    /// A request that the callback makes must not call it again.
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

impl Pool {
    /// The warm path of a plain request. `allocate` serves whatever this declines.
    #[inline(always)]
    pub fn allocate_warm(&self, size: usize, stream: Stream) -> Option<Address> {
        if self.slow_path_flags.load(Relaxed) != 0 || size.wrapping_sub(1) >= LARGEST_LIMIT {
            return None;
        }
        self.spaces.device.allocate_warm(size, stream, false).map(Block::start)
    }

    /// Like `allocate_warm`, but it declines stream 0 of another context, which costs that stream a driver call.
    #[inline(always)]
    pub fn allocate_warm_in_context(&self, size: usize, stream: Stream) -> Option<Address> {
        let is_foreign = stream.is_legacy() && self.driver().is_other_context_current();
        if is_foreign { None } else { self.allocate_warm(size, stream) }
    }

    pub fn allocate(&self, request: &Request) -> Result<Address> {
        let request = &Request { stream: self.resolve(request.stream), ..*request };
        let allocated = self.spaces.check_open().and_then(|()| self.allocate_block(request));
        allocated.inspect_err(|_| self.count_failure(request))
    }

    /// Allocates `rows` rows of `request.size` bytes. Returns the block, and the bytes from one row to the next.
    pub fn allocate_pitched(&self, request: &Request, rows: usize) -> Result<(Address, usize)> {
        let pitch = request.size.checked_next_multiple_of(self.options.pitch_alignment).unwrap_or(usize::MAX);
        // An invalid alignment is passed on unchanged, so that `allocate` refuses it.
        let least = usize::from(request.alignment.is_power_of_two())
            * self.options.pitch_alignment.next_power_of_two();
        let request =
            Request { size: pitch.saturating_mul(rows), alignment: request.alignment.max(least), ..*request };
        self.allocate(&request).map(|start| (start, pitch))
    }

    pub fn set_oom_callback(&self, callback: Option<OomCallback>) {
        *self.callback.lock() = callback;
    }

    fn allocate_block(&self, request: &Request) -> Result<Address> {
        if !request.alignment.is_power_of_two() || request.alignment > LARGEST_ALIGNMENT {
            let (alignment, largest) = (request.alignment, Bytes(LARGEST_ALIGNMENT));
            let message = format!("alignment {alignment} is not a power of two of at most {largest}");
            return Err(Error::new(Status::InvalidArgument, message));
        }
        if request.size == 0 {
            return Ok(Address::NULL);
        }
        let block = self.persist(request, || self.place(request))?;
        // The address is read first, because another thread may pop the block once it is attached.
        let start = block.start();
        let tag = if request.stack { self.tags.attach(block) } else { None };
        self.observer.trace_request(request, start, tag);
        Ok(start)
    }

    /// Makes an `attempt` to serve `request`, and another each time that the user's callback asks for it.
    #[inline]
    pub(super) fn persist<T>(&self, request: &Request, attempt: impl Fn() -> Result<T>) -> Result<T> {
        if self.placement.is_beyond_limits(request) {
            return Err(self.reports().out_of_memory(request, "the request alone is above the limit"));
        }
        loop {
            match attempt() {
                Err(error) if error.is_out_of_memory() => {
                    if !self.callback_asks_for_retry(request) {
                        return Err(self.reports().out_of_memory(request, error.message()));
                    }
                }
                other => return other,
            }
        }
    }

    #[inline]
    pub(super) fn place(&self, request: &Request) -> Result<Block> {
        self.placement.allocate(request, &|request| self.observer.allocate(request))
    }

    pub(super) fn count_failure(&self, request: &Request) {
        self.failures[request.location as usize].fetch_add(1, Relaxed);
    }

    fn callback_asks_for_retry(&self, request: &Request) -> bool {
        let callback = self.callback.lock().clone();
        let Some(callback) = callback.filter(|_| !request.no_wait && !IN_CALLBACK.get()) else {
            return false;
        };
        IN_CALLBACK.set(true);
        let retry = callback(request.size);
        IN_CALLBACK.set(false);
        retry
    }
}
