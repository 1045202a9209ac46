//! The event dispatcher.

use std::{
    sync::{Arc, OnceLock, Weak, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    Descriptor, Events, Handler, Policy, Port, Queue, Stream, Traits,
    relocate::relocate,
    take::{Batch, Counted, One},
};
use crate::{
    Error, Event, Quantity, Result,
    error::opaque_debug,
    event::Origin,
    progress::{Aftermath, Grip},
};

/// An event dispatcher: one ordered queue for any mix of streams, from any adapters.
///
/// # Order
///
/// Each stream is first in, first out. A connection reads: established; successful completions;
/// the failure, if any; flushed completions; one final event. When that final event can be taken
/// from one EVD, all earlier events of the connection are already queued on theirs.
///
/// # Overflow
///
/// Nothing is lost. The capacity is a floor, and the queue grows past it. Growth is bounded at the
/// sources: a post holds its slot until its completion is taken, a listener refuses past its
/// backlog, repeated async events are counted in one, and [`post`](Self::post) refuses when full.
///
/// # Threads and waking
///
/// Clones share the queue. Any number of threads may post and dequeue, and each event goes to one
/// of them. A blocked waiter owns the EVD, and other consumers get [`Error::Busy`] until it leaves.
/// A thread that waits or dequeues drives the lanes that feed the EVD. A waiter spins for about
/// 100 µs and then sleeps with no timer but its own timeout.
///
/// # Drop
///
/// Dropping the last clone is [`abort`](Self::abort).
#[derive(Clone)]
pub struct Evd {
    /// Beside the handle, which spares each call a cache miss.
    pub(super) queue: Arc<Queue>,
    pub(super) handle: Arc<Handle>,
}

pub(super) struct Handle {
    /// Its cached route is never refreshed, so it always names the EVD's own queue.
    pub(super) software: Port,
    descriptor: OnceLock<Descriptor>,
}

opaque_debug!(Evd);

/// A snapshot of an EVD's counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Statistics {
    /// Events queued now.
    pub depth: usize,
    /// The most that were ever queued at once.
    pub high_water: usize,
    /// How often a sleeping thread or a pending task was woken.
    pub wake_ups: u64,
    /// How many upcalls panicked.
    pub panics: u64,
}

impl Evd {
    /// The greatest capacity that can be asked for. An EVD takes 64 bytes for each entry.
    pub const MAX_CAPACITY: usize = 1 << 20;

    /// An EVD with room for `capacity` events, brought within 1 to
    /// [`MAX_CAPACITY`](Self::MAX_CAPACITY).
    pub fn new(capacity: usize) -> Self {
        let queue = Queue::new(capacity.clamp(1, Self::MAX_CAPACITY));
        let software = Port::attach(&queue, Traits::new(Origin::without_endpoint(0), Weak::new()));
        // Software posts do not stop to record their stamps.
        software.source.last_stamp.store(u64::MAX, Relaxed);
        Self { queue, handle: Arc::new(Handle { software, descriptor: OnceLock::new() }) }
    }

    /// An EVD with room for `capacity` events.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] unless `capacity` is from 1 to [`MAX_CAPACITY`](Self::MAX_CAPACITY).
    pub fn try_new(capacity: usize) -> Result<Self> {
        Quantity::EvdCapacity.check(capacity, 1, Self::MAX_CAPACITY).map(Self::new)
    }

    #[inline]
    pub(super) fn queue(&self) -> &Arc<Queue> {
        &self.queue
    }

    /// Takes the next event, driving the lanes once if there is none. It never blocks.
    ///
    /// # Errors
    ///
    /// [`Error::Busy`] or [`Error::Closed`].
    #[inline]
    pub fn dequeue(&self) -> Result<Option<Event>> {
        self.queue().dequeue(One, Grip::Hold)
    }

    /// Appends up to `max` events to `events`, and returns how many. It never blocks.
    ///
    /// # Errors
    ///
    /// As [`dequeue`](Self::dequeue).
    pub fn dequeue_batch(&self, events: &mut Vec<Event>, max: usize) -> Result<usize> {
        self.queue().dequeue(Batch(events, max), Grip::Hold).map(Option::unwrap_or_default)
    }

    /// Takes the next event, blocking until there is one. `None` waits for ever, and zero polls.
    ///
    /// While a [`Handler`] takes the events, this drives the lanes and runs its calls until the
    /// wait ends in an error or the handler is disabled.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], [`Error::Busy`], [`Error::Unwaitable`], [`Error::Closed`] or
    /// [`Error::InUpcall`].
    #[inline]
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Event> {
        self.queue().wait(1, timeout, One)
    }

    /// Blocks until there is an event, then appends up to `max` to `events` and returns how many.
    ///
    /// # Errors
    ///
    /// As [`wait`](Self::wait).
    pub fn wait_batch(
        &self,
        events: &mut Vec<Event>,
        max: usize,
        timeout: Option<Duration>,
    ) -> Result<usize> {
        self.queue().wait(1, timeout, Batch(events, max))
    }

    /// Blocks until `threshold` events are queued, takes one, and says how many remain. A timeout
    /// takes nothing.
    ///
    /// # Errors
    ///
    /// As [`wait`](Self::wait); [`Error::OutOfRange`] unless `threshold` is from 1 to the capacity;
    /// [`Error::InvalidArgument`] above 1 if a stream may queue events that wake nobody.
    #[inline]
    pub fn wait_threshold(
        &self,
        threshold: usize,
        timeout: Option<Duration>,
    ) -> Result<(Event, usize)> {
        self.queue().wait(threshold, timeout, Counted)
    }

    /// The events as an asynchronous stream.
    pub fn events(&self) -> Events {
        Events::new(self.clone())
    }

    /// A descriptor that is readable while there are events. An EVD has none until this is called.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfDescriptors`].
    pub fn descriptor(&self) -> Result<Descriptor> {
        let queue = self.queue();
        Descriptor::get(&self.handle.descriptor, &queue.feeders, |flag| {
            let (mut tail, mut head) = queue.lock();
            if tail.holds(1) || tail.closed {
                flag.ring();
            }
            (tail.flag, head.flagged) = (Some(flag), true);
        })
    }

    /// Moves `streams`, with their queued events, from this EVD to `into`. It works under traffic
    /// and loses nothing. Its cost grows with the events queued on both.
    ///
    /// # Errors
    ///
    /// [`Error::NotRouted`] if one of the streams feeds some other EVD, or [`Error::Closed`] if
    /// `into` is. Nothing moves then.
    pub fn split(&self, streams: impl IntoIterator<Item = Stream>, into: &Self) -> Result<()> {
        relocate(self.queue(), into.queue(), Some(&Vec::from_iter(streams)))
    }

    /// Moves every stream of `other` into this EVD, its software events included. What is queued
    /// is interleaved so that each stream, and each connection across its streams, is in the order
    /// that it happened: merging what was just split restores that exactly.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`] if this EVD is.
    pub fn merge(&self, other: &Self) -> Result<()> {
        relocate(other.queue(), self.queue(), None)
    }

    /// Sends the events to `handler`, starting with those that are queued, in order. It waits for
    /// running calls of an earlier handler, which it drops.
    ///
    /// # Errors
    ///
    /// [`Error::InUpcall`] or [`Error::Closed`].
    pub fn set_handler(&self, handler: impl Handler, policy: Policy) -> Result<()> {
        self.queue().replace_handler(Some((Box::new(handler), policy)))
    }

    /// Changes when the handler is called. It may be called from an upcall, and keeps the order.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if there is no handler, or [`Error::Closed`].
    pub fn set_policy(&self, policy: Policy) -> Result<()> {
        self.queue().set_policy(policy)
    }

    /// Tears the handler down: waits for its running calls, and drops it. Later events queue. A
    /// handler that holds a clone of its own EVD is freed only by this, or by closing the EVD.
    ///
    /// # Errors
    ///
    /// [`Error::InUpcall`] or [`Error::Closed`].
    pub fn remove_handler(&self) -> Result<()> {
        self.queue().replace_handler(None)
    }

    /// How many events are queued. It does not drive the lanes.
    pub fn len(&self) -> usize {
        self.queue().ring.tail().len()
    }

    /// Whether no event is queued. It does not drive the lanes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The capacity that was asked for: the bound on software posts and on thresholds.
    pub fn capacity(&self) -> usize {
        self.queue().ring.tail().capacity
    }

    /// Changes the capacity. No event is lost, even if more than that are queued.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], or [`Error::Busy`] below the threshold of a blocked waiter.
    pub fn resize(&self, capacity: usize) -> Result<()> {
        Quantity::EvdCapacity.check(capacity, 1, Self::MAX_CAPACITY)?;
        let (mut tail, mut head) = self.queue().lock();
        if capacity < head.owner {
            return Err(Error::Busy);
        }
        (tail.capacity, head.capacity) = (capacity, capacity);
        let more = capacity.saturating_sub(tail.len());
        tail.reserve(&mut head, more);
        head.room.wake_all();
        Ok(())
    }

    /// While set, waits fail with [`Error::Unwaitable`], the current one included. Events still
    /// arrive, and can be dequeued.
    pub fn set_unwaitable(&self, unwaitable: bool) {
        let mut after = Aftermath::default();
        let (mut tail, mut head) = self.queue().lock();
        head.unwaitable = unwaitable;
        if unwaitable {
            head.interrupted = true;
            tail.wake_waiter(&mut after);
        }
        drop((head, tail));
        after.run();
    }

    /// Its counters.
    pub fn statistics(&self) -> Statistics {
        let panics = self.queue().gate.panics.load(Relaxed);
        let mut tail = self.queue().ring.tail();
        Statistics {
            depth: tail.len(),
            high_water: tail.high_water,
            wake_ups: tail.wake_ups,
            panics,
        }
    }

    /// [`abort`](Self::abort)s the EVD if nothing feeds it any more.
    ///
    /// # Errors
    ///
    /// [`Error::InUse`] while a listener, a subscription, another EVD's software stream, or an
    /// endpoint before its final event is routed here.
    pub fn close(&self) -> Result<()> {
        self.queue().close(Some(self.handle.software.source()))
    }

    /// Closes the EVD for all clones. Its waiter gets [`Error::Closed`], and events are dropped,
    /// now and as they arrive: buffers return to their pools and incoming connections are rejected.
    pub fn abort(&self) {
        self.handle.abort();
    }
}

impl Handle {
    fn abort(&self) {
        // Only a close that minds its feeders can fail.
        let _ = self.software.route.queue.close(None);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.abort();
    }
}
