//! The driver: the listeners and links whose EVDs share one CNO.

use std::{any::Any, collections::BTreeMap, mem, net::Ipv4Addr, sync::Arc, task::Waker};

use dapl_evd::{
    Address, Capabilities, Disconnect, Error, Info, Quantity, Result,
    provider::{
        ConnectRequest, Connection, ConnectionKey, Context, Driver, End, ListenerKey, Readiness,
        Submission, Ticket, TimerKey, Undelivered, Work,
    },
};

use crate::{
    alerts::{Alerts, LaneAlerts},
    codes,
    libdat::{Cno, Cr, Evd, Event, Failure, Family, Ia, Psp, abi::*},
    link::{Link, Step, TURN, Timer},
    transfers::Transfers,
    watcher::Watcher,
};

/// The length of a listener's EVD, which DAT takes as its backlog. The program's own is kept above it.
const BACKLOG: usize = 4096;

pub(crate) struct Lane {
    /// A trigger names only one of the EVDs that have events, so each poll looks at all.
    links: Vec<Option<Link>>,
    listeners: BTreeMap<ListenerKey, Listener>,
    watcher: Watcher,
    cno: Arc<Cno>,
    alerts: LaneAlerts,
    ia: Arc<Ia>,
    info: Info,
    /// The last poll left events on an EVD, and no trigger will come for those.
    has_more: bool,
}

impl Lane {
    pub(crate) fn open(
        ia: &Arc<Ia>,
        info: &Info,
        alerts: &Arc<Alerts>,
        waker: Waker,
    ) -> Result<Self> {
        let error = |failure| codes::error(ia, failure);
        let cno = Cno::new(ia).map_err(error)?;
        let alerts = alerts.join(cno.clone(), waker.clone()).map_err(error)?;
        Ok(Self {
            links: Vec::new(),
            listeners: BTreeMap::new(),
            watcher: Watcher::start(ia, &cno, waker)?,
            cno,
            alerts,
            ia: ia.clone(),
            info: info.clone(),
            has_more: false,
        })
    }

    fn error(&self, failure: Failure) -> Error {
        codes::error(&self.ia, failure)
    }

    /// Refuses a qualifier that the library would fold into another, and any once the CNO has failed.
    fn check(&self, qualifier: u64) -> Result<()> {
        let max = if self.ia.family() == Family::Unknown { u64::MAX } else { u16::MAX.into() };
        if qualifier > max {
            return Err(Error::OutOfRange {
                what: Quantity::Qualifier,
                asked: qualifier,
                min: 0,
                max,
            });
        }
        self.watcher.failure().map_or(Ok(()), |failure| Err(self.error(failure)))
    }

    /// Makes the endpoint of a connection.
    fn add_link(
        &mut self,
        connection: &mut Connection<'_>,
        key: ConnectionKey,
        has_connected: bool,
    ) -> Result<()> {
        let zone = connection.domain().ok_or(Error::WrongZone)?;
        let message_size = self.info.limits.message_size;
        let transfers = Transfers::new(zone, &self.cno, connection.settings(), message_size);
        let transfers = transfers.map_err(|failure| self.error(failure))?;
        let index = key.0 as usize;
        if self.links.len() <= index {
            self.links.resize_with(index + 1, || None);
        }
        self.links[index] = Some(Link::new(&self.ia, transfers, connection, has_connected));
        Ok(())
    }

    /// Lets a link take a step, and then sees to its timer, or to its end.
    #[inline]
    fn step(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        step: impl FnOnce(&mut Link, &mut Connection<'_>) -> Step,
    ) {
        let Some(slot) = self.links.get_mut(key.0 as usize) else { return };
        let (Some(link), Some(mut connection)) = (&mut *slot, context.connection(key)) else {
            return;
        };
        let timer = match step(link, &mut connection) {
            Ok(()) => link.timer.take(),
            Err(reason) => {
                if let Some(link) = slot.take() {
                    link.finish(connection, reason);
                }
                Some(Timer::Cancel)
            }
        };
        match timer {
            Some(Timer::Start(timeout)) => context.start_timer(TimerKey(key.0.into()), timeout),
            Some(Timer::Cancel) => context.set_timer(TimerKey(key.0.into()), None),
            None => {}
        }
    }

    fn keys(&self) -> impl Iterator<Item = ConnectionKey> + use<> {
        (0..self.links.len() as u32).map(ConnectionKey)
    }

    /// Acts on async errors, and on a CNO that has failed.
    fn poll_failures(&mut self, context: &mut Context) {
        self.has_more |= self.alerts.poll(context);
        for handle in self.alerts.take_endpoints() {
            let is_named = |link: &Link| link.ep().handle() == handle;
            if let Some(index) = self.links.iter().position(|it| it.as_ref().is_some_and(is_named))
            {
                self.step(context, ConnectionKey(index as u32), Link::check_state);
            }
        }
        if let Some(failure) = self.watcher.failure() {
            let reason = End::Broken(self.error(failure));
            for key in self.keys() {
                self.step(context, key, |_, _| Err(reason.clone()));
            }
        }
    }
}

impl Driver for Lane {
    fn listen(&mut self, key: ListenerKey, qualifier: u64) -> Result<u64> {
        self.check(qualifier)?;
        let len = BACKLOG.min(self.ia.attributes().max_evd_qlen as usize);
        let evd = Evd::new(&self.ia, len, EVD_CR_FLAG, Some(&self.cno));
        let evd = evd.map_err(|failure| self.error(failure))?;
        let psp = Psp::new(&evd, qualifier).map_err(|failure| match failure.kind() {
            CONN_QUAL_IN_USE => Error::QualifierInUse(qualifier),
            _ => self.error(failure),
        })?;
        let qualifier = psp.qualifier();
        self.listeners.insert(key, Listener { psp: Some(psp), evd });
        Ok(qualifier)
    }

    fn unlisten(&mut self, key: ListenerKey) {
        self.listeners.remove(&key);
    }

    fn connect(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        (address, qualifier): (Address, u64),
        private_data: &[u8],
    ) -> Result<()> {
        self.check(qualifier)?;
        // The OpenFabrics provider would take a part of it for an IPv4 address.
        if address.ip().is_ipv6() && self.ia.family() == Family::OpenFabrics {
            let reason = "the OpenFabrics provider connects only to IPv4 addresses";
            return Err(Error::InvalidAddress { address: address.to_string().into(), reason });
        }
        let Some(mut connection) = context.connection(key) else { return Ok(()) };
        self.add_link(&mut connection, key, true)?;
        let ia = self.ia.clone();
        self.step(context, key, |link, connection| {
            // The timeout is ours, since it must not count time for which the process is stopped.
            let started = link.ep().connect(address, qualifier, None, private_data);
            started.map_err(|failure| match failure.kind() {
                INVALID_ADDRESS => End::Unreachable(codes::error(&ia, failure)),
                _ => End::Broken(codes::error(&ia, failure)),
            })?;
            link.advance(connection)
        });
        Ok(())
    }

    fn accept(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        request: Box<dyn ConnectRequest>,
        private_data: &[u8],
    ) {
        let Some(mut connection) = context.connection(key) else { return };
        let request = (request as Box<dyn Any>).downcast::<Request>();
        let request = request.map_err(|_| Error::Provider("a request is another provider's"));
        let request =
            match request.and_then(|it| self.add_link(&mut connection, key, false).map(|()| it)) {
                Ok(request) => request,
                Err(error) => {
                    connection.end(End::Broken(error));
                    return connection.drained();
                }
            };
        let ia = self.ia.clone();
        self.step(context, key, |link, connection| {
            request.0.accept(link.ep(), private_data).map_err(|failure| {
                End::Broken(match failure.kind() {
                    INSUFFICIENT_RESOURCES => codes::error(&ia, failure),
                    _ => Error::PeerLost(format!("its request has gone: {failure}").into()),
                })
            })?;
            link.advance(connection)
        });
    }

    #[inline]
    fn submit(&mut self, key: ConnectionKey, ticket: Ticket, work: &Work) -> Submission {
        match self.links.get_mut(key.0 as usize) {
            Some(Some(link)) => link.submit(ticket, work),
            _ => Submission::Later,
        }
    }

    fn expire(&mut self, context: &mut Context, timer: TimerKey) {
        self.step(context, ConnectionKey(timer.0 as u32), Link::expire);
    }

    fn doorbell(&mut self, context: &mut Context, key: ConnectionKey) {
        self.step(context, key, Link::advance);
    }

    fn disconnect(&mut self, context: &mut Context, key: ConnectionKey, how: Disconnect) {
        self.step(context, key, |link, connection| link.disconnect(connection, how));
    }

    fn poll(&mut self, context: &mut Context) -> bool {
        // The most events that any EVD has given. A link that ends has had at least one.
        let mut most = 0;
        for key in self.keys() {
            self.step(context, key, |link, connection| {
                let taken = link.poll(connection, TURN);
                most = most.max(*taken.as_ref().unwrap_or(&1));
                taken.map(drop)
            });
        }
        for (&key, listener) in &self.listeners {
            most = most.max(listener.poll(context, key));
        }
        self.has_more = most == TURN;
        self.poll_failures(context);
        most > 0 || self.has_more
    }

    fn arm(&mut self) -> Readiness {
        if self.has_more {
            return Readiness::Busy;
        }
        self.watcher.arm();
        Readiness::Idle(None)
    }

    /// The library holds posts, so the wait cannot outlive this call.
    fn close(mut self: Box<Self>) -> Option<Box<dyn Undelivered>> {
        if !self.info.capabilities.contains(Capabilities::DELIVERY) {
            let links = self.links.iter_mut().flatten();
            let started = links.filter_map(|link| Some((link.start_delivery()?, link)));
            for (deadline, link) in Vec::from_iter(started) {
                link.await_end(deadline);
            }
        }
        None
    }
}

impl Drop for Lane {
    /// Links go before listeners, since the OpenFabrics provider keeps a port while it has any.
    fn drop(&mut self) {
        // A free may wait for the peer's answer, so all peers are asked first.
        for link in self.links.iter_mut().flatten() {
            link.abort();
        }
        for link in mem::take(&mut self.links).into_iter().flatten() {
            link.free();
        }
    }
}

struct Listener {
    /// `None` once it is freed.
    psp: Option<Psp>,
    evd: Arc<Evd>,
}

impl Listener {
    /// Passes on a turn's worth of requests, and returns how many events there were.
    fn poll(&self, context: &mut Context, key: ListenerKey) -> usize {
        let mut taken = 0;
        while taken < TURN
            && let Ok(Some(event)) = self.evd.dequeue()
        {
            taken += 1;
            if let Event::Request { cr, .. } = event {
                let ((address, qualifier), private_data) = (cr.peer(), cr.private_data().to_vec());
                let peer = (address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), qualifier);
                context.incoming(key, Box::new(Request(cr)), peer, &private_data);
            }
        }
        taken
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.psp = None;
        // Dropping a request rejects its peer, which freeing its EVD need not do.
        while let Ok(Some(_)) = self.evd.dequeue() {}
    }
}

/// DAT can only reject, so a peer cannot tell a refusal from that.
struct Request(Cr);

impl ConnectRequest for Request {
    fn reject(self: Box<Self>, private_data: &[u8]) {
        // It fails if the peer has given up.
        _ = self.0.reject(private_data);
    }
}
