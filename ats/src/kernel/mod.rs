//! The kernel's interfaces, addresses, routes and neighbours.

mod facts;
mod host;
mod monitor;
mod netlink;

pub(crate) use facts::{Assignment, Fact, Hop, Interface, Medium, Neighbour, Reachability};
pub use host::{Change, LocalAddress};
pub use monitor::{Monitor, Subscription};
pub(crate) use netlink::Netlink;
