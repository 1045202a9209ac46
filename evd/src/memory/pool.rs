//! Equal buffers from one registration.

#![allow(unsafe_code)]

use std::{fmt, sync::Arc, time::Duration};

use super::{
    Buffer,
    span::{Registered, Span, Store},
};
use crate::{Error, Result};

/// Registered buffers of one size. Clones share them, on any thread and any lane.
///
/// The memory stays registered until the pool and all of its buffers are dropped.
#[derive(Clone)]
pub struct Pool {
    store: Arc<Store>,
    size: usize,
}

impl Pool {
    /// # Safety
    ///
    /// The memory is writable, and nothing else refers to it.
    pub(super) unsafe fn new(memory: Registered, count: u32, size: usize, stride: usize) -> Self {
        Self { store: Store::new(memory, count, stride), size }
    }

    /// Takes a buffer, with length 0.
    ///
    /// # Errors
    ///
    /// [`Error::PoolEmpty`].
    #[inline]
    pub fn get(&self) -> Result<Buffer> {
        let Some(view) = self.store.lend() else {
            return Err(Error::PoolEmpty { count: self.count() });
        };
        // SAFETY: the pool's memory is writable, and a lent chunk has no other view.
        let mut buffer = Buffer(unsafe { Span::writable(view.narrow(0, self.size)) });
        buffer.clear();
        Ok(buffer)
    }

    /// Takes a buffer and copies `bytes` into it.
    ///
    /// # Errors
    ///
    /// [`Error::PoolEmpty`], or [`Error::OutOfBounds`] if the bytes do not fit.
    #[inline]
    pub fn copy_of(&self, bytes: &[u8]) -> Result<Buffer> {
        let mut buffer = self.get()?;
        buffer.extend_from_slice(bytes)?;
        Ok(buffer)
    }

    /// Takes a buffer, waiting for one to be dropped. Meanwhile it drives the adapter's lanes,
    /// since a suppressed success drops its buffer.
    ///
    /// # Errors
    ///
    /// [`Error::TimedOut`] or [`Error::InUpcall`].
    pub fn get_wait(&self, timeout: Option<Duration>) -> Result<Buffer> {
        self.store.zone().wait_on(&self.store.returned, timeout, || self.get().ok())
    }

    /// The capacity of each buffer.
    pub fn buffer_size(&self) -> usize {
        self.size
    }

    /// How many buffers the pool has, in use or not.
    pub fn count(&self) -> usize {
        self.store.count()
    }

    /// How many buffers are free now.
    pub fn available(&self) -> usize {
        self.store.available()
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pool({} of {} free, {} bytes each)", self.available(), self.count(), self.size)
    }
}
