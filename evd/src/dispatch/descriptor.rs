//! EVDs and wait sets in somebody else's event loop.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    sync::{Arc, OnceLock},
};

use crate::{
    Result,
    error::opaque_debug,
    os::{Bell, Poller},
    progress::Feeders,
};

/// A file descriptor for epoll, mio or tokio's `AsyncFd`. Wait for it to be readable; never read it.
///
/// # Readiness
///
/// It is armed from creation and re-arms itself. It is readable while notifying events remain, and
/// once its EVD or set is closed. It may also be readable with nothing to take. With edge-triggered
/// polling, dequeue until there is nothing left.
///
/// # Progress
///
/// With a helper thread, the helper drives the lanes while the program sleeps. Under manual
/// progress the descriptor also turns readable whenever a lane needs driving, and dequeuing drives
/// it. Linux then allows about 100 descriptors on one lane, so use one for a whole
/// [`WaitSet`](crate::WaitSet) rather than one per EVD.
#[derive(Clone)]
pub struct Descriptor {
    poller: Arc<Poller>,
    /// Closing it would take it out of the poller, which must stay readable after its EVD has gone.
    _flag: Arc<Bell>,
}

opaque_debug!(Descriptor);

impl Descriptor {
    /// The descriptor in `slot`, made on first use. `install` keeps the bell that marks it readable.
    pub(super) fn get(
        slot: &OnceLock<Self>,
        feeders: &Feeders,
        install: impl FnOnce(Arc<Bell>),
    ) -> Result<Self> {
        if let Some(descriptor) = slot.get() {
            return Ok(descriptor.clone());
        }
        let (poller, flag) = (Arc::new(Poller::new()?), Arc::new(Bell::new()?));
        poller.add(flag.watched())?;
        let descriptor = slot.get_or_init(|| {
            install(flag.clone());
            feeders.set_poller(poller.clone());
            Self { poller, _flag: flag }
        });
        Ok(descriptor.clone())
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.fd()
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
