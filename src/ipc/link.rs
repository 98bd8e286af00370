//! An importer's connections to exporters. One connection carries all leases from an exporter, and closes with the last.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{self, Errno};

use super::handle::{IpcHandle, Token};
use super::message::{Layout, Reply, Request, garbled, number_of};
use super::next_id;
use super::socket::{Packet, Socket, system_error};
use crate::base::{Error, Result, Status};
use crate::driver::SharedPage;

/// How long an import waits for each answer.
const PATIENCE: Duration = Duration::from_secs(30);
/// How long a close waits for the exporter to confirm. One that is stopped reads the request later.
const PATIENCE_OF_RETURN: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Links(Mutex<HashMap<Token, Weak<Link>>>);

struct Link {
    socket: Mutex<Socket>,
    process: u64,
}

/// Keeps the exporter from reusing a block, until it is dropped.
pub(super) struct Lease {
    link: Arc<Link>,
    number: u64,
}

impl Links {
    pub fn lease(&self, handle: IpcHandle) -> Result<(Lease, Layout)> {
        // The lease exists before the request, so one that is granted after a time-out is returned too.
        let lease = Lease { link: self.link_to(handle)?, number: next_id() };
        match lease.link.ask(Request::Lease { lease: lease.number, secret: handle.secret }, PATIENCE)? {
            Reply::Leased(layout) => Ok((lease, layout)),
            _ => Err(garbled()),
        }
    }

    fn link_to(&self, IpcHandle { exporter, process, .. }: IpcHandle) -> Result<Arc<Link>> {
        if let Some(link) = self.0.lock().get(&exporter).and_then(Weak::upgrade) {
            return Ok(link);
        }
        let socket = Socket::connect(exporter, PATIENCE).map_err(|errno| link_error(process, errno))?;
        let (link, mut links) = (Arc::new(Link { socket: socket.into(), process }), self.0.lock());
        links.retain(|_, link| link.strong_count() > 0);
        links.insert(exporter, Arc::downgrade(&link));
        Ok(link)
    }
}

impl Lease {
    /// Returns the next few of the block's pages from the one with the index `first`, each with its size.
    pub fn pages_from(&self, first: usize) -> Result<Vec<(SharedPage, usize)>> {
        match self.link.ask(Request::Pages { lease: self.number, first }, PATIENCE)? {
            Reply::Pages(pages) if !pages.is_empty() => Ok(pages),
            _ => Err(garbled()),
        }
    }
}

impl Drop for Lease {
    /// It waits for the answer, so that the exporter can reuse the block as soon as it hears that the import is closed.
    fn drop(&mut self) {
        let _ = self.link.ask(Request::Return { lease: self.number }, PATIENCE_OF_RETURN);
    }
}

impl Link {
    fn ask(&self, request: Request, patience: Duration) -> Result<Reply> {
        Reply::unpack(self.exchange(request, patience).map_err(|errno| link_error(self.process, errno))?)
    }

    /// Skips the late answers to requests that have timed out.
    fn exchange(&self, request: Request, patience: Duration) -> io::Result<Packet> {
        let (socket, number) = (self.socket.lock(), next_id());
        socket.send(&request.pack(number))?;
        let deadline = Instant::now() + patience;
        loop {
            let left = deadline.checked_duration_since(Instant::now()).ok_or(Errno::AGAIN)?;
            let left = Timespec { tv_sec: left.as_secs() as _, tv_nsec: left.subsec_nanos() as _ };
            let answer =
                poll(&mut [PollFd::new(&*socket, PollFlags::IN)], Some(&left)).and_then(|_| socket.receive());
            match answer {
                Ok(packet) if number_of(&packet) == number => return Ok(packet),
                Ok(_) | Err(Errno::AGAIN | Errno::INTR) => {}
                Err(errno) => return Err(errno),
            }
        }
    }
}

fn link_error(process: u64, errno: Errno) -> Error {
    let (status, fault) = match errno {
        Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE => (
            Status::InvalidPointer,
            "has ended, so the handle is stale; or it is on another machine or in another network namespace",
        ),
        Errno::ACCESS => {
            (Status::NotPermitted, "belongs to another user; run both processes as the same user")
        }
        Errno::AGAIN => (Status::NoAnswer, "does not answer; it may be stopped, or out of descriptors"),
        _ => return system_error("get the block from its exporter", errno),
    };
    Error::new(status, format!("the exporter, process {process}, {fault}"))
}
