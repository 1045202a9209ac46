//! One ordered stream of events for RDMA programs.

mod adapters;

pub use dapl_ats as ats;
pub use dapl_evd::*;
pub use dapl_sim as sim;

pub use crate::adapters::{Listing, Options, adapters, open};
