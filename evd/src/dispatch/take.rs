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
    progress::{self, Aftermath, Grip, Parker},
};

/// Where taken events go.
pub(super) trait Sink {
    /// Takes at least one event from a head that has one.
    fn fill(&mut self, head: &mut Head<'_>);
}

impl Sink for Option<Event> {
    #[inline]
    fn fill(&mut self, head: &mut Head<'_>) {
        *self = head.take_one();
    }
}

/// One event, and how many it left behind.
impl Sink for Option<(Event, usize)> {
    #[inline]
    fn fill(&mut self, head: &mut Head<'_>) {
        *self = head.take_one().map(|event| (event, head.len()));
    }
}

/// Up to a number of events.
impl Sink for (&mut Vec<Event>, usize) {
    #[inline]
    fn fill(&mut self, head: &mut Head<'_>) {
        self.0.extend(std::iter::from_fn(|| head.take_one()).take(self.1));
    }
}

impl Outlet {
    /// Turns an entry into its event, which frees a completion's slot.
    #[inline]
    pub(super) fn retire(&mut self, entry: Entry) -> Event {
        if let Body::Software(value) = entry.body {
            return Event::Software(value);
        }
        let stream = &self.streams[entry.stream as usize];
        if let Body::Completion(_) = entry.body {
            stream.source.count_taken();
        }
        entry.body.into_event(stream.origin)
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
    #[inline]
    pub(super) fn take_one(&mut self) -> Option<Event> {
        let (_, entry) = self.pop()?;
        Some(self.retire(entry))
    }

    /// Whether an event that notifies has brought the count to `threshold` or beyond.
    #[inline]
    fn was_notified(&mut self, threshold: usize) -> bool {
        (threshold - 1..).map_while(|at| self.peek(at, |entry| entry.quiet)).any(|quiet| !quiet)
    }
}

impl Queue {
    /// Takes what is queued, driving the lanes once if that is nothing.
    #[inline]
    pub(super) fn dequeue(self: &Arc<Self>, sink: &mut impl Sink, grip: Grip) -> Result<()> {
        if !self.try_take(sink)? && self.feeders.drive(grip) {
            self.try_take(sink)?;
        }
        Ok(())
    }

    #[inline]
    pub(super) fn try_take(self: &Arc<Self>, sink: &mut impl Sink) -> Result<bool> {
        let head = self.ring.head();
        head.check_available()?;
        let ready = head.stamp(0).is_some();
        Ok(self.take_if(ready, head, sink))
    }

    /// Blocks until `threshold` events are queued, then fills `sink`.
    #[inline]
    pub(super) fn wait(
        self: &Arc<Self>,
        threshold: usize,
        timeout: Option<Duration>,
        sink: &mut impl Sink,
    ) -> Result<()> {
        let blocks = timeout != Some(Duration::ZERO);
        // Refused even when events are ready, so that the mistake shows the first time.
        if blocks && in_upcall() {
            return Err(Error::InUpcall);
        }
        let mut head = self.ring.head();
        head.check_waitable(threshold)?;
        let ready = head.stamp(threshold - 1).is_some();
        if ready && !self.gate.is_open() {
            self.take(head, sink);
            return Ok(());
        }
        if blocks {
            head.interrupted = false;
            self.set_owner(&mut head, threshold);
            drop(head);
            return self.block(threshold, timeout, sink);
        }
        drop(head);
        self.feeders.drive(Grip::Hold);
        let head = self.ring.head();
        head.check_available()?;
        let ready = head.stamp(threshold - 1).is_some();
        self.take_if(ready, head, sink).then_some(()).ok_or(Error::TimedOut)
    }

    /// The rest of a wait that owns the queue.
    fn block(
        self: &Arc<Self>,
        threshold: usize,
        timeout: Option<Duration>,
        sink: &mut impl Sink,
    ) -> Result<()> {
        let mut registered: Option<Arc<Parker>> = None;
        let result = progress::block(&*self.feeders, timeout, |sleeper| {
            if let Some(parker) = sleeper {
                self.ring.tail().waiter = Some((parker.clone(), threshold));
                registered.get_or_insert_with(|| parker.clone());
            }
            let mut head = self.ring.head();
            if head.closed || head.interrupted {
                return Some(Err(if head.closed { Error::Closed } else { Error::Unwaitable }));
            }
            if self.gate.is_open() || !head.was_notified(threshold) {
                self.take_if(false, head, sink);
                return None;
            }
            let in_set = head.in_set;
            self.set_owner(&mut head, 0);
            self.take(head, sink);
            if in_set {
                // An event may have come too late for the take, and too early for the set.
                self.reconsider();
            }
            Some(Ok(()))
        })
        .flatten();
        if let Some(parker) = registered {
            self.ring.tail().waiter.take_if(|(waiter, _)| Arc::ptr_eq(waiter, &parker));
        }
        if result.is_err() {
            self.set_owner(&mut self.ring.head(), 0);
            self.reconsider();
        }
        result
    }

    #[inline]
    fn set_owner(&self, head: &mut Head<'_>, threshold: usize) {
        head.owner = threshold;
        if head.in_set {
            self.silenced.store(threshold != 0, Relaxed);
        }
    }

    /// Fills `sink` if `ready`, unless the events are a handler's: then it runs the handler.
    #[inline]
    fn take_if(self: &Arc<Self>, ready: bool, head: Head<'_>, sink: &mut impl Sink) -> bool {
        let handled = self.gate.is_open();
        if ready && !handled {
            self.take(head, sink);
            return true;
        }
        let (any, flagged) = (head.stamp(0).is_some(), head.flagged);
        drop(head);
        if any && handled {
            self.run_backlog();
        }
        if flagged && (handled || !any) {
            self.reconsider();
        }
        false
    }

    #[inline]
    fn take(self: &Arc<Self>, mut head: Head<'_>, sink: &mut impl Sink) {
        sink.fill(&mut head);
        head.room.wake_all();
        if head.in_set || head.flagged {
            let stale = match head.stamp(0) {
                Some(_) => head.in_set && !self.listed.load(Relaxed),
                None => head.flagged,
            };
            drop(head);
            if stale {
                self.reconsider();
            }
        }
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
