//! A socket that the peer's handshake frame is arriving on.

use std::os::fd::{AsFd, OwnedFd};

use rustix::io::Errno;

use crate::{
    link::socket,
    wire::{
        fault::Fault,
        startup::{Gatherer, Kind},
    },
};

/// Why the frame will never be whole.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    Fault(Fault),
    Socket(Errno),
}

impl From<Fault> for Mishap {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

#[derive(Debug)]
pub(super) struct Greeting {
    pub(super) socket: OwnedFd,
    pub(super) gatherer: Gatherer,
    pub(super) attachment: Option<OwnedFd>,
}

impl Greeting {
    pub(super) fn new(socket: OwnedFd, kind: Kind) -> Self {
        Self { socket, gatherer: Gatherer::new(kind), attachment: None }
    }

    /// Reads what has come, and returns whether the frame is whole.
    pub(super) fn listen(&mut self) -> Result<bool, Mishap> {
        while !self.gatherer.vacancy().is_empty() {
            let (socket, vacancy) = (self.socket.as_fd(), self.gatherer.vacancy());
            match socket::receive_startup(socket, vacancy, &mut self.attachment) {
                Ok(0) => return Err(Mishap::Socket(Errno::CONNRESET)),
                Ok(count) => self.gatherer.advance(count)?,
                Err(Errno::AGAIN) => return Ok(false),
                Err(errno) => return Err(Mishap::Socket(errno)),
            }
        }
        Ok(true)
    }
}
