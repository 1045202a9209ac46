//! The provider interface, over the shared network.

#![allow(unsafe_code)]

use std::{any::Any, fmt, net::IpAddr, sync::Arc, task::Waker};

use dapl_ats::Resolver;
use dapl_evd::{
    Address, Capabilities, Disconnect, Error, Info, Result,
    provider::{
        ConnectRequest, ConnectionKey, Context, Driver, End, ListenerKey, Provider, Readiness,
    },
};

use crate::{
    Fact, Report,
    agenda::{Item, Task},
    network::{Network, Shared, device_removed},
    packet::{Dial, PairId},
    pair::{Pair, Turn, host_lost},
};

/// The most items in one poll.
const BUDGET: usize = 64;

/// A host's [`Provider`], for a test that wraps it or opens the adapter itself.
#[derive(Clone)]
pub struct Device {
    pub(crate) shared: Arc<Shared>,
    pub(crate) host: usize,
    pub(crate) resolver: Arc<dyn Resolver>,
}

// SAFETY: posted memory is touched only in `pair::memory`, through a `Work` that the library lends
// for that moment, and exposed memory only through the `KeyTable` of the connection's own zone.
unsafe impl Provider for Device {
    fn info(&self) -> Info {
        let name = match self.shared.seed {
            0 => "sim".into(),
            seed => format!("sim:{seed}"),
        };
        let mut info = Info::new(name, self.shared.lock().ports[self.host].address);
        info.capabilities = Capabilities::WRITE
            | Capabilities::READ
            | Capabilities::IMMEDIATE
            | Capabilities::ATOMICS
            | Capabilities::SHARED_QUEUES
            | Capabilities::SOLICITED
            | Capabilities::DELIVERY
            | Capabilities::WAITS_FOR_RECEIVE;
        info
    }

    fn open_lane(&self, waker: Waker) -> Result<Box<dyn Driver>> {
        let mut network = self.shared.lock();
        network.ports[self.host].present()?;
        let id = network.open_lane(self.host, waker);
        Ok(Box::new(Lane { device: self.clone(), id, pairs: Pairs::default() }))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.info().address)
    }
}

struct Lane {
    device: Device,
    id: usize,
    pairs: Pairs,
}

/// A lane's connections, by key.
#[derive(Default)]
struct Pairs(Vec<Option<Pair>>);

impl Pairs {
    fn slot(&mut self, key: ConnectionKey) -> &mut Option<Pair> {
        let index = key.0 as usize;
        self.0.resize_with(self.0.len().max(index + 1), || None);
        &mut self.0[index]
    }

    fn turn<'a>(
        &'a mut self,
        key: ConnectionKey,
        context: &'a mut Context,
        network: &'a mut Network,
    ) -> Option<Turn<'a>> {
        Some(Turn { pair: self.slot(key).as_mut()?, connection: context.connection(key)?, network })
    }
}

impl Lane {
    /// Makes the pair of a new connection.
    fn introduce(&mut self, context: &mut Context, key: ConnectionKey) -> PairId {
        let mut network = self.device.shared.lock();
        let id = PairId { serial: network.pairs_made, host: self.device.host, lane: self.id, key };
        network.pairs_made += 1;
        *self.pairs.slot(key) = context.connection(key).map(|it| Pair::new(id, &it, &mut network));
        id
    }

    fn act(&mut self, context: &mut Context, key: ConnectionKey, act: impl FnOnce(&mut Turn<'_>)) {
        let mut network = self.device.shared.lock();
        let Some(mut turn) = self.pairs.turn(key, context, &mut network) else { return };
        act(&mut turn);
        let suspect = turn.pair.suspect.take();
        drop(network);
        suspect.inspect(|&address| self.device.resolver.invalidate(address));
    }

    fn has(&mut self, id: PairId) -> bool {
        self.pairs.slot(id.key).as_ref().is_some_and(|pair| pair.id == id)
    }

    fn resolve(&self, id: PairId, address: IpAddr) {
        let shared = Arc::downgrade(&self.device.shared);
        self.device.resolver.resolve(address).on_answer(move |answer| {
            if let Some(shared) = shared.upgrade() {
                let mut network = shared.lock();
                let now = network.now();
                network.schedule(id.lane, now, Item::Local(id, Task::Resolved(answer)));
            }
        });
    }

    fn handle(&mut self, context: &mut Context, item: Item) {
        match item {
            Item::Packet(packet) if self.has(packet.to) => {
                self.act(context, packet.to.key, |turn| turn.arrived(packet));
            }
            Item::Local(id, task) if self.has(id) => match task {
                Task::Resolved(answer) => self.act(context, id.key, |turn| turn.resolved(answer)),
                Task::Serve => self.act(context, id.key, |turn| turn.serve()),
                Task::Expired(timer) => self.act(context, id.key, |turn| turn.expired(timer)),
                Task::Report(fact) => self.report(context, id, fact),
            },
            Item::Packet(_) | Item::Local(..) => self.device.shared.lock().bounce(item),
            Item::Dial(dial) => self.offer(context, dial),
            Item::Notice(kind) => context.report(kind, 0),
            Item::Kill(below, cause) => {
                let ids = self.pairs.0.iter().flatten().map(|pair| pair.id);
                for id in ids.filter(|id| id.serial < below).collect::<Vec<_>>() {
                    self.act(context, id.key, |turn| turn.kill(cause.clone()));
                }
            }
        }
    }

    fn report(&mut self, context: &mut Context, id: PairId, fact: Fact) {
        let mut network = self.device.shared.lock();
        let turn = self.pairs.turn(id.key, context, &mut network);
        let Some(Turn { connection, network, .. }) = turn.filter(|turn| turn.admits(&fact)) else {
            return;
        };
        let (at, drained) = (network.now(), matches!(fact, Fact::Drained));
        if let Some(reports) = &mut network.reports {
            reports.push(Report { at, connection: id.serial, fact: fact.clone() });
        }
        fact.tell(connection);
        if drained {
            *self.pairs.slot(id.key) = None;
        }
    }

    fn offer(&self, context: &mut Context, dial: Dial) {
        let Some((listener, mut dial)) = self.device.shared.lock().route(self.id, dial) else {
            return;
        };
        let (origin, private_data) = (dial.origin, std::mem::take(&mut dial.private_data));
        let call = Call { device: self.device.clone(), dial: Some(dial) };
        context.incoming(listener, Box::new(call), origin, &private_data);
    }
}

impl Driver for Lane {
    fn listen(&mut self, listener: ListenerKey, qualifier: u64) -> Result<u64> {
        let mut network = self.device.shared.lock();
        let port = network.ports[self.device.host].present()?;
        let qualifier = if qualifier == 0 { port.free_qualifier() } else { qualifier };
        if port.listeners.contains_key(&qualifier) {
            return Err(Error::QualifierInUse(qualifier));
        }
        port.listeners.insert(qualifier, (self.id, listener));
        Ok(qualifier)
    }

    fn unlisten(&mut self, listener: ListenerKey) {
        let mut network = self.device.shared.lock();
        network.ports[self.device.host].listeners.retain(|_, it| *it != (self.id, listener));
    }

    fn connect(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        (address, qualifier): (Address, u64),
        private_data: &[u8],
    ) -> Result<()> {
        self.device.shared.lock().ports[self.device.host].present()?;
        let id = self.introduce(context, key);
        self.act(context, key, |turn| turn.connect(address.ip(), qualifier, private_data));
        self.resolve(id, address.ip());
        Ok(())
    }

    fn accept(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        request: Box<dyn ConnectRequest>,
        private_data: &[u8],
    ) {
        let call = (request as Box<dyn Any>).downcast::<Call>().ok();
        let dial = call.and_then(|mut call| call.dial.take());
        let id = self.introduce(context, key);
        self.act(context, key, |turn| match dial {
            None => turn.kill(Error::Provider("the request came from another provider")),
            Some(dial) if turn.network.ports[id.host].removed => {
                turn.network.turn_away(id.host, dial.from, host_lost());
                turn.kill(device_removed());
            }
            Some(dial) => turn.accept(&dial, private_data),
        });
    }

    fn doorbell(&mut self, context: &mut Context, key: ConnectionKey) {
        self.act(context, key, |turn| turn.doorbell());
    }

    fn disconnect(&mut self, context: &mut Context, key: ConnectionKey, how: Disconnect) {
        self.act(context, key, |turn| turn.disconnect(how));
    }

    fn poll(&mut self, context: &mut Context) -> bool {
        for handled in 0..BUDGET {
            let Some(item) = self.device.shared.lock().pop(self.id) else { return handled > 0 };
            self.handle(context, item);
        }
        true
    }

    fn arm(&mut self) -> Readiness {
        self.device.shared.lock().arm(self.id)
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let mut network = self.device.shared.lock();
        for pair in self.pairs.0.iter_mut().flatten() {
            pair.leave(&mut network, End::Disconnected);
        }
        network.close_lane(self.id);
    }
}

/// A request to connect that has reached its listener.
struct Call {
    device: Device,
    /// `None` once it is answered.
    dial: Option<Dial>,
}

impl Call {
    fn turn_away(&mut self, reason: End) {
        if let Some(dial) = self.dial.take() {
            self.device.shared.lock().turn_away(self.device.host, dial.from, reason);
        }
    }
}

impl ConnectRequest for Call {
    fn reject(mut self: Box<Self>, private_data: &[u8]) {
        self.turn_away(End::Rejected(private_data.into()));
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.turn_away(End::Refused(Error::BacklogFull));
    }
}
