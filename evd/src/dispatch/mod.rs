//! From a stream to its consumer: queues, routes, and the ways to wait on them.
//!
//! # Lock order
//!
//! A queue's gate, a lane, a queue's tail, its head, then leaves: a route, a wait set's list,
//! feeders, a parker. Two queues lock in the order of their creation. Whatever may run a consumer's code, such
//! as a waker or a drop, goes into an [`Aftermath`](crate::progress::Aftermath) instead.

mod descriptor;
mod entry;
mod evd;
mod events;
mod queue;
mod relocate;
mod ring;
mod route;
mod software;
mod take;
mod upcall;
mod wait_set;

pub use self::{
    descriptor::Descriptor,
    evd::{Evd, Statistics},
    events::Events,
    route::Stream,
    upcall::{Handler, Policy},
    wait_set::WaitSet,
};
pub(crate) use self::{
    entry::{Body, Tallies, Tally},
    queue::{Pusher, Queue},
    route::{Notices, Port, Source, Traits},
    upcall::{finish_upcalls, in_upcall},
};
