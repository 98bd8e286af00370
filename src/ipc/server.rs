//! The thread that answers importers. It starts at the process's first export, and runs until exit.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::departure::Departure;
use super::exports::Source;
use super::handle::Token;
use super::message::{Reply, Request, garbled, number_of};
use super::socket::{MOST_FILES, Socket, system_error};
use crate::base::{Error, Result, Status, spawn_background};

/// After a failure that would come again at once, such as a lack of descriptors, the thread pauses for this long.
const PAUSE: Duration = Duration::from_millis(10);
/// How often the thread looks whether the importers that have hung up have ended.
const BETWEEN_LOOKS: Timespec = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };
/// Exit waits this long for a driver call of the thread's.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// The thread holds this lock whenever it may call the driver.
static IS_STOPPED: Mutex<bool> = Mutex::new(false);

type Leases = HashMap<u64, Arc<Source>>;

struct Importer {
    socket: Socket,
    leases: Leases,
}

/// Starts the thread unless it is running, and returns the name of its socket.
pub(super) fn start() -> Result<Token> {
    static NAME: Mutex<Option<Token>> = Mutex::new(None);
    let mut running = NAME.lock();
    if let Some(name) = *running {
        return Ok(name);
    }
    let name = Token::random()?;
    let listener = Socket::listen(name).map_err(|errno| system_error("listen for importers", errno))?;
    spawn_background("gpuarena-ipc", move || serve(&listener)).map_err(|error| {
        Error::new(
            Status::OutOfMemory,
            format!("could not start a thread for importers: {error}; check ulimit -u"),
        )
    })?;
    Ok(*running.insert(name))
}

/// Keeps the thread from calling the driver again, which may crash once the process is exiting.
pub fn stop_serving() {
    IS_STOPPED.try_lock_for(EXIT_PATIENCE).into_iter().for_each(|mut is_stopped| *is_stopped = true);
}

fn serve(listener: &Socket) {
    let mut importers: Vec<Importer> = Vec::new();
    let mut departing: Vec<(Departure, Leases)> = Vec::new();
    loop {
        let sockets = [listener].into_iter().chain(importers.iter().map(|importer| &importer.socket));
        let mut polled: Vec<PollFd> = sockets.map(|socket| PollFd::new(socket, PollFlags::IN)).collect();
        if poll(&mut polled, departing.first().map(|_| &BETWEEN_LOOKS)).is_err() {
            std::thread::sleep(PAUSE);
        }
        let mut ready =
            polled.iter().map(|socket| !socket.revents().is_empty()).collect::<Vec<_>>().into_iter();
        let has_newcomer = ready.next() == Some(true);

        let is_stopped = IS_STOPPED.lock();
        if *is_stopped {
            std::mem::forget(departing);
            return importers.into_iter().for_each(|importer| std::mem::forget(importer.leases));
        }
        let gone = importers.extract_if(.., |importer| ready.next() == Some(true) && !importer.serve());
        for Importer { socket, leases } in gone.filter(|importer| !importer.leases.is_empty()) {
            departing.push((Departure::of(socket.peer_process()), leases));
        }
        departing.retain(|(departure, _)| !departure.is_over());
        drop(is_stopped);

        match has_newcomer.then(|| listener.accept()) {
            Some(Ok(socket)) => importers.push(Importer { socket, leases: HashMap::new() }),
            None | Some(Err(Errno::ACCESS | Errno::AGAIN)) => {}
            Some(Err(_)) => std::thread::sleep(PAUSE),
        }
    }
}

impl Importer {
    /// Answers one request. Returns false once the importer has hung up.
    fn serve(&mut self) -> bool {
        let packet = match self.socket.receive() {
            Ok(packet) => packet,
            Err(errno) => return !matches!(errno, Errno::PIPE | Errno::CONNRESET),
        };
        let reply = Request::unpack(&packet).ok_or_else(garbled).and_then(|request| self.answer(request));
        let send = |reply| self.socket.send(&Reply::pack(reply, number_of(&packet)));
        let _ =
            send(reply).or_else(|errno| send(Err(system_error("send the pages from the exporter", errno))));
        true
    }

    fn answer(&mut self, request: Request) -> Result<Reply> {
        match request {
            Request::Lease { lease, secret } => {
                let source = Source::find(secret)?;
                let layout = source.layout;
                self.leases.insert(lease, source);
                Ok(Reply::Leased(layout))
            }
            Request::Pages { lease, first } => {
                let pages = self.leases.get(&lease).and_then(|source| source.pages.get(first..));
                let batch = pages.ok_or_else(garbled)?.iter().take(MOST_FILES);
                batch.map(|page| Ok((page.export()?, page.size()))).collect::<Result<_>>().map(Reply::Pages)
            }
            Request::Return { lease } => {
                self.leases.remove(&lease);
                Ok(Reply::Returned)
            }
        }
    }
}
