//! Events that a program posts itself.

use std::{sync::Arc, time::Duration};

use super::{
    Body, Evd, Queue, Stream,
    queue::{OWN_STREAM, Tail},
};
#[cfg(doc)]
use crate::Event;
use crate::{
    Error, Result,
    progress::{self, Leisure},
};

impl Evd {
    /// Queues an [`Event::Software`].
    ///
    /// # Errors
    ///
    /// [`Error::QueueFull`] or [`Error::Closed`].
    #[inline]
    pub fn post(&self, value: u64) -> Result<()> {
        self.post_values(&[value])?;
        Ok(())
    }

    /// Queues as many of `values` as fit, in order, and returns how many.
    ///
    /// # Errors
    ///
    /// [`Error::QueueFull`] if none fits, or [`Error::Closed`].
    pub fn post_batch(&self, values: &[u64]) -> Result<usize> {
        Ok(self.post_values(values)?)
    }

    #[inline(always)]
    fn post_values(&self, values: &[u64]) -> Result<usize, Refusal> {
        let tail = self.queue.ring.tail();
        if tail.own_stream_moved {
            drop(tail);
            return self.post_elsewhere(values);
        }
        self.queue.post(tail, OWN_STREAM, values)
    }

    #[cold]
    fn post_elsewhere(&self, values: &[u64]) -> Result<usize, Refusal> {
        let source = self.handle.software.source();
        source.with_tail(&mut source.current(), |route, tail| {
            route.queue.post(tail, route.index, values)
        })
    }

    /// Queues an [`Event::Software`], waiting for room.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`], [`Error::Closed`] or [`Error::InUpcall`].
    #[inline]
    pub fn post_wait(&self, value: u64, timeout: Option<Duration>) -> Result<()> {
        match self.post_values(&[value]) {
            Ok(_) => Ok(()),
            Err(_) => self.await_room(value, timeout),
        }
    }

    #[cold]
    fn await_room(&self, value: u64, timeout: Option<Duration>) -> Result<()> {
        progress::block(&Leisure, timeout, |sleeper| {
            sleeper.inspect(|parker| self.handle.software.source.subscribe(parker));
            Some(self.post(value)).filter(|it| !matches!(it, Err(Error::QueueFull { .. })))
        })?
    }

    /// The stream of this EVD's software events, wherever it is routed now.
    pub fn software_stream(&self) -> Stream {
        self.handle.software.stream()
    }
}

impl Queue {
    /// Appends as many of `values` as fit, and returns how many.
    #[inline(always)]
    fn post(
        self: &Arc<Self>,
        mut tail: Tail<'_>,
        stream: u32,
        values: &[u64],
    ) -> Result<usize, Refusal> {
        let (capacity, mut count) = (tail.capacity, values.len());
        if tail.closed {
            return Err(Refusal::Closed);
        }
        if count == 0 {
            return Ok(0);
        }
        if tail.holds(capacity - (count - 1).min(capacity)) {
            count = count.min(capacity.saturating_sub(tail.len()));
            if count == 0 {
                return Err(Refusal::Full(capacity as u32));
            }
        }
        for &value in &values[..count] {
            tail.append(stream, false, || Body::Software(value));
        }
        tail.note_high_water();
        self.announce_and_unlock(tail);
        Ok(count)
    }
}

/// Why a software post was refused: an [`Error`] that is small enough for a register.
enum Refusal {
    Full(u32),
    Closed,
}

impl From<Refusal> for Error {
    #[inline]
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Full(capacity) => Self::QueueFull { capacity: capacity as usize },
            Refusal::Closed => Self::Closed,
        }
    }
}
