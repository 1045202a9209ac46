//! The connecting side of a handshake.

use std::{
    os::fd::{AsFd, OwnedFd},
    time::Instant,
};

use dapl_evd::{
    Error,
    provider::{ConnectionKey, End},
};
use rustix::io::Errno;

use super::greeting::{Greeting, Mishap};
use crate::{
    engine::handshake::{self, Offer, Terms},
    link::socket,
    wire::{fault::Fault, startup::Kind},
};

#[derive(Debug)]
pub(super) struct Dialing {
    pub(super) key: ConnectionKey,
    pub(super) greeting: Greeting,
    pub(super) deadline: Option<Instant>,
    /// Our request, until the socket has connected and taken it.
    request: Option<Vec<u8>>,
    offer: Offer,
    qualifier: u64,
}

impl Dialing {
    pub(super) fn new(
        key: ConnectionKey,
        (socket, qualifier): (OwnedFd, u64),
        offer: Offer,
        private_data: &[u8],
        deadline: Option<Instant>,
    ) -> Self {
        let request = Some(offer.request().encode(Kind::Request, private_data));
        Self {
            key,
            greeting: Greeting::new(socket, Kind::Reply),
            deadline,
            request,
            offer,
            qualifier,
        }
    }

    /// Sends the request if the socket has connected. Returns whether it has gone.
    pub(super) fn ask(&mut self) -> Result<bool, End> {
        let Some(request) = &self.request else { return Ok(true) };
        match socket::send_startup(self.greeting.socket.as_fd(), request, None) {
            Ok(()) => self.request = None,
            Err(Errno::AGAIN) => {}
            Err(errno) => return Err(socket::refusal(errno, self.qualifier)),
        }
        Ok(self.request.is_none())
    }

    /// Goes as far as it can. Returns the terms once the peer has accepted.
    pub(super) fn proceed(&mut self) -> Result<Option<Terms>, End> {
        let broken = |fault: Fault| End::Broken(Error::Protocol(fault.text().into()));
        if !self.ask()? {
            return Ok(None);
        }
        self.greeting.listen().map_err(|mishap| match mishap {
            Mishap::Fault(fault) => broken(fault),
            Mishap::Socket(errno) => socket::refusal(errno, self.qualifier),
        })?;
        match self.greeting.gatherer.frame() {
            Some((reply, private_data)) if reply.rejected => {
                Err(End::Rejected(private_data.into()))
            }
            Some((reply, _)) => self.offer.settle(reply).map(Some).map_err(|fault| {
                // The peer believes that it is connected. If it has gone, it need not be told.
                let objection = handshake::objection(fault);
                let _ = socket::send_startup(self.greeting.socket.as_fd(), &objection, None);
                broken(fault)
            }),
            None => Ok(None),
        }
    }
}
