//! One wait for many EVDs.

use std::{
    collections::VecDeque,
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    task::{Context, Poll, Waker},
    time::Duration,
};

use super::{
    Descriptor, Evd, Queue, in_upcall,
    queue::{Head, Tail},
};
use crate::{
    Error, Result,
    error::opaque_debug,
    os::Bell,
    progress::{self, Aftermath, Deferred, Feeders, Grip, Parker},
    sync::{SpinLock, Waiters},
};

/// Waits on any number of EVDs, from any adapters, and says which has events: DAT's CNO.
///
/// # Readiness
///
/// An EVD joins the back of the ready list when a notifying event arrives, and again when a
/// consumer takes some of its events and leaves others. So a loop that takes a few events per turn
/// serves every EVD in rotation, and misses none. An EVD whose key is ignored stays off the list
/// until its next event. One with a blocked waiter of its own is not reported.
///
/// # Cost
///
/// Each step takes constant time, and an EVD adds no descriptor or thread.
///
/// # Threads
///
/// Clones share the set. Many threads may wait, and each ready EVD wakes one of them. Another
/// thread can empty an EVD before its key is used, so a key is a hint.
#[derive(Clone, Default)]
pub struct WaitSet(Arc<Handle>);

#[derive(Default)]
struct Handle {
    core: Arc<Core>,
    descriptor: OnceLock<Descriptor>,
}

#[derive(Default)]
struct Core {
    list: SpinLock<List>,
    feeders: Arc<Feeders>,
}

#[derive(Default)]
struct List {
    ready: VecDeque<Arc<Queue>>,
    closed: bool,
    waiters: Waiters,
    task: Option<Waker>,
    flag: Option<Arc<Bell>>,
    members: usize,
    /// How many times the last member has left.
    desertions: u64,
}

/// A queue's place in a set, kept under its tail's lock.
pub(super) struct Membership {
    set: Arc<Core>,
    key: u64,
    enabled: bool,
    /// The queue itself. It moves to the ready list and back, so listing counts no reference.
    ticket: Option<Arc<Queue>>,
}

opaque_debug!(WaitSet);

impl WaitSet {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds `evd` under `key`, taking it out of any other set. If it has events, it is ready now.
    /// It leaves by itself when it is closed or dropped.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`] if the EVD is.
    pub fn insert(&self, evd: &Evd, key: u64) -> Result<()> {
        let (queue, set) = (evd.queue(), &self.0.core);
        let mut after = Aftermath::default();
        let (mut tail, mut head) = queue.lock();
        if tail.closed {
            return Err(Error::Closed);
        }
        // Counted first, so that changing the key of the only member does not desert the set.
        set.list.lock().members += 1;
        queue.leave_set(&mut tail, &mut head, &mut after);
        let ticket = Some(queue.clone());
        tail.membership = Some(Membership { set: set.clone(), key, enabled: true, ticket });
        head.in_set = true;
        queue.silenced.store(head.owner != 0, Relaxed);
        queue.feeders.set_parent(Some(set.feeders.clone()));
        if tail.holds(1) {
            queue.mark_ready(&mut tail, &mut after);
        }
        drop((head, tail));
        after.run();
        Ok(())
    }

    /// Takes `evd` out, and returns whether it was in this set.
    pub fn remove(&self, evd: &Evd) -> bool {
        self.update(evd, |queue, tail, head, after| queue.leave_set(tail, head, after))
    }

    /// Stops or resumes reporting `evd`, and returns whether it is in this set. Its lanes are
    /// driven either way, and its own waiters are unaffected.
    pub fn set_enabled(&self, evd: &Evd, enabled: bool) -> bool {
        self.update(evd, |queue, tail, _, after| {
            tail.membership.iter_mut().for_each(|member| member.enabled = enabled);
            if tail.holds(1) {
                queue.mark_ready(tail, after);
            }
        })
    }

    fn update(
        &self,
        evd: &Evd,
        change: impl FnOnce(&Arc<Queue>, &mut Tail<'_>, &mut Head<'_>, &mut Aftermath),
    ) -> bool {
        let mut after = Aftermath::default();
        let (mut tail, mut head) = evd.queue().lock();
        let ours = tail.membership.as_ref().is_some_and(|it| Arc::ptr_eq(&it.set, &self.0.core));
        if ours {
            change(evd.queue(), &mut tail, &mut head, &mut after);
        }
        drop((head, tail));
        after.run();
        ours
    }

    /// How many EVDs it has.
    pub fn len(&self) -> usize {
        self.0.core.list.lock().members
    }

    /// Whether it has no EVD.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The key of a ready EVD, driving the lanes once if there is none. It never blocks.
    #[inline]
    pub fn try_wait(&self) -> Option<u64> {
        self.0.core.poll(Grip::Hold)
    }

    /// Blocks until an EVD is ready, and returns its key. `None` waits for ever.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`]; [`Error::Deserted`] if the last EVD leaves meanwhile;
    /// [`Error::Closed`]; or [`Error::InUpcall`].
    #[inline]
    pub fn wait(&self, timeout: Option<Duration>) -> Result<u64> {
        if timeout != Some(Duration::ZERO) && in_upcall() {
            return Err(Error::InUpcall);
        }
        self.0.core.next_ready().map_or_else(|| self.0.core.block(timeout), Ok)
    }

    /// The key of a ready EVD, or else wakes the task once when there may be one, or when the set
    /// closes. Only the latest task is kept. Under manual progress, something else must drive the
    /// lanes.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`].
    pub fn poll_ready(&self, context: &mut Context<'_>) -> Poll<Result<u64>> {
        let core = &self.0.core;
        loop {
            if let Some(key) = core.poll(Grip::Touch) {
                return Poll::Ready(Ok(key));
            }
            let mut task = Some(context.waker().clone());
            let mut list = core.list.lock();
            if list.closed {
                return Poll::Ready(Err(Error::Closed));
            }
            if list.ready.is_empty() {
                std::mem::swap(&mut list.task, &mut task);
                drop(list);
                core.feeders.hand_over();
                return Poll::Pending;
            }
        }
    }

    /// A descriptor that is readable while any EVD is ready. Call [`try_wait`](Self::try_wait)
    /// until it returns `None`.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfDescriptors`].
    pub fn descriptor(&self) -> Result<Descriptor> {
        let core = &self.0.core;
        Descriptor::get(&self.0.descriptor, &core.feeders, |flag| {
            let mut list = core.list.lock();
            if !list.ready.is_empty() || list.closed {
                flag.ring();
            }
            list.flag = Some(flag);
        })
    }

    /// Ends every wait, now and later, with [`Error::Closed`]. The EVDs are unaffected. Dropping
    /// the last clone does the same.
    pub fn close(&self) {
        self.0.core.close();
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.core.close();
    }
}

impl Core {
    #[inline]
    fn poll(self: &Arc<Self>, grip: Grip) -> Option<u64> {
        self.next_ready().or_else(|| self.drive(grip))
    }

    fn drive(self: &Arc<Self>, grip: Grip) -> Option<u64> {
        self.feeders.drive(grip).then(|| self.next_ready())?
    }

    /// Takes EVDs off the ready list until one has events.
    #[inline]
    fn next_ready(self: &Arc<Self>) -> Option<u64> {
        loop {
            let queue = self.list.lock().pop()?;
            if let Some(key) = self.redeem(queue) {
                return Some(key);
            }
        }
    }

    /// Gives a queue its ticket back, and returns its key if it is still worth reporting.
    #[inline]
    fn redeem(self: &Arc<Self>, ticket: Arc<Queue>) -> Option<u64> {
        let queue = ticket.clone();
        let mut tail = queue.ring.tail();
        let ready = !queue.silenced.load(Relaxed) && tail.holds(1);
        let member = tail.membership.as_mut()?;
        // A ticket may be left over from an earlier membership.
        if !Arc::ptr_eq(&member.set, self) || member.ticket.is_some() {
            return None;
        }
        member.ticket = Some(ticket);
        queue.listed.store(false, Relaxed);
        (ready && member.enabled).then_some(member.key)
    }

    fn block(self: &Arc<Self>, timeout: Option<Duration>) -> Result<u64> {
        let desertions = self.list.lock().desertions;
        let mut registered: Option<Arc<Parker>> = None;
        let result = progress::block(&*self.feeders, timeout, |sleeper| {
            let mut list = self.list.lock();
            if list.closed || list.desertions != desertions {
                return Some(Err(if list.closed { Error::Closed } else { Error::Deserted }));
            }
            if let Some(parker) = sleeper {
                list.waiters.add(parker);
                registered.get_or_insert_with(|| parker.clone());
            }
            let any = !list.ready.is_empty();
            drop(list);
            any.then(|| self.next_ready())?.map(Ok)
        });
        if let Some(parker) = registered {
            let mut list = self.list.lock();
            list.waiters.remove(&parker);
            // This thread may have been woken for an EVD that it is not taking.
            if !list.ready.is_empty() {
                list.waiters.wake_one();
            }
        }
        result.flatten()
    }

    fn close(&self) {
        let mut list = self.list.lock();
        list.closed = true;
        list.waiters.wake_all();
        list.flag.iter().for_each(|flag| flag.ring());
        let (_ready, task) = (std::mem::take(&mut list.ready), list.task.take());
        drop(list);
        drop(self.feeders.close());
        task.into_iter().for_each(Waker::wake);
    }
}

impl List {
    #[cold]
    fn wake(&mut self, after: &mut Aftermath) {
        self.waiters.wake_one();
        self.flag.iter().for_each(|flag| flag.ring());
        self.task.take().into_iter().for_each(|task| after.push(Deferred::Wake(task)));
    }

    #[inline]
    fn pop(&mut self) -> Option<Arc<Queue>> {
        let queue = self.ready.pop_front();
        if let Some(flag) = self.flag.as_ref().filter(|_| self.ready.is_empty() && !self.closed) {
            flag.clear();
        }
        queue
    }
}

impl Queue {
    /// Puts the queue on its set's ready list, unless it is there already.
    #[inline(always)]
    pub(super) fn mark_ready(&self, tail: &mut Tail<'_>, after: &mut Aftermath) {
        let Some(member) = tail.membership.as_mut().filter(|member| member.enabled) else { return };
        let Some(ticket) = member.ticket.take_if(|_| !self.silenced.load(Relaxed)) else { return };
        self.listed.store(true, Relaxed);
        let mut list = member.set.list.lock();
        if !list.closed {
            list.ready.push_back(ticket);
            if !list.waiters.is_empty() | list.flag.is_some() | list.task.is_some() {
                list.wake(after);
            }
        }
    }

    pub(super) fn leave_set(
        &self,
        tail: &mut Tail<'_>,
        head: &mut Head<'_>,
        after: &mut Aftermath,
    ) {
        let Some(member) = tail.membership.take() else { return };
        head.in_set = false;
        self.listed.store(false, Relaxed);
        self.feeders.set_parent(None);
        let mut list = member.set.list.lock();
        list.members -= 1;
        if list.members == 0 {
            list.desertions += 1;
            list.waiters.wake_all();
        }
        drop(list);
        after.discard(member);
    }
}
