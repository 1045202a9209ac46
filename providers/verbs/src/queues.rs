//! A lane's completion queues, which cannot overrun.
//!
//! Each queue pair books room for every completion that it can have waiting. When no queue has the
//! room, the lane adds a larger one: resizing is optional for a device, and siw cannot.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use dapl_evd::{Error, Result};

use crate::{
    device::Device,
    ffi::{Bell, Completions, Cq, Srq},
    memory::shortage,
};

/// A new queue is this many times as long as all the others, so that a lane polls only a few.
const GROWTH: usize = 4;

pub(crate) struct Queues {
    queues: Vec<(Arc<Cq>, Ledger)>,
    bell: Arc<Bell>,
    longest: usize,
    /// Every queue was armed and then seen to be empty, and the bell has not been answered since.
    armed: bool,
    /// Taken from the queues, and not yet acted on.
    pub(crate) taken: Completions,
}

/// Room in a completion queue.
pub(crate) struct Booking {
    pub(crate) queue: Arc<Cq>,
    need: Need,
}

/// The most completions that a queue pair can have waiting.
#[derive(Clone, Copy)]
struct Need {
    own: usize,
    /// The identity and depth of its shared receive queue, which counts once for all its users.
    shared: Option<(usize, usize)>,
}

#[derive(Default)]
struct Ledger {
    len: usize,
    booked: usize,
    /// Each shared receive queue, with how many of its users are here.
    sharers: foldhash::HashMap<usize, usize>,
}

impl Ledger {
    fn cost(&self, need: Need) -> usize {
        let unbooked = need.shared.filter(|(identity, _)| !self.sharers.contains_key(identity));
        need.own + unbooked.map_or(0, |(_, depth)| depth)
    }

    fn book(&mut self, need: Need) -> bool {
        let fits = self.booked + self.cost(need) <= self.len;
        if fits {
            self.booked += self.cost(need);
            need.shared.inspect(|&(identity, _)| *self.sharers.entry(identity).or_default() += 1);
        }
        fits
    }

    fn release(&mut self, need: Need) {
        need.shared
            .inspect(|&(identity, _)| _ = self.sharers.entry(identity).and_modify(|it| *it -= 1));
        self.sharers.retain(|_, users| *users > 0);
        self.booked -= self.cost(need);
    }
}

impl Queues {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        let bell = Bell::new(&device.context)
            .map_err(|error| Error::os("create a completion channel", error))?;
        let (longest, taken) = (device.completions, Completions::default());
        Ok(Self { queues: Vec::new(), bell, longest, armed: false, taken })
    }

    /// Finds room for a queue pair with `own` slots, and those of `shared`.
    pub(crate) fn book(&mut self, own: usize, shared: Option<&Arc<Srq>>) -> Result<Booking> {
        let need = Need { own, shared: shared.map(|srq| (Arc::as_ptr(srq).addr(), srq.depth())) };
        let mut queues = self.queues.iter_mut();
        if let Some(queue) = queues.find_map(|(queue, ledger)| ledger.book(need).then_some(queue)) {
            return Ok(Booking { queue: queue.clone(), need });
        }
        let mut ledger = Ledger::default();
        let total: usize = self.queues.iter().map(|(_, ledger)| ledger.len).sum();
        let least = ledger.cost(need);
        let create = |len| Cq::new(&self.bell, len).map(|queue| (queue, len));
        // The locked-memory limit may allow only what is needed now.
        let created =
            create((GROWTH * total).min(self.longest).max(least)).or_else(|_| create(least));
        let queue;
        (queue, ledger.len) = created.map_err(|it| shortage("create a completion queue", it))?;
        ledger.book(need);
        self.queues.push((queue.clone(), ledger));
        self.armed = false;
        Ok(Booking { queue, need })
    }

    /// Gives back the room of a queue pair whose completions have all been taken. The shortest
    /// unused queue stays, so that one connection coming and going does not create one each time.
    pub(crate) fn release(&mut self, Booking { queue, need }: Booking) {
        let booked = self.queues.iter_mut().filter(|it| Arc::ptr_eq(&it.0, &queue));
        booked.for_each(|(_, ledger)| ledger.release(need));
        let unused = self.queues.iter().enumerate().filter(|(_, it)| it.1.booked == 0);
        if unused.clone().count() > 1
            && let Some((longest, _)) = unused.max_by_key(|(_, it)| it.1.len)
        {
            self.queues.remove(longest);
        }
    }

    /// Destroys the queues of a device that has gone.
    pub(crate) fn clear(&mut self) {
        self.queues.clear();
    }

    /// Takes a batch from each queue.
    #[inline]
    pub(crate) fn poll(&mut self) -> io::Result<()> {
        self.queues.iter().try_for_each(|(queue, _)| queue.poll(&mut self.taken))
    }

    /// Makes the descriptor readable at the next completion. Returns false if there are some now.
    #[inline]
    pub(crate) fn arm(&mut self) -> io::Result<bool> {
        if !self.armed {
            self.queues.iter().try_for_each(|(queue, _)| queue.arm())?;
            self.poll()?;
            self.armed = self.taken.len() == 0;
        }
        Ok(self.armed)
    }

    /// Answers the descriptor.
    pub(crate) fn silence(&mut self) -> io::Result<()> {
        self.armed = false;
        // Each queue can have rung, and a second read would usually find nothing.
        for _ in 0..self.queues.len().max(1) {
            if !self.bell.take()? {
                break;
            }
        }
        Ok(())
    }
}

impl AsFd for Queues {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_queue_is_booked_once_and_until_its_last_user_goes() {
        let mut ledger = Ledger { len: 100, ..Ledger::default() };
        let sharer = Need { own: 10, shared: Some((1, 60)) };
        assert!(ledger.book(sharer) && ledger.book(sharer));
        assert!(!ledger.book(Need { own: 1, shared: Some((2, 20)) }));
        assert!(!ledger.book(Need { own: 21, shared: None }));
        assert_eq!(ledger.booked, 80);
        ledger.release(sharer);
        assert_eq!(ledger.booked, 70);
        ledger.release(sharer);
        assert!(ledger.book(Need { own: 100, shared: None }));
    }
}
