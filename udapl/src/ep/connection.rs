//! An endpoint's connection: connecting, accepting, and the ways that it ends.

use std::time::{Duration, Instant};

use dapl::{Address, Change, ConnectionEvent, Disconnect, Error, Incoming, StreamKind};

use super::{Ep, Phase, State};
use crate::{
    abi::*,
    address::port,
    boundary::{In, Pointer},
    cr,
    evd::{Accept, duration},
    event::Note,
    failure::{Failure, Result, count},
    handle::Handle,
    ia::Ia,
    object::{Kind, Object},
    relay::PAUSE,
};

/// The most pauses that an endpoint makes for one connect, or for one final event.
const PAUSES: u32 = 25;
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(30);
/// An async EVD that nobody reads gets no more notices of ended endpoints once it holds this many.
const UNREAD_NOTICES: usize = 4096;

/// A peer's disconnect that waits for earlier accepts on the same EVD to end.
///
/// dtestcm's server counts on hearing of every connection before it hears of any disconnect. That
/// is the order in which its client acts, but separate sockets are not read in that order.
pub(super) struct Farewell {
    /// The accepts with lower numbers come first.
    after: u64,
    pauses: u32,
}

/// A connect, as it is needed for another attempt.
///
/// dtest and dtestx tell their client to connect before they listen, and count on it being slow.
pub(super) struct Dial {
    peer: (Address, u64),
    private_data: Vec<u8>,
    started: Instant,
    timeout: Duration,
    redials: u32,
}

impl Object<Ep> {
    /// The timeout is argument `position`, and the private data follows it.
    fn connect(
        &self,
        peer: (Address, u64),
        timeout: u32,
        (size, private_data): (i32, In<u8>),
        position: u32,
    ) -> Result {
        if timeout == 0 {
            return Err(Failure::argument(position));
        }
        let dial = Dial {
            peer,
            private_data: private_data.array(size, position + 1)?.to_vec(),
            started: Instant::now(),
            timeout: duration(timeout).unwrap_or(Duration::MAX),
            redials: 0,
        };
        let mut state = self.lock()?;
        state.phase.require(Phase::Unconnected)?;
        self.attempt(&mut state, &dial)?;
        state.dial = Some(dial);
        state.begin(Phase::Connecting, 0, peer);
        Ok(())
    }

    fn attempt(&self, state: &mut State, dial: &Dial) -> Result {
        let left = dial.timeout.saturating_sub(dial.started.elapsed());
        let connection =
            state.config.build(&self.ia, self.handle, left.max(Duration::from_nanos(1)))?;
        state.hand_receives_to(&connection)?;
        connection.connect(dial.peer.0, port(dial.peer.1), &dial.private_data)?;
        state.connection = Some(connection);
        Ok(())
    }

    /// Goes on after a pause, with a final event or with the next attempt.
    pub(crate) fn resume(&self) {
        let Ok(mut state) = self.lock() else { return };
        if let Some(Farewell { after, pauses }) = state.farewell.take() {
            return self.part(&mut state, Farewell { after, pauses: pauses + 1 });
        }
        let between = state.connection.is_none();
        let Some(dial) = state.dial.take_if(|_| between) else { return };
        match self.attempt(&mut state, &dial) {
            Ok(()) => state.dial = Some(Dial { redials: dial.redials + 1, ..dial }),
            Err(_) => self.finish(&mut state, CONNECTION_EVENT_NON_PEER_REJECTED, &[]),
        }
    }

    /// Accepts `incoming`, which is `reserved` for this endpoint or else for none.
    pub(crate) fn accept(
        &self,
        incoming: &mut Option<Incoming>,
        qualifier: u64,
        private_data: &[u8],
        reserved: bool,
    ) -> Result {
        let mut state = self.lock()?;
        if !reserved {
            state.phase.require(Phase::Unconnected)?;
        }
        let connection = state.config.build(&self.ia, self.handle, ACCEPT_TIMEOUT)?;
        state.hand_receives_to(&connection)?;
        // Counted before the peer can hear of it.
        let accept = state.config.connect_evd.as_ref().map(|evd| Accept::begin(evd));
        cr::spend(incoming, |incoming| {
            let peer = incoming.peer();
            incoming.accept(&connection, private_data)?;
            state.begin(Phase::Accepting, qualifier, peer);
            Ok(())
        })?;
        state.connection = Some(connection);
        state.accept = accept;
        Ok(())
    }

    /// Follows the connection, and tells the consumer.
    pub(crate) fn observe(&self, event: &ConnectionEvent) {
        let Ok(mut state) = self.lock() else { return };
        let current = state.connection.as_ref().filter(|it| it.id() == event.endpoint());
        let Some(connection) = current else { return };
        if !event.is_final() {
            if let (Some(evd), None) = (&state.config.recv_evd, &state.config.srq) {
                // This fails only if the EVD was destroyed with its adapter.
                _ = self
                    .ia
                    .relay
                    .queue
                    .split([connection.stream(StreamKind::Receives)], &evd.queue);
            }
            if matches!(state.phase, Phase::Connecting | Phase::Accepting) {
                state.phase = Phase::Connected;
            }
            (state.established, state.dial) = (true, None);
            state.waiting.retain(|post| !post.is_handed_over());
            self.tell(&state, CONNECTION_EVENT_ESTABLISHED, event.private_data());
            state.accept = None;
            return;
        }
        let has_time =
            |dial: &Dial| dial.redials < PAUSES && dial.started.elapsed() + PAUSE < dial.timeout;
        if matches!(event.cause(), Some(Error::NoListener(_)))
            && state.dial.as_ref().is_some_and(has_time)
            && self.ia.relay.resume_later(self.handle)
        {
            state.connection = None;
        } else if (event.change(), state.phase) == (Change::Disconnected, Phase::Connected) {
            self.part(&mut state, Farewell { after: Accept::next_number(), pauses: 0 });
        } else {
            self.finish(&mut state, final_number(event.change()), event.private_data());
        }
    }

    fn part(&self, state: &mut State, farewell: Farewell) {
        let evd = state.config.connect_evd.as_ref();
        if farewell.pauses < PAUSES
            && evd.is_some_and(|evd| evd.has_accept_before(farewell.after))
            && self.ia.relay.resume_later(self.handle)
        {
            state.farewell = Some(farewell);
        } else {
            self.finish(state, CONNECTION_EVENT_DISCONNECTED, &[]);
        }
    }

    fn finish(&self, state: &mut State, number: u32, private_data: &[u8]) {
        (state.phase, state.dial, state.accept) = (Phase::Disconnected, None, None);
        self.flush(state);
        // dtestsrq waits for this after each disconnect: on hardware, it says that the endpoint has
        // taken its last shared buffer. The lock gives both EVDs the endpoints in the same order.
        let async_evd =
            (state.established && state.config.srq.is_some()).then(|| self.ia.async_evd.lock());
        if let Some(Some(current)) = async_evd.as_deref()
            && current.evd.queue.len() < current.evd.queue.capacity().max(UNREAD_NOTICES)
        {
            current.evd.announce(Note::Drained(self.handle));
        }
        self.tell(state, number, private_data);
    }

    fn tell(&self, state: &State, number: u32, private_data: &[u8]) {
        if let Some(evd) = &state.config.connect_evd {
            evd.announce(Note::Connection {
                ep: self.handle,
                number,
                private_data: private_data.into(),
            });
        }
    }
}

impl Ep {
    /// The data of a connection event that is being taken. The endpoint keeps the private data.
    pub(crate) fn describe_change(ep: Handle, private_data: Box<[u8]>) -> ConnectionChange {
        let mut change =
            ConnectionChange { ep_handle: ep, private_data_size: 0, private_data: Pointer::NULL };
        if !private_data.is_empty()
            && let Ok(ep) = Self::get(ep)
            && let Ok(mut state) = ep.lock()
        {
            state.private_data = private_data.into();
            change.private_data_size = count(state.private_data.len());
            change.private_data = Pointer::to_bytes(&mut state.private_data);
        }
        change
    }
}

impl State {
    fn begin(&mut self, phase: Phase, local_qualifier: u64, (address, qualifier): (Address, u64)) {
        (self.phase, self.local_qualifier, self.remote_qualifier) =
            (phase, local_qualifier, qualifier);
        self.remote_address.set(address);
    }

    /// Ends the connection of an endpoint that is freed, and takes its unread completions away.
    ///
    /// It returns once the adapter has let go of every buffer, since the consumer may free those
    /// next. The disconnect timeout bounds that.
    pub(super) fn abandon(&self, ia: &Ia) {
        let Some(connection) = &self.connection else { return };
        let bin = dapl::Evd::new(1);
        let take = |stream, from: &dapl::Evd| _ = from.split([connection.stream(stream)], &bin);
        take(StreamKind::Connection, &ia.relay.queue);
        self.config.request_evd.iter().for_each(|evd| take(StreamKind::Requests, &evd.queue));
        // The consumer needs shared buffers back.
        if self.config.srq.is_none() && self.established {
            self.config.recv_evd.iter().for_each(|evd| take(StreamKind::Receives, &evd.queue));
        }
        connection.disconnect(Disconnect::Abrupt);
        loop {
            let ended = connection.state() == dapl::State::Ended;
            match (bin.wait(ended.then_some(Duration::ZERO)), &self.config.request_evd) {
                (Ok(dapl::Event::Completion(done)), Some(evd)) => _ = evd.notes.take_for(&done),
                (Ok(_), _) => {}
                (Err(_), _) => return,
            }
        }
    }
}

fn final_number(change: Change) -> u32 {
    match change {
        Change::Disconnected => CONNECTION_EVENT_DISCONNECTED,
        Change::Rejected => CONNECTION_EVENT_PEER_REJECTED,
        Change::Refused => CONNECTION_EVENT_NON_PEER_REJECTED,
        Change::Unreachable => CONNECTION_EVENT_UNREACHABLE,
        Change::TimedOut => CONNECTION_EVENT_TIMED_OUT,
        Change::AcceptFailed => CONNECTION_EVENT_ACCEPT_COMPLETION_ERROR,
        _ => CONNECTION_EVENT_BROKEN,
    }
}

#[allow(clippy::too_many_arguments, reason = "they are DAT's")]
pub(crate) fn connect(
    ep: Handle,
    address: In<libc::sa_family_t>,
    qualifier: u64,
    timeout: u32,
    size: i32,
    private_data: In<u8>,
    qos: u32,
    flags: u32,
) -> Result {
    let (ep, address) = (Ep::get(ep)?, address.socket_address(2)?);
    let multipath = CONNECT_MULTIPATH_REQUESTED_FLAG | CONNECT_MULTIPATH_REQUIRED_FLAG;
    Failure::check_flags(flags, multipath, 8)?;
    if qos != QOS_BEST_EFFORT || flags & CONNECT_MULTIPATH_REQUIRED_FLAG != 0 {
        return Err(Failure::UNSUPPORTED);
    }
    ep.connect((address.into(), qualifier), timeout, (size, private_data), 4)
}

pub(crate) fn common_connect(
    ep: Handle,
    address: In<libc::sa_family_t>,
    timeout: u32,
    size: i32,
    private_data: In<u8>,
) -> Result {
    let (ep, address) = (Ep::get(ep)?, address.socket_address(2)?);
    ep.connect((address.into(), address.port().into()), timeout, (size, private_data), 3)
}

pub(crate) fn dup_connect(
    ep: Handle,
    model: Handle,
    timeout: u32,
    size: i32,
    private_data: In<u8>,
    qos: u32,
) -> Result {
    let (ep, model) = (Ep::get(ep)?, Ep::get(model)?);
    if qos != QOS_BEST_EFFORT {
        return Err(Failure::UNSUPPORTED);
    }
    let state = model.lock()?;
    let connection = state.connection.as_ref().filter(|_| state.phase == Phase::Connected);
    let (address, _) = connection.and_then(|it| it.peer()).ok_or(state.phase.refusal())?;
    let peer = (address, state.remote_qualifier);
    drop(state);
    ep.connect(peer, timeout, (size, private_data), 3)
}

pub(crate) fn disconnect(ep: Handle, flags: u32) -> Result {
    let ep = Ep::get(ep)?;
    Failure::check_flags(flags, CLOSE_GRACEFUL_FLAG, 2)?;
    let mut state = ep.lock()?;
    let how = match (state.phase, flags) {
        (Phase::Disconnected, _) | (Phase::Disconnecting(_), CLOSE_GRACEFUL_FLAG) => return Ok(()),
        (Phase::Connected, CLOSE_GRACEFUL_FLAG) => Disconnect::Graceful,
        (Phase::Connecting | Phase::Accepting | Phase::Connected | Phase::Disconnecting(_), _) => {
            Disconnect::Abrupt
        }
        (other, _) => return Err(other.refusal()),
    };
    (state.phase, state.dial) = (Phase::Disconnecting(how), None);
    match &state.connection {
        Some(connection) => connection.disconnect(how),
        None => ep.finish(&mut state, CONNECTION_EVENT_DISCONNECTED, &[]),
    }
    Ok(())
}

pub(crate) fn reset(ep: Handle) -> Result {
    let ep = Ep::get(ep)?;
    let mut state = ep.lock()?;
    if state.phase != Phase::Unconnected {
        state.phase.require(Phase::Disconnected)?;
        (state.phase, state.connection, state.established) = (Phase::Unconnected, None, false);
    }
    Ok(())
}
