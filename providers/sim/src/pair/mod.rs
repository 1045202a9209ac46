//! One end of a connection: how it begins, how it ends, and how it reports.
//!
//! What happens on the wire is known here at once. The library learns it later, through one delayed
//! stream for each kind of fact, which is where the reordering comes from.

mod memory;
mod requester;
mod responder;

use std::{collections::VecDeque, mem, net::IpAddr, sync::Arc, time::Duration};

use dapl_ats::Route;
use dapl_evd::{
    Disconnect, Error, Fault,
    provider::{Connection, End, KeyTable, Verdict},
};

use self::requester::Flight;
use crate::{
    Fact,
    agenda::{Item, Task, Timer},
    chance::Lag,
    network::Network,
    packet::{Body, Dial, Packet, PairId, Request},
};

enum Phase {
    Resolving {
        address: IpAddr,
        qualifier: u64,
        private_data: Vec<u8>,
    },
    Dialling(IpAddr),
    Accepting,
    Open,
    /// Graceful: it closes once its requests have finished.
    Closing,
    /// Only reports are left.
    Over,
}

pub(crate) struct Pair {
    pub(crate) id: PairId,
    phase: Phase,
    accepted: bool,
    peer: Option<PairId>,
    keys: Option<Arc<KeyTable>>,
    /// The lower of the two sides' limits.
    read_depth: usize,
    wire: Lag,
    serving: Lag,
    streams: [Lag; Fact::STREAMS],
    flight: Flight,
    /// The peer's requests from the first that found no receive.
    waiting: VecDeque<Request>,
    /// The peer's reads and atomics that are not yet answered.
    unserved: VecDeque<Request>,
    /// An address whose route led nowhere, for the resolver to forget.
    pub(crate) suspect: Option<IpAddr>,
}

impl Pair {
    pub(crate) fn new(id: PairId, connection: &Connection<'_>, network: &mut Network) -> Self {
        network.start_timer(id, Timer::Handshake, connection.settings().connect_timeout);
        let mut lag = || Lag::new(&mut network.chance);
        Self {
            id,
            phase: Phase::Accepting,
            accepted: false,
            peer: None,
            keys: connection.domain(),
            read_depth: connection.settings().read_depth,
            wire: lag(),
            serving: lag(),
            streams: std::array::from_fn(|_| lag()),
            flight: Flight::default(),
            waiting: VecDeque::new(),
            unserved: VecDeque::new(),
            suspect: None,
        }
    }

    fn send(&mut self, network: &mut Network, body: Body) {
        if let Some(to) = self.peer {
            let at = network.through(&mut self.wire);
            network.send(at, Packet { from_host: self.id.host, to, body });
        }
    }

    /// Tells the peer, if it has not been told, that this end is no more.
    pub(crate) fn leave(&mut self, network: &mut Network, reason: End) {
        self.send(network, Body::Close(reason));
        self.peer = None;
    }
}

/// A pair with everything that it needs to act.
pub(crate) struct Turn<'a> {
    pub(crate) pair: &'a mut Pair,
    pub(crate) connection: Connection<'a>,
    pub(crate) network: &'a mut Network,
}

impl Turn<'_> {
    pub(crate) fn connect(&mut self, address: IpAddr, qualifier: u64, private_data: &[u8]) {
        self.pair.phase =
            Phase::Resolving { address, qualifier, private_data: private_data.into() };
    }

    pub(crate) fn accept(&mut self, dial: &Dial, private_data: &[u8]) {
        self.pair.accepted = true;
        self.meet(dial.from, dial.read_depth);
        let Pair { id: from, read_depth, .. } = *self.pair;
        self.send(Body::Accept { from, read_depth, private_data: private_data.into() });
    }

    pub(crate) fn disconnect(&mut self, how: Disconnect) {
        match (how, &self.pair.phase) {
            (_, Phase::Over) => {}
            (Disconnect::Graceful, Phase::Open) => {
                self.pair.phase = Phase::Closing;
                let timeout = self.connection.settings().disconnect_timeout;
                self.network.start_timer(self.pair.id, Timer::Disconnect, timeout);
                self.start_requests();
            }
            _ => self.hang_up(),
        }
    }

    pub(crate) fn doorbell(&mut self) {
        self.work_off_waiting();
        self.start_requests();
    }

    pub(crate) fn kill(&mut self, cause: Error) {
        if !matches!(self.pair.phase, Phase::Over) {
            self.pair.leave(self.network, host_lost());
            self.end(End::Broken(cause));
        }
    }

    pub(crate) fn resolved(&mut self, answer: dapl_ats::Result<Route>) {
        let Phase::Resolving { address, qualifier, private_data } = &mut self.pair.phase else {
            return;
        };
        let target = match answer {
            Ok(route) => (route.gid(), *qualifier),
            Err(error) => return self.end(End::Unreachable(Error::Resolve(Arc::new(error)))),
        };
        let private_data = mem::take(private_data);
        self.pair.phase = Phase::Dialling(*address);
        let Pair { id: from, read_depth, .. } = *self.pair;
        let port = &mut self.network.ports[from.host];
        let origin = (port.address, port.free_qualifier());
        let at = self.network.through(&mut self.pair.wire);
        let dial = Dial { from, origin, target, read_depth, private_data };
        self.network.schedule(from.lane, at, Item::Dial(dial));
    }

    pub(crate) fn arrived(&mut self, packet: Packet) {
        if matches!(self.pair.phase, Phase::Over) {
            return self.network.bounce(Item::Packet(packet));
        }
        match packet.body {
            Body::Accept { from, read_depth, private_data } => {
                self.meet(from, read_depth);
                self.send(Body::Ready);
                self.open(private_data);
            }
            Body::Ready => self.open(Vec::new()),
            Body::Request { request, .. } => self.requested(request),
            Body::Answer { ticket, verdict, bytes } => self.answered(ticket, verdict, bytes),
            Body::Denial { ticket, fault } => {
                self.pair.peer = None;
                self.fail(ticket, fault);
            }
            Body::Close(reason) => self.end(reason),
        }
    }

    pub(crate) fn expired(&mut self, timer: Timer) {
        // A deadline is a promise, so its reports take no time.
        self.pair.streams.iter_mut().for_each(Lag::hurry);
        match timer {
            _ if matches!(self.pair.phase, Phase::Over) => {}
            Timer::Handshake | Timer::Disconnect => {
                let cause = Error::PeerLost("it timed out".into());
                self.pair.leave(self.network, End::Broken(cause));
                self.end(End::TimedOut);
            }
            Timer::Retry => self.give_up(),
            Timer::Receive => self.refuse_waiting(),
        }
    }

    /// Whether the library is to hear `fact`. A device that withholds hints does not announce a
    /// connection that it has accepted and lost.
    pub(crate) fn admits(&self, fact: &Fact) -> bool {
        let lost = self.pair.accepted && matches!(self.pair.phase, Phase::Over);
        !(matches!(fact, Fact::Established(_)) && lost && self.withholds())
    }

    fn withholds(&self) -> bool {
        self.network.ports[self.pair.id.host].withholds_hints
    }

    fn meet(&mut self, peer: PairId, read_depth: usize) {
        self.pair.peer = Some(peer);
        self.pair.read_depth = self.pair.read_depth.min(read_depth);
    }

    fn open(&mut self, private_data: Vec<u8>) {
        self.pair.phase = Phase::Open;
        self.network.cancel_timer(self.pair.id, Timer::Handshake);
        self.report(Fact::Established(private_data));
    }

    fn send(&mut self, body: Body) {
        self.pair.send(self.network, body);
    }

    fn report(&mut self, fact: Fact) {
        let at = self.network.through(&mut self.pair.streams[fact.stream()]);
        self.schedule(at, Task::Report(fact));
    }

    fn schedule(&mut self, at: Duration, task: Task) {
        self.network.schedule(self.pair.id.lane, at, Item::Local(self.pair.id, task));
    }

    fn hang_up(&mut self) {
        self.pair.leave(self.network, End::Disconnected);
        self.end(End::Disconnected);
    }

    /// Ends the connection for a transfer that failed and is reported. A stack learns of that from
    /// its completion queue and from its connection manager, in either order.
    fn end_for(&mut self, fault: Fault) {
        let plain = self.network.chance.one_in(2);
        self.end(if plain { End::Disconnected } else { End::Broken(Error::Transfer(fault)) });
    }

    fn end(&mut self, reason: End) {
        let phase = mem::replace(&mut self.pair.phase, Phase::Over);
        if let Phase::Dialling(address) = phase
            && !matches!(reason, End::Disconnected | End::Rejected(_))
        {
            self.pair.suspect = Some(address);
        }
        self.pair.peer = None;
        self.pair.waiting.clear();
        self.pair.unserved.clear();
        self.network.forget(self.pair.id);
        Timer::ALL.into_iter().for_each(|timer| self.network.cancel_timer(self.pair.id, timer));
        while let Some(ticket) = self.pair.flight.pop() {
            if !self.withholds() {
                self.report(Fact::Request(ticket, Verdict::Flushed));
            }
        }
        self.report(Fact::End(reason));
        match self.network.chance.below(8) {
            0 => self.report(Fact::End(End::Disconnected)),
            1 => self.report(Fact::End(End::Unreachable(Error::Transfer(Fault::Transport)))),
            _ => {}
        }
        let last = self.pair.streams.iter().map(|stream| stream.clear_at).max();
        self.schedule(last.unwrap_or_default(), Task::Report(Fact::Drained));
    }
}

/// What the peer of a host that has crashed, or lost its device, is told.
pub(crate) fn host_lost() -> End {
    End::Broken(Error::PeerLost("its process or its device has gone".into()))
}
