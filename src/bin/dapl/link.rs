//! One connection with an EVD of its own, where anything but success is an error with a cause.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use dapl::{
    Change, Completion, ConnectionEvent, Disconnect, Endpoint, Error, Evd, Event, Post, Status,
};

use crate::args::Target;

/// How long the peer may be silent while it owes an answer. It outlasts a provider's own
/// timeouts, whose errors say more.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);

const POLLS_PER_CLOCK_READ: u32 = 1 << 16;

pub(crate) struct Link {
    pub(crate) endpoint: Endpoint,
    pub(crate) evd: Evd,
    /// [`next`](Self::next) polls and never sleeps.
    pub(crate) polls: bool,
}

impl Link {
    /// Connects, and waits until the connection is established.
    pub(crate) fn connect(&self, target: Target, private_data: &[u8]) -> Result<()> {
        let outcome = self.endpoint.connect(target.0, target.1, private_data).map_err(Into::into);
        let outcome = outcome.and_then(|()| match self.next_change()? {
            change if change.is_final() => Err(ending(&change)),
            _ => Ok(()),
        });
        outcome.map_err(|error| error.context(format!("cannot connect to {target}")))
    }

    /// Posts, waiting for a slot if need be.
    #[inline(always)]
    pub(crate) fn post(&self, post: Post) -> Result<()> {
        let posted = self.endpoint.post(post);
        posted.or_else(|refused| self.post_when_free(refused.into_inner()))
    }

    #[cold]
    fn post_when_free(&self, post: Post) -> Result<()> {
        let posted = self.endpoint.post_wait(post, Some(PATIENCE));
        posted.map_err(|refused| self.explain(refused.into()))
    }

    /// Posts all of `posts`, waiting for slots if need be.
    #[inline]
    pub(crate) fn post_all(&self, posts: &mut Vec<Post>) -> Result<()> {
        let posted = self.endpoint.post_batch(posts);
        posted.or_else(|_| posts.drain(..).try_for_each(|post| self.post_when_free(post)))
    }

    /// The next successful completion.
    #[inline(always)]
    pub(crate) fn next(&self) -> Result<Completion> {
        loop {
            match if self.polls { self.poll() } else { self.evd.wait(Some(PATIENCE)) } {
                Ok(Event::Completion(done)) if done.status() == Status::Success => return Ok(done),
                other => pass_over(other.map_err(|error| self.explain(error))?)?,
            }
        }
    }

    fn poll(&self) -> dapl::Result<Event> {
        let mut since = None;
        while since.is_none_or(|since: Instant| since.elapsed() < PATIENCE) {
            for _ in 0..POLLS_PER_CLOCK_READ {
                if let Some(event) = self.evd.dequeue()? {
                    return Ok(event);
                }
            }
            since.get_or_insert_with(Instant::now);
        }
        Err(Error::TimedOut)
    }

    /// Appends at least one event to `events`.
    #[inline]
    pub(crate) fn next_batch(&self, events: &mut Vec<Event>, max: usize) -> Result<()> {
        let taken = self.evd.wait_batch(events, max, Some(PATIENCE));
        taken.map(drop).map_err(|error| self.explain(error))
    }

    /// Disconnects gracefully, and waits for the final event.
    pub(crate) fn close(self) -> Result<()> {
        self.endpoint.disconnect(Disconnect::Graceful);
        match self.next_change()? {
            change if change.change() == Change::Disconnected => Ok(()),
            change => Err(ending(&change)),
        }
    }

    /// It needs no timeout: connecting and disconnecting have deadlines of their own.
    fn next_change(&self) -> Result<ConnectionEvent> {
        loop {
            if let Event::Connection(change) = self.evd.wait(None)? {
                return Ok(change);
            }
        }
    }

    /// A post is refused once the connection is ending, and only the final event says why it is.
    #[cold]
    fn explain(&self, error: Error) -> anyhow::Error {
        match error {
            Error::TimedOut => silence(),
            Error::WrongState(_) => loop {
                match self.next_change() {
                    Ok(change) if change.is_final() => break ending(&change),
                    Ok(_) => {}
                    Err(error) => break error,
                }
            },
            error => error.into(),
        }
    }
}

/// Judges an event that is no successful completion. The final event is an error. Failures and
/// flushes are passed over, since the final event follows with the cause.
#[cold]
pub(crate) fn pass_over(event: Event) -> Result<()> {
    match event {
        Event::Connection(change) if change.is_final() => Err(ending(&change)),
        _ => Ok(()),
    }
}

/// The peer disconnected, which is how a server learns that its client is done.
#[derive(Debug)]
pub(crate) struct HungUp;

impl std::fmt::Display for HungUp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the peer disconnected")
    }
}

impl std::error::Error for HungUp {}

/// The error that a final event stands for.
#[cold]
pub(crate) fn ending(event: &ConnectionEvent) -> anyhow::Error {
    let said = String::from_utf8_lossy(event.private_data());
    match (event.change(), said.trim_end_matches('\0')) {
        (Change::Disconnected, _) => HungUp.into(),
        (Change::Broken, _) => anyhow!("the connection is {event}"),
        (_, "") => anyhow!("{event}"),
        (_, said) => anyhow!("{event}: {said}"),
    }
}

pub(crate) fn silence() -> anyhow::Error {
    anyhow!("the peer has been silent for {} seconds", PATIENCE.as_secs())
}
