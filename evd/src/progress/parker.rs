//! Puts one thread to sleep, on a futex or on the lanes that it watches.

use std::{
    mem,
    sync::{
        Arc, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use super::LaneCore;
use crate::{
    Result,
    os::{self, Signals},
    sync::{Condvar, Mutex, thread_local},
};

/// An [`unpark`](Self::unpark) ends the current [`park`](Self::park), or else the next one.
#[derive(Default)]
pub(crate) struct Parker {
    state: Mutex<State>,
    changed: Condvar,
    /// Whether `lanes` has any. Only the parker's own thread uses these two.
    enlisted: AtomicBool,
    /// The lanes where the thread has the seat, or stands by for it.
    lanes: Mutex<Vec<Arc<LaneCore>>>,
}

#[derive(Default)]
enum State {
    #[default]
    Awake,
    Notified,
    Sleeping,
    /// Asleep on descriptors, among them this lane's seat. So a thread needs none of its own.
    Watching(Arc<Signals>),
}

thread_local! {
    static CURRENT: Arc<Parker> = Arc::default();
}

impl Parker {
    pub(super) fn current() -> Arc<Self> {
        CURRENT.try_with(Arc::clone).unwrap_or_default()
    }

    /// Takes the seat of `lane` and arms it, or stands by. Returns whether the thread has the seat.
    pub(super) fn enlist(self: &Arc<Self>, lane: &Arc<LaneCore>) -> bool {
        let mut lanes = self.lanes.lock();
        if !lanes.iter().any(|other| Arc::ptr_eq(other, lane)) {
            lanes.push(lane.clone());
        }
        drop(lanes);
        self.enlisted.store(true, Relaxed);
        lane.sit(self)
    }

    /// Hands on every seat that the thread has, or was woken to take.
    #[inline]
    pub(super) fn stand_down(self: &Arc<Self>) {
        if self.enlisted.load(Relaxed) {
            self.enlisted.store(false, Relaxed);
            std::iter::from_fn(|| self.lanes.lock().pop()).for_each(|lane| lane.leave(self));
        }
    }

    /// The thread is about to run a handler, which may take any time, so others must watch.
    #[inline]
    pub(crate) fn stand_down_current() {
        // This fails only while the thread is exiting.
        let _ = CURRENT.try_with(Self::stand_down);
    }

    pub(crate) fn unpark(&self) {
        let previous = mem::replace(&mut *self.state.lock(), State::Notified);
        match previous {
            State::Awake | State::Notified => {}
            State::Sleeping => self.changed.notify_one(),
            State::Watching(signals) => signals.seat.ring(),
        }
    }

    /// Sleeps until it is unparked, one of the lanes has work, or the deadline passes. It may also
    /// return for no reason. The thread must hold the seat of each lane.
    pub(super) fn park(&self, lanes: &[&Arc<Signals>], deadline: Option<Instant>) -> Result<()> {
        let mut state = self.state.lock();
        if let State::Notified = mem::take(&mut *state) {
            return Ok(());
        }
        let Some(&first) = lanes.first() else {
            *state = State::Sleeping;
            let mut state = match deadline {
                None => self.changed.wait(state).unwrap_or_else(PoisonError::into_inner),
                Some(deadline) => {
                    let left = deadline.saturating_duration_since(Instant::now());
                    self.changed.wait_timeout(state, left).unwrap_or_else(PoisonError::into_inner).0
                }
            };
            *state = State::Awake;
            return Ok(());
        };
        *state = State::Watching(first.clone());
        drop(state);
        let watched = lanes.iter().flat_map(|signals| signals.watched());
        let result = os::sleep(watched.chain([first.seat.watched()]), deadline);
        *self.state.lock() = State::Awake;
        first.seat.clear();
        result
    }
}
