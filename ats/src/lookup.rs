//! An answer that may come later, and the means to give it.

use std::pin::Pin;
use std::sync::{Arc, Mutex, mpsc};
use std::task::{Context, Poll, Waker};
use std::{fmt, mem};

use crate::{Error, Result, lock, shielded};

/// A look-up that is under way, or has ended.
///
/// It makes progress whether or not anyone polls it. Take the answer in one of three ways: as a
/// [`Future`] (no runtime is needed, only a [`Waker`]), through [`on_answer`](Self::on_answer), or by
/// blocking in [`wait`](Self::wait). Dropping it discards the answer. Polling it again after it has
/// answered gives [`Error::Abandoned`].
#[must_use = "dropping a look-up discards its answer"]
pub struct Lookup<T>(State<T>);

enum State<T> {
    Ready(Result<T>),
    Pending(Arc<Mutex<Slot<T>>>),
}

/// Where the two sides meet: whichever comes first leaves its half here.
enum Slot<T> {
    Empty,
    Waker(Waker),
    Callback(Box<dyn FnOnce(Result<T>) + Send>),
    Answer(Result<T>),
}

impl<T> Lookup<T> {
    /// A look-up that has ended already. It allocates nothing.
    pub fn ready(answer: Result<T>) -> Self {
        Self(State::Ready(answer))
    }

    /// A look-up that ends when its [`Reply`] is sent or dropped.
    pub fn pending() -> (Reply<T>, Self) {
        let slot = Arc::new(Mutex::new(Slot::Empty));
        (Reply(Some(Arc::clone(&slot))), Self(State::Pending(slot)))
    }
}

impl<T: Send + 'static> Lookup<T> {
    /// A look-up made of other look-ups. `steps` starts here and now, and goes on after each
    /// `await` on the thread that wakes it, so it needs no runtime and must not block.
    ///
    /// ```
    /// # use dapl_ats::{Lookup, Resolver, Table};
    /// let table = Table::new();
    /// let gid = Lookup::run(async move { Ok(table.resolve([10, 0, 0, 2].into()).await?.gid()) });
    /// assert!(gid.wait().is_err());
    /// ```
    pub fn run(steps: impl Future<Output = Result<T>> + Send + 'static) -> Self {
        let (reply, lookup) = Self::pending();
        let run_at_once = |runnable: async_task::Runnable| _ = runnable.run();
        let (runnable, task) = async_task::spawn(async { reply.send(steps.await) }, run_at_once);
        task.detach();
        runnable.schedule();
        lookup
    }

    /// Calls `callback` with the answer: here and now if there is one, and otherwise on the thread
    /// that finds it. The callback may start look-ups, but must not block.
    pub fn on_answer(self, callback: impl FnOnce(Result<T>) + Send + 'static) {
        let answer = match self.0 {
            State::Ready(answer) => answer,
            State::Pending(slot) => {
                let mut slot = lock(&slot);
                let Slot::Answer(answer) = mem::replace(&mut *slot, Slot::Empty) else {
                    *slot = Slot::Callback(Box::new(callback));
                    return;
                };
                answer
            }
        };
        callback(answer);
    }

    /// Blocks until the answer comes. Never call it from a callback, whose thread may be the one
    /// that has to find the answer.
    ///
    /// # Errors
    ///
    /// Whatever the resolver reports.
    pub fn wait(self) -> Result<T> {
        if let State::Ready(answer) = self.0 {
            return answer;
        }
        let (sender, receiver) = mpsc::sync_channel(1);
        self.on_answer(move |answer| drop(sender.send(answer)));
        receiver.recv().unwrap_or(Err(Error::Abandoned))
    }
}

// The answer is moved out, never pinned.
impl<T> Unpin for Lookup<T> {}

impl<T> Future for Lookup<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let shared = match mem::replace(&mut self.0, State::Ready(Err(Error::Abandoned))) {
            State::Ready(answer) => return Poll::Ready(answer),
            State::Pending(shared) => shared,
        };
        let waker = Slot::Waker(context.waker().clone());
        let earlier = mem::replace(&mut *lock(&shared), waker);
        if let Slot::Answer(answer) = earlier {
            return Poll::Ready(answer);
        }
        self.0 = State::Pending(shared);
        Poll::Pending
    }
}

impl<T> fmt::Debug for Lookup<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lookup").finish_non_exhaustive()
    }
}

/// The resolver's end of a pending [`Lookup`]. Dropping it answers [`Error::Abandoned`].
pub struct Reply<T>(Option<Arc<Mutex<Slot<T>>>>);

impl<T> Reply<T> {
    /// Ends the look-up. The asker's callback or waker runs inside this call, so hold no lock.
    pub fn send(mut self, answer: Result<T>) {
        self.deliver(answer);
    }

    fn deliver(&mut self, answer: Result<T>) {
        let Some(shared) = self.0.take() else { return };
        let mut slot = lock(&shared);
        match mem::replace(&mut *slot, Slot::Empty) {
            Slot::Callback(callback) => {
                drop(slot);
                shielded(|| callback(answer));
            }
            asker => {
                *slot = Slot::Answer(answer);
                drop(slot);
                if let Slot::Waker(waker) = asker {
                    shielded(|| waker.wake());
                }
            }
        }
    }
}

impl<T> Drop for Reply<T> {
    fn drop(&mut self) {
        self.deliver(Err(Error::Abandoned));
    }
}

impl<T> fmt::Debug for Reply<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reply").finish_non_exhaustive()
    }
}
