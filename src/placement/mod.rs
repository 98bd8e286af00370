//! Placement decides where a device block lives, and moves blocks between the device and the host.
//!
//! Working and device-only blocks are the device space's, and one that spills is a block of the pinned space. Textures
//! and images are *movable blocks*. They live here, in migration units whose pages count against the spaces' budgets.
//!
//! The locks, outermost first, are the move guard, that of the movable blocks, and then those of the tags and the
//! spaces. Only the guard is held during a wait for the GPU, and none is held while the user's code runs.

mod backing;
mod capacity;
mod commands;
mod free;
mod guard;
mod idle;
mod movable;
mod mover;
mod report;
mod selection;
mod sharing;
mod slow_path;
mod transfer;
mod units;

pub use commands::Moves;
pub use movable::MovableBlocks;
pub use report::{Cause, Figures, MoveCallback, Moved};
pub use selection::Selection;

use std::sync::Arc;

use crate::base::Options;
use crate::space::Spaces;
use crate::tags::Tags;
use capacity::Capacity;
use sharing::Sharing;

pub struct Placement {
    spaces: Spaces,
    fallback: bool,
    capacity: Arc<Capacity>,
    pub movable: Arc<MovableBlocks>,
    pub moves: Moves,
    pub sharing: Sharing,
}

impl Placement {
    /// The machine has `ram` bytes.
    pub fn new(spaces: &Spaces, tags: Arc<Tags>, options: &Options, ram: usize) -> Self {
        let movable = Arc::new(MovableBlocks::new(spaces.clone()));
        let capacity = Arc::new(Capacity::new(movable.clone(), options, ram));
        let moves = Moves::new(movable.clone(), capacity.clone(), tags, options.fallback);
        let sharing = Sharing::new(movable.clone(), moves.guard.clone());
        Self { spaces: spaces.clone(), fallback: options.fallback, capacity, movable, moves, sharing }
    }
}
