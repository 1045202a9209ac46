//! The consuming end of a queue: dequeue and wait.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use super::{
    entry::{Body, Entry},
    in_upcall,
    queue::{Head, Outlet, Queue},
};
use crate::{
    Error, Event, Quantity, Result,
    event::Origin,
    progress::{self, Aftermath, Grip, Parker},
};

/// How much to take from a head that has an event.
pub(super) trait Portion {
    type Taken;

    fn take(&mut self, head: &mut Head<'_>) -> Self::Taken;

    /// How many events it takes at least.
    fn least(&self) -> usize {
        1
    }
}

pub(super) struct One;

impl Portion for One {
    type Taken = Event;

    #[inline(always)]
    fn take(&mut self, head: &mut Head<'_>) -> Event {
        let event = head.pop_ready();
        head.free_slots();
        event
    }
}

/// One event, and how many it leaves behind.
pub(super) struct Counted;

impl Portion for Counted {
    type Taken = (Event, usize);

    #[inline(always)]
    fn take(&mut self, head: &mut Head<'_>) -> Self::Taken {
        let remaining = head.len() - 1;
        (One.take(head), remaining)
    }
}

/// Up to a number of events, appended to a list.
pub(super) struct Batch<'a>(pub(super) &'a mut Vec<Event>, pub(super) usize);

impl Portion for Batch<'_> {
    type Taken = usize;

    #[inline(always)]
    fn take(&mut self, head: &mut Head<'_>) -> usize {
        let Self(events, max) = self;
        let taken = head.pop_many(*max, Outlet::retire, into_event);
        let count = taken.len();
        events.extend(taken);
        head.free_slots();
        count
    }

    fn least(&self) -> usize {
        self.1.min(1)
    }
}

#[inline(always)]
fn into_event(origin: Origin, entry: Entry) -> Event {
    entry.body.into_event(origin)
}

impl Outlet {
    /// Notes that an entry is being taken, which frees a completion's slot, and says whose it is.
    #[inline(always)]
    pub(super) fn retire(&self, entry: &Entry) -> Origin {
        if let Body::Software(_) = entry.body {
            return Origin::without_endpoint(0);
        }
        let stream = &self.streams[entry.stream as usize];
        if let Body::Completion(_) = entry.body {
            stream.source.count_taken();
        }
        stream.origin
    }

    #[inline]
    fn check_available(&self) -> Result<()> {
        if self.closed {
            return Err(Error::Closed);
        }
        // The owner may be the very thread that is making the upcall.
        if self.owner != 0 && !in_upcall() {
            return Err(Error::Busy);
        }
        Ok(())
    }

    #[inline]
    fn check_waitable(&self, threshold: usize) -> Result<()> {
        self.check_available()?;
        if self.unwaitable {
            return Err(Error::Unwaitable);
        }
        Quantity::Threshold.check(threshold, 1, self.capacity)?;
        if threshold > 1 && self.quiet_streams > 0 {
            return Err(Error::InvalidArgument(
                "a threshold above 1 cannot count unsignalled or solicited-only streams",
            ));
        }
        Ok(())
    }
}

impl Head<'_> {
    pub(super) fn take_one(&mut self) -> Option<Event> {
        self.stamp(0).map(|_| One.take(self))
    }

    /// Whether a descriptor, a waiting poster or a wait set may have to hear of a take. A set needs
    /// to only if an event is left: one that comes later tells the set itself.
    #[inline(always)]
    fn is_observed(&self, portion: &impl Portion) -> bool {
        self.flagged | !self.room.is_empty() || self.in_set && self.stamp(portion.least()).is_some()
    }

    /// Pops an event that has been seen to be there.
    #[inline(always)]
    fn pop_ready(&mut self) -> Event {
        let event = self.pop_with(
            #[inline(always)]
            |outlet, entry| outlet.retire(entry),
            into_event,
        );
        event.unwrap_or_else(|| unreachable!("the head has been locked since it had an event"))
    }

    /// Whether an event that notifies has brought the count to `threshold` or beyond.
    #[inline(always)]
    fn was_notified(&mut self, threshold: usize) -> bool {
        (threshold - 1..).map_while(|at| self.peek(at, |entry| entry.quiet)).any(|quiet| !quiet)
    }
}

impl Queue {
    /// Takes what is queued, driving the lanes once if that is nothing.
    #[inline(always)]
    pub(super) fn dequeue<P: Portion>(
        self: &Arc<Self>,
        mut portion: P,
        grip: Grip,
    ) -> Result<Option<P::Taken>> {
        let mut head = self.ring.head();
        if self.is_plainly_ready(&head, &portion) {
            return Ok(Some(portion.take(&mut head)));
        }
        self.dequeue_fully(head, portion, grip)
    }

    #[inline(never)]
    fn dequeue_fully<P: Portion>(
        self: &Arc<Self>,
        head: Head<'_>,
        mut portion: P,
        grip: Grip,
    ) -> Result<Option<P::Taken>> {
        if head.owner == 0 && self.is_ready(&head, 1) {
            return Ok(Some(self.take(head, &mut portion)));
        }
        drop(head);
        Ok(self.drive_and_look(1, grip)?.map(|head| self.take(head, &mut portion)))
    }

    /// Blocks until `threshold` events are queued, then takes a portion.
    #[inline(always)]
    pub(super) fn wait<P: Portion>(
        self: &Arc<Self>,
        threshold: usize,
        timeout: Option<Duration>,
        mut portion: P,
    ) -> Result<P::Taken> {
        let blocks = timeout != Some(Duration::ZERO);
        // Refused even when events are ready, so that the mistake shows the first time.
        if blocks && in_upcall() {
            return Err(Error::InUpcall);
        }
        let mut head = self.ring.head();
        if threshold == 1 && !head.unwaitable && self.is_plainly_ready(&head, &portion) {
            return Ok(portion.take(&mut head));
        }
        self.wait_fully(head, threshold, timeout, portion)
    }

    /// Whether there is an event to take, and nobody must be told that it was taken. A closed queue
    /// has none.
    #[inline(always)]
    fn is_plainly_ready(&self, head: &Head<'_>, portion: &impl Portion) -> bool {
        self.is_ready(head, 1) && head.owner == 0 && !head.is_observed(portion)
    }

    #[inline(always)]
    fn is_ready(&self, head: &Head<'_>, threshold: usize) -> bool {
        head.stamp(threshold - 1).is_some() && !self.gate.is_open()
    }

    fn drive_and_look(self: &Arc<Self>, threshold: usize, grip: Grip) -> Result<Option<Head<'_>>> {
        self.feeders.drive(grip);
        self.look(threshold)
    }

    /// The head, if `threshold` events are there to be taken.
    pub(super) fn look(self: &Arc<Self>, threshold: usize) -> Result<Option<Head<'_>>> {
        let head = self.ring.head();
        head.check_available()?;
        if self.is_ready(&head, threshold) {
            return Ok(Some(head));
        }
        self.pass(head);
        Ok(None)
    }

    #[inline(never)]
    fn wait_fully<P: Portion>(
        self: &Arc<Self>,
        mut head: Head<'_>,
        threshold: usize,
        timeout: Option<Duration>,
        mut portion: P,
    ) -> Result<P::Taken> {
        head.check_waitable(threshold)?;
        if self.is_ready(&head, threshold) {
            return Ok(self.take(head, &mut portion));
        }
        if timeout == Some(Duration::ZERO) {
            drop(head);
            let head = self.drive_and_look(threshold, Grip::Hold)?.ok_or(Error::TimedOut)?;
            return Ok(self.take(head, &mut portion));
        }
        head.interrupted = false;
        self.set_owner(&mut head, threshold);
        drop(head);
        let (mut registered, mut taken, mut closed) = (None::<Arc<Parker>>, None, false);
        let mut unsettled = true;
        let waited = progress::block(&*self.feeders, timeout, |sleeper| {
            if let Some(parker) = sleeper {
                self.ring.tail().waiter = Some((parker.clone(), threshold));
                registered.get_or_insert_with(|| parker.clone());
            }
            let mut head = self.ring.head();
            if head.closed || head.interrupted {
                closed = head.closed;
            } else if !self.gate.is_open() && head.was_notified(threshold) {
                // An event may come too late for this take, and too early for the wait set.
                unsettled = head.in_set;
                self.set_owner(&mut head, 0);
                taken = Some(self.take(head, &mut portion));
            } else {
                self.pass(head);
                return None;
            }
            Some(())
        });
        if let Some(parker) = registered {
            self.ring.tail().waiter.take_if(|(waiter, _)| Arc::ptr_eq(waiter, &parker));
        }
        if taken.is_none() {
            self.set_owner(&mut self.ring.head(), 0);
        }
        if unsettled {
            self.reconsider();
        }
        waited?;
        match taken {
            Some(taken) => Ok(taken),
            None => Err(if closed { Error::Closed } else { Error::Unwaitable }),
        }
    }

    #[inline]
    fn set_owner(&self, head: &mut Head<'_>, threshold: usize) {
        head.owner = threshold;
        if head.in_set {
            self.silenced.store(threshold != 0, Relaxed);
        }
    }

    /// Ends a look that takes nothing. If the events are a handler's, it runs the handler.
    #[inline]
    fn pass(self: &Arc<Self>, head: Head<'_>) {
        let (handled, any, flagged) = (self.gate.is_open(), head.stamp(0).is_some(), head.flagged);
        drop(head);
        if any && handled {
            self.run_backlog();
        }
        if flagged && (handled || !any) {
            self.reconsider();
        }
    }

    /// Takes a portion from a head that has an event.
    #[inline(always)]
    pub(super) fn take<P: Portion>(
        self: &Arc<Self>,
        mut head: Head<'_>,
        portion: &mut P,
    ) -> P::Taken {
        if head.is_observed(portion) {
            return self.take_observed(head, portion);
        }
        portion.take(&mut head)
    }

    /// The same, from a queue that a wait set, a descriptor or a waiting poster observes.
    #[inline(never)]
    fn take_observed<P: Portion>(
        self: &Arc<Self>,
        mut head: Head<'_>,
        portion: &mut P,
    ) -> P::Taken {
        let taken = portion.take(&mut head);
        head.room.wake_all();
        let stale = match head.stamp(0) {
            Some(_) => head.in_set && !self.listed.load(Relaxed),
            None => head.flagged,
        };
        drop(head);
        if stale {
            self.reconsider();
        }
        taken
    }

    /// Brings the descriptor and the wait set up to date with what is left.
    fn reconsider(self: &Arc<Self>) {
        let mut after = Aftermath::default();
        let mut tail = self.ring.tail();
        let any = tail.holds(1);
        if let Some(flag) = &tail.flag {
            // Ringing afresh gives an edge to a consumer that has just found the queue empty.
            flag.clear();
            if any || tail.closed {
                flag.ring();
            }
        }
        if any {
            self.mark_ready(&mut tail, &mut after);
        }
        drop(tail);
        after.run();
    }
}
