//! What the fabric told the library, before the library put it in order.

use std::time::Duration;

use dapl_evd::{
    AsyncKind,
    provider::{Connection, End, Ticket, Verdict},
};

/// One raw report about one end of a connection. See [`Fabric::record`](crate::Fabric::record).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// When it was made, on the fabric's clock.
    pub at: Duration,
    /// Which end it is about. Every connect and accept on the fabric takes the next number, from 0.
    pub connection: u64,
    /// What it said.
    pub fact: Fact,
}

/// What a [`Report`] says: one call on a [`Connection`].
///
/// A ticket's number is its post's place in its queue, from 0.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Fact {
    /// The connection carries data, with the private data of the accept.
    Established(Vec<u8>),
    /// A send, write, read or atomic ended.
    Request(Ticket, Verdict),
    /// A receive ended.
    Receive(Ticket, Verdict),
    /// Something that belongs to no post.
    Async(AsyncKind),
    /// The connection is over. There may be two of these.
    End(End),
    /// Always the last report. Posts that had none are left for the library to flush.
    Drained,
}

impl Fact {
    /// How many streams the facts come on.
    pub(crate) const STREAMS: usize = 5;

    /// Facts of one stream keep their order.
    pub(crate) fn stream(&self) -> usize {
        match self {
            Self::Established(_) => 0,
            Self::Request(..) => 1,
            Self::Receive(..) => 2,
            Self::Async(_) => 3,
            Self::End(_) | Self::Drained => 4,
        }
    }

    pub(crate) fn tell(self, mut connection: Connection<'_>) {
        match self {
            Self::Established(private_data) => connection.established(&private_data),
            Self::Request(ticket, verdict) => connection.complete_request(ticket, verdict),
            Self::Receive(ticket, verdict) => connection.complete_receive(ticket, verdict),
            Self::Async(kind) => connection.report(kind, 0),
            Self::End(reason) => connection.end(reason),
            Self::Drained => connection.drained(),
        }
    }
}
