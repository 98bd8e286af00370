//! Picks the blocks and units that a move applies to.

use std::cmp::Reverse;

use super::units::{MigrationUnit, Units};
use crate::base::{Address, Kind, Location};
use crate::blocks::{Block, Blocks};
use crate::tags::{Tag, Tags};

/// Which blocks to offload or restore.
#[derive(Clone, Copy, Debug)]
pub enum Selection<'a> {
    All,
    /// The blocks of every open scope with this tag.
    Tag(Tag),
    Label(&'a str),
}

impl Selection<'_> {
    pub(super) fn includes(self, block: Block, blocks: &Blocks, tags: &Tags) -> bool {
        match self {
            Self::All => true,
            Self::Tag(tag) => tags.tag_of(block) == Some(tag),
            Self::Label(label) => blocks.notes.label(block).as_deref() == Some(label),
        }
    }
}

/// A unit as it was when it was picked.
#[derive(Clone)]
pub(super) struct Pick {
    pub start: Address,
    pub size: usize,
    pub location: Option<Location>,
    /// The selected blocks in it.
    pub blocks: Vec<Address>,
    /// The unit holds nothing but those blocks.
    pub is_whole: bool,
}

impl Units {
    /// Returns the `wanted` units that have a `selected` block, in the order of promotion. It leaves out units with a
    /// shared or exported block, which must stay where they are.
    pub(super) fn pick(
        &self,
        wanted: impl Fn(&MigrationUnit) -> bool,
        selected: impl Fn(Block) -> bool,
    ) -> Vec<Pick> {
        let mut units: Vec<&MigrationUnit> =
            self.iter().filter(|unit| wanted(unit) && unit.may_move()).collect();
        units.sort_by_key(|unit| Reverse(eviction_rank(unit)));
        let pick = |unit: &MigrationUnit| {
            let blocks: Vec<Address> =
                unit.live.values().filter(|&&block| selected(block)).map(|block| block.start()).collect();
            let is_whole = blocks.len() == unit.live.len() && unit.unclean == 0;
            Pick { start: unit.span.start, size: unit.span.size(), location: unit.location, blocks, is_whole }
        };
        units.into_iter().map(pick).filter(|pick| !pick.blocks.is_empty()).collect()
    }

    /// Returns the start and size of each unit that a request of `kind` may evict, in the order of eviction.
    pub(super) fn victims(&self, kind: Kind) -> Vec<(Address, usize)> {
        let may_go = |unit: &&MigrationUnit| {
            unit.location == Some(Location::Device)
                && unit.class.kind > kind
                && unit.may_move()
                && !unit.is_empty()
        };
        let mut victims: Vec<&MigrationUnit> = self.iter().filter(may_go).collect();
        victims.sort_by_key(|unit| eviction_rank(unit));
        victims.iter().map(|unit| (unit.span.start, unit.span.size())).collect()
    }
}

/// Images are evicted before textures, and larger units before smaller ones. Promotion goes the other way.
fn eviction_rank(unit: &MigrationUnit) -> impl Ord + use<> {
    (Reverse(unit.class.kind), Reverse(unit.span.size()), unit.span.start)
}
