//! An EVD as an asynchronous stream.

use std::{
    future::poll_fn,
    pin::Pin,
    task::{Context, Poll},
};

use super::{Evd, take::One};
use crate::{Error, Event, Result, error::opaque_debug, progress::Grip};

/// The events of an EVD, for `async` code under any runtime. It never spins.
///
/// # Cancellation
///
/// An event leaves the queue only in the poll that returns it, so dropping a future loses none.
///
/// # Progress
///
/// The adapter's helper thread wakes the task. Under manual progress, something else must drive
/// the lanes, such as a task that waits on a [`Descriptor`](crate::Descriptor).
pub struct Events {
    evd: Evd,
    /// Where the queue keeps this task's waker.
    slot: usize,
}

opaque_debug!(Events);

impl Events {
    pub(super) fn new(evd: Evd) -> Self {
        let slot = evd.queue().ring.tail().tasks.insert(None);
        Self { evd, slot }
    }

    /// The next event.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`], or [`Error::Busy`] while a thread is blocked on the EVD.
    pub async fn recv(&mut self) -> Result<Event> {
        poll_fn(|context| self.poll_recv(context)).await
    }

    fn poll_recv(&mut self, context: &mut Context<'_>) -> Poll<Result<Event>> {
        let queue = self.evd.queue();
        if let Some(event) = queue.dequeue(One, Grip::Touch)? {
            return Poll::Ready(Ok(event));
        }
        let mut waker = Some(context.waker().clone());
        let mut tail = queue.ring.tail();
        std::mem::swap(&mut tail.tasks[self.slot], &mut waker);
        tail.tasks_wait = true;
        drop(tail);
        let Some(head) = queue.look(1)? else {
            queue.feeders.hand_over();
            return Poll::Pending;
        };
        Poll::Ready(Ok(queue.take(head, &mut One)))
    }
}

/// Ends when the EVD is closed.
impl futures_core::Stream for Events {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let closed = |result: &Self::Item| matches!(result, Err(Error::Closed));
        self.get_mut().poll_recv(context).map(|result| Some(result).filter(|it| !closed(it)))
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let waker = self.evd.queue().ring.tail().tasks.remove(self.slot);
        drop(waker);
    }
}
