//! Notifies the pool when a captured graph is destroyed, so that it need not poll every graph.

use std::sync::Arc;

use parking_lot::Mutex;

/// Collects the ids of the captures whose graphs were destroyed. Clones share one list.
#[derive(Clone, Default)]
pub struct GoneList(Arc<Mutex<Vec<u64>>>);

impl GoneList {
    pub fn take(&self) -> Vec<u64> {
        std::mem::take(&mut self.0.lock())
    }
}

/// Tracks whether one graph still exists. `end` makes no driver call, so a driver's callback may call it.
pub struct GraphLife {
    /// The lists to tell, each with the id to add. `None` once the graph is gone.
    listeners: Mutex<Option<Vec<(GoneList, u64)>>>,
}

impl Default for GraphLife {
    fn default() -> Self {
        Self { listeners: Mutex::new(Some(Vec::new())) }
    }
}

impl GraphLife {
    pub fn is_over(&self) -> bool {
        self.listeners.lock().is_none()
    }

    pub fn tell_when_over(&self, list: &GoneList, id: u64) {
        match &mut *self.listeners.lock() {
            Some(listeners) => listeners.push((list.clone(), id)),
            None => list.0.lock().push(id),
        }
    }

    pub fn end(&self) {
        let mut listeners = self.listeners.lock();
        listeners.take().into_iter().flatten().for_each(|(list, id)| list.0.lock().push(id));
    }
}
