//! One lane: its connections, its listeners, and the choice of what to do next.

mod attention;
mod dialing;
mod entry;
mod greeting;
mod listeners;
mod poller;
mod session;
mod setup;

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

use dapl_evd::{
    Address, Disconnect, Result,
    provider::{
        ConnectRequest, ConnectionKey, Context, Driver, End, ListenerKey, Readiness, SparseClock,
    },
};
use slab::Slab;

use self::{
    entry::{Attention, Entry, Stage, Watch},
    listeners::Listeners,
    poller::{Poller, Token},
};
use crate::{
    engine::{Output, Spares, Stop},
    link::{Link, Network},
};

/// For how many polls a lane that is polled in a tight loop goes without reading the clock.
const BLIND_POLLS: u32 = 15;

/// The options that both links have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) crc: bool,
    pub(crate) receive_timeout: Duration,
    pub(crate) handshake_timeout: Duration,
    pub(crate) first_frame_timeout: Duration,
    pub(crate) max_handshakes: usize,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            crc: false,
            receive_timeout: Duration::from_secs(10),
            handshake_timeout: Duration::from_secs(10),
            first_frame_timeout: Duration::from_secs(1),
            max_handshakes: 512,
        }
    }
}

pub(crate) struct Lane<N: Network> {
    network: N,
    options: Options,
    poller: Poller,
    listeners: Listeners<N>,
    /// A connection keeps its slot while it lingers, after the library has reused its key.
    entries: Slab<Entry<N::Link>>,
    /// The slot of each key.
    slots: Vec<usize>,
    /// Oldest first.
    polled: Vec<usize>,
    queued: VecDeque<usize>,
    /// Deadlines move often and rarely pass, so a timer is only checked when it comes up.
    timers: BinaryHeap<Reverse<(Instant, usize)>>,
    spares: Spares,
    next_look: Instant,
    next_sweep: Instant,
    /// How many more polls must look for edges whatever the time.
    eager_polls: u32,
    clock: SparseClock,
}

impl<N: Network> Lane<N> {
    pub(crate) fn new(network: N, options: Options) -> Result<Self> {
        let now = Instant::now();
        Ok(Self {
            listeners: Listeners::new(network.clone(), options),
            network,
            options,
            poller: Poller::new()?,
            entries: Slab::new(),
            slots: Vec::new(),
            polled: Vec::with_capacity(N::Link::POLLED),
            queued: VecDeque::new(),
            timers: BinaryHeap::new(),
            spares: Spares::default(),
            next_look: now,
            next_sweep: now,
            eager_polls: 0,
            clock: SparseClock::new(BLIND_POLLS, N::Link::LOOK_INTERVAL),
        })
    }

    fn insert(&mut self, key: ConnectionKey, stage: Stage<N::Link>) -> Result<usize> {
        let (attention, timer) = (Attention::Parked, None);
        let entry = Entry { stage, attention, active: false, watch: Watch::Input, timer };
        self.poller.add(entry.socket(), Token::Connection(self.entries.vacant_key()))?;
        let (index, slot) = (key.0 as usize, self.entries.insert(entry));
        self.slots.resize(self.slots.len().max(index + 1), usize::MAX);
        self.slots[index] = slot;
        Ok(slot)
    }

    fn remove(&mut self, slot: usize) {
        let entry = self.entries.remove(slot);
        self.poller.remove(entry.socket());
        match entry.attention {
            Attention::Parked => {}
            Attention::Queued => self.queued.retain(|&other| other != slot),
            Attention::Polled => self.polled.retain(|&other| other != slot),
        }
    }

    /// Ends a connection at once, without lingering.
    #[cold]
    fn fail(&mut self, slot: usize, reason: End, context: &mut Context) {
        match &mut self.entries[slot].stage {
            Stage::Dialing(dialing) => finish(context, dialing.key, reason),
            Stage::Open(session) => {
                session.stop(Stop::GaveUp, Some(reason), context, &mut self.spares)
            }
        }
        self.remove(slot);
    }

    /// Makes a session one of the polled, and serves it.
    #[inline(always)]
    fn attend(&mut self, slot: usize, receive: bool, context: &mut Context) -> bool {
        if self.entries[slot].attention != Attention::Polled {
            self.start_polling(slot);
        }
        self.serve(slot, receive, context)
    }

    #[inline(always)]
    fn serve(&mut self, slot: usize, receive: bool, context: &mut Context) -> bool {
        let entry = &mut self.entries[slot];
        let Some(session) = entry.session() else { return false };
        let moved = session.serve(receive, context, &mut self.spares);
        let blocked = N::Link::USES_SOCKET && session.engine.output == Output::Blocked;
        let (over, timed) = (session.is_over(), session.may_have_deadline());
        entry.active |= moved;
        if over {
            self.remove(slot);
        } else if blocked || timed {
            self.follow_up(slot, blocked, context);
        }
        moved
    }

    /// Makes sure that a connection's deadline is noticed, and the end of its being `blocked`.
    fn follow_up(&mut self, slot: usize, blocked: bool, context: &mut Context) {
        let entry = &mut self.entries[slot];
        if let Some(deadline) = entry.deadline()
            && entry.timer.is_none_or(|timer| deadline < timer)
        {
            entry.timer = Some(deadline);
            self.timers.push(Reverse((deadline, slot)));
        }
        if blocked && let Err(error) = self.poller.watch(entry, slot, Watch::InputAndOutput) {
            self.fail(slot, End::Broken(error), context);
        }
    }

    /// The next deadline of a connection. Drops or moves the timers that are in its way.
    fn next_timer(&mut self) -> Option<(Instant, usize)> {
        loop {
            let &Reverse((time, slot)) = self.timers.peek()?;
            let entry = self.entries.get_mut(slot).filter(|entry| entry.timer == Some(time));
            if entry.as_ref().is_some_and(|entry| entry.deadline() == Some(time)) {
                return Some((time, slot));
            }
            self.timers.pop();
            if let Some(entry) = entry {
                entry.timer = entry.deadline();
                self.timers.extend(entry.timer.map(|time| Reverse((time, slot))));
            }
        }
    }

    /// Acts on edges and deadlines. Returns whether there were any that mattered.
    #[inline(never)] // Its frame is large, and would be every poll's.
    fn look(&mut self, now: Instant, context: &mut Context) -> bool {
        self.next_look = now + N::Link::LOOK_INTERVAL;
        let mut active = false;
        for index in 0..self.poller.look() {
            active = true;
            match self.poller.edge(index) {
                (Token::Listener(key), _) => self.listeners.accept(key, &self.poller, context),
                (Token::Handshake(serial), _) => {
                    self.listeners.proceed(serial, &self.poller, context)
                }
                (Token::Connection(slot), edge) => {
                    match self.entries.get_mut(slot).map(Entry::session) {
                        Some(Some(session)) => {
                            session.link.notified(edge);
                            self.attend(slot, true, context);
                        }
                        Some(None) => self.dial(slot, edge, context),
                        None => {}
                    }
                }
            }
        }
        if self.poller.has_more() {
            self.eager_polls = self.eager_polls.max(1);
        }
        self.listeners.expire(now, &self.poller, context);
        while let Some((_, slot)) = self.next_timer().filter(|&(time, _)| time <= now) {
            active = true;
            let session = self.entries[slot].session();
            if session.is_some_and(|session| session.expire(now, context, &mut self.spares)) {
                self.attend(slot, true, context);
            } else {
                self.fail(slot, End::TimedOut, context);
            }
        }
        self.sweep(now);
        active
    }
}

impl<N: Network> Driver for Lane<N> {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn listen(&mut self, listener: ListenerKey, qualifier: u64) -> Result<u64> {
        self.listeners.listen(listener, qualifier, &self.poller)
    }

    fn unlisten(&mut self, listener: ListenerKey) {
        self.listeners.unlisten(listener, &self.poller);
    }

    fn connect(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        peer: (Address, u64),
        private_data: &[u8],
    ) -> Result<()> {
        self.start_dialing(key, peer, private_data, context)
    }

    fn accept(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        request: Box<dyn ConnectRequest>,
        private_data: &[u8],
    ) {
        match self.try_accept(key, request, private_data, context) {
            Ok(slot) => drop(self.attend(slot, false, context)),
            Err(error) => finish(context, key, End::Broken(error)),
        }
    }

    fn doorbell(&mut self, context: &mut Context, key: ConnectionKey) {
        let slot = self.slots[key.0 as usize];
        let Some(session) = self.entries[slot].session() else { return };
        let has_request = context.connection(key).is_some_and(|it| it.peek_request().is_some());
        if session.engine.doorbell(has_request) {
            self.attend(slot, false, context);
        }
    }

    fn disconnect(&mut self, context: &mut Context, key: ConnectionKey, how: Disconnect) {
        let slot = self.slots[key.0 as usize];
        match (self.entries[slot].session(), how) {
            (Some(session), Disconnect::Graceful) => session.close(),
            (Some(session), _) => session.stop(Stop::Closed, None, context, &mut self.spares),
            (None, _) => return self.fail(slot, End::Disconnected, context),
        }
        self.attend(slot, false, context);
    }

    fn poll(&mut self, context: &mut Context) -> bool {
        let mut active = false;
        // Backwards, since a connection that ends leaves the list.
        for index in (0..self.polled.len()).rev() {
            let slot = self.polled[index];
            if self.entries[slot].session().is_some_and(|session| session.may_have_work()) {
                active |= self.serve(slot, true, context);
            }
        }
        for _ in 0..self.queued.len() {
            let Some(slot) = self.queued.pop_front() else { break };
            self.entries[slot].attention = Attention::Parked;
            active |= self.attend(slot, true, context);
        }

        if let Some(now) = self.time_to_look(active) {
            active |= self.look(now, context);
        }
        active
    }

    fn arm(&mut self) -> Readiness {
        // Whatever ends the sleep must be seen by the poll that follows it.
        self.eager_polls = self.eager_polls.max(1);
        while !self.polled.is_empty() {
            self.park_oldest();
        }
        if !self.queued.is_empty() || self.poller.has_more() {
            return Readiness::Busy;
        }
        Readiness::Idle(earlier(self.next_timer().map(|(time, _)| time), self.listeners.deadline()))
    }
}

impl<N: Network> Drop for Lane<N> {
    fn drop(&mut self) {
        for (_, entry) in &mut self.entries {
            entry.session().into_iter().for_each(|session| session.abandon(&mut self.spares));
        }
    }
}

/// Tells the library that a connection is over, and that we are done with it.
fn finish(context: &mut Context, key: ConnectionKey, reason: End) {
    tracing::debug!(key = key.0, ?reason, "a connection ends");
    if let Some(mut connection) = context.connection(key) {
        connection.end(reason);
        connection.drained();
    }
}

/// The earlier of two deadlines, where `None` is never.
#[inline]
fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}
