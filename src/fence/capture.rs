//! The graph captures that a pool knows of.

use std::sync::Arc;

use crate::base::Result;
use crate::driver::{CaptureWatch, GoneList};

pub struct Capture {
    id: u64,
    watch: Box<dyn CaptureWatch>,
}

impl Capture {
    /// No other capture has `id`.
    pub fn new(id: u64, watch: Box<dyn CaptureWatch>) -> Arc<Self> {
        Arc::new(Self { id, watch })
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    /// Returns whether every graph and executable from this capture is destroyed, and their launches have finished.
    pub fn is_gone(&self) -> bool {
        self.watch.is_gone()
    }

    pub fn is_open(&self) -> bool {
        self.watch.is_open()
    }

    /// See `CaptureWatch::tell_when_gone`.
    pub(super) fn tell_when_gone(&self, list: &GoneList) -> bool {
        self.watch.tell_when_gone(list, self.id)
    }
}

#[derive(Default)]
pub(super) struct OpenCaptures {
    watched: Vec<Arc<Capture>>,
    /// The number of registered streams that the program has declared to be capturing.
    pub announced: usize,
}

impl OpenCaptures {
    pub fn get_or_watch(
        &mut self,
        id: u64,
        watch: impl FnOnce() -> Result<Box<dyn CaptureWatch>>,
    ) -> Result<Arc<Capture>> {
        if let Some(known) = self.watched.iter().find(|capture| capture.id == id) {
            return Ok(known.clone());
        }
        self.forget_ended();
        let capture = Capture::new(id, watch()?);
        self.watched.push(capture.clone());
        Ok(capture)
    }

    pub fn any(&mut self) -> bool {
        self.forget_ended();
        self.announced > 0 || !self.watched.is_empty()
    }

    fn forget_ended(&mut self) {
        self.watched.retain(|capture| capture.is_open());
    }
}
