//! The end of a post.

use std::fmt;

use crate::{Buffers, EndpointId, event::Origin, report::Report};

/// A post has ended, and gives its buffers back.
#[derive(Debug)]
pub struct Completion {
    pub(crate) origin: Origin,
    pub(crate) done: Done,
}

/// A completion without its endpoint, as queues hold it.
#[derive(Debug)]
// An event is moved as its first word and then in pairs of words. Buffers that began in the middle
// of a pair would stall the load that takes them out.
#[repr(C)]
pub(crate) struct Done {
    pub(crate) report: Report,
    pub(crate) cookie: u64,
    pub(crate) buffers: Buffers,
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
        self.done.report.kind()
    }

    /// How it ended.
    #[inline]
    pub fn status(&self) -> Status {
        self.done.report.status()
    }

    /// Bytes transferred; 0 unless it succeeded. For [`Outcome::Notified`], what the peer wrote.
    #[inline]
    pub fn transferred(&self) -> usize {
        self.done.report.transferred()
    }

    /// The immediate data that came with a receive.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.done.report.immediate()
    }

    /// The provider's own number for a failure.
    pub fn vendor_code(&self) -> Option<u32> {
        self.done.report.vendor_code()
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
        self.done.report.outcome(self.done.buffers)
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Status {
    /// It was carried out, and its buffers may be reused.
    Success,
    /// It failed. A connection has at most one such completion.
    Failed(Fault),
    /// The connection ended first, and the outcome is unknown.
    Flushed,
}

/// Why a transfer failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

impl std::error::Error for Fault {}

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
