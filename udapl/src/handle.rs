//! Handles, and the tables that they point into.
//!
//! libdat2 follows the first word of a handle before we see it, so a handle is the address of a
//! slot that is never unmapped. Each kind of object has one static table, and checking a handle
//! is arithmetic on that address.

use std::{
    ptr,
    sync::{
        Arc,
        atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::{
    hazard::{Ref, Shared},
    provider,
};

/// Untouched slots take address space and no memory.
const SLOTS: usize = 1 << 18;
/// The most objects of one kind in a process.
pub(crate) const MAX_OBJECTS: usize = SLOTS / 2;
/// How many objects of its kind are created before a freed handle can name another.
const QUARANTINE: u64 = SLOTS as u64 / 4;

/// What C knows an object by. It may hold anything.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct Handle(usize);

impl Handle {
    pub(crate) const NULL: Self = Self(0);

    #[inline]
    pub(crate) const fn from_token(token: u64) -> Self {
        Self(token as usize)
    }

    #[inline]
    pub(crate) const fn token(self) -> u64 {
        self.0 as u64
    }

    pub(crate) fn non_null(self) -> Option<Self> {
        (self != Self::NULL).then_some(self)
    }
}

#[repr(C)]
struct Slot<T> {
    provider: AtomicPtr<provider::Table>,
    object: Shared<T>,
    /// The short name of the slot's latest object.
    key: AtomicU64,
    /// The slot is free once the table has issued this many handles.
    free_from: AtomicU64,
}

/// All zeros when new, so that it takes no room in the library's file.
pub(crate) struct Table<T> {
    slots: [Slot<T>; SLOTS],
    ledger: Mutex<Ledger>,
}

struct Ledger {
    /// Goes round and round the slots.
    cursor: u32,
    issued: u64,
    live: usize,
}

impl<T: Send + Sync + 'static> Table<T> {
    pub(crate) const fn new() -> Self {
        let slots = [const {
            Slot {
                provider: AtomicPtr::new(ptr::null_mut()),
                object: Shared::empty(),
                key: AtomicU64::new(0),
                free_from: AtomicU64::new(0),
            }
        }; SLOTS];
        Self { slots, ledger: Mutex::new(Ledger { cursor: 0, issued: 0, live: 0 }) }
    }

    /// Sets a slot aside, and returns its handle and a 32-bit key that also finds it.
    pub(crate) fn reserve(&self, provider: &'static provider::Table) -> Option<(Handle, u32)> {
        let mut ledger = self.ledger.lock();
        if ledger.live == MAX_OBJECTS {
            return None;
        }
        // This ends: at most `MAX_OBJECTS + QUARANTINE` slots are not free.
        let slot = loop {
            ledger.cursor = ledger.cursor.wrapping_add(1);
            let slot = &self.slots[ledger.cursor as usize % SLOTS];
            if slot.free_from.load(Relaxed) <= ledger.issued {
                break slot;
            }
        };
        (ledger.issued, ledger.live) = (ledger.issued + 1, ledger.live + 1);
        slot.free_from.store(u64::MAX, Relaxed);
        slot.key.store(ledger.cursor.into(), Relaxed);
        slot.provider.store(ptr::from_ref(provider).cast_mut(), Relaxed);
        Some((Handle(ptr::from_ref(slot).expose_provenance()), ledger.cursor))
    }

    /// Makes a reserved handle name `object`.
    pub(crate) fn publish(&self, handle: Handle, object: Arc<T>) {
        self.slot(handle).inspect(|slot| slot.object.store(Some(object)));
    }

    /// Gives up a reserved handle, published or not. Calls under way keep their object.
    pub(crate) fn withdraw(&self, handle: Handle) {
        let Some(slot) = self.slot(handle) else { return };
        slot.object.store(None);
        let mut ledger = self.ledger.lock();
        slot.free_from.store(ledger.issued + QUARANTINE, Relaxed);
        ledger.live -= 1;
    }

    #[inline]
    pub(crate) fn get(&self, handle: Handle) -> Option<Ref<T>> {
        self.slot(handle)?.object.load()
    }

    #[inline]
    pub(crate) fn get_by_key(&self, key: u32) -> Option<Ref<T>> {
        let slot = &self.slots[key as usize % SLOTS];
        slot.object.load().filter(|_| slot.key.load(Relaxed) == key.into())
    }

    #[inline]
    fn slot(&self, handle: Handle) -> Option<&Slot<T>> {
        let offset = handle.0.wrapping_sub(self.slots.as_ptr().addr());
        let size = size_of::<Slot<T>>();
        self.slots.get(offset / size).filter(|_| offset.is_multiple_of(size))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_live_handle_finds_its_object() {
        static TABLE: Table<u8> = Table::new();
        crate::hazard::prepare().unwrap();
        let (handle, key) = TABLE.reserve(provider::Table::leak(c"test")).unwrap();
        assert!(TABLE.get(handle).is_none());
        TABLE.publish(handle, Arc::new(7));
        for wrong in [0, 1, handle.0 + 8, handle.0 + size_of::<Slot<u8>>(), usize::MAX] {
            assert!(TABLE.get(Handle(wrong)).is_none());
        }
        assert!(TABLE.get_by_key(key + SLOTS as u32).is_none());
        let held = TABLE.get_by_key(key).unwrap();
        TABLE.withdraw(handle);
        assert!(TABLE.get(handle).is_none() && TABLE.get_by_key(key).is_none());
        assert_eq!(**held, 7);
    }

    #[test]
    fn a_full_table_refuses_and_a_freed_handle_rests() {
        static TABLE: Table<u8> = Table::new();
        let provider = provider::Table::leak(c"test");
        let live = Vec::from_iter(std::iter::from_fn(|| TABLE.reserve(provider)));
        assert_eq!(live.len(), MAX_OBJECTS);
        let churn = || TABLE.reserve(provider).inspect(|new| TABLE.withdraw(new.0)).unwrap().0;
        // Brings the cursor to just before the first slot, the worst moment to free that.
        TABLE.withdraw(live[1].0);
        (0..SLOTS - MAX_OBJECTS).for_each(|_| _ = churn());
        TABLE.withdraw(live[0].0);
        assert!((0..QUARANTINE).all(|_| churn() != live[0].0));
        assert!((0..SLOTS).any(|_| churn() == live[0].0));
    }
}
