//! Who is watching a lane while nobody polls it.

use std::sync::Arc;

use super::Parker;
use crate::{
    os::Bell,
    sync::{
        Waiters,
        atomic::{
            AtomicBool, AtomicU8,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
};

/// The consumers that sleep on a lane. Kept under the lane's lock.
#[derive(Default)]
pub(super) struct Watch {
    seat: Option<Seat>,
    standby: Waiters,
}

struct Seat {
    parker: Arc<Parker>,
    asleep: bool,
    /// Another consumer drove the lane during this sleep.
    contested: bool,
}

impl Watch {
    pub(super) fn is_taken(&self) -> bool {
        self.seat.is_some()
    }

    #[inline]
    pub(super) fn has_sleeper(&self) -> bool {
        self.seat.as_ref().is_some_and(|seat| seat.asleep)
    }

    #[inline]
    pub(super) fn note_driver(&mut self) {
        if let Some(seat) = &mut self.seat {
            seat.contested |= seat.asleep;
        }
    }

    /// Returns whether the thread has the seat. If not, it is woken when the seat is free.
    pub(super) fn sit(&mut self, parker: &Arc<Parker>) -> bool {
        let free = self.seat.as_ref().is_none_or(|seat| Arc::ptr_eq(&seat.parker, parker));
        if free {
            self.standby.remove(parker);
            self.seat = Some(Seat { parker: parker.clone(), asleep: true, contested: false });
        } else {
            self.standby.add(parker);
        }
        free
    }

    /// The seated thread is awake, and keeps its seat. Returns whether its sleep was contested.
    pub(super) fn rise(&mut self, parker: &Arc<Parker>) -> bool {
        self.seat.as_mut().filter(|seat| Arc::ptr_eq(&seat.parker, parker)).is_some_and(|seat| {
            seat.asleep = false;
            seat.contested
        })
    }

    /// The thread stops waiting. Returns whether that leaves no consumer to watch the lane.
    pub(super) fn leave(&mut self, parker: &Arc<Parker>) -> bool {
        self.seat.take_if(|seat| Arc::ptr_eq(&seat.parker, parker));
        self.standby.remove(parker);
        // Even a thread that never sat passes the seat on: it may have been woken to take it.
        self.seat.is_none() && !self.standby.wake_one()
    }
}

/// What the helper is doing about a lane.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Duty {
    /// Consumers drive it. The helper checks once per lease that they still do.
    Checking,
    /// The helper sleeps on its descriptors, and drives it.
    Watching,
    /// A consumer sleeps on it, and will say when it leaves.
    Resting,
}

/// The helper's claim on a lane. The duty changes under the lane's lock; the helper reads it
/// without, so that it never gets in the way of a busy consumer.
pub(super) struct Lease {
    duty: AtomicU8,
    driven: AtomicBool,
    handed_over: AtomicBool,
    helper: Arc<Bell>,
}

impl Lease {
    pub(super) fn new(helper: Arc<Bell>) -> Self {
        let duty = AtomicU8::new(Duty::Checking as u8);
        Self { duty, driven: AtomicBool::new(false), handed_over: AtomicBool::new(true), helper }
    }

    #[inline]
    pub(super) fn duty(&self) -> Duty {
        match self.duty.load(Acquire) {
            0 => Duty::Checking,
            1 => Duty::Watching,
            _ => Duty::Resting,
        }
    }

    /// A consumer is driving, so the helper can stop watching.
    #[inline]
    pub(super) fn renew(&self) {
        if !self.driven.load(Relaxed) {
            self.driven.store(true, Relaxed);
        }
        if self.duty() == Duty::Watching {
            self.recall();
        }
    }

    /// The last consumer has left its seat.
    pub(super) fn vacate(&self) {
        if self.duty() == Duty::Resting {
            self.driven.store(true, Relaxed);
            self.recall();
        }
    }

    fn recall(&self) {
        self.duty.store(Duty::Checking as u8, Release);
        self.helper.ring();
    }

    /// Ends the lease early.
    pub(super) fn hand_over(&self) {
        if self.duty() == Duty::Checking {
            self.driven.store(false, Relaxed);
            self.handed_over.store(true, Release);
            self.helper.ring();
        }
    }

    /// Whether the helper should lock the lane and [`decide`](Self::decide). `lapsed` says that a
    /// lease's time has passed since it was last true.
    pub(super) fn needs_helper(&self, lapsed: bool) -> bool {
        match self.duty() {
            Duty::Checking => {
                self.handed_over.swap(false, AcqRel) || lapsed && !self.driven.swap(false, Relaxed)
            }
            Duty::Watching => true,
            Duty::Resting => false,
        }
    }

    pub(super) fn decide(&self, seat_is_taken: bool) -> Duty {
        let duty = match (self.driven.load(Relaxed), seat_is_taken) {
            (true, _) => Duty::Checking,
            (false, true) => Duty::Resting,
            (false, false) => Duty::Watching,
        };
        self.duty.store(duty as u8, Release);
        duty
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        // So that the helper lets go of the lane's descriptors.
        self.helper.ring();
    }
}
