//! Listening sockets, and the connections that have not finished asking yet.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, OwnedFd},
    time::{Duration, Instant},
};

use dapl_evd::{
    Address, AsyncKind, Result,
    provider::{ConnectRequest, Context, ListenerKey},
};
use rustix::io::Errno;

use super::{
    Options,
    greeting::{Greeting, Mishap},
    poller::{Poller, Token},
};
use crate::{
    engine::handshake,
    link::{Network, socket},
    wire::{
        fault::Fault,
        startup::{Kind, Startup},
    },
};

/// How many connections a listener takes before others get a turn.
const ACCEPT_BUDGET: usize = 64;
/// How long a listener rests when the process has no descriptor or memory for a connection. Nothing
/// announces the end of such a shortage.
const SHORTAGE_PAUSE: Duration = Duration::from_millis(50);

/// A peer's whole request, and the socket to answer it on.
#[derive(Debug)]
pub(super) struct Request {
    pub(super) socket: OwnedFd,
    pub(super) startup: Startup,
}

impl ConnectRequest for Request {
    fn reject(self: Box<Self>, private_data: &[u8]) {
        let frame = handshake::rejection(self.startup).encode(Kind::Reply, private_data);
        // It fails only if the peer has gone, and then nobody is left to tell.
        let _ = socket::send_startup(self.socket.as_fd(), &frame, None);
    }
}

struct Listener {
    socket: OwnedFd,
    /// When to accept again, if connections were left waiting. They raise no further edge.
    resume: Option<Instant>,
}

struct Handshake {
    listener: ListenerKey,
    peer: (Address, u64),
    greeting: Greeting,
    deadline: Option<Instant>,
}

pub(super) struct Listeners<N> {
    network: N,
    options: Options,
    listeners: BTreeMap<ListenerKey, Listener>,
    /// The earliest `resume` of a listener.
    resume: Option<Instant>,
    /// By serial number, so the first is the oldest and has the earliest deadline.
    handshakes: BTreeMap<u64, Handshake>,
    serial: u64,
}

impl<N: Network> Listeners<N> {
    pub(super) fn new(network: N, options: Options) -> Self {
        let (listeners, handshakes) = Default::default();
        Self { network, options, listeners, resume: None, handshakes, serial: 0 }
    }

    pub(super) fn listen(
        &mut self,
        key: ListenerKey,
        qualifier: u64,
        poller: &Poller,
    ) -> Result<u64> {
        let (socket, qualifier) = self.network.listen(qualifier)?;
        poller.add(&socket, Token::Listener(key))?;
        self.listeners.insert(key, Listener { socket, resume: None });
        Ok(qualifier)
    }

    pub(super) fn unlisten(&mut self, key: ListenerKey, poller: &Poller) {
        if let Some(listener) = self.listeners.remove(&key) {
            poller.remove(&listener.socket);
            socket::stop_listening(listener.socket);
        }
        self.handshakes.retain(|_, handshake| handshake.listener != key);
    }

    /// Takes the connections that wait at a listener.
    pub(super) fn accept(&mut self, key: ListenerKey, poller: &Poller, context: &mut Context) {
        let mut pause = Some(Duration::ZERO);
        for _ in 0..ACCEPT_BUDGET {
            let Some(listener) = self.listeners.get(&key) else { return };
            match socket::accept(listener.socket.as_fd()) {
                Ok(socket) => self.greet(key, socket, poller, context),
                Err(Errno::AGAIN) => {
                    pause = None;
                    break;
                }
                // The trouble of that one connection.
                Err(Errno::CONNABORTED | Errno::PROTO | Errno::INTR) => {}
                // The kernel looks for a descriptor before it looks for a caller.
                Err(Errno::MFILE | Errno::NFILE)
                    if !socket::has_caller(listener.socket.as_fd()) =>
                {
                    pause = None;
                    break;
                }
                // Silent peers may not hold the descriptors that others need.
                Err(Errno::MFILE | Errno::NFILE) if !self.handshakes.is_empty() => {
                    self.give_up_oldest(context)
                }
                Err(errno) => {
                    tracing::warn!(error = %dapl_evd::Error::os("accept", errno), "a listener pauses");
                    context.report(AsyncKind::Other, errno.raw_os_error() as u32);
                    pause = Some(SHORTAGE_PAUSE);
                    break;
                }
            }
        }
        let resume = pause.map(|pause| Instant::now() + pause);
        self.listeners.entry(key).and_modify(|listener| listener.resume = resume);
        self.resume = super::earlier(self.resume, resume);
    }

    fn greet(
        &mut self,
        listener: ListenerKey,
        socket: OwnedFd,
        poller: &Poller,
        context: &mut Context,
    ) {
        let peer = match self.network.admit(socket.as_fd()) {
            Ok(peer) => peer,
            Err(error) => return tracing::debug!(%error, "a connection is not admitted"),
        };
        let greeting = Greeting::new(socket, Kind::Request);
        let deadline = Instant::now().checked_add(self.options.handshake_timeout);
        let mut handshake = Handshake { listener, peer, greeting, deadline };
        match handshake.greeting.listen() {
            // The request usually comes with the connection, and then epoll need not hear of it.
            Ok(false) => {}
            outcome => return handshake.conclude(outcome, context),
        }
        if self.handshakes.len() >= self.options.max_handshakes {
            // The oldest goes, or a few silent peers could shut everybody else out.
            self.give_up_oldest(context);
        }
        self.serial += 1;
        match poller.add(&handshake.greeting.socket, Token::Handshake(self.serial)) {
            Ok(()) => drop(self.handshakes.insert(self.serial, handshake)),
            Err(error) => tracing::warn!(%error, "a connection is turned away"),
        }
    }

    /// Reads more of a request.
    pub(super) fn proceed(&mut self, serial: u64, poller: &Poller, context: &mut Context) {
        let outcome = self.handshakes.get_mut(&serial).map(|handshake| handshake.greeting.listen());
        if let Some(outcome) = outcome.filter(|outcome| *outcome != Ok(false))
            && let Some(handshake) = self.handshakes.remove(&serial)
        {
            poller.remove(&handshake.greeting.socket);
            handshake.conclude(outcome, context);
        }
    }

    fn give_up_oldest(&mut self, context: &mut Context) {
        if let Some((_, oldest)) = self.handshakes.pop_first() {
            oldest.conclude(Err(Fault::Stalled.into()), context);
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        super::earlier(self.resume, self.oldest_deadline())
    }

    fn oldest_deadline(&self) -> Option<Instant> {
        self.handshakes.first_key_value()?.1.deadline
    }

    pub(super) fn expire(&mut self, now: Instant, poller: &Poller, context: &mut Context) {
        while self.oldest_deadline().is_some_and(|deadline| deadline <= now) {
            self.give_up_oldest(context);
        }
        if self.resume.take_if(|resume| *resume <= now).is_some() {
            let paused = self.listeners.iter().filter(|(_, listener)| listener.resume.is_some());
            for key in paused.map(|(&key, _)| key).collect::<Vec<_>>() {
                self.accept(key, poller, context);
            }
        }
    }
}

impl Handshake {
    /// Hands a whole request to the consumer, or reports why there will be none.
    fn conclude(self, outcome: Result<bool, Mishap>, context: &mut Context) {
        let (Greeting { socket, gatherer, .. }, peer) = (self.greeting, self.peer);
        let fault = match (outcome, gatherer.frame()) {
            (Err(Mishap::Fault(fault)), _) => fault,
            (Ok(_), Some((startup, private_data))) => match handshake::check(startup) {
                Ok(()) => {
                    let request = Box::new(Request { socket, startup });
                    return context.incoming(self.listener, request, peer, private_data);
                }
                Err(fault) => fault,
            },
            _ => return tracing::debug!(?peer, "a peer left during its handshake"),
        };
        tracing::debug!(?peer, cause = fault.text(), "a connection is turned away");
        context.report(AsyncKind::InvalidRequest, fault.code().0.into());
    }
}
