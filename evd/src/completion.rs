//! The end of a post.

use std::fmt;

use crate::{Buffers, EndpointId, event::Origin};

/// A post has ended, and gives its buffers back.
#[derive(Debug)]
pub struct Completion {
    pub(crate) origin: Origin,
    pub(crate) done: Done,
}

/// A completion without its endpoint, as queues hold it.
#[derive(Debug)]
pub(crate) struct Done {
    pub(crate) buffers: Buffers,
    pub(crate) cookie: u64,
    /// A length below an immediate; or what an atomic fetched; or a failure's vendor code.
    pub(crate) value: u64,
    pub(crate) kind: OperationKind,
    pub(crate) status: Status,
    pub(crate) has_immediate: bool,
}

impl Completion {
    /// The endpoint that the post was made on, or that took it from a shared queue.
    #[inline]
    pub fn endpoint(&self) -> EndpointId {
        self.origin.endpoint
    }

    /// The endpoint's token.
    #[inline]
    pub fn token(&self) -> u64 {
        self.origin.token
    }

    /// The post's cookie.
    #[inline]
    pub fn cookie(&self) -> u64 {
        self.done.cookie
    }

    /// What was posted.
    #[inline]
    pub fn kind(&self) -> OperationKind {
        self.done.kind
    }

    /// How it ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.done.status
    }

    /// Bytes transferred; 0 unless it succeeded. For [`Outcome::Notified`], what the peer wrote.
    #[inline]
    pub fn transferred(&self) -> usize {
        match self.done.status {
            Status::Success if self.done.kind.is_atomic() => size_of::<u64>(),
            Status::Success => self.done.value as u32 as usize,
            Status::Failed(_) | Status::Flushed => 0,
        }
    }

    /// The immediate data that came with a receive.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.done.has_immediate.then_some((self.done.value >> 32) as u32)
    }

    /// The provider's own number for a failure.
    pub fn vendor_code(&self) -> Option<u32> {
        matches!(self.done.status, Status::Failed(_)).then_some(self.done.value as u32)
    }

    /// The buffers that were posted.
    #[inline]
    pub fn buffers(&self) -> &Buffers {
        &self.done.buffers
    }

    /// Takes the buffers back, however the post ended.
    #[inline]
    pub fn into_buffers(self) -> Buffers {
        self.done.buffers
    }

    /// Takes the buffers back, sorted by how the post ended.
    #[inline]
    pub fn outcome(self) -> Outcome {
        let immediate = self.immediate();
        let Done { buffers, value, kind, status, .. } = self.done;
        match (status, kind) {
            (Status::Flushed, _) => Outcome::Flushed(buffers),
            (Status::Failed(fault), _) => Outcome::Failed(fault, buffers),
            (_, OperationKind::Send) => Outcome::Sent(buffers),
            (_, OperationKind::Write) => Outcome::Written(buffers),
            (_, OperationKind::Read) => Outcome::Read(buffers),
            (_, OperationKind::FetchAdd | OperationKind::CompareSwap) => Outcome::Fetched(value),
            (_, OperationKind::Receive) => match immediate {
                Some(immediate) => Outcome::Notified(immediate, buffers),
                None => Outcome::Received(buffers),
            },
        }
    }
}

/// A [`Completion`] taken apart, for a `match`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Outcome {
    /// The buffers of a send may be reused.
    Sent(Buffers),
    /// A message, cut to its length.
    Received(Buffers),
    /// The buffers of a write may be reused.
    Written(Buffers),
    /// The bytes of a read, cut to their length.
    Read(Buffers),
    /// What an atomic found in the peer's memory.
    Fetched(u64),
    /// The peer finished a write with this immediate data, which spent a receive. Its buffers are
    /// untouched and have length 0.
    Notified(u32, Buffers),
    /// The post failed, and its connection is ending.
    Failed(Fault, Buffers),
    /// The connection ended first. The operation may or may not have taken effect.
    Flushed(Buffers),
}

/// What a post asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(u32)] // Its spare values tell events apart, and a wider tag makes them cheaper to move.
pub enum OperationKind {
    /// Send a message.
    Send,
    /// Receive a message.
    Receive,
    /// Write to the peer's memory.
    Write,
    /// Read the peer's memory.
    Read,
    /// Add to a word of the peer's memory.
    FetchAdd,
    /// Replace a word of the peer's memory if it has an expected value.
    CompareSwap,
}

impl OperationKind {
    pub(crate) fn is_atomic(self) -> bool {
        matches!(self, Self::FetchAdd | Self::CompareSwap)
    }

    /// Whether the operation writes into its local buffers.
    pub(crate) fn fills(self) -> bool {
        matches!(self, Self::Receive | Self::Read)
    }
}

/// How a post ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It was carried out, and its buffers may be reused.
    Success,
    /// It failed. A connection has at most one such completion.
    Failed(Fault),
    /// The connection ended first, and the outcome is unknown.
    Flushed,
}

/// Why a transfer failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The message is larger than the receive that it met.
    MessageTooLong,
    /// The device refused a local buffer.
    LocalProtection,
    /// The device refused the request itself.
    LocalOperation,
    /// The peer refused the key, the range or the right.
    RemoteAccess,
    /// The peer found the request invalid, or could not carry it out.
    RemoteOperation,
    /// The peer posted no receive in time.
    ReceiverNotReady,
    /// The peer's answer does not match the request.
    BadResponse,
    /// The peer stopped answering, or the link failed.
    Transport,
    /// Something that only [`Completion::vendor_code`] identifies.
    Other,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::MessageTooLong => "the message is larger than its receive",
            Self::LocalProtection => "the device refused a local buffer",
            Self::LocalOperation => "the device refused the request",
            Self::RemoteAccess => "the peer refused the key, range or right",
            Self::RemoteOperation => "the peer could not carry out the request",
            Self::ReceiverNotReady => "the peer posted no receive in time",
            Self::BadResponse => "the peer's answer does not match the request",
            Self::Transport => "the peer stopped answering",
            Self::Other => "the device reported an unknown status",
        })
    }
}
