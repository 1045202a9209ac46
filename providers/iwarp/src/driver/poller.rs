//! A lane's epoll set. Sockets are edge-triggered, so that one which we choose not to read costs
//! nothing, and none has to be told twice what we want of it.

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use dapl_evd::{Error, Result, provider::ListenerKey};
use rustix::event::{
    Timespec,
    epoll::{self, CreateFlags, EventData, EventFlags},
};

use super::entry::{Entry, Watch};
use crate::link::{Edge, Link};

/// The most edges that one look takes.
const BATCH: usize = 256;
const INPUT: EventFlags = EventFlags::ET.union(EventFlags::IN).union(EventFlags::RDHUP);

/// Whose socket it is.
#[derive(Clone, Copy, Debug)]
pub(super) enum Token {
    Connection(usize),
    Listener(ListenerKey),
    Handshake(u64),
}

impl Token {
    fn pack(self) -> EventData {
        EventData::new_u64(match self {
            Self::Connection(slot) => (slot as u64) << 2,
            Self::Listener(key) => u64::from(key.0) << 2 | 1,
            Self::Handshake(serial) => serial << 2 | 2,
        })
    }

    fn unpack(data: EventData) -> Self {
        match (data.u64() >> 2, data.u64() & 3) {
            (slot, 0) => Self::Connection(slot as usize),
            (key, 1) => Self::Listener(ListenerKey(key as u32)),
            (serial, _) => Self::Handshake(serial),
        }
    }
}

pub(super) struct Poller {
    epoll: OwnedFd,
    edges: Vec<(Token, Edge)>,
}

impl Poller {
    pub(super) fn new() -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC);
        let epoll = epoll.map_err(|errno| Error::os("create an epoll set", errno))?;
        Ok(Self { epoll, edges: Vec::with_capacity(BATCH) })
    }

    pub(super) fn add(&self, socket: impl AsFd, token: Token) -> Result<()> {
        epoll::add(&self.epoll, socket, token.pack(), INPUT)
            .map_err(|errno| Error::os("watch a socket", errno))
    }

    /// Changes what is reported of a connection. Whatever it is ready for already raises an edge.
    /// Most sockets never fill, and are spared the edges of output.
    pub(super) fn watch<L: Link>(
        &self,
        entry: &mut Entry<L>,
        slot: usize,
        watch: Watch,
    ) -> Result<()> {
        let (socket, data) = (entry.socket(), Token::Connection(slot).pack());
        let events = if watch == Watch::InputAndOutput { INPUT | EventFlags::OUT } else { INPUT };
        let changed = match (entry.watch, watch) {
            (old, new) if old == new => Ok(()),
            (_, Watch::Nothing) => epoll::delete(&self.epoll, socket),
            (Watch::Nothing, _) => epoll::add(&self.epoll, socket, data, events),
            _ => epoll::modify(&self.epoll, socket, data, events),
        };
        changed.map(|()| entry.watch = watch).map_err(|errno| Error::os("watch a socket", errno))
    }

    /// Closing a socket is not enough, since a forked child may hold it open.
    pub(super) fn remove(&self, socket: impl AsFd) {
        // It fails only for a socket that is not in the set.
        let _ = epoll::delete(&self.epoll, socket);
    }

    /// Fetches edges without blocking, and returns how many.
    pub(super) fn look(&mut self) -> usize {
        let mut events = [MaybeUninit::uninit(); BATCH];
        // With a valid set and no timeout, there is nothing to fail.
        let (events, _) =
            epoll::wait(&self.epoll, &mut events, Some(&Timespec::default())).unwrap_or_default();
        self.edges.clear();
        self.edges.extend(events.iter().map(|&epoll::Event { flags, data, .. }| {
            let failed = EventFlags::HUP | EventFlags::ERR;
            let writable = flags.intersects(failed | EventFlags::OUT);
            let hung_up = flags.intersects(failed | EventFlags::RDHUP);
            (Token::unpack(data), Edge { writable, hung_up })
        }));
        self.edges.len()
    }

    /// Whether the last look may have left edges behind.
    pub(super) fn has_more(&self) -> bool {
        self.edges.len() == BATCH
    }

    /// One of the edges that the last look fetched.
    pub(super) fn edge(&self, index: usize) -> (Token, Edge) {
        self.edges[index]
    }
}

impl AsFd for Poller {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
