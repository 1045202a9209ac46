//! Receives that many endpoints draw from.

use std::{
    collections::VecDeque,
    fmt,
    sync::{Arc, Weak},
    time::Duration,
};

use slab::Slab;

use crate::{
    AsyncKind, Buffers, Capabilities, EndpointId, Error, Evd, Post, Quantity, Refused, Result,
    Stream, Zone,
    dispatch::Notices,
    error::{opaque_debug, retry_while_full},
    progress::{Aftermath, LaneCore},
    provider::{ConnectionKey, SharedReceives, Work},
    sync::{
        Mutex, Notify,
        atomic::{
            AtomicUsize,
            Ordering::{AcqRel, Acquire},
        },
    },
};

/// Receives that any number of endpoints draw from, so that memory does not grow with connections.
///
/// An endpoint takes a buffer only when a message comes for it. The completion goes to that
/// endpoint's receive stream, and when the connection ends, only the buffers it took are flushed.
///
/// # Drop
///
/// Buffers that no connection took are dropped once the last clone is, and every endpoint that used
/// the queue has ended.
#[derive(Clone)]
pub struct SharedQueue {
    core: Arc<SharedCore>,
    lane: Arc<LaneCore>,
}

opaque_debug!(SharedQueue);

pub(crate) struct SharedCore {
    // Fields drop in order: the device lets go before the buffers are freed.
    pub(crate) device: Option<Arc<dyn SharedReceives>>,
    state: Mutex<State>,
    pub(crate) slots: Arc<SharedSlots>,
    zone: Zone,
}

struct State {
    depth: usize,
    posted: Slab<Work>,
    /// The keys of `posted`, oldest first. A device keeps its own order.
    order: VecDeque<usize>,
    /// Connections that have a message and found no receive, in the order that they asked.
    starved: VecDeque<(Weak<LaneCore>, ConnectionKey, EndpointId)>,
    /// 0 when it is not armed.
    watermark: usize,
    notices: Notices,
}

/// Counts receives whose completions have not been taken.
#[derive(Default)]
pub(crate) struct SharedSlots {
    used: AtomicUsize,
    freed: Notify,
}

impl SharedSlots {
    pub(crate) fn free(&self) {
        self.used.fetch_sub(1, AcqRel);
        self.freed.notify();
    }
}

/// Describes a [`SharedQueue`].
#[must_use = "call `build` to make the queue"]
pub struct SharedQueueBuilder<'a> {
    lane: &'a Arc<LaneCore>,
    evd: &'a Evd,
    zone: &'a Zone,
    token: u64,
    depth: usize,
}

impl fmt::Debug for SharedQueueBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedQueueBuilder").finish_non_exhaustive()
    }
}

impl<'a> SharedQueueBuilder<'a> {
    pub(crate) fn new(lane: &'a Arc<LaneCore>, evd: &'a Evd) -> Self {
        let depth = lane.adapter.info.limits.queue_depth.min(1024);
        Self { lane, evd, zone: &lane.adapter.zone, token: 0, depth }
    }

    /// The number that its async events carry. The default is 0.
    pub fn token(mut self, token: u64) -> Self {
        self.token = token;
        self
    }

    /// The zone of its buffers and endpoints. The default is the adapter's.
    pub fn zone(mut self, zone: &'a Zone) -> Self {
        self.zone = zone;
        self
    }

    /// How many receives it has slots for. The default is 1024, or the adapter's limit if lower.
    pub fn depth(mut self, depth: usize) -> Self {
        self.depth = depth;
        self
    }

    /// Makes the queue.
    ///
    /// # Errors
    ///
    /// [`Error::Unsupported`], [`Error::OutOfRange`] or [`Error::WrongZone`].
    pub fn build(self) -> Result<SharedQueue> {
        let Self { lane, evd, zone, token, depth } = self;
        let adapter = &lane.adapter;
        adapter.info.require(Capabilities::SHARED_QUEUES)?;
        Quantity::QueueDepth.check(depth, 1, adapter.info.limits.queue_depth)?;
        if !zone.belongs_to(&adapter.provider) {
            return Err(Error::WrongZone);
        }
        let device = zone.domain().open_shared_queue(depth)?;
        let state = Mutex::new(State {
            depth,
            posted: Slab::new(),
            order: VecDeque::new(),
            starved: VecDeque::new(),
            watermark: 0,
            notices: Notices::new(evd, token, lane),
        });
        let core = SharedCore { device, state, slots: Arc::default(), zone: zone.clone() };
        Ok(SharedQueue { core: Arc::new(core), lane: lane.clone() })
    }
}

impl SharedQueue {
    pub(crate) fn core(&self) -> Arc<SharedCore> {
        self.core.clone()
    }

    /// The zone that its buffers and endpoints belong to.
    pub fn zone(&self) -> &Zone {
        &self.core.zone
    }

    /// Its stream of async events.
    pub fn stream(&self) -> Stream {
        self.core.state.lock().notices.stream()
    }

    /// Posts a receive. It holds a slot until its completion is taken.
    ///
    /// # Errors
    ///
    /// [`Error::QueueFull`], or what is wrong with the buffers, which come back.
    pub fn recv(&self, buffers: impl Into<Buffers>, cookie: u64) -> Result<(), Refused<Buffers>> {
        let mut post = Post::recv(buffers).cookie(cookie);
        let info = &self.lane.adapter.info;
        let mut state = self.core.state.lock();
        let admitted = post.check(info, self.core.zone.id(), info.limits.segments).and_then(|()| {
            let full = self.core.slots.used.load(Acquire) >= state.depth;
            if full { Err(Error::QueueFull { capacity: state.depth }) } else { Ok(()) }
        });
        if let Err(error) = admitted {
            return Err(Refused::new(error, post.into_buffers()));
        }
        let (slot, mut work) = (state.posted.vacant_key(), Work::vacant());
        work.fill(&mut post);
        match self.core.device.as_ref().map(|device| device.post(slot as u32, &work)) {
            Some(Err(error)) => return Err(Refused::new(error, work.post.into_buffers())),
            Some(Ok(())) => {}
            None => state.order.push_back(slot),
        }
        state.posted.insert(work);
        self.core.slots.used.fetch_add(1, AcqRel);
        drop(state);
        self.core.feed_starved();
        Ok(())
    }

    /// Posts a receive, waiting for another thread or an upcall to take a completion.
    ///
    /// # Errors
    ///
    /// As [`recv`](Self::recv), with [`Error::TimedOut`] for a queue that stays full; or
    /// [`Error::InUpcall`].
    pub fn recv_wait(
        &self,
        buffers: impl Into<Buffers>,
        cookie: u64,
        timeout: Option<Duration>,
    ) -> Result<(), Refused<Buffers>> {
        retry_while_full(
            buffers.into(),
            |buffers| self.recv(buffers, cookie),
            |attempt| self.core.zone.wait_on(&self.core.slots.freed, timeout, attempt),
        )
    }

    /// Raises one [`AsyncKind::LowWatermark`] event when fewer than `count` receives are waiting,
    /// which may be at once. Call it again for another. 0 disarms it.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] above the queue's depth.
    pub fn set_low_watermark(&self, count: usize) -> Result<()> {
        let mut after = Aftermath::default();
        let mut state = self.core.state.lock();
        state.watermark = Quantity::Watermark.check(count, 0, state.depth)?;
        state.check_watermark(&mut after);
        drop(state);
        after.run();
        Ok(())
    }

    /// Changes its depth. Nothing is lost.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] below the slots in use or the watermark, or above the adapter's limit.
    pub fn resize(&self, depth: usize) -> Result<()> {
        let mut state = self.core.state.lock();
        let least = self.outstanding().max(state.watermark).max(1);
        Quantity::QueueDepth.check(depth, least, self.lane.adapter.info.limits.queue_depth)?;
        self.core.device.iter().try_for_each(|device| device.resize(depth))?;
        state.depth = depth;
        self.core.slots.freed.notify();
        Ok(())
    }

    /// How many slots it has.
    pub fn depth(&self) -> usize {
        self.core.state.lock().depth
    }

    /// How many receives no connection has taken.
    pub fn available(&self) -> usize {
        self.core.state.lock().posted.len()
    }

    /// How many slots are in use: receives whose completions have not been taken.
    pub fn outstanding(&self) -> usize {
        self.core.slots.used.load(Acquire)
    }
}

impl SharedCore {
    /// The oldest receive. If there is none, `starved` is asked whose doorbell to ring for one.
    pub(crate) fn take(
        &self,
        starved: impl FnOnce() -> Option<(Weak<LaneCore>, ConnectionKey, EndpointId)>,
        after: &mut Aftermath,
    ) -> Option<Work> {
        if self.device.is_some() {
            return None;
        }
        let mut state = self.state.lock();
        let Some(slot) = state.order.pop_front() else {
            state.starved.extend(starved());
            return None;
        };
        state.remove(slot, after)
    }

    /// The receive that a device has used.
    pub(crate) fn claim(&self, slot: u32, after: &mut Aftermath) -> Option<Work> {
        self.device.as_ref().and_then(|_| self.state.lock().remove(slot as usize, after))
    }

    /// A starved connection has ended.
    pub(crate) fn forget(&self, id: EndpointId) {
        self.state.lock().starved.retain(|starved| starved.2 != id);
    }

    /// Rings the doorbells of starved connections, for as long as there are receives for them.
    fn feed_starved(&self) {
        loop {
            let mut state = self.state.lock();
            let any = !state.order.is_empty();
            let Some((lane, key, id)) = state.starved.pop_front_if(|_| any) else { return };
            drop(state);
            lane.upgrade().inspect(|lane| {
                lane.with(|state| {
                    if let Some(record) = state.context.record(key, id) {
                        record.starved = false;
                        state.context.ring(&mut *state.driver, key);
                    }
                });
            });
        }
    }
}

impl State {
    fn remove(&mut self, slot: usize, after: &mut Aftermath) -> Option<Work> {
        self.posted.try_remove(slot).inspect(|_| self.check_watermark(after))
    }

    fn check_watermark(&mut self, after: &mut Aftermath) {
        if self.posted.len() < self.watermark {
            self.watermark = 0;
            self.notices.report(AsyncKind::LowWatermark, 0, after);
        }
    }
}
