//! One physical page.

use std::sync::Arc;

use super::Budget;
use crate::base::{Location, Result, Status, log};
use crate::driver::{PageHandle, SharedPage};

/// A counted reference to a page. Each mapping holds one, so a page is never released while it is mapped. The last
/// reference returns the page to the driver and refunds its budget.
#[derive(Clone)]
pub struct Page(Arc<Held>);

struct Held {
    budget: Arc<Budget>,
    handle: PageHandle,
    size: usize,
}

impl Page {
    /// Creates a page of each size, or none. They are charged together, so that two requests for the last of the limit
    /// cannot take half each and both fail.
    pub fn create(budget: &Arc<Budget>, sizes: &[usize]) -> Result<Vec<Self>> {
        let mut handles = Vec::new();
        budget.charge(sizes.iter().sum(), |driver| {
            let create = |&size| driver.create_page(size, budget.location()).map(|page| handles.push(page));
            let created = sizes.iter().try_for_each(create);
            created.inspect_err(|_| handles.iter().for_each(|&page| give_back(|| driver.release_page(page))))
        })?;
        let held = handles.into_iter().zip(sizes).map(|(handle, &size)| Held {
            budget: budget.clone(),
            handle,
            size,
        });
        Ok(held.map(|held| Self(Arc::new(held))).collect())
    }

    /// Takes another process's page of `size` bytes.
    pub fn import(budget: &Arc<Budget>, shared: SharedPage, size: usize) -> Result<Self> {
        let handle = budget.charge(size, |driver| driver.sharing()?.import_page(shared, size))?;
        Ok(Self(Arc::new(Held { budget: budget.clone(), handle, size })))
    }

    pub fn export(&self) -> Result<SharedPage> {
        self.0.budget.driver().sharing()?.export_page(self.0.handle)
    }

    pub fn size(&self) -> usize {
        self.0.size
    }

    pub fn location(&self) -> Location {
        self.0.budget.location()
    }

    pub(super) fn handle(&self) -> PageHandle {
        self.0.handle
    }

    pub(super) fn budget(&self) -> &Budget {
        &self.0.budget
    }
}

impl PartialEq for Page {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        give_back(|| self.budget.counted().release_page(self.handle));
        self.budget.refund(self.size);
    }
}

pub fn bytes_of(pages: &[Page]) -> usize {
    pages.iter().map(Page::size).sum()
}

/// Makes a call that returns something to the driver. There is no caller to report a failure to, so it tries twice and
/// then logs.
pub(super) fn give_back(call: impl Fn() -> Result<()>) {
    if let Err(error) = call().or_else(|_| call())
        && !matches!(error.status(), Status::ContextLost | Status::ShutDown)
    {
        log::warn_under_lock(&format!("memory could not be returned to the driver: {error}"));
    }
}
