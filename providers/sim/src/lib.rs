//! A simulated RDMA fabric, for testing programs that use `dapl`.
//!
//! A [`Fabric`] joins any number of [`Host`]s within one process. From a seed it delays packets and
//! reports as a real stack may, and it injects faults on request. Its clock is virtual, so a test
//! of a ten-second timeout takes microseconds, and a seed replays exactly.
//!
//! ```
//! use dapl_evd::{Change, Evd, Event};
//! use dapl_sim::{Fabric, for_seeds};
//!
//! for_seeds(0..100, |seed| {
//!     let fabric = Fabric::new(seed);
//!     let (client, server) = (fabric.new_host()?, fabric.new_host()?);
//!     let evd = Evd::new(16);
//!     let _listener = server.adapter().listen(7471, &evd)?;
//!
//!     fabric.partition(&client, &server);
//!     let endpoint = client.adapter().endpoint(&evd).build()?;
//!     endpoint.connect(server.address(), 7471, b"hello")?;
//!
//!     let event = fabric.wait(&evd);
//!     assert!(matches!(event, Some(Event::Connection(it)) if it.change() == Change::TimedOut));
//!     assert_eq!(fabric.now().as_secs(), 10);
//!     Ok(())
//! })?;
//! # Ok::<(), dapl_sim::FailedSeed>(())
//! ```

mod agenda;
mod chance;
mod device;
mod fabric;
mod host;
mod network;
mod packet;
mod pair;
mod report;
mod seeds;

use std::time::Duration;

pub use crate::{
    device::Device,
    fabric::Fabric,
    host::{Host, HostBuilder},
    report::{Fact, Report},
    seeds::{FailedSeed, for_seeds, parse_seed},
};

/// How long a request is retried across a partition or a port that is down, before it fails with
/// [`Fault::Transport`](dapl_evd::Fault::Transport).
pub const RETRY_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a message waits for a receive, before its send fails with
/// [`Fault::ReceiverNotReady`](dapl_evd::Fault::ReceiverNotReady).
pub const RECEIVE_TIMEOUT: Duration = Duration::from_secs(10);
