//! An adapter's async errors. It has one EVD for them, which its oldest open lane reads for all.

use std::{
    mem,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::Waker,
};

use dapl_evd::{AsyncKind, provider::Context};

use crate::libdat::{Cno, Event, Family, Ia, Result, abi::*};

/// What the lanes of an adapter share.
pub(crate) struct Alerts {
    ia: Arc<Ia>,
    /// The open lanes, oldest first.
    inboxes: Mutex<Vec<Arc<Inbox>>>,
}

/// One lane's share in them. Dropping the reader's makes the next lane the reader.
pub(crate) struct LaneAlerts {
    all: Arc<Alerts>,
    inbox: Arc<Inbox>,
}

struct Inbox {
    /// The endpoints that async errors have named, for the lane to look for among its own.
    endpoints: Mutex<Vec<Handle>>,
    /// Whether it is first in the list, so that a poll need not lock that.
    is_reader: AtomicBool,
    cno: Arc<Cno>,
    waker: Waker,
}

impl Alerts {
    pub(crate) fn new(ia: &Arc<Ia>) -> Arc<Self> {
        Arc::new(Self { ia: ia.clone(), inboxes: Mutex::default() })
    }

    /// Adds a lane that sleeps on `cno`.
    pub(crate) fn join(self: &Arc<Self>, cno: Arc<Cno>, waker: Waker) -> Result<LaneAlerts> {
        let mut inboxes = lock(&self.inboxes);
        if inboxes.is_empty() {
            self.ia.set_async_cno(Some(&cno))?;
        }
        let is_reader = inboxes.is_empty().into();
        let inbox = Arc::new(Inbox { endpoints: Mutex::default(), is_reader, cno, waker });
        inboxes.push(inbox.clone());
        Ok(LaneAlerts { all: self.clone(), inbox })
    }

    fn poll(&self, context: &mut Context) -> bool {
        let Ok(Some(event)) = self.ia.dequeue_async() else { return false };
        match event {
            Event::Async { number: ASYNC_ERROR_EP_BROKEN, subject, .. } => {
                for inbox in &*lock(&self.inboxes) {
                    lock(&inbox.endpoints).push(subject);
                    inbox.waker.wake_by_ref();
                }
            }
            // The OpenFabrics provider says the same of a port that goes down, or gets a new LID.
            Event::Async { number: number @ ASYNC_ERROR_IA_CATASTROPHIC, .. }
                if self.ia.family() != Family::OpenFabrics =>
            {
                context.report(AsyncKind::DeviceFailed, number);
            }
            Event::Async { number, .. } | Event::Other(number) => {
                context.report(AsyncKind::Other, number);
            }
            _ => {}
        }
        true
    }
}

impl LaneAlerts {
    /// Passes on one async error if this lane is the reader, and returns whether there was one.
    pub(crate) fn poll(&self, context: &mut Context) -> bool {
        self.inbox.is_reader.load(SeqCst) && self.all.poll(context)
    }

    /// The endpoints, of any lane, that async errors have named since the last call.
    pub(crate) fn take_endpoints(&self) -> Vec<Handle> {
        mem::take(&mut lock(&self.inbox.endpoints))
    }
}

impl Drop for LaneAlerts {
    fn drop(&mut self) {
        let mut inboxes = lock(&self.all.inboxes);
        inboxes.retain(|inbox| !Arc::ptr_eq(inbox, &self.inbox));
        if !self.inbox.is_reader.load(SeqCst) {
            return;
        }
        let next = inboxes.first();
        let moved = self.all.ia.set_async_cno(next.map(|next| &*next.cno));
        if let Some(next) = next {
            next.is_reader.store(true, SeqCst);
            // An error that is already queued has triggered only the old CNO.
            next.waker.wake_by_ref();
        }
        drop(inboxes);
        if let Err(cause) = moved {
            tracing::debug!(%cause, "async errors will wake no lane");
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
