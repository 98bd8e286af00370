//! A plain allocation from the driver. Taking or returning one may wait for the GPU.

use std::sync::Arc;

use super::page::give_back;
use super::{Budget, PageTable};
use crate::base::{Address, Result, Span};
use crate::driver::SharedSlab;

/// Dropping a slab returns it.
pub struct Slab {
    budget: Arc<Budget>,
    span: Span,
}

impl Slab {
    pub fn new(budget: &Arc<Budget>, size: usize) -> Result<Self> {
        let start = budget.charge(size, |driver| driver.allocate_slab(size, budget.location()))?;
        budget.marks().for_each(|marks| marks.add_slab(Span::at(start, size)));
        budget.table().add_addresses(Span::at(start, size));
        Ok(Self { budget: budget.clone(), span: Span::at(start, size) })
    }

    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Slab {
    fn drop(&mut self) {
        let (span, location) = (self.span, self.budget.location());
        self.budget.marks().for_each(|marks| marks.remove_slab(span));
        self.budget.table().remove_addresses(span);
        // SAFETY: this is the slab's one owner.
        give_back(|| unsafe { self.budget.counted().free_slab(span.start, span.size(), location) });
        self.budget.refund(span.size());
    }
}

/// Another process's slab. Dropping it closes it.
pub struct ForeignSlab {
    table: Arc<PageTable>,
    start: Address,
}

impl ForeignSlab {
    pub fn open(table: &Arc<PageTable>, shared: SharedSlab) -> Result<Self> {
        Ok(Self { table: table.clone(), start: table.driver().sharing()?.open_slab(shared)? })
    }

    pub fn start(&self) -> Address {
        self.start
    }
}

impl Drop for ForeignSlab {
    fn drop(&mut self) {
        // SAFETY: this is the opening's one owner.
        give_back(|| unsafe { self.table.driver().sharing()?.close_slab(self.start) });
    }
}
