//! What an adapter declares about itself.

use std::fmt;

use crate::{Address, Error, Result};

/// An adapter's name, address, limits and capabilities.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Info {
    /// The name that opens it, such as `tcp:127.0.0.1`.
    pub name: String,
    /// Where peers reach it.
    pub address: Address,
    /// The sizes past which it refuses.
    pub limits: Limits,
    /// What it does beyond connecting, sending and receiving.
    pub capabilities: Capabilities,
}

impl Info {
    /// A description with the default limits and no capability, for a provider to fill in.
    pub fn new(name: impl Into<String>, address: Address) -> Self {
        let (limits, capabilities) = (Limits::default(), Capabilities::empty());
        Self { name: name.into(), address, limits, capabilities }
    }

    #[inline]
    pub(crate) fn require(&self, needed: Capabilities) -> Result<()> {
        match needed.difference(self.capabilities) {
            missing if missing.is_empty() => Ok(()),
            missing => Err(Error::Unsupported(missing)),
        }
    }
}

/// The largest values that an adapter takes. The library checks them before a provider sees a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes in one transfer. No adapter exceeds 2 GiB.
    pub message_size: usize,
    /// Segments in one transfer.
    pub segments: usize,
    /// Slots in a request queue, a receive queue or a shared receive queue.
    pub queue_depth: usize,
    /// Reads and atomics in flight on one connection, in each direction.
    pub read_depth: usize,
    /// Bytes of private data on a connect.
    pub connect_data: usize,
    /// Bytes of private data on an accept.
    pub accept_data: usize,
    /// Bytes of private data on a reject.
    pub reject_data: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message_size: 1 << 30,
            segments: 16,
            queue_depth: 1 << 16,
            read_depth: 16,
            connect_data: 56,
            accept_data: 196,
            reject_data: 148,
        }
    }
}

bitflags::bitflags! {
    /// What an adapter does beyond connecting, sending and receiving.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct Capabilities: u64 {
        /// RDMA write.
        const WRITE = 1 << 0;
        /// RDMA read.
        const READ = 1 << 1;
        /// RDMA write with immediate data.
        const IMMEDIATE = 1 << 2;
        /// Fetch-add and compare-swap.
        const ATOMICS = 1 << 3;
        /// Shared receive queues.
        const SHARED_QUEUES = 1 << 4;
        /// A receive can tell that its send was marked [`SOLICITED`](crate::Flags::SOLICITED).
        const SOLICITED = 1 << 5;
        /// A successful send or write has reached the peer, and is not merely on its way.
        const DELIVERY = 1 << 6;
        /// Private data may arrive followed by zeros that were not sent.
        const PADS_PRIVATE_DATA = 1 << 7;
        /// Registered memory is pinned, and counts against the locked-memory limit.
        const PINS_MEMORY = 1 << 8;
        /// A message that finds no receive waits for one, at least for a while.
        const WAITS_FOR_RECEIVE = 1 << 9;
        /// An access that the peer forbids may end the connection with neither side told why.
        const HIDES_TRESPASSES = 1 << 10;
        /// The device serves a peer's transfers by itself, whether or not a lane is driven.
        const OFFLOADS = 1 << 11;
    }
}

impl fmt::Display for Capabilities {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}
