//! The catalogue. Each file is one group, and lists its scenarios first.

mod access;
mod connect;
mod disconnect;
mod drops;
mod evd;
mod flags;
mod lane;
mod memory;
mod message;
mod order;
mod post;
mod rdma;
mod shared;
mod target;
mod wake;

use std::{
    thread::{self, JoinHandle},
    time::Duration,
};

use dapl_evd::{Capabilities, Change, Evd, Result};

pub(crate) use self::target::declared_access;
use crate::{Checked, Failure, Promise, Queue, Rig};

/// A timeout that a scenario means to reach.
const SHORT: Duration = Duration::from_millis(100);

/// How a connection may end for a side whose peer ended it abruptly.
const GONE: &[Change] = &[Change::Disconnected, Change::Broken];

/// A named check of one promise.
#[derive(Debug)]
pub struct Scenario {
    name: &'static str,
    promise: Promise,
    needs: Capabilities,
    about: &'static str,
    body: fn(&mut Rig) -> Checked,
}

impl Scenario {
    /// Every scenario, in the order that they run.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        let groups = [
            connect::ALL,
            message::ALL,
            post::ALL,
            order::ALL,
            disconnect::ALL,
            drops::ALL,
            evd::ALL,
            wake::ALL,
            flags::ALL,
            rdma::ALL,
            access::ALL,
            memory::ALL,
            shared::ALL,
            lane::ALL,
        ];
        groups.into_iter().flatten()
    }

    /// Its group and its name within it, such as `order/one-final`.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The promise that it is about. It checks the others along the way.
    pub fn promise(&self) -> Promise {
        self.promise
    }

    /// What an adapter must declare for it to run.
    pub fn needs(&self) -> Capabilities {
        self.needs
    }

    /// What it checks, in a sentence.
    pub fn about(&self) -> &'static str {
        self.about.trim()
    }

    pub(crate) fn body(&self) -> fn(&mut Rig) -> Checked {
        self.body
    }
}

/// Defines a group's `ALL`. An entry is a comment, a name, a promise, any capabilities that it
/// needs, and the function.
macro_rules! scenarios {
    ($(
        $(#[doc = $about:literal])+
        $name:literal, $promise:ident $(+ $needs:ident)* => $body:expr;
    )+) => {
        pub(super) const ALL: &[crate::Scenario] = &[$(crate::Scenario {
            name: $name,
            promise: crate::Promise::$promise,
            needs: dapl_evd::Capabilities::empty()$(.union(dapl_evd::Capabilities::$needs))*,
            about: concat!($($about),+),
            body: $body,
        }),+];
    };
}
use scenarios;

fn declares(rig: &Rig, capabilities: Capabilities) -> bool {
    rig.info().capabilities.contains(capabilities)
}

/// Many frames and packets long, yet quick on an emulated device. Not a round number.
fn large(rig: &Rig) -> usize {
    rig.info().limits.message_size.min((3 << 19) + 17)
}

/// A thread that is blocked on an EVD, with a timeout too far off to rescue it.
struct Waiter<T>(JoinHandle<Result<T>>);

impl<T: Send + 'static> Waiter<T> {
    fn on(rig: &Rig, queue: Queue, wait: fn(&Evd, Option<Duration>) -> Result<T>) -> Self {
        let (evd, limit) = (rig.evd(queue).clone(), rig.patience() * 2);
        Self(thread::spawn(move || wait(&evd, Some(limit))))
    }

    fn released(self, rig: &mut Rig) -> Checked<T> {
        rig.poll_until("the waiter to be released", |_| self.0.is_finished())?;
        Ok(self.0.join().map_err(|_| Failure::new("the waiter panicked"))??)
    }
}
