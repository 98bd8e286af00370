//! Contexts other than a block's own whose work may use it, and which the block's pool may not know.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::{Mutex, RwLock};

use crate::captures::NoCapture;
use crate::cuda::{Code, Handle, SUCCESS};

/// Never held across a call to the driver.
static BYSTANDERS: Mutex<Vec<Arc<Bystander>>> = Mutex::new(Vec::new());

/// One life of a context, which any thread may end while another waits for it.
pub struct Bystander {
    pub handle: Handle,
    /// Read during a wait and written during the end, since the driver must not be given the handle after that.
    /// So either is held up only by the work that it has to wait for anyway.
    is_alive: RwLock<bool>,
    /// How many waits were put off, and how many of those a later wait has covered.
    owed: AtomicU64,
    paid: AtomicU64,
}

impl Bystander {
    /// `handle` is in use, so it is alive.
    pub fn of(handle: Handle) -> Arc<Self> {
        let mut bystanders = BYSTANDERS.lock();
        // One that is ending may have passed its handle on already.
        let is_alive = |known: &Self| known.is_alive.try_read().is_some_and(|is_alive| *is_alive);
        if let Some(known) = bystanders.iter().find(|known| known.handle == handle && is_alive(known)) {
            return known.clone();
        }
        let new = Arc::new(Self { handle, is_alive: true.into(), owed: 0.into(), paid: 0.into() });
        bystanders.push(new.clone());
        new
    }

    pub fn synchronize(&self) -> Result<(), Code> {
        let is_alive = self.is_alive.read();
        if *is_alive { self.handle.synchronize() } else { Ok(()) }
    }

    /// For a free during a capture, when nothing may wait for a context.
    pub fn put_off_wait(&self) {
        self.owed.fetch_add(1, SeqCst);
    }

    pub fn has_ended(&self) -> bool {
        self.is_alive.try_read().is_some_and(|is_alive| !*is_alive)
    }
}

/// Makes the waits that were put off. Each stays owed until it is over, so that no other thread skips it.
pub fn wait(_: &NoCapture) {
    let bystanders = BYSTANDERS.lock().clone();
    for bystander in bystanders {
        let owed = bystander.owed.load(SeqCst);
        if bystander.paid.load(SeqCst) < owed {
            // A context that has faulted runs nothing more.
            _ = bystander.synchronize();
            bystander.paid.fetch_max(owed, SeqCst);
        }
    }
}

/// Makes the call that ends `context`, and with it its work.
pub fn end(context: Handle, real: impl Fn() -> Code) -> Code {
    let ending: Vec<_> = BYSTANDERS.lock().iter().filter(|known| known.handle == context).cloned().collect();
    let mut lives: Vec<_> = ending.iter().map(|bystander| bystander.is_alive.write()).collect();
    let code = real();
    if code == SUCCESS {
        lives.iter_mut().for_each(|is_alive| **is_alive = false);
        BYSTANDERS.lock().retain(|known| !ending.iter().any(|ended| Arc::ptr_eq(known, ended)));
    }
    code
}
