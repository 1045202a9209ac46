//! Puts one thread to sleep, on a futex or on the lanes that it watches.

use std::{
    mem,
    sync::{Arc, PoisonError},
    time::Instant,
};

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
