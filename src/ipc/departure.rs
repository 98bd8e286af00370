//! Tells when an importer that has hung up can no longer touch its blocks.
//!
//! A dying process's descriptors close in no promised order, so its socket may close while its kernels still run.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{self, Errno};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

/// The longest wait. It is all there is for a process that we cannot watch, or that has called `exec`.
const GRACE: Duration = Duration::from_secs(3);

pub(super) struct Departure {
    /// It becomes readable once the process has ended and closed every file, the driver's too.
    process: Option<io::Result<OwnedFd>>,
    began: Instant,
}

impl Departure {
    pub fn of(process: Option<Pid>) -> Self {
        Self { process: process.map(|id| pidfd_open(id, PidfdFlags::empty())), began: Instant::now() }
    }

    pub fn is_over(&self) -> bool {
        let has_ended = match &self.process {
            Some(Ok(file)) => {
                poll(&mut [PollFd::new(file, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
            }
            Some(Err(errno)) => *errno == Errno::SRCH,
            None => false,
        };
        has_ended || self.began.elapsed() >= GRACE
    }
}
