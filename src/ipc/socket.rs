//! Unix sockets between the processes of one user. They are abstract, so a crash leaves no file behind.
//!
//! A forked child closes them at once. It could otherwise keep a dead importer's leases, or take connections for a dead
//! exporter and never answer.

use std::cell::Cell;
use std::io::{IoSlice, IoSliceMut};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};
use std::time::Duration;

use rustix::io::{self, Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::process::Pid;

use super::handle::Token;
use crate::base::{Error, Status};

/// The most descriptors in one message. Both processes need that many to spare.
pub(super) const MOST_FILES: usize = 32;
const LONGEST_MESSAGE: usize = 1024;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MOST_FILES));

/// Every open socket. This is the standard library's lock, which a forked child can release without other locks.
static OPEN: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

type OpenSockets = MutexGuard<'static, Vec<RawFd>>;

thread_local! {
    static DURING_FORK: Cell<Option<ManuallyDrop<OpenSockets>>> = const { Cell::new(None) };
}

pub(super) struct Socket(Option<OwnedFd>);

pub(super) struct Packet {
    pub bytes: Vec<u8>,
    pub files: Vec<OwnedFd>,
}

impl Socket {
    pub fn listen(name: Token) -> io::Result<Self> {
        let socket = Self::new(SocketFlags::NONBLOCK)?;
        net::bind(&socket, &address_of(name)?)?;
        net::listen(&socket, libc::SOMAXCONN).map(|()| socket)
    }

    /// Fails with `Errno::ACCESS` if the listener is another user's, and with `Errno::AGAIN` after `patience`.
    pub fn connect(name: Token, patience: Duration) -> io::Result<Self> {
        let socket = Self::new(SocketFlags::empty())?;
        set_socket_timeout(&socket, Timeout::Send, Some(patience))?;
        retry_on_intr(|| net::connect(&socket, &address_of(name)?))?;
        socket.require_same_user()
    }

    /// Closes the connection and fails with `Errno::ACCESS` if it is another user's.
    pub fn accept(&self) -> io::Result<Self> {
        Self::open(|| net::accept_with(self, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK))?
            .require_same_user()
    }

    /// It never blocks.
    pub fn send(&self, packet: &Packet) -> io::Result<()> {
        let files: Vec<BorrowedFd> = packet.files.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(files.is_empty() || control.push(SendAncillaryMessage::ScmRights(&files)));
        let bytes = IoSlice::new(&packet.bytes[..packet.bytes.len().min(LONGEST_MESSAGE)]);
        net::sendmsg(self, &[bytes], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT).map(drop)
    }

    /// It never blocks. It fails with `Errno::PIPE` once the other end has closed.
    pub fn receive(&self) -> io::Result<Packet> {
        let (mut bytes, mut space) = ([0; LONGEST_MESSAGE], [MaybeUninit::uninit(); CONTROL_BYTES]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
        let received = net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags)?;
        let mut files = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                files.extend(rights);
            }
        }
        match received.bytes {
            0 => Err(Errno::PIPE),
            _ if received.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE),
            length => Ok(Packet { bytes: bytes[..length].to_vec(), files }),
        }
    }

    /// Returns `None` if the process at the other end is not visible from here.
    pub fn peer_process(&self) -> Option<Pid> {
        Pid::from_raw(self.peer().ok()?.pid)
    }

    fn new(flags: SocketFlags) -> io::Result<Self> {
        static WATCH_FORKS: Once = Once::new();
        // SAFETY: no handler unwinds, and the library is never unloaded.
        WATCH_FORKS.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let flags = flags | SocketFlags::CLOEXEC;
        Self::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None))
    }

    /// The lock is held while `create` runs, so no fork sees a socket that is not listed.
    fn open(create: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<Self> {
        let mut open = open_sockets();
        create().inspect(|socket| open.push(socket.as_raw_fd())).map(|socket| Self(Some(socket)))
    }

    fn require_same_user(self) -> io::Result<Self> {
        if self.peer()?.uid == rustix::process::geteuid().as_raw() { Ok(self) } else { Err(Errno::ACCESS) }
    }

    /// The process id is zero if the peer is in a container that we cannot see into. rustix's record cannot hold that.
    fn peer(&self) -> io::Result<libc::ucred> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (socket, mut size) = (self.as_fd().as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the pointer and the size are those of `peer`.
        let code = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut size)
        };
        let errno = || Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO);
        if code == 0 { Ok(peer) } else { Err(errno()) }
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_ref().expect("only `drop` takes the descriptor").as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let (mut open, ours) = (open_sockets(), self.as_fd().as_raw_fd());
        open.retain(|&other| other != ours);
        self.0 = None;
    }
}

/// In the message, `action` follows "could not".
pub(super) fn system_error(action: &str, errno: Errno) -> Error {
    let (status, remedy) = match errno {
        Errno::MFILE | Errno::NFILE | Errno::TOOMANYREFS => (Status::OutOfMemory, "; raise ulimit -n"),
        Errno::NOMEM | Errno::NOBUFS => (Status::OutOfMemory, ""),
        _ => (Status::Unsupported, "; check what the process's sandbox allows"),
    };
    Error::new(status, format!("could not {action}: {errno}{remedy}"))
}

fn address_of(Token([first, second]): Token) -> io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("gpuarena-{first:016x}{second:016x}").as_bytes())
}

fn open_sockets() -> OpenSockets {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    DURING_FORK.set(Some(ManuallyDrop::new(open_sockets())));
}

extern "C" fn in_parent() {
    drop(DURING_FORK.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    if let Some(mut open) = DURING_FORK.take().map(ManuallyDrop::into_inner) {
        // SAFETY: a forked child refuses every call that could use or drop a `Socket`.
        open.drain(..).for_each(|socket| unsafe { rustix::io::close(socket) });
    }
}
