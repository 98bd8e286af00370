//! Routes a change of a block's size: it keeps its pages if it can, and is copied otherwise.

use super::Pool;
use crate::base::{Address, Bytes, Error, Location, Request, Result, Status, Stream};
use crate::blocks::Block;

impl Pool {
    /// Returns the block's new address. A failure leaves the block as it was.
    pub fn reallocate(&self, start: Address, size: usize, stream: Stream) -> Result<Address> {
        let stream = self.ordering_stream(stream)?;
        if start == Address::NULL {
            return self.allocate(&Request::new(size, stream));
        }
        let block = self.live_at(start)?;
        refuse_unless_plain(block)?;
        let (old_size, label) = (block.requested(), self.spaces.blocks.notes.label(block));
        if size == 0 {
            return self.deallocate(start, stream).map(|()| Address::NULL);
        }
        if size == old_size {
            return Ok(start);
        }
        let request =
            Request { kind: block.state().kind(), label: label.as_deref(), ..Request::new(size, stream) };
        let (new, is_fresh) = self.resize_or_place(block, &request).map_err(|error| {
            self.count_failure(&request);
            let (cause, old, new) = (error.message(), Bytes(old_size), Bytes(size));
            let message =
                format!("{cause}\n  the block of {old} at {start}, which was to have {new}, is unchanged");
            Error::new(error.status(), message)
        })?;
        let new_start = new.start();
        if !is_fresh {
            self.observer.trace_resize(start, old_size, stream);
        }
        self.observer.trace_request(&request, new_start, None);
        if is_fresh {
            // SAFETY: both blocks are live, and either is freed only behind this copy, on the same stream.
            let copied = unsafe { self.driver().copy(new_start, start, size.min(old_size), stream) };
            copied
                .and_then(|()| self.deallocate(start, stream))
                .inspect_err(|_| _ = self.free_anyway(new, new_start, stream))?;
        }
        Ok(new_start)
    }

    /// Queues a copy between any two kinds of memory.
    ///
    /// # Safety
    /// Both ranges stay valid until the copy has finished, and no Rust reference points into `to`.
    pub unsafe fn copy(&self, to: Address, from: Address, size: usize, stream: Stream) -> Result<()> {
        let stream = self.ordering_stream(stream)?;
        // SAFETY: the caller's promise.
        if size == 0 { Ok(()) } else { unsafe { self.driver().copy(to, from, size, stream) } }
    }

    /// Returns the stream on which the pool queues a copy for a caller that has named `stream`.
    fn ordering_stream(&self, stream: Stream) -> Result<Stream> {
        self.spaces.check_open()?;
        self.spaces.fences.require_driver()?;
        Some(self.resolve(stream)).filter(|&stream| stream != Stream::NONE).ok_or_else(|| {
            let message = "the call queues a copy, so it needs a stream: pass a handle, or NULL in the pool's own \
                           context";
            Error::new(Status::InvalidArgument, message)
        })
    }

    /// Returns `block` resized with its pages, or else a fresh block to copy it to, and whether it is a fresh one. If it
    /// could keep its pages, then evictions, the user's callback and the error are about only the bytes that it lacks.
    fn resize_or_place(&self, block: Block, request: &Request) -> Result<(Block, bool)> {
        let (device, place) = (&self.spaces.device, || self.place(request).map(|fresh| (fresh, true)));
        if !self.observer.has_checks() && device.can_resize(block) && request.size <= device.budget.limit() {
            let lacking = Request { size: request.size.saturating_sub(block.size()).max(1), ..*request };
            let on_device = Request { no_spill: true, ..lacking };
            let attempt = || match self.placement.allocate(&on_device, &|_| device.resize(block, request)) {
                Err(error) if error.is_out_of_memory() => place(),
                other => other.map(|resized| (resized, false)),
            };
            match self.persist(&lacking, attempt) {
                Err(error) if error.status() == Status::Unsupported => {}
                other => return other,
            }
        }
        self.persist(request, place)
    }
}

fn refuse_unless_plain(block: Block) -> Result<()> {
    let state = block.state();
    let what = match () {
        () if state.requested_location() == Location::Host => {
            "pinned memory, which the CPU would read before the copy"
        }
        () if state.is_stack() => "a stack block, whose scope may not be the innermost",
        () if state.kind().is_movable() => "a texture or an image, which may move during the copy",
        () if state.is_shared() => "shared, and its other users keep its address",
        () => return Ok(()),
    };
    let message =
        format!("the block at {} is {what}; allocate a new one and copy it yourself", block.start());
    Err(Error::new(Status::Unsupported, message))
}
