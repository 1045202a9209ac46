//! Locks and atomics: the standard ones, or loom's when it checks this crate.

#[cfg(not(loom))]
mod spin;
mod waiters;

use std::sync::{PoisonError, TryLockError};

#[cfg(loom)]
pub(crate) use loom::{
    cell::UnsafeCell,
    sync::{Condvar, MutexGuard, RwLock, atomic},
    thread, thread_local,
};
#[cfg(loom)]
pub(crate) use {Mutex as SpinLock, MutexGuard as SpinGuard};
#[cfg(not(loom))]
pub(crate) use {
    spin::{SpinGuard, SpinLock},
    std::{
        sync::{Condvar, MutexGuard, RwLock, atomic},
        thread, thread_local,
    },
};

pub(crate) use self::waiters::{Notify, Waiters};

#[cfg(loom)]
type RawMutex<T> = loom::sync::Mutex<T>;
#[cfg(not(loom))]
type RawMutex<T> = std::sync::Mutex<T>;

/// A mutex that ignores poison, since a panic in a provider must not make `Drop` panic too.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(RawMutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(RawMutex::new(value))
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

/// The standard cell behind loom's interface.
#[cfg(not(loom))]
pub(crate) struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

#[cfg(not(loom))]
impl<T> UnsafeCell<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(value.into())
    }

    #[inline(always)]
    pub(crate) fn with_mut<R>(&self, access: impl FnOnce(*mut T) -> R) -> R {
        access(self.0.get())
    }
}
