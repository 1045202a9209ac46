//! Shows connection events and requests to their objects, on the way to the consumer's EVD.
//!
//! The library holds a connection's later events back during each call here, so what an object
//! announces from it keeps its place in the order.

use std::{
    sync::mpsc::{self, Sender},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use dapl::{ConnectionEvent, Handler, Incoming, Policy};
use parking_lot::Mutex;

use crate::{ep::Ep, failure::Result, handle::Handle, object::Kind, service_point::ServicePoint};

/// How long an endpoint waits before it is resumed.
pub(crate) const PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Relay {
    /// It drops every other event, so it also stands in for a null EVD.
    pub(crate) queue: dapl::Evd,
    timer: Mutex<Timer>,
}

/// A thread that exists only once an endpoint has had to wait.
enum Timer {
    Unstarted,
    Running(Sender<(Instant, Handle)>, JoinHandle<()>),
    Stopped,
}

struct Forward;

impl Handler for Forward {
    fn incoming(&self, incoming: Incoming) {
        let point = ServicePoint::get(Handle::from_token(incoming.token()));
        let mut incoming = Some(incoming);
        point.iter().for_each(|point| point.offer(&mut incoming));
        // Nobody has seen it, so the peer must not hear that it was rejected.
        incoming.into_iter().for_each(Incoming::refuse);
    }

    fn connection(&self, event: ConnectionEvent) {
        if let Ok(ep) = Ep::get(Handle::from_token(event.token())) {
            ep.observe(&event);
        }
    }
}

impl Relay {
    pub(crate) fn new() -> Result<Self> {
        let queue = dapl::Evd::new(16);
        queue.set_handler(Forward, Policy::Concurrent)?;
        Ok(Self { queue, timer: Mutex::new(Timer::Unstarted) })
    }

    /// Resumes `ep` after a pause. Returns false if that cannot be arranged.
    pub(crate) fn resume_later(&self, ep: Handle) -> bool {
        let mut timer = self.timer.lock();
        if let Timer::Unstarted = *timer {
            let (sender, receiver) = mpsc::channel::<(Instant, Handle)>();
            let serve = move || {
                for (due, ep) in receiver {
                    thread::sleep(due.saturating_duration_since(Instant::now()));
                    Ep::get(ep).iter().for_each(|ep| ep.resume());
                }
            };
            if let Ok(thread) = thread::Builder::new().name("dapl-timer".into()).spawn(serve) {
                *timer = Timer::Running(sender, thread);
            }
        }
        let Timer::Running(sender, _) = &*timer else { return false };
        sender.send((Instant::now() + PAUSE, ep)).is_ok()
    }

    /// Ends the timer's thread, which takes at most one pause.
    pub(crate) fn stop(&self) {
        let timer = std::mem::replace(&mut *self.timer.lock(), Timer::Stopped);
        if let Timer::Running(sender, thread) = timer {
            drop(sender);
            _ = thread.join();
        }
    }
}
