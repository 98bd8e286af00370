//! The page table: which addresses a pool has, which page is mapped where, and who may access it.
//!
//! Nothing else maps, unmaps or opens a page. The heap, movable blocks and guard pages share their pool's table, and a
//! contiguous range has its own. A page may be mapped at several addresses.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::page::give_back;
use super::{Page, bytes_of};
use crate::base::{Address, Location, Result, Span};
use crate::driver::{AccessFlags, Driver};

#[derive(Clone)]
struct Mapping {
    page: Page,
    /// Matters only for host pages.
    access: AccessFlags,
}

pub struct PageTable {
    driver: Arc<dyn Driver>,
    /// The end of each reservation and slab, by its start. This lock and the next are innermost, and are never held
    /// across a driver call, so a query never waits for the GPU.
    addresses: Mutex<BTreeMap<Address, Address>>,
    mappings: Mutex<BTreeMap<Address, Mapping>>,
    /// Every change of a mapping holds this for reading, and `refresh_access` holds it for writing. A refresh therefore
    /// misses no page that was opened before it, and touches none that is being unmapped.
    changes: RwLock<()>,
}

impl PageTable {
    pub fn new(driver: Arc<dyn Driver>) -> Arc<Self> {
        let (addresses, mappings, changes) = Default::default();
        Arc::new(Self { driver, addresses, mappings, changes })
    }

    pub fn driver(&self) -> &dyn Driver {
        &*self.driver
    }

    pub fn shared_driver(&self) -> Arc<dyn Driver> {
        self.driver.clone()
    }

    /// Maps `pages`, which are all of one location, side by side from `start`, and opens them. A failure maps none.
    pub fn map(&self, start: Address, pages: &[Page], access: AccessFlags) -> Result<()> {
        let Some(first) = pages.first() else { return Ok(()) };
        self.require_own(Span::at(start, bytes_of(pages)));
        let (_changing, mut done) = (self.changes.read(), Span::at(start, 0));
        let map_next = |page: &Page| {
            // SAFETY: the addresses are ours, as checked above, and the size is the page's own.
            unsafe { page.budget().counted().map(done.end, page.size(), page.handle()) }?;
            self.mappings.lock().insert(done.end, Mapping { page: page.clone(), access });
            done.end = done.end + page.size();
            Ok(())
        };
        pages
            .iter()
            .try_for_each(map_next)
            .and_then(|()| self.open(done, first, access))
            .inspect_err(|_| self.clear(done))
    }

    /// Changes who may use the pages that make up `span`.
    pub fn set_access(&self, span: Span, access: AccessFlags) -> Result<()> {
        let _changing = self.changes.read();
        self.first_page(span).map_or(Ok(()), |first| self.open(span, &first, access))?;
        self.mappings.lock().range_mut(span.start..span.end).for_each(|(_, mapping)| mapping.access = access);
        Ok(())
    }

    /// Unmaps the pages that make up `span`, and returns them. A failure leaves them mapped.
    pub fn unmap(&self, span: Span) -> Result<Vec<Page>> {
        let _changing = self.changes.read();
        self.unmap_in_driver(span).map(|()| self.forget(span))
    }

    /// Unmaps whatever is mapped in `span`, which lies in one reservation, and only logs a failure.
    pub fn discard(&self, span: Span) {
        let _changing = self.changes.read();
        self.runs(span).into_iter().for_each(|run| self.clear(run));
    }

    /// Opens every mapped page to a peer that the driver has gained.
    pub fn refresh_access(&self) -> Result<()> {
        let _no_changes = self.changes.write();
        let spans: Vec<Span> =
            self.addresses.lock().iter().map(|(&start, &end)| Span { start, end }).collect();
        let runs = spans.into_iter().flat_map(|span| self.like_runs(span));
        let mut closed = runs.filter(|(_, first)| !first.access.all_devices);
        closed.try_for_each(|(run, first)| self.open(run, &first.page, first.access))
    }

    /// Returns whether `address` lies in a reservation or a slab.
    pub fn holds(&self, address: Address) -> bool {
        self.holds_all(Span::at(address, 0))
    }

    /// Returns the addresses of the page that is mapped at `address`.
    pub fn page_at(&self, address: Address) -> Option<Span> {
        let mappings = self.mappings.lock();
        let (&start, mapping) = mappings.range(..=address).next_back()?;
        Some(Span::at(start, mapping.page.size())).filter(|page| address < page.end)
    }

    /// Returns the addresses of the page that has the mapped byte before `end`.
    pub fn page_before(&self, end: Address) -> Span {
        self.page_at(Address(end.0 - 1)).expect("the byte is mapped")
    }

    /// Returns the addresses of the pages that lie wholly within `span`, all of which is mapped.
    pub fn whole_pages(&self, span: Span) -> Option<Span> {
        let (first, last) = (self.page_at(span.start)?, self.page_at(Address(span.end.0 - 1))?);
        let start = if first.start == span.start { first.start } else { first.end };
        let end = if last.end == span.end { last.end } else { last.start };
        (start < end).then_some(Span { start, end })
    }

    /// Returns the pages that the mapped `span` touches, in order.
    pub fn pages_over(&self, span: Span) -> Vec<Page> {
        let start = self.page_at(span.start).map_or(span.start, |page| page.start);
        self.mappings.lock().range(start..span.end).map(|(_, mapping)| mapping.page.clone()).collect()
    }

    /// Returns the addresses of each page that starts in `span`, in order.
    pub fn page_spans(&self, span: Span) -> Vec<Span> {
        let mappings = self.mappings.lock();
        mappings
            .range(span.start..span.end)
            .map(|(&start, mapping)| Span::at(start, mapping.page.size()))
            .collect()
    }

    pub fn has_pages_in(&self, span: Span) -> bool {
        self.mappings.lock().range(span.start..span.end).next().is_some()
    }

    /// Returns the mapped parts of `span`. One driver call can cover each of them.
    pub fn runs(&self, span: Span) -> Vec<Span> {
        self.like_runs(span).into_iter().map(|(run, _)| run).collect()
    }

    /// Panics unless every page lies in a reservation, no two overlap, and each budget has counted its mapped pages.
    #[cfg(any(test, feature = "sim"))]
    pub fn validate(&self) {
        let (mappings, mut end) = (self.mappings.lock().clone(), Address::NULL);
        let (mut seen, mut bytes) = (std::collections::BTreeSet::new(), [0; 2]);
        for (start, Mapping { page, .. }) in mappings {
            assert!(end <= start, "two pages overlap at {start}");
            end = start + page.size();
            assert!(self.holds_all(Span { start, end }), "the page at {start} is in no reservation");
            bytes[page.location() as usize] += usize::from(seen.insert(page.handle().0)) * page.size();
            assert!(bytes[page.location() as usize] <= page.budget().held(), "more is mapped than is held");
        }
    }

    pub(super) fn add_addresses(&self, span: Span) {
        self.addresses.lock().insert(span.start, span.end);
    }

    /// Returns whether the table had them.
    pub(super) fn remove_addresses(&self, span: Span) -> bool {
        self.addresses.lock().remove(&span.start).is_some()
    }

    /// Returns the reservation or slab that includes `address`.
    pub(super) fn addresses_around(&self, address: Address) -> Option<Span> {
        let (&start, &end) = self.addresses.lock().range(..=address).next_back()?;
        (address < end).then_some(Span { start, end })
    }

    /// Panics unless `span` lies in one reservation or slab. That keeps the safe methods away from other memory.
    fn require_own(&self, span: Span) {
        assert!(self.holds_all(span), "{} is not in a reservation", span.start);
    }

    fn holds_all(&self, span: Span) -> bool {
        self.addresses_around(span.start).is_some_and(|around| span.end <= around.end)
    }

    /// Returns the runs of neighbouring pages in `span` that have the same location and access, each with its first.
    fn like_runs(&self, span: Span) -> Vec<(Span, Mapping)> {
        let (mut runs, kind) =
            (Vec::<(Span, Mapping)>::new(), |of: &Mapping| (of.page.location(), of.access));
        for (&start, next) in self.mappings.lock().range(span.start..span.end) {
            match runs.last_mut() {
                Some((run, first)) if run.end == start && kind(first) == kind(next) => {
                    run.end = start + next.page.size()
                }
                _ => runs.push((Span::at(start, next.page.size()), next.clone())),
            }
        }
        runs
    }

    fn first_page(&self, span: Span) -> Option<Page> {
        self.mappings.lock().get(&span.start).filter(|_| span.size() > 0).map(|mapping| mapping.page.clone())
    }

    fn unmap_in_driver(&self, span: Span) -> Result<()> {
        let Some(first) = self.first_page(span) else {
            assert!(!self.has_pages_in(span), "no page starts at {}", span.start);
            return Ok(());
        };
        self.require_own(span);
        // SAFETY: the addresses are ours. Whoever makes a Rust reference into a block must keep that block live.
        unsafe { first.budget().counted().unmap(span.start, span.size()) }
    }

    fn open(&self, span: Span, first: &Page, access: AccessFlags) -> Result<()> {
        self.require_own(span);
        let driver = first.budget().counted();
        // SAFETY: the addresses are ours.
        unsafe {
            match first.location() {
                Location::Device => driver.set_access(span.start, span.size(), Location::Device),
                Location::Host => driver.set_host_access(span.start, span.size(), access),
            }
        }
    }

    fn clear(&self, run: Span) {
        give_back(|| self.unmap_in_driver(run));
        self.forget(run);
    }

    /// Removes the mappings in `span` from the table. It returns their pages, because dropping one may call the driver,
    /// which must not happen under the lock.
    pub(super) fn forget(&self, span: Span) -> Vec<Page> {
        self.mappings
            .lock()
            .extract_if(span.start..span.end, |_, _| true)
            .map(|(_, mapping)| mapping.page)
            .collect()
    }
}
