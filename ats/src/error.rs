//! Why a translation failed.

use std::net::IpAddr;

use crate::Gid;

/// The outcome of a translation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a translation failed. It is `Clone` because one query can answer many askers.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Text that does not spell what was expected.
    #[error("{text:?} is not {expected}")]
    Malformed {
        /// The text as given.
        text: String,
        /// What it should have been.
        expected: &'static str,
    },
    /// No port is known to have the address.
    #[error("no port is known to have the address {0}")]
    UnknownAddress(IpAddr),
    /// The port is not known to have any address.
    #[error("no address is known for the port {0}")]
    UnknownGid(Gid),
    /// The resolver went away before it answered.
    #[error("the resolver was dropped before it answered")]
    Abandoned,
    /// The failure of a resolver from outside this crate, in its own words.
    #[error("{0}")]
    Other(String),
}
