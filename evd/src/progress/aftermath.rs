//! Work that must wait until every lock is released.

use std::{
    cell::Cell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    task::Waker,
};

use super::Parker;
use crate::{Buffers, dispatch::Queue, memory::Vacancy, sync::thread_local};

/// Something that may run a consumer's code, take other locks, or make a slow system call.
pub(crate) enum Deferred {
    Unpark(Arc<Parker>),
    Wake(Waker),
    /// The queue has events for its handler, and a driver must be asked to deliver them.
    Backlog(Arc<Queue>),
    Release(Vacancy),
    Discard(Box<dyn Send>),
}

impl Deferred {
    fn run(self) {
        match self {
            Self::Unpark(parker) => parker.unpark(),
            Self::Wake(waker) => waker.wake(),
            Self::Backlog(queue) => queue.feeders.request_backlog(&queue),
            Self::Release(vacancy) => drop(vacancy),
            Self::Discard(value) => drop(value),
        }
    }
}

/// Collected under locks, and [`run`](Self::run) after them.
#[derive(Default)]
pub(crate) struct Aftermath(Option<Vec<Deferred>>);

thread_local! {
    /// An empty list that keeps its capacity, so that the steady state allocates nothing.
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro has no const form")]
    static SPARE: Cell<Vec<Deferred>> = Cell::new(Vec::new());
}

impl Aftermath {
    pub(crate) fn push(&mut self, deferred: Deferred) {
        let spare = || SPARE.try_with(Cell::take).unwrap_or_default();
        self.0.get_or_insert_with(spare).push(deferred);
    }

    /// The buffers are back in their pools at once, since whoever takes a later event counts on it.
    #[inline(always)]
    pub(crate) fn release(&mut self, buffers: Buffers) {
        buffers.vacate(|vacancy| self.push(Deferred::Release(vacancy)));
    }

    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.push(Deferred::Discard(Box::new(value)));
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    #[inline]
    pub(crate) fn run(self) {
        self.0.into_iter().for_each(Self::run_all);
    }

    fn run_all(mut list: Vec<Deferred>) {
        for deferred in list.drain(..) {
            // A waker or a drop that panics must not cost the others their wake-ups.
            if catch_unwind(AssertUnwindSafe(|| deferred.run())).is_err() {
                tracing::error!("a waker, or the owner of registered memory, panicked");
            }
        }
        // This fails only while the thread is exiting.
        let _ = SPARE.try_with(|spare| spare.set(list));
    }
}
