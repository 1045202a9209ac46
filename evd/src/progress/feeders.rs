//! The lanes that feed an EVD or a wait set.

use std::{mem, sync::Arc};

use super::{Grip, LaneCore, Parker, wait::Feed};
use crate::{
    dispatch::Queue,
    os::Poller,
    sync::{
        Mutex, Waiters,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Acquire, Release},
        },
    },
};

/// A counted set of lanes. An EVD counts its streams; a wait set, its EVDs.
///
/// Callers hold a reference to any lane that they remove, so that none is freed in here.
#[derive(Default)]
pub(crate) struct Feeders {
    any: AtomicBool,
    version: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Replaced whole on each change, so that a waiter can keep it without a lock.
    lanes: Arc<[Arc<LaneCore>]>,
    counts: Vec<usize>,
    /// The wait set that these lanes feed too.
    parent: Option<Arc<Feeders>>,
    /// The descriptor that must turn readable when a lane without a helper has work.
    poller: Option<Arc<Poller>>,
    sleepers: Waiters,
    closed: bool,
}

impl Feeders {
    pub(crate) fn add(&self, lane: &Arc<LaneCore>) {
        let mut state = self.state.lock();
        if let Some(index) = state.position(lane) {
            state.counts[index] += 1;
        } else if !state.closed {
            state.counts.push(1);
            state.lanes = state.lanes.iter().chain([lane]).cloned().collect();
            state.parent.iter().for_each(|parent| parent.add(lane));
            state.poller.iter().for_each(|poller| watch(poller, lane));
            self.publish(&mut state);
        }
    }

    pub(crate) fn remove(&self, lane: &Arc<LaneCore>) {
        let mut state = self.state.lock();
        let Some(index) = state.position(lane) else { return };
        state.counts[index] -= 1;
        if state.counts[index] == 0 {
            state.counts.remove(index);
            state.lanes = state.lanes.iter().filter(|it| !Arc::ptr_eq(it, lane)).cloned().collect();
            state.detach(lane);
            self.publish(&mut state);
        }
    }

    /// Forgets every lane for good, and returns them to be dropped outside any lock.
    pub(crate) fn close(&self) -> Arc<[Arc<LaneCore>]> {
        let mut state = self.state.lock();
        let lanes = mem::take(&mut state.lanes);
        lanes.iter().for_each(|lane| state.detach(lane));
        state.counts.clear();
        state.closed = true;
        self.publish(&mut state);
        lanes
    }

    fn publish(&self, state: &mut State) {
        self.any.store(!state.lanes.is_empty(), Release);
        self.version.fetch_add(1, Release);
        state.sleepers.wake_all();
    }

    pub(crate) fn set_parent(&self, parent: Option<Arc<Self>>) {
        let mut state = self.state.lock();
        let old = mem::replace(&mut state.parent, parent);
        for lane in state.lanes.iter() {
            state.parent.iter().for_each(|parent| parent.add(lane));
            old.iter().for_each(|old| old.remove(lane));
        }
    }

    pub(crate) fn set_poller(&self, poller: Arc<Poller>) {
        let mut state = self.state.lock();
        state.lanes.iter().for_each(|lane| watch(&poller, lane));
        state.poller = Some(poller);
    }

    /// Drives each lane once, and returns whether there was any.
    #[inline]
    pub(crate) fn drive(&self, grip: Grip) -> bool {
        self.with_lanes(|lanes| {
            lanes.iter().for_each(|lane| _ = lane.drive(grip));
            !lanes.is_empty()
        })
    }

    pub(crate) fn hand_over(&self) {
        self.with_lanes(|lanes| lanes.iter().for_each(|lane| lane.hand_over()));
    }

    /// With no lane to ask, the backlog waits for a consumer of the queue itself.
    pub(super) fn request_backlog(&self, queue: &Arc<Queue>) {
        self.with_lanes(|lanes| lanes.iter().for_each(|lane| lane.request_backlog(queue)));
    }
}

impl Feed for Feeders {
    #[inline]
    fn with_lanes<R>(&self, act: impl FnOnce(&[Arc<LaneCore>]) -> R) -> R {
        let lanes = self.any.load(Acquire).then(|| self.state.lock().lanes.clone());
        act(lanes.as_deref().unwrap_or_default())
    }

    #[inline]
    fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    fn subscribe(&self, parker: &Arc<Parker>) {
        self.state.lock().sleepers.add(parker);
    }

    fn unsubscribe(&self, parker: &Arc<Parker>) {
        self.state.lock().sleepers.remove(parker);
    }
}

impl State {
    fn position(&self, lane: &Arc<LaneCore>) -> Option<usize> {
        self.lanes.iter().position(|other| Arc::ptr_eq(other, lane))
    }

    fn detach(&self, lane: &Arc<LaneCore>) {
        self.parent.iter().for_each(|parent| parent.remove(lane));
        if let Some(poller) = &self.poller {
            if !lane.has_helper() {
                lane.signals.all().for_each(|fd| poller.remove(fd));
            }
            lane.remove_descriptor();
        }
    }
}

fn watch(poller: &Poller, lane: &LaneCore) {
    if !lane.has_helper()
        && let Err(error) = lane.signals.watched().try_for_each(|fd| poller.add(fd))
    {
        tracing::error!(%error, "a descriptor cannot watch one of its lanes");
    }
    lane.add_descriptor();
}
