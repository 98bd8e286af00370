//! A migration unit is a run of whole pages that move together. A large block has a unit of its own. Small blocks share
//! a page, but only with blocks of their kind, so a move never takes along a block that may not move.

use std::collections::{BTreeMap, BTreeSet};

use super::backing::Backing;
use crate::base::{Address, BLOCK_ALIGNMENT, Kind, Location, Request, Span};
use crate::blocks::{Block, Zone};
use crate::fit::Holes;
use crate::pages::{AddressPool, PAGE};

/// Blocks of one class may share a unit, and take each other's place in it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    pub kind: Kind,
    pub stack: bool,
    pub is_small: bool,
}

/// What a request needs of a unit.
#[derive(Clone, Copy)]
pub struct Need {
    pub class: Class,
    pub size: usize,
    pub alignment: usize,
}

impl Need {
    /// `request.size` is not above a limit.
    pub fn of(request: &Request) -> Self {
        let (size, alignment) = (request.size, request.alignment.max(BLOCK_ALIGNMENT));
        let is_small = size.max(alignment) <= PAGE / 2;
        let size = size.next_multiple_of(if is_small { BLOCK_ALIGNMENT } else { PAGE });
        Self { class: Class { kind: request.kind, stack: request.stack, is_small }, size, alignment }
    }

    pub fn unit_size(self) -> usize {
        self.size.next_multiple_of(PAGE)
    }

    /// A movable block's zone only tells the address index how close together blocks may start.
    pub fn zone(self) -> Zone {
        if self.class.is_small { Zone::TINY } else { Zone::LARGE }
    }
}

pub struct MigrationUnit {
    pub span: Span,
    pub class: Class,
    /// This is `None` while the contents are discarded.
    pub location: Option<Location>,
    /// This is `None` while a mover has the pages.
    pub backing: Option<Backing>,
    /// The blocks that were offloaded. While there is one, only a restore moves the unit, and it takes no new block.
    pub offloaded: BTreeSet<Address>,
    /// The blocks that other devices may use. While there is one, the unit stays on the host and takes no new block.
    pub shared: BTreeSet<Address>,
    /// The blocks that other processes may use, until each is clean again. While there is one, the unit stays where it is.
    pub exported: BTreeSet<Address>,
    pub live: BTreeMap<Address, Block>,
    /// The number of blocks that were freed, and that queued work or a graph may still use.
    pub unclean: usize,
    pub holes: Holes,
}

/// A unit's class, whether it is on the host, its largest hole, and its start.
type Vacancy = (Class, bool, usize, Address);

impl MigrationUnit {
    pub fn new(span: Span, class: Class, location: Location, backing: Backing) -> Self {
        let (live, mut holes): (_, Holes) = Default::default();
        holes.give(span);
        Self {
            span,
            class,
            location: Some(location),
            backing: Some(backing),
            offloaded: BTreeSet::new(),
            shared: BTreeSet::new(),
            exported: BTreeSet::new(),
            live,
            unclean: 0,
            holes,
        }
    }

    /// Counts `block` as freed but not clean. Returns false if it is not live at `start`.
    pub fn end_life(&mut self, block: Block, start: Address) -> bool {
        let is_live = self.live.get(&start) == Some(&block);
        if is_live {
            self.live.remove(&start);
            self.offloaded.remove(&start);
            self.shared.remove(&start);
            self.unclean += 1;
        }
        is_live
    }

    /// Takes back the place of a freed block that has become clean.
    pub fn make_hole(&mut self, span: Span) {
        self.unclean -= 1;
        self.exported.remove(&span.start);
        self.holes.give(span);
    }

    pub fn may_move(&self) -> bool {
        self.shared.is_empty() && self.exported.is_empty()
    }

    pub fn live_bytes(&self) -> usize {
        self.live.values().map(|block| block.requested()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.live.is_empty() && self.unclean == 0 && self.backing.is_some()
    }

    /// Returns whether the pages have the contents, but could not be mapped again after a failed move.
    pub fn is_stranded(&self) -> bool {
        self.backing.as_ref().is_some_and(|backing| !backing.pages.is_empty() && !backing.is_mapped())
    }

    fn vacancy(&self) -> Option<Vacancy> {
        let is_on_host = self.location == Some(Location::Host);
        let takes_blocks =
            |backing: &Backing| backing.is_mapped() && (!is_on_host || backing.suits_the_cpu());
        let is_open =
            self.backing.as_ref().is_some_and(takes_blocks) && self.offloaded.is_empty() && self.may_move();
        let largest = self.holes.largest();
        (is_open && largest > 0).then_some((self.class, is_on_host, largest, self.span.start))
    }
}

#[derive(Default)]
pub struct Units {
    by_start: BTreeMap<Address, MigrationUnit>,
    vacancies: BTreeSet<Vacancy>,
    empty: BTreeSet<Address>,
    /// This field comes after the units, so that they are unmapped before their addresses are returned.
    pub addresses: AddressPool,
}

impl Units {
    pub fn iter(&self) -> impl Iterator<Item = &MigrationUnit> {
        self.by_start.values()
    }

    pub fn around(&self, address: Address) -> Option<&MigrationUnit> {
        self.by_start
            .range(..=address)
            .next_back()
            .map(|(_, unit)| unit)
            .filter(|unit| address < unit.span.end)
    }

    /// Changes the unit that includes `address`.
    pub fn edit<T>(&mut self, address: Address, change: impl FnOnce(&mut MigrationUnit) -> T) -> Option<T> {
        let start = self.around(address)?.span.start;
        let unit = self.by_start.get_mut(&start)?;
        unit.vacancy().inspect(|vacancy| _ = self.vacancies.remove(vacancy));
        let result = change(unit);
        self.vacancies.extend(unit.vacancy());
        _ = if unit.is_empty() { self.empty.insert(start) } else { self.empty.remove(&start) };
        Some(result)
    }

    /// Adds a unit. The caller then calls `edit` on it, which lists its holes.
    pub fn insert(&mut self, unit: MigrationUnit) {
        self.by_start.insert(unit.span.start, unit);
    }

    /// Returns the start of the fullest unit at `location` that is sure to have a place for `need`.
    pub fn vacancy(&self, need: Need, location: Location) -> Option<Address> {
        let (least, most, alignment) = if need.class.is_small {
            (need.size + need.alignment - BLOCK_ALIGNMENT, PAGE, PAGE)
        } else {
            (need.size, need.size, need.alignment)
        };
        let key = |size, start| (need.class, location == Location::Host, size, Address(start));
        let starts = self.vacancies.range(key(least, 0)..=key(most, usize::MAX));
        starts.map(|&(.., start)| start).find(|start| start.is_aligned(alignment))
    }

    pub fn empty(&self) -> impl Iterator<Item = &MigrationUnit> {
        self.empty.iter().map(|start| &self.by_start[start])
    }

    /// Ends the empty units, and gives their backings to `dispose`, which unmaps them.
    pub fn remove_empty(&mut self, mut dispose: impl FnMut(Backing)) {
        for start in std::mem::take(&mut self.empty) {
            let Some(unit) = self.by_start.remove(&start) else { continue };
            unit.vacancy().inspect(|vacancy| _ = self.vacancies.remove(vacancy));
            unit.backing.into_iter().for_each(&mut dispose);
            self.addresses.give(unit.span, unit.class.stack);
        }
    }

    pub fn drop_pages(&mut self) {
        self.by_start.clear();
        self.vacancies.clear();
        self.empty.clear();
    }
}
