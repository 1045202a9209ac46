//! Every system call that waking and sleeping need. Under loom, a model of them.

#[cfg_attr(loom, path = "model.rs")]
mod linux;

use std::{os::fd::OwnedFd, sync::Arc, task::Wake};

pub(crate) use self::linux::{Alarm, Counter, Poller, Watched, sleep};
use crate::{
    Result,
    sync::atomic::{
        AtomicBool,
        Ordering::{AcqRel, Acquire},
    },
};

/// A descriptor that is readable from `ring` until `clear`. Repeated rings make no system call.
pub(crate) struct Bell {
    counter: Counter,
    rung: AtomicBool,
}

impl Bell {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self { counter: Counter::new()?, rung: AtomicBool::new(false) })
    }

    pub(crate) fn ring(&self) {
        if !self.rung.swap(true, AcqRel) {
            self.counter.raise();
        }
    }

    /// Silences the bell. The caller then looks at whatever a ring would have announced.
    #[inline]
    pub(crate) fn clear(&self) {
        // If there is nothing to read, a ringer is between its two steps. The flag stays set, and
        // the next call collects that write.
        if self.rung.load(Acquire) && self.counter.reset() {
            self.rung.swap(false, AcqRel);
        }
    }

    pub(crate) fn watched(&self) -> Watched<'_> {
        self.counter.watched()
    }
}

/// Everything that says a lane has work. It outlives the lane while a thread sleeps on it.
pub(crate) struct Signals {
    /// The provider's own descriptor.
    device: Option<OwnedFd>,
    /// The driver has gone, so nothing would ever silence its descriptor.
    retired: AtomicBool,
    /// Rung for work that the provider's descriptor does not show. Any driver clears it.
    pub(crate) work: Arc<Bell>,
    /// The provider's next deadline.
    pub(crate) alarm: Alarm,
    /// Wakes the thread that watches the lane, and is cleared by that thread alone.
    pub(crate) seat: Bell,
}

impl Signals {
    pub(crate) fn new(device: Option<OwnedFd>, work: Arc<Bell>) -> Result<Self> {
        Ok(Self {
            device,
            retired: AtomicBool::new(false),
            work,
            alarm: Alarm::new()?,
            seat: Bell::new()?,
        })
    }

    pub(crate) fn retire_device(&self) {
        self.retired.swap(true, AcqRel);
    }

    /// What becomes readable when an armed lane needs driving.
    pub(crate) fn watched(&self) -> impl Iterator<Item = Watched<'_>> {
        self.all().take(if self.retired.load(Acquire) { 2 } else { 3 })
    }

    /// Everything that [`watched`](Self::watched) has ever included.
    pub(crate) fn all(&self) -> impl Iterator<Item = Watched<'_>> {
        let device = self.device.as_ref().map(linux::watch);
        [self.work.watched(), self.alarm.watched()].into_iter().chain(device)
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ring();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.ring();
    }
}
