//! Streams, and the routes that lead each to one queue.
//!
//! A producer caches its route, and checks it once it holds that queue's tail. A split changes a
//! route while it holds the same tail, so no event can go to a queue that its stream has left.

use std::sync::{Arc, Weak};

use super::{
    entry::{Body, Tallies},
    queue::{Attached, Head, Pusher, Queue, Tail},
};
use crate::{
    AsyncKind, Evd,
    error::opaque_debug,
    event::Origin,
    progress::{Aftermath, LaneCore, Parker},
    shared_queue::SharedSlots,
    sync::{
        Mutex,
        atomic::{
            AtomicU64,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

/// One source of events, such as an endpoint's receives. Name it to [`Evd::split`].
#[derive(Clone)]
pub struct Stream(pub(crate) Arc<Source>);

opaque_debug!(Stream);

pub(crate) struct Source {
    pub(super) route: Mutex<Route>,
    /// The route's version. It changes only under the tail's lock of the queue that it leaves.
    pub(super) version: AtomicU64,
    /// Completions taken from queues. Written under the head's lock of the stream's queue.
    taken: AtomicU64,
    /// Completions that skipped the queue. Written by whoever is delivering for the connection.
    bypassed: AtomicU64,
    /// A stamp that none of its events exceeds. Written under the tail's lock.
    pub(super) last_stamp: AtomicU64,
    pub(super) traits: Traits,
}

/// What never changes about a stream.
#[derive(Clone)]
pub(crate) struct Traits {
    pub(crate) origin: Origin,
    /// The lane that must be driven for its events to come.
    pub(crate) lane: Weak<LaneCore>,
    /// It may queue events that wake nobody.
    pub(crate) quiet: bool,
    /// Its completions hold slots of this shared queue.
    pub(crate) shared: Option<Arc<SharedSlots>>,
}

impl Traits {
    pub(crate) fn new(origin: Origin, lane: Weak<LaneCore>) -> Self {
        Self { origin, lane, quiet: false, shared: None }
    }
}

#[derive(Clone)]
pub(super) struct Route {
    pub(super) queue: Arc<Queue>,
    pub(super) index: u32,
    pub(super) version: u64,
    pub(super) ended: bool,
}

impl Source {
    pub(crate) fn lane(&self) -> &Weak<LaneCore> {
        &self.traits.lane
    }

    /// How many of the stream's completions no longer hold a slot.
    #[inline]
    pub(crate) fn freed(&self) -> u64 {
        self.taken.load(Acquire) + self.bypassed.load(Acquire)
    }

    #[inline]
    pub(super) fn count_taken(&self) {
        self.free_slot(&self.taken);
    }

    #[inline]
    pub(crate) fn count_bypassed(&self) {
        self.free_slot(&self.bypassed);
    }

    #[inline]
    fn free_slot(&self, counter: &AtomicU64) {
        match &self.traits.shared {
            Some(slots) => slots.free(),
            // One writer at a time, so this needs no atomic addition.
            None => counter.store(counter.load(Relaxed) + 1, Release),
        }
    }

    /// Wakes `parker` when an event is next taken from the stream's queue, or the stream moves.
    pub(crate) fn subscribe(&self, parker: &Arc<Parker>) {
        self.with_tail(&mut self.current(), |route, _tail| {
            route.queue.ring.head().room.add(parker);
        });
    }

    /// Ends the stream, if it has not ended. Its queued events stay.
    pub(super) fn end(&self) {
        // Held so that the lane cannot be freed under the queue's locks.
        let (lane, mut route) = (self.traits.lane.upgrade(), self.current());
        if !route.ended {
            self.with_tail(&mut route, |route, tail| {
                let mut after = Aftermath::default();
                Pusher::new(&route.queue, tail, route.index, &mut after).end(self, lane.as_ref());
            });
        }
    }

    pub(super) fn current(&self) -> Route {
        self.route.lock().clone()
    }

    #[inline]
    pub(super) fn follows(&self, route: &Route) -> bool {
        self.version.load(Relaxed) == route.version
    }

    /// Brings `route` up to date, and calls `act` with the tail of its queue locked.
    #[inline(always)]
    pub(super) fn with_tail<R>(
        &self,
        route: &mut Route,
        act: impl for<'a> FnOnce(&'a Route, Tail<'a>) -> R,
    ) -> R {
        loop {
            let tail = route.queue.ring.tail();
            if self.follows(route) {
                return act(route, tail);
            }
            drop(tail);
            *route = self.current();
        }
    }
}

/// The producing end of a stream. Dropping it ends the stream; queued events stay.
pub(crate) struct Port {
    pub(super) source: Arc<Source>,
    pub(super) route: Route,
}

impl Port {
    pub(crate) fn new(evd: &Evd, traits: Traits) -> Self {
        Self::attach(evd.queue(), traits)
    }

    pub(super) fn attach(queue: &Arc<Queue>, traits: Traits) -> Self {
        let lane = traits.lane.upgrade();
        let (_tail, mut head) = queue.lock();
        head.forget_ended();
        let index = head.streams.vacant_key() as u32;
        let route = Route { queue: queue.clone(), index, version: 0, ended: false };
        let source = Arc::new(Source {
            route: Mutex::new(route.clone()),
            version: AtomicU64::new(0),
            taken: AtomicU64::new(0),
            bypassed: AtomicU64::new(0),
            last_stamp: AtomicU64::new(0),
            traits,
        });
        let origin = source.traits.origin;
        head.streams.insert(Attached { source: source.clone(), origin, ended: false });
        queue.begin_feed(&mut head, &source, lane.as_ref());
        Self { source, route }
    }

    #[inline]
    pub(crate) fn source(&self) -> &Arc<Source> {
        &self.source
    }

    pub(crate) fn stream(&self) -> Stream {
        Stream(self.source.clone())
    }

    /// Lets `fill` append to the stream's queue.
    #[inline(always)]
    pub(crate) fn push<R>(
        &mut self,
        after: &mut Aftermath,
        fill: impl FnOnce(&mut Pusher<'_>, &Source) -> R,
    ) -> R {
        let source = &*self.source;
        source.with_tail(
            &mut self.route,
            #[inline(always)]
            |route, tail| {
                let mut pusher = Pusher::new(&route.queue, tail, route.index, after);
                let result = fill(&mut pusher, source);
                source.last_stamp.store(pusher.tail.clock, Relaxed);
                result
            },
        )
    }

    /// Queues an event whose order matters only within its own stream.
    pub(crate) fn push_one(&mut self, body: Body, after: &mut Aftermath) {
        self.push(after, |pusher, _| pusher.push(false, || body));
    }

    /// The queue that the last push went to.
    pub(crate) fn queue(&self) -> &Arc<Queue> {
        &self.route.queue
    }

    /// Whether the stream's events go to a handler, without taking a lock. It may be out of date.
    #[inline]
    pub(crate) fn seems_handled(&self) -> bool {
        self.route.queue.gate.is_open() && self.source.follows(&self.route)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.source.end();
    }
}

impl Pusher<'_> {
    /// Ends the stream in the same step as its last push, so that whoever takes that event finds
    /// the queue no longer fed by it.
    pub(crate) fn end(&mut self, source: &Source, lane: Option<&Arc<LaneCore>>) {
        source.route.lock().ended = true;
        let mut head = self.queue.ring.head();
        let last =
            if self.loud { u64::MAX } else { source.last_stamp.load(Relaxed) }.min(self.tail.clock);
        if head.stamp(0).is_some_and(|front| front <= last) {
            head.streams[self.stream as usize].ended = true;
            head.ended.push_back((last, self.stream));
        } else {
            // At once, or one unread event would keep every stream that ends after it.
            head.streams.remove(self.stream as usize);
        }
        head.forget_ended();
        self.queue.end_feed(&mut head, source, lane);
    }
}

impl Queue {
    pub(super) fn begin_feed(
        &self,
        head: &mut Head<'_>,
        source: &Source,
        lane: Option<&Arc<LaneCore>>,
    ) {
        head.quiet_streams += usize::from(source.traits.quiet);
        lane.inspect(|lane| self.feeders.add(lane));
    }

    pub(super) fn end_feed(
        &self,
        head: &mut Head<'_>,
        source: &Source,
        lane: Option<&Arc<LaneCore>>,
    ) {
        head.quiet_streams -= usize::from(source.traits.quiet);
        lane.inspect(|lane| self.feeders.remove(lane));
    }
}

impl Head<'_> {
    /// Lets go of ended streams whose events have all been taken.
    pub(super) fn forget_ended(&mut self) {
        let front = self.stamp(0).unwrap_or(u64::MAX);
        while let Some((_, index)) = self.ended.pop_front_if(|(last, _)| *last < front) {
            self.streams.remove(index as usize);
        }
    }
}

/// A stream of async events that belongs to no endpoint.
pub(crate) struct Notices {
    port: Port,
    tallies: Tallies,
}

impl Notices {
    pub(crate) fn new(evd: &Evd, token: u64, lane: &Arc<LaneCore>) -> Self {
        let traits = Traits::new(Origin::without_endpoint(token), Arc::downgrade(lane));
        Self { port: Port::new(evd, traits), tallies: Tallies::default() }
    }

    pub(crate) fn stream(&self) -> Stream {
        self.port.stream()
    }

    pub(crate) fn report(&mut self, kind: AsyncKind, code: u32, after: &mut Aftermath) {
        if let Some(body) = self.tallies.count(kind, code) {
            self.port.push_one(body, after);
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn an_unread_event_keeps_only_the_ended_streams_that_have_events() {
        let evd = Evd::new(4);
        evd.post(0).unwrap();
        let attach = || Port::new(&evd, Traits::new(Origin::without_endpoint(0), Weak::new()));
        attach().push_one(Body::Software(1), &mut Aftermath::default());
        (0..100).for_each(|_| drop(attach()));
        assert_eq!(evd.queue().ring.head().streams.len(), 2);
    }
}
