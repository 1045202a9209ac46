//! Turns an IP address into the GID and path of an InfiniBand or RoCE port, and back.
//!
//! Everything that translates is a [`Resolver`], and so can a type of your own be:
//!
//! | Resolver | Where its answers come from |
//! |---|---|
//! | [`Arp`] | The kernel's ARP and neighbour discovery, on IPoIB and RoCE interfaces |
//! | [`Ats`] | Records that hosts [publish](Publisher) in the subnet [`Administrator`] |
//! | [`Table`] | What you put in it |
//! | [`Chain`] | The first of several resolvers that answers |
//! | [`Cache`] | Another resolver's recent answers |
//!
//! [`system`] puts together the usual ones. No look-up blocks its caller: see [`Lookup`].
//!
//! ```no_run
//! use dapl_ats::Resolver;
//!
//! let resolver = dapl_ats::system()?;
//! let route = resolver.resolve("10.0.0.2".parse()?).wait()?;
//! println!("GID {}, path {:?}", route.gid(), route.path());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
mod arp;
mod cache;
mod chain;
mod error;
mod kernel;
mod lookup;
mod resolver;
mod route;
mod sa;
mod service;
mod table;

pub use address::parse_address;
pub use arp::{Arp, ArpBuilder};
pub use cache::{Cache, CacheBuilder};
pub use chain::Chain;
pub use error::{Error, Result};
pub use kernel::{Change, LocalAddress, Monitor, Subscription};
pub use lookup::{Lookup, Reply};
pub use resolver::Resolver;
pub use route::{Gid, PKey, Path, Route};
pub use sa::{Administrator, AdministratorBuilder, Port, Status};
#[cfg(any(test, fuzzing))]
pub use service::check_reply;
pub use service::{Ats, Lease, Publisher, Record};
pub use table::Table;

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// The longest timeout that a resolver takes.
const MAX_TIMEOUT: Duration = Duration::from_secs(120);

/// The usual resolver: [`Arp`], then [`Ats`], behind a [`Cache`] that follows the kernel's notices.
///
/// It opens no device until a look-up needs one.
///
/// # Errors
///
/// [`Error::Os`] if a netlink socket or a thread cannot be had.
pub fn system() -> Result<Cache> {
    let monitor = Monitor::new()?;
    let administrator = Administrator::builder().follow(&monitor).build()?;
    let arp = Arp::builder(&monitor).paths_from(&administrator).build()?;
    let chain = Chain::new(arp).or(Ats::new(&administrator));
    Ok(Cache::builder().follow(&monitor).build(chain))
}

/// Locks state that is valid after every step, so that another thread's panic does not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that ends by itself, so that no `drop` has to wait for it.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(work);
    thread.map(drop).map_err(Error::system("start a thread"))
}

/// Runs a consumer's code on a thread that other consumers depend on.
fn shielded(callback: impl FnOnce()) {
    if std::panic::catch_unwind(std::panic::AssertUnwindSafe(callback)).is_err() {
        tracing::error!("a callback panicked");
    }
}
