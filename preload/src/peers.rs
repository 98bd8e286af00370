//! Which contexts have turned on access to which others.

use std::ffi::c_int;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::bystanders::Bystander;
use crate::cuda::Handle;

static PEERS: Mutex<Vec<Peer>> = Mutex::new(Vec::new());

/// `visitor`, on `device`, may touch the memory of `owner`. Neither is green.
#[derive(Clone)]
pub struct Peer {
    pub owner: Handle,
    pub visitor: Arc<Bystander>,
    pub device: c_int,
    pub is_primary: bool,
}

pub fn add(peer: Peer) {
    PEERS.lock().push(peer);
}

pub fn of(owner: Handle) -> Vec<Peer> {
    PEERS.lock().iter().filter(|peer| peer.owner == owner).cloned().collect()
}

pub fn remove(is_over: impl Fn(&Peer) -> bool) {
    PEERS.lock().retain(|peer| !is_over(peer));
}
