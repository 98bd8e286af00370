//! Whom a free has to wait for, beside the block's own context.

use std::sync::Arc;

use crate::bystanders::Bystander;
use crate::captures::NoCapture;
use crate::context::Context;
use crate::cuda::{Code, Handle};
use crate::pool::Block;
use crate::{greens, peers};

/// `user` has a part in a free of a block of `context`. Gives it unless it counts as that one, or is past use.
pub fn note(context: &Context, user: Option<Handle>) -> Option<Arc<Bystander>> {
    let is_other = |&user: &Handle| user != context.handle;
    let user = user.filter(is_other).map(greens::behind).filter(is_other)?;
    let is_primary = user.is_primary().ok()?;
    let user = Bystander::of(user);
    if !is_primary {
        context.add_guest(user.clone());
    }
    Some(user)
}

fn visitors(context: &Context, are_primary: bool) -> impl Iterator<Item = Arc<Bystander>> {
    let peers = peers::of(context.handle).into_iter();
    peers.filter(move |peer| peer.is_primary == are_primary).map(|peer| peer.visitor)
}

/// Waits for every context that may be using a block of `context`.
pub fn wait_for_all(context: &Context) -> Result<(), Code> {
    context.synchronize()?;
    visitors(context, true).try_for_each(|visitor| visitor.synchronize())?;
    wait_for_created(context)
}

/// The pool itself waits for its own context and for primary ones that can reach it.
pub fn wait_for_created(context: &Context) -> Result<(), Code> {
    visitors(context, false).chain(context.guests()).try_for_each(|user| user.synchronize())
}

/// A pool whose context has ended waits for nobody, though a free that only fenced may still be pending.
pub fn wait_before_end(context: &Context) {
    if context.pool_id.is_some() && context.options.free_waits == 0 {
        visitors(context, true).for_each(|visitor| visitor.wait_beside_captures());
    }
}

/// The visitors are noted now, since they may turn their access off before the block is released.
pub fn postpone_free(
    context: &Context,
    block: &Block,
    user: Option<Handle>,
    no_capture: Option<&NoCapture>,
) -> Result<(), Code> {
    let visitors = peers::of(context.handle).into_iter().map(|peer| peer.visitor);
    context.postpone_free(block, visitors.chain(note(context, user)).collect(), no_capture)
}
