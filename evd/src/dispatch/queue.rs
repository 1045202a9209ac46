//! The state behind an EVD, and its producing end.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::Waker,
};

use slab::Slab;

use super::{
    Source,
    entry::{Body, Entry},
    ring::{self, Ring},
    upcall::Gate,
    wait_set::Membership,
};
use crate::{
    Error, Result,
    event::Origin,
    os::Bell,
    progress::{Aftermath, Deferred, Feeders, Parker},
    sync::{Waiters, atomic::AtomicBool},
};

pub(super) type Tail<'a> = ring::Tail<'a, Entry, Inlet, Outlet>;
pub(super) type Head<'a> = ring::Head<'a, Entry, Outlet>;

/// The index of an EVD's own software stream, which is attached first.
pub(super) const OWN_STREAM: u32 = 0;

pub(crate) struct Queue {
    pub(super) ring: Ring<Entry, Inlet, Outlet>,
    pub(super) gate: Gate,
    /// Whether it is on its wait set's ready list. Written under the tail's lock.
    pub(super) listed: AtomicBool,
    /// Whether a blocked waiter keeps its wait set silent. Written under the head's lock.
    pub(super) silenced: AtomicBool,
    pub(crate) feeders: Arc<Feeders>,
    /// Of two queues, the one with the lower rank is locked first.
    pub(super) rank: u64,
}

/// What producers need, under the tail's lock. Fields that [`Outlet`] repeats change under both.
#[derive(Default)]
#[repr(C)] // Hot fields first.
pub(super) struct Inlet {
    /// The last stamp. Stamps rise along a queue, and along a lane whatever queues it feeds.
    pub(super) clock: u64,
    pub(super) capacity: usize,
    pub(super) high_water: usize,
    pub(super) closed: bool,
    /// The EVD's own software stream has been moved, so its route must be asked.
    pub(super) own_stream_moved: bool,
    /// Whether any of `tasks` is set.
    pub(super) tasks_wait: bool,
    /// The thread that is asleep, or about to be, and its threshold.
    pub(super) waiter: Option<(Arc<Parker>, usize)>,
    /// Keeps the descriptor readable.
    pub(super) flag: Option<Arc<Bell>>,
    pub(super) membership: Option<Membership>,
    pub(super) tasks: Slab<Option<Waker>>,
    pub(super) wake_ups: u64,
}

/// What consumers need, under the head's lock.
#[derive(Default)]
#[repr(C)] // Hot fields first.
pub(super) struct Outlet {
    pub(super) closed: bool,
    pub(super) unwaitable: bool,
    /// The current wait must end, even if the queue is waitable again by now.
    pub(super) interrupted: bool,
    pub(super) in_set: bool,
    pub(super) flagged: bool,
    /// The threshold of the wait that owns the queue, or 0.
    pub(super) owner: usize,
    pub(super) capacity: usize,
    /// Posters that wait for an event to be taken.
    pub(super) room: Waiters,
    /// Every stream that is routed here, or has ended but may still have events here.
    pub(super) streams: Slab<Attached>,
    /// The ended ones, each with a stamp that none of its events exceeds.
    pub(super) ended: VecDeque<(u64, u32)>,
    /// How many live streams may queue events quietly.
    pub(super) quiet_streams: usize,
}

pub(super) struct Attached {
    pub(super) source: Arc<Source>,
    pub(super) origin: Origin,
    pub(super) ended: bool,
}

impl Queue {
    pub(super) fn new(capacity: usize) -> Arc<Self> {
        static CREATED: AtomicU64 = AtomicU64::new(0);
        let inlet = Inlet { capacity, ..Inlet::default() };
        let outlet = Outlet { capacity, ..Outlet::default() };
        Arc::new(Self {
            ring: Ring::new(capacity, inlet, outlet),
            gate: Gate::default(),
            listed: AtomicBool::new(false),
            silenced: AtomicBool::new(false),
            feeders: Arc::default(),
            rank: CREATED.fetch_add(1, Relaxed),
        })
    }

    #[inline]
    pub(super) fn lock(&self) -> (Tail<'_>, Head<'_>) {
        (self.ring.tail(), self.ring.head())
    }

    #[inline(always)]
    fn has_consumer_to_wake(&self, tail: &Tail<'_>) -> bool {
        tail.waiter.is_some() | tail.tasks_wait | tail.flag.is_some() | self.gate.is_open()
    }

    /// [`announce`](Self::announce)s, for a thread that holds no other lock.
    #[inline(always)]
    pub(super) fn announce_and_unlock(self: &Arc<Self>, tail: Tail<'_>) {
        #[inline(never)]
        fn tell(queue: &Arc<Queue>, mut tail: Tail<'_>) {
            let mut after = Aftermath::default();
            queue.announce(&mut tail, &mut after);
            drop(tail);
            after.run();
        }
        if self.has_consumer_to_wake(&tail) | tail.membership.is_some() {
            tell(self, tail);
        }
    }

    /// Tells whoever is waiting that there are events to take.
    #[inline(always)]
    pub(super) fn announce(self: &Arc<Self>, tail: &mut Tail<'_>, after: &mut Aftermath) {
        if self.has_consumer_to_wake(tail) {
            self.wake_consumers(tail, after);
        }
        if tail.membership.is_some() {
            self.mark_ready(tail, after);
        }
    }

    #[cold]
    fn wake_consumers(self: &Arc<Self>, tail: &mut Tail<'_>, after: &mut Aftermath) {
        let threshold = tail.waiter.as_ref().map(|&(_, threshold)| threshold);
        if threshold.is_some_and(|threshold| tail.holds(threshold)) {
            tail.wake_waiter(after);
        }
        tail.wake_tasks(after);
        tail.flag.iter().for_each(|flag| flag.ring());
        if self.gate.is_open() {
            after.push(Deferred::Backlog(self.clone()));
        }
    }

    /// Closes the queue: discards its events, and ends every wait. With `only_if_unfed`, it refuses
    /// while any live stream but that one is routed here.
    pub(super) fn close(self: &Arc<Self>, only_if_unfed: Option<&Arc<Source>>) -> Result<()> {
        let mut after = Aftermath::default();
        {
            let (mut tail, mut head) = self.lock();
            if let Some(own) = only_if_unfed {
                let feeds = |stream: &Attached| !stream.ended && !Arc::ptr_eq(&stream.source, own);
                match head.streams.iter().filter(|(_, stream)| feeds(stream)).count() {
                    0 => {}
                    streams => return Err(Error::InUse { streams }),
                }
            }
            (tail.closed, head.closed) = (true, true);
            self.gate.shut();
            let events: Vec<_> = std::iter::from_fn(|| head.take_one()).collect();
            head.forget_ended();
            head.room.wake_all();
            tail.wake_waiter(&mut after);
            tail.wake_tasks(&mut after);
            tail.flag.iter().for_each(|flag| flag.ring());
            self.leave_set(&mut tail, &mut head, &mut after);
            after.discard((events, self.feeders.close()));
        }
        after.run();
        self.gate.release_if_shut();
        Ok(())
    }
}

impl Inlet {
    pub(super) fn wake_waiter(&mut self, after: &mut Aftermath) {
        if let Some((parker, _)) = self.waiter.take() {
            self.wake_ups += 1;
            after.push(Deferred::Unpark(parker));
        }
    }

    fn wake_tasks(&mut self, after: &mut Aftermath) {
        if std::mem::take(&mut self.tasks_wait) {
            for waker in self.tasks.iter_mut().filter_map(|(_, task)| task.take()) {
                self.wake_ups += 1;
                after.push(Deferred::Wake(waker));
            }
        }
    }
}

/// Appends events of one stream under one hold of the tail's lock, and announces them once.
pub(crate) struct Pusher<'a> {
    pub(super) queue: &'a Arc<Queue>,
    pub(super) tail: Tail<'a>,
    pub(super) stream: u32,
    pub(crate) after: &'a mut Aftermath,
    pub(super) loud: bool,
}

impl<'a> Pusher<'a> {
    #[inline]
    pub(super) fn new(
        queue: &'a Arc<Queue>,
        tail: Tail<'a>,
        stream: u32,
        after: &'a mut Aftermath,
    ) -> Self {
        Self { queue, tail, stream, after, loud: false }
    }

    /// Whether the queue's events go to a handler.
    #[inline]
    pub(crate) fn has_handler(&self) -> bool {
        self.queue.gate.is_open()
    }

    /// Makes the next stamp later than `clock`, and returns the last one.
    #[inline]
    pub(crate) fn synchronise(&mut self, clock: u64) -> u64 {
        self.tail.clock = self.tail.clock.max(clock);
        self.tail.clock
    }

    #[inline(always)]
    pub(crate) fn push(&mut self, quiet: bool, body: impl FnOnce() -> Body) {
        if self.tail.closed {
            return self.discard(body());
        }
        self.tail.append(self.stream, quiet, body);
        self.loud |= !quiet;
    }

    /// Takes the event on behalf of the consumer that has gone, which frees its slot.
    #[cold]
    fn discard(&mut self, body: Body) {
        let mut head = self.queue.ring.head();
        let entry = Entry { body, stream: self.stream, quiet: true };
        let origin = head.retire(&entry);
        head.room.wake_all();
        match entry.body.into_event(origin) {
            crate::Event::Completion(done) => self.after.release(done.into_buffers()),
            other => self.after.discard(other),
        }
    }
}

impl Drop for Pusher<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.tail.note_high_water();
        if self.loud {
            self.queue.announce(&mut self.tail, self.after);
        }
    }
}

impl Tail<'_> {
    /// Appends an event with the next stamp.
    #[inline(always)]
    pub(super) fn append(&mut self, stream: u32, quiet: bool, body: impl FnOnce() -> Body) {
        self.clock += 1;
        self.push(
            self.clock,
            #[inline(always)]
            || Entry { body: body(), stream, quiet },
        );
    }

    #[inline(always)]
    pub(super) fn note_high_water(&mut self) {
        if self.holds(self.high_water + 1) {
            self.high_water = self.len().max(self.high_water + 1);
        }
    }
}
