//! The thread that drives an adapter's lanes while its consumers are busy elsewhere.

use std::{
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use super::{LaneCore, watch::Duty};
use crate::{
    Capabilities, Error, Info, Result,
    dispatch::in_upcall,
    os::{self, Bell},
    sync::{
        Mutex,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Release},
        },
        thread,
    },
};

/// The helper takes over a lane that no consumer has driven for this long.
const LEASE: Duration = Duration::from_millis(if cfg!(loom) { 0 } else { 1 });

/// Where no peer waits for the helper, the lease doubles up to this while consumers keep driving:
/// each check interrupts a thread that is polling.
const LONGEST_LEASE: Duration = LEASE.saturating_mul(16);

/// The lanes of one adapter. It does not keep them alive.
#[derive(Default)]
pub(crate) struct Roster {
    lanes: Mutex<Vec<Weak<LaneCore>>>,
    closed: AtomicBool,
}

impl Roster {
    pub(super) fn add(&self, lane: &Arc<LaneCore>) -> Result<()> {
        let mut lanes = self.lanes.lock();
        if self.closed.load(Acquire) {
            return Err(Error::Closed);
        }
        lanes.retain(|lane| lane.strong_count() > 0);
        lanes.push(Arc::downgrade(lane));
        Ok(())
    }

    pub(crate) fn lanes(&self) -> SmallVec<[Arc<LaneCore>; 8]> {
        self.lanes.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Refuses new lanes, and tells the helper to stop at its next turn.
    pub(crate) fn close(&self) {
        self.closed.store(true, Release);
    }
}

/// Never spins, and sets a timer only while consumers are driving.
pub(crate) struct Helper {
    roster: Arc<Roster>,
    bell: Arc<Bell>,
    thread: Mutex<Option<thread::JoinHandle<()>>>,
}

impl Helper {
    pub(crate) fn spawn(roster: &Arc<Roster>, info: &Info) -> Result<Self> {
        let offloads = info.capabilities.contains(Capabilities::OFFLOADS);
        let longest = if offloads { LONGEST_LEASE } else { LEASE };
        let bell = Arc::new(Bell::new()?);
        let (its_roster, its_bell) = (roster.clone(), bell.clone());
        let thread = thread::Builder::new()
            .name("dapl-helper".into())
            .spawn(move || serve(&its_roster, &its_bell, longest))
            .map_err(|error| Error::os("start the helper thread", error))?;
        Ok(Self { roster: roster.clone(), bell, thread: Mutex::new(Some(thread)) })
    }

    pub(super) fn bell(&self) -> Arc<Bell> {
        self.bell.clone()
    }

    /// Stops the thread, and waits for it unless it could be waiting for the caller.
    pub(crate) fn stop(&self) {
        self.roster.close();
        self.bell.ring();
        let thread = self.thread.lock().take();
        if let Some(thread) = thread
            && thread.thread().id() != thread::current().id()
            && !in_upcall()
            && thread.join().is_err()
        {
            tracing::error!("the helper thread had panicked");
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.stop();
    }
}

fn serve(roster: &Roster, bell: &Bell, longest_lease: Duration) {
    let (mut watched, mut lease, mut lease_end) = (Vec::new(), LEASE, None::<Instant>);
    loop {
        bell.clear();
        if roster.closed.load(Acquire) {
            return;
        }
        let lapsed = lease_end.take_if(|end| Instant::now() >= *end).is_some();
        let mut checking = false;
        watched.clear();
        for lane in roster.lanes() {
            match lane.tend(lapsed) {
                Duty::Checking => checking = true,
                Duty::Watching => watched.push(lane.signals.clone()),
                Duty::Resting => {}
            }
        }
        if !checking {
            lease = LEASE;
        } else if lapsed {
            lease = longest_lease.min(2 * lease);
        }
        lease_end = checking.then(|| lease_end.unwrap_or_else(|| Instant::now() + lease));
        let lanes = watched.iter().flat_map(|signals| signals.watched());
        if let Err(error) = os::sleep(lanes.chain([bell.watched()]), lease_end) {
            // Only a shortage of memory or descriptors gets here. Poll slowly until it passes.
            tracing::error!(%error, "the helper cannot sleep on its lanes");
            std::thread::sleep(LEASE);
        }
    }
}
