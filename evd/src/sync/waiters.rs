//! Threads that sleep until something changes.
//!
//! These hold parkers, never a consumer's waker, so waking is safe under any lock.

use std::sync::Arc;

use super::{
    Mutex,
    atomic::{
        AtomicBool,
        Ordering::{Relaxed, SeqCst},
        fence,
    },
};
use crate::progress::Parker;

/// Sleepers, kept under the lock that guards what they wait for. Each is woken once.
#[derive(Default)]
pub(crate) struct Waiters(Vec<Arc<Parker>>);

impl Waiters {
    pub(crate) fn add(&mut self, parker: &Arc<Parker>) {
        if !self.0.iter().any(|other| Arc::ptr_eq(other, parker)) {
            self.0.push(parker.clone());
        }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn remove(&mut self, parker: &Arc<Parker>) {
        self.0.retain(|other| !Arc::ptr_eq(other, parker));
    }

    /// Wakes the one that has waited longest, and says whether there was one.
    #[inline]
    pub(crate) fn wake_one(&mut self) -> bool {
        let any = !self.0.is_empty();
        if any {
            self.0.remove(0).unpark();
        }
        any
    }

    #[inline]
    pub(crate) fn wake_all(&mut self) {
        if !self.0.is_empty() {
            self.wake_each();
        }
    }

    #[cold]
    fn wake_each(&mut self) {
        self.0.drain(..).for_each(|parker| parker.unpark());
    }
}

/// Sleepers on something that changes without a lock.
#[derive(Default)]
pub(crate) struct Notify {
    anyone: AtomicBool,
    waiters: Mutex<Waiters>,
}

impl Notify {
    /// Call this, then look again, then sleep.
    pub(crate) fn subscribe(&self, parker: &Arc<Parker>) {
        let mut waiters = self.waiters.lock();
        waiters.add(parker);
        self.anyone.store(true, Relaxed);
        fence(SeqCst);
    }

    /// Call this after the change.
    #[inline]
    pub(crate) fn notify(&self) {
        // With the fence in `subscribe`: either the sleeper sees the change or this sees the flag.
        fence(SeqCst);
        if self.anyone.load(Relaxed) {
            let mut waiters = self.waiters.lock();
            self.anyone.store(false, Relaxed);
            waiters.wake_all();
        }
    }
}
