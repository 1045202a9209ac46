//! Which connections a lane polls, and when it asks epoll about the rest.
//!
//! Asking epoll costs a system call, so the few connections that were last in use are *polled*:
//! read directly, each time the lane is. All others are *parked* and cost nothing until their
//! socket raises an edge. The lane looks for edges every [`Link::LOOK_INTERVAL`], and on every poll
//! while it has no connection to poll or more active ones than it can poll.

use std::time::{Duration, Instant};

use super::{
    Lane,
    entry::{Attention, Watch},
    session::Session,
};
use crate::link::{Link, Network};

/// For how many polls a lane looks for edges every time, after it had to park a connection to make
/// way for another.
const CROWDED_POLLS: u32 = 64;
/// A polled connection that has been silent for this long is parked, unless it is the only one.
const SILENCE: Duration = Duration::from_millis(10);

impl<N: Network> Lane<N> {
    pub(super) fn start_polling(&mut self, slot: usize) {
        if self.entries[slot].attention == Attention::Queued {
            self.queued.retain(|&other| other != slot);
        }
        if self.polled.len() == N::Link::POLLED {
            self.park_oldest();
            self.eager_polls = CROWDED_POLLS;
        }
        self.polled.push(slot);
        let entry = &mut self.entries[slot];
        (entry.attention, entry.active) = (Attention::Polled, true);
        entry.session().into_iter().for_each(|session| session.link.unpark());
    }

    /// Stops polling the connection that has been polled the longest.
    pub(super) fn park_oldest(&mut self) {
        let slot = self.polled.remove(0);
        let entry = &mut self.entries[slot];
        // If the kernel has no memory to watch it with, it goes on being polled.
        let watched =
            entry.watch != Watch::Nothing || self.poller.watch(entry, slot, Watch::Input).is_ok();
        if watched && entry.session().is_none_or(Session::park) {
            entry.attention = Attention::Parked;
        } else {
            entry.attention = Attention::Queued;
            self.queued.push_back(slot);
        }
    }

    /// The time, if this poll should look for edges.
    #[inline]
    pub(super) fn time_to_look(&mut self, active: bool) -> Option<Instant> {
        if self.eager_polls > 0 || self.polled.is_empty() {
            self.eager_polls = self.eager_polls.saturating_sub(1);
            return Some(Instant::now());
        }
        let (now, interval) = (self.clock.read()?, N::Link::LOOK_INTERVAL);
        // A poll that found work has somebody waiting for it, so an idle one gets the first chance.
        (now >= self.next_look + interval * u32::from(active)).then_some(now)
    }

    /// Now and then, parks the polled connections that are silent and settles the others in.
    pub(super) fn sweep(&mut self, now: Instant) {
        if now >= self.next_sweep {
            self.next_sweep = now + SILENCE;
            self.park_silent();
            self.unwatch_polled();
        }
    }

    /// Takes the sockets that are read directly out of epoll, where each message would cost 4% more.
    /// Doing so only at a sweep keeps the two calls that it takes rare.
    fn unwatch_polled(&mut self) {
        for &slot in self.polled.iter().filter(|_| N::Link::USES_SOCKET) {
            let entry = &mut self.entries[slot];
            if entry.watch == Watch::Input {
                // If this fails, it is merely still watched.
                let _ = self.poller.watch(entry, slot, Watch::Nothing);
            }
        }
    }

    fn park_silent(&mut self) {
        for _ in 0..self.polled.len() {
            if std::mem::take(&mut self.entries[self.polled[0]].active) || self.polled.len() == 1 {
                self.polled.rotate_left(1);
            } else {
                self.park_oldest();
            }
        }
    }
}
