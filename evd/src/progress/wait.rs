//! The one way that a thread blocks: spin, arm, look again, sleep.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use smallvec::SmallVec;

use super::{Grip, LaneCore, Parker};
use crate::{Error, Result, dispatch::in_upcall, sync::thread};

/// How long a waiter polls after the last sign of life. Several times the cost of a wake-up, so
/// that two peers do not fall into waking each other.
const SPIN: Duration = Duration::from_micros(if cfg!(loom) { 0 } else { 100 });
/// After this much of the spin it offers its CPU, in case the peer is waiting for that very core.
const SELFISH: Duration = Duration::from_micros(25);
/// Polls between looks at the clock.
const ROUNDS: u32 = if cfg!(loom) { 1 } else { 16 };
/// Wake-ups for other consumers' traffic that a waiter puts up with before it leaves its lanes to
/// the helper. Otherwise a thread that waits for ever would slow down one that polls.
const PATIENCE: u32 = 16;

/// The lanes that a waiter must drive.
pub(crate) trait Feed {
    /// How long to pause between looks, in the CPU's own pauses.
    fn pauses(&self) -> u32 {
        1
    }

    fn with_lanes<R>(&self, act: impl FnOnce(&[Arc<LaneCore>]) -> R) -> R;

    /// Changes when the lanes do.
    fn version(&self) -> u64 {
        0
    }

    /// Wakes `parker` when the lanes change.
    fn subscribe(&self, _parker: &Arc<Parker>) {}

    fn unsubscribe(&self, _parker: &Arc<Parker>) {}
}

impl Feed for [Arc<LaneCore>] {
    fn with_lanes<R>(&self, act: impl FnOnce(&[Arc<LaneCore>]) -> R) -> R {
        act(self)
    }
}

/// No lanes, for a producer that waits for room. It looks rarely: each look takes a cache line from
/// the consumer, which meanwhile has a full queue to work through.
pub(crate) struct Leisure;

impl Feed for Leisure {
    fn pauses(&self) -> u32 {
        128
    }

    fn with_lanes<R>(&self, act: impl FnOnce(&[Arc<LaneCore>]) -> R) -> R {
        act(&[])
    }
}

/// Drives the lanes until `look` finds something.
///
/// Before the thread sleeps, `look` is given its parker. It must then arrange for the parker to be
/// woken by any change, and only after that look for what it wants.
#[inline]
pub(crate) fn block<T>(
    feed: &(impl Feed + ?Sized),
    timeout: Option<Duration>,
    mut look: impl FnMut(Option<&Arc<Parker>>) -> Option<T>,
) -> Result<T> {
    if timeout != Some(Duration::ZERO) && in_upcall() {
        return Err(Error::InUpcall);
    }
    let mut pace = Pace::new(timeout);
    loop {
        let version = feed.version();
        let found = feed.with_lanes(|lanes| -> Result<Option<T>> {
            let mut waiter = Waiter { feed, lanes, parker: None, contests: 0, disturbed: false };
            while feed.version() == version {
                let active = waiter.drive();
                if let Some(found) = look(None) {
                    return Ok(Some(found));
                }
                // Polling a lane is pause enough.
                if pace.should_sleep(active, if lanes.is_empty() { feed.pauses() } else { 0 })? {
                    let parker = waiter.subscribe();
                    if let Some(found) = look(Some(&parker)) {
                        return Ok(Some(found));
                    }
                    if feed.version() == version {
                        waiter.sleep(&parker, pace.deadline)?;
                    }
                }
            }
            Ok(None)
        })?;
        if let Some(found) = found {
            return Ok(found);
        }
    }
}

/// Decides between spinning, sleeping and giving up, reading the clock as little as it can.
struct Pace {
    /// Becomes the deadline at the first look at the clock, and never restarts.
    timeout: Option<Duration>,
    deadline: Option<Instant>,
    idle_since: Option<Instant>,
    rounds_left: u32,
}

impl Pace {
    #[inline]
    fn new(timeout: Option<Duration>) -> Self {
        let rounds_left = if timeout == Some(Duration::ZERO) { 0 } else { ROUNDS - 1 };
        Self { timeout, deadline: None, idle_since: None, rounds_left }
    }

    #[inline]
    fn should_sleep(&mut self, active: bool, pauses: u32) -> Result<bool> {
        if self.rounds_left > 0 && !active {
            self.rounds_left -= 1;
            (0..pauses).for_each(|_| std::hint::spin_loop());
            return Ok(false);
        }
        let now = Instant::now();
        if let Some(timeout) = self.timeout.take() {
            self.deadline = now.checked_add(timeout);
        }
        if self.deadline.is_some_and(|deadline| now >= deadline) {
            return Err(Error::TimedOut);
        }
        let idle =
            now - *self.idle_since.insert(self.idle_since.filter(|_| !active).unwrap_or(now));
        let sleeps = idle >= SPIN;
        if idle >= SELFISH && !sleeps {
            thread::yield_now();
        }
        self.rounds_left = if sleeps { 0 } else { ROUNDS - 1 };
        Ok(sleeps)
    }
}

/// A thread's hold on the seats of its lanes. Dropping it hands them on.
struct Waiter<'a, F: Feed + ?Sized> {
    feed: &'a F,
    lanes: &'a [Arc<LaneCore>],
    /// Set from the first attempt to sleep.
    parker: Option<Arc<Parker>>,
    contests: u32,
    /// It was last woken by traffic that another consumer is serving.
    disturbed: bool,
}

impl<F: Feed + ?Sized> Waiter<'_, F> {
    #[inline]
    fn minds(&self, lane: &LaneCore) -> bool {
        self.contests < PATIENCE || !lane.has_helper()
    }

    /// Returns whether there was traffic that is worth spinning for.
    #[inline(always)]
    fn drive(&self) -> bool {
        let grip =
            if self.lanes.len() == 1 && self.parker.is_none() { Grip::Spin } else { Grip::Hold };
        let minded = self.lanes.iter().filter(|lane| self.minds(lane));
        minded.fold(false, |active, lane| active | lane.try_drive(grip)) && !self.disturbed
    }

    fn subscribe(&mut self) -> Arc<Parker> {
        let parker = self.parker.get_or_insert_with(Parker::current);
        self.feed.subscribe(parker);
        parker.clone()
    }

    fn sleep(&mut self, parker: &Arc<Parker>, deadline: Option<Instant>) -> Result<()> {
        let seated: SmallVec<[_; 8]> =
            self.lanes.iter().filter(|lane| self.minds(lane) && parker.enlist(lane)).collect();
        let signals: SmallVec<[_; 8]> = seated.iter().map(|lane| &lane.signals).collect();
        parker.park(&signals, deadline)?;
        self.disturbed = seated.iter().fold(false, |contested, lane| contested | lane.rise(parker));
        if self.disturbed {
            self.contests = self.contests.saturating_add(1);
            if self.contests == PATIENCE {
                parker.stand_down();
            }
        }
        Ok(())
    }
}

impl<F: Feed + ?Sized> Drop for Waiter<'_, F> {
    #[inline]
    fn drop(&mut self) {
        if let Some(parker) = &self.parker {
            self.feed.unsubscribe(parker);
            parker.stand_down();
        }
    }
}
