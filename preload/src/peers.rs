//! Follows peer access between contexts. The driver's own peer access does not cover a pool's mapped pages.

use gpuarena_gpu_sys::{Code, Contexts, Handle, Outcome};
use parking_lot::Mutex;

use crate::allocator::Allocator;
use crate::context::Peer;
use crate::contexts::{self, Entry, resolve_green};
use crate::pool::Pool;
use crate::{cuda, process, shortage};

/// Held while a peer or an allocator is added, so that every pool is opened to every peer.
static ADDING: Mutex<()> = Mutex::new(());

/// The current context enables its access to `owner`.
pub fn enable(owner: Handle, real: impl Fn() -> Code) -> Outcome {
    // The queries come first, so that access stays off if the driver refuses one.
    let current = if process::enter() { cuda::driver().ask_current()? } else { None };
    let Some(peer) = current.map(resolve_green) else { return real().outcome() };
    let device = cuda::driver().current_device()?;
    let is_primary = cuda::active_primary(device)? == Some(peer);
    shortage::retry(real).outcome()?;
    let (owner, context) =
        (contexts::find_or_add(resolve_green(owner)), &contexts::find_or_add(peer).context);
    let _adding = ADDING.lock();
    owner.context.change_others(|others| others.peers.push(Peer { context, device, is_primary }));
    owner.allocator.get().map_or(Ok(()), |allocator| allocator.open_to(device, Pool::open_to))
}

/// Forgets the current context as a peer of `owner`, because opening a later pool to it would enable its access again.
pub fn disable(owner: Handle) {
    if process::enter()
        && let Some(owner) = contexts::find(resolve_green(owner))
    {
        let current = cuda::driver().current().map(resolve_green);
        owner
            .context
            .change_others(|others| others.peers.retain(|peer| Some(peer.context.handle) != current));
    }
}

/// Opens a new allocator's pool to the peers that its context already has, and then puts the allocator to use.
pub fn open_and_publish(entry: &Entry, allocator: &'static Allocator) {
    let _adding = ADDING.lock();
    if entry.context.others().peers.iter().any(|peer| allocator.open_to(peer.device, Pool::open_to).is_err())
    {
        // Without a pool, the context's blocks come from the driver, and the peer can reach those.
        allocator.close().into_iter().for_each(|pool| pool.close(&[]));
    }
    entry.allocator.set(Some(allocator));
}
