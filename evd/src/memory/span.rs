//! Counted references into registered memory. The rest of `memory` is built on these.
//!
//! # Invariants
//!
//! - A chunk's count is the number of [`Hold`]s on it. While it is above zero, the chunk owns one
//!   strong reference to its store, which keeps the memory mapped and registered.
//! - A [`View`] lies within its chunk, and its bytes are initialised.
//! - No other view overlaps a writable [`Span`], and nothing writes what a [`View`] shows.

#![allow(unsafe_code)]

use std::{
    mem::ManuallyDrop,
    ptr::NonNull,
    slice,
    sync::{
        Arc, Weak,
        atomic::{
            AtomicBool, AtomicUsize,
            Ordering::{Acquire, Relaxed, Release},
            fence,
        },
    },
};

use crossbeam::queue::ArrayQueue;

use super::{Zone, ZoneId, owner::Owner};
use crate::{
    provider::Registration,
    sync::{Mutex, Notify},
};

/// The most bytes that a span holds, and so a [`Buffer`](crate::Buffer).
pub(super) const MAX_SPAN: usize = u32::MAX as usize - 1;

/// Registered memory with whatever keeps it mapped.
pub(super) struct Registered {
    // Fields drop in order: the device lets go before the owner frees.
    /// `None` once it is revoked.
    registration: Mutex<Option<Box<dyn Registration>>>,
    owner: Owner,
    zone: Zone,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the memory is not tied to a thread, and the owner is `Send`.
unsafe impl Send for Registered {}
// SAFETY: nothing reaches the owner through a shared reference.
unsafe impl Sync for Registered {}

impl Registered {
    /// # Safety
    ///
    /// The `len` bytes at `start` are initialised, and stay valid while `owner` lives.
    pub(super) unsafe fn new(
        registration: Box<dyn Registration>,
        owner: Owner,
        zone: Zone,
        (start, len): (NonNull<u8>, usize),
    ) -> Self {
        Self { registration: Mutex::new(Some(registration)), owner, zone, start, len }
    }

    pub(super) fn start(&self) -> NonNull<u8> {
        self.start
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn remote_key(&self) -> u32 {
        self.key(|it| it.remote_key()).unwrap_or(0)
    }

    fn key(&self, which: fn(&dyn Registration) -> u32) -> Option<u32> {
        self.registration.lock().as_deref().map(which)
    }

    /// Deregisters the memory, and only then gives up its owner, if that is an `M`.
    pub(super) fn into_owner<M: 'static>(self) -> Result<M, Self> {
        if !self.owner.is::<M>() {
            return Err(self);
        }
        drop(self.registration);
        Ok(self.owner.take())
    }
}

/// One registration, divided into chunks that are lent out separately.
pub(super) struct Store {
    memory: Registered,
    chunks: Box<[Chunk]>,
    stride: usize,
    /// The chunks that nobody holds.
    free: ArrayQueue<u32>,
    pub(super) returned: Notify,
}

struct Chunk {
    holds: AtomicUsize,
    store: Weak<Store>,
    // Copies, so that a post reads one cache line.
    zone: ZoneId,
    local_key: u32,
    revoked: AtomicBool,
    index: u32,
}

impl Store {
    /// Divides `memory` into `count` chunks, at least one, that start `stride` bytes apart.
    pub(super) fn new(memory: Registered, count: u32, stride: usize) -> Arc<Self> {
        let free = ArrayQueue::new(count as usize);
        (0..count).for_each(|index| _ = free.push(index));
        Arc::new_cyclic(|store| {
            let (zone, local_key) = (memory.zone.id(), memory.key(|it| it.local_key()));
            let chunk = |index| Chunk {
                holds: 0.into(),
                store: store.clone(),
                zone,
                local_key: local_key.unwrap_or(0),
                revoked: local_key.is_none().into(),
                index,
            };
            let chunks = (0..count).map(chunk).collect();
            Self { memory, chunks, stride, free, returned: Notify::default() }
        })
    }

    /// Lends a whole free chunk. No other view of it exists.
    #[inline]
    pub(super) fn lend(self: &Arc<Self>) -> Option<View> {
        let index = self.free.pop()? as usize;
        let chunk = &self.chunks[index];
        chunk.holds.store(1, Relaxed);
        // The chunk's strong reference; `Hold::drop` takes it back.
        _ = Arc::into_raw(self.clone());
        let offset = (index * self.stride).min(self.memory.len);
        // SAFETY: `offset` is at most the length of the memory.
        let start = unsafe { self.memory.start.add(offset) };
        let len = self.stride.min(self.memory.len - offset);
        Some(View { hold: Hold(chunk.into()), start, len })
    }

    pub(super) fn count(&self) -> usize {
        self.chunks.len()
    }

    pub(super) fn available(&self) -> usize {
        self.free.len()
    }

    pub(super) fn zone(&self) -> &Zone {
        &self.memory.zone
    }
}

/// One count on a chunk.
struct Hold(NonNull<Chunk>);

impl Hold {
    #[inline]
    fn chunk(&self) -> &Chunk {
        // SAFETY: a held chunk keeps its store alive, and the store owns the chunk.
        unsafe { self.0.as_ref() }
    }

    /// Takes over the chunk's strong reference.
    ///
    /// # Safety
    ///
    /// This is the chunk's last hold, and is not used or dropped afterwards.
    unsafe fn take_store(&self) -> Arc<Store> {
        // SAFETY: `Store::lend` leaked a strong reference to this allocation.
        unsafe { Arc::from_raw(self.chunk().store.as_ptr()) }
    }

    /// Counts this hold off, and frees the chunk if it was the last.
    ///
    /// # Safety
    ///
    /// The hold is not used or dropped afterwards.
    #[inline(always)]
    unsafe fn let_go(&self) -> Option<Vacancy> {
        let holds = &self.chunk().holds;
        if holds.load(Relaxed) != 1 && holds.fetch_sub(1, Release) != 1 {
            return None;
        }
        fence(Acquire);
        let index = self.chunk().index;
        // SAFETY: the count shows that no other hold exists, and the caller is done with this one.
        let store = unsafe { self.take_store() };
        // The list has room for every chunk.
        _ = store.free.push(index);
        Some(Vacancy(store))
    }
}

impl Clone for Hold {
    #[inline]
    fn clone(&self) -> Self {
        // As in `Arc`: only leaking holds without end could get here, and wrapping would free.
        if self.chunk().holds.fetch_add(1, Relaxed) > isize::MAX as usize {
            std::process::abort();
        }
        Self(self.0)
    }
}

impl Drop for Hold {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the hold is being dropped.
        drop(unsafe { self.let_go() });
    }
}

/// What is left to do once a chunk is free. Dropping it wakes those who wait for one, and may end
/// the registration and drop its owner, so no lock may be held then.
pub(crate) struct Vacancy(Arc<Store>);

impl Drop for Vacancy {
    #[inline]
    fn drop(&mut self) {
        self.0.returned.notify();
    }
}

/// Bytes of a chunk that nothing writes.
#[derive(Clone)]
pub(super) struct View {
    hold: Hold,
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a view is a counted `&[u8]`, and its store is `Send` and `Sync`.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn address(&self) -> usize {
        self.start.addr().get()
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: by the module's invariants.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len) }
    }

    /// Narrows the view, stopping at its end.
    #[inline]
    pub(super) fn narrow(mut self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        // SAFETY: `offset` is within the view.
        self.start = unsafe { self.start.add(offset) };
        self.len = len.min(self.len - offset);
        self
    }

    /// Ends the registration of the whole store, whoever still holds parts of it.
    pub(super) fn revoke(&self) {
        if let Some(store) = self.hold.chunk().store.upgrade() {
            store.chunks.iter().for_each(|chunk| chunk.revoked.store(true, Relaxed));
            let registration = store.memory.registration.lock().take();
            drop(registration);
        }
    }

    /// The registration, if this view is all that refers to it.
    pub(super) fn into_registered(self) -> Result<Registered, Self> {
        let chunk = self.hold.chunk();
        if chunk.holds.load(Acquire) != 1 {
            return Err(self);
        }
        let view = ManuallyDrop::new(self);
        // SAFETY: this is the only hold. It is revived below only with its reference leaked again.
        match Arc::try_unwrap(unsafe { view.hold.take_store() }) {
            Ok(store) => Ok(store.memory),
            Err(store) => {
                _ = Arc::into_raw(store);
                Err(ManuallyDrop::into_inner(view))
            }
        }
    }
}

/// One segment of a post: the form that a buffer and a frozen slice share, in three words.
pub(crate) struct Span {
    hold: Hold,
    start: NonNull<u8>,
    len: u32,
    /// [`Span::FROZEN`], or how many bytes the span may write.
    capacity: u32,
}

// SAFETY: a span is a counted `&mut [u8]` or `&[u8]`, and its store is `Send` and `Sync`.
unsafe impl Send for Span {}
// SAFETY: as above.
unsafe impl Sync for Span {}

impl Span {
    const FROZEN: u32 = u32::MAX;

    /// The first [`MAX_SPAN`] bytes of `view`, read-only.
    #[inline]
    pub(super) fn frozen(view: View) -> Self {
        let len = view.len.min(MAX_SPAN) as u32;
        Self { hold: view.hold, start: view.start, len, capacity: Self::FROZEN }
    }

    /// The first [`MAX_SPAN`] bytes of `view`, writable.
    ///
    /// # Safety
    ///
    /// The memory is writable, and no other view or span of these bytes is used meanwhile.
    #[inline]
    pub(super) unsafe fn writable(view: View) -> Self {
        let mut span = Self::frozen(view);
        span.capacity = span.len;
        span
    }

    /// The part of dropping the span that may be done under a lock.
    #[inline(always)]
    pub(super) fn vacate(self) -> Option<Vacancy> {
        // SAFETY: the hold goes with the span, which is never dropped.
        unsafe { ManuallyDrop::new(self).hold.let_go() }
    }

    /// Gives up writing, and the capacity beyond the length.
    #[inline]
    pub(super) fn into_view(self) -> View {
        View { hold: self.hold, start: self.start, len: self.len as usize }
    }

    #[inline]
    pub(crate) fn is_frozen(&self) -> bool {
        self.capacity == Self::FROZEN
    }

    #[inline]
    pub(crate) fn zone(&self) -> ZoneId {
        self.hold.chunk().zone
    }

    #[inline]
    pub(crate) fn is_revoked(&self) -> bool {
        self.hold.chunk().revoked.load(Relaxed)
    }

    #[inline]
    pub(crate) fn local_key(&self) -> u32 {
        self.hold.chunk().local_key
    }

    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub(super) fn capacity(&self) -> usize {
        (if self.is_frozen() { self.len } else { self.capacity }) as usize
    }

    /// Sets the length, stopping at the capacity.
    #[inline]
    pub(super) fn resize(&mut self, len: usize) {
        self.len = len.min(self.capacity()) as u32;
    }

    #[inline]
    pub(super) fn bytes(&self) -> &[u8] {
        // SAFETY: by the module's invariants; `&self` rules out a write through this span.
        unsafe { slice::from_raw_parts(self.start.as_ptr(), self.len()) }
    }

    /// The bytes, or none of them if the span is frozen.
    #[inline]
    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        let len = if self.is_frozen() { 0 } else { self.len() };
        // SAFETY: nothing overlaps a writable span, and `&mut self` rules out other borrows.
        unsafe { slice::from_raw_parts_mut(self.start.as_ptr(), len) }
    }

    /// Keeps the first `at` bytes of the capacity, or all of it, and returns the rest.
    pub(super) fn split_off(&mut self, at: usize) -> Self {
        let at = at.min(self.capacity()) as u32;
        // SAFETY: `at` is within the span.
        let start = unsafe { self.start.add(at as usize) };
        let len = self.len.saturating_sub(at);
        let mut rest = Self { hold: self.hold.clone(), start, len, capacity: Self::FROZEN };
        if !self.is_frozen() {
            (rest.capacity, self.capacity) = (self.capacity - at, at);
        }
        self.len -= len;
        rest
    }
}
