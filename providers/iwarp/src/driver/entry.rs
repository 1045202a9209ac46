//! What a lane keeps for each connection.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Instant,
};

use super::{dialing::Dialing, session::Session};
use crate::link::Link;

#[allow(clippy::large_enum_variant, reason = "the large one is the usual one, and is not moved")]
pub(super) enum Stage<L> {
    Dialing(Box<Dialing>),
    Open(Session<L>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attention {
    Parked,
    /// In the queue of those that have work and no turn.
    Queued,
    Polled,
}

/// What epoll reports of a connection's socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Watch {
    /// Only while it is polled.
    Nothing,
    Input,
    InputAndOutput,
}

pub(super) struct Entry<L> {
    pub(super) stage: Stage<L>,
    pub(super) attention: Attention,
    /// It has moved bytes since the last sweep for silent connections.
    pub(super) active: bool,
    pub(super) watch: Watch,
    /// The earliest of its timers. Any others are stale.
    pub(super) timer: Option<Instant>,
}

impl<L: Link> Entry<L> {
    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        match &self.stage {
            Stage::Dialing(dialing) => dialing.greeting.socket.as_fd(),
            Stage::Open(session) => session.link.as_fd(),
        }
    }

    #[inline]
    pub(super) fn session(&mut self) -> Option<&mut Session<L>> {
        match &mut self.stage {
            Stage::Dialing(_) => None,
            Stage::Open(session) => Some(session),
        }
    }

    #[inline]
    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.stage {
            Stage::Dialing(dialing) => dialing.deadline,
            Stage::Open(session) => session.deadline(),
        }
    }
}
