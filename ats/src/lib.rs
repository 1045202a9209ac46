//! Turns an IP address into the GID and path of an InfiniBand or RoCE port, and back.
//!
//! ```
//! use dapl_ats::{Gid, Resolver, Route, Table};
//!
//! let (address, gid): (_, Gid) = ("10.0.0.2".parse()?, "fe80::2:c900:2:1".parse()?);
//! let table = Table::from_iter([(address, Route::new(gid))]);
//! assert_eq!(table.resolve(address).wait()?.gid(), gid);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod error;
mod lookup;
mod resolver;
mod route;
mod table;

pub use error::{Error, Result};
pub use lookup::{Lookup, Reply};
pub use resolver::Resolver;
pub use route::{Gid, PKey, Path, Route};
pub use table::Table;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks state that is valid after every step, so that another thread's panic does not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
