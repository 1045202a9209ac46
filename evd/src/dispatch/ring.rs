//! A growable first-in, first-out ring with a lock at each end.
//!
//! Producers share the tail's lock and consumers the head's, so with one of each, a lock never
//! leaves its core. The ends meet only in the slots: one cache line each, published by its first
//! word. Whoever holds both locks may rearrange the ring, which is how it grows, splits and merges.
//!
//! # Invariants
//!
//! - Both ends have the same slots, a power of two of them.
//! - Positions from the head's up to the tail's hold values; the rest are free.
//! - A slot's word has the [`lap`] of a position exactly when that position has been filled.

#![allow(unsafe_code)]

use std::{
    mem::MaybeUninit,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use crossbeam::utils::CachePadded;

use crate::sync::{
    SpinGuard, SpinLock, UnsafeCell,
    atomic::{
        AtomicU64,
        Ordering::{Acquire, Release},
    },
};

#[repr(C, align(64))]
struct Slot<T> {
    /// The value's stamp, above one bit of [`lap`].
    word: AtomicU64,
    value: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: a slot's word hands its value from the tail to the head, and `Ring::taken` hands the slot
// back, so one thread at a time touches the value.
unsafe impl<T: Send> Sync for Slot<T> {}

/// Flips each time round a ring of `len` slots, starting at 1 so that zeroed slots are free.
#[inline]
fn lap(position: u64, len: usize) -> u64 {
    u64::from(position & len as u64 == 0)
}

/// The stamp in the slot for `position`, if its word has that position's lap.
#[inline(always)]
fn stamp_at<T>(slots: &[Slot<T>], position: u64) -> Option<u64> {
    let word = slots[position as usize & (slots.len() - 1)].word.load(Acquire);
    (word & 1 == lap(position, slots.len())).then_some(word >> 1)
}

/// How many slots in front of itself the tail asks for, so that their cache lines have left the
/// consumer's core by the time that they are written.
const AHEAD: u64 = 8;

#[inline(always)]
fn prefetch_for_write<T>(_place: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _place, options(nostack, readonly, preserves_flags));
    }
}

/// One end of the ring, with the state that its lock also guards.
#[repr(C)]
struct End<T, S> {
    slots: Arc<[Slot<T>]>,
    position: u64,
    /// The other end's position, as last seen.
    other: u64,
    state: S,
}

impl<T, S> End<T, S> {
    #[inline]
    fn slot(&self, position: u64) -> &Slot<T> {
        &self.slots[position as usize & (self.slots.len() - 1)]
    }
}

/// Stamped values of type `T`. The tail's lock also guards a `P`, and the head's a `C`.
pub(super) struct Ring<T, P, C> {
    tail: CachePadded<SpinLock<End<T, P>>>,
    head: CachePadded<SpinLock<End<T, C>>>,
    /// The head's position, for the tail to read.
    taken: CachePadded<AtomicU64>,
}

fn allocate<T>(len: usize) -> Arc<[Slot<T>]> {
    let free = |_| Slot { word: AtomicU64::new(0), value: UnsafeCell::new(MaybeUninit::uninit()) };
    (0..len.next_power_of_two()).map(free).collect()
}

impl<T, P, C> Ring<T, P, C> {
    pub(super) fn new(len: usize, tail: P, head: C) -> Self {
        let slots = allocate(len);
        let tail = End { slots: slots.clone(), position: 0, other: 0, state: tail };
        let head = End { slots, position: 0, other: 0, state: head };
        let (tail, head) = (SpinLock::new(tail).into(), SpinLock::new(head).into());
        Self { tail, head, taken: AtomicU64::new(0).into() }
    }

    /// Locks the tail. Lock it before the head, never after.
    #[inline]
    pub(super) fn tail(&self) -> Tail<'_, T, P, C> {
        Tail { end: self.tail.lock(), ring: self }
    }

    #[inline]
    pub(super) fn head(&self) -> Head<'_, T, C> {
        Head { end: self.head.lock(), taken: &self.taken }
    }
}

impl<T, P, C> Drop for Ring<T, P, C> {
    fn drop(&mut self) {
        let mut head = self.head();
        while head.pop().is_some() {}
    }
}

pub(super) struct Tail<'a, T, P, C> {
    end: SpinGuard<'a, End<T, P>>,
    ring: &'a Ring<T, P, C>,
}

impl<T, P, C> Tail<'_, T, P, C> {
    /// How many values are queued. This reads the consumers' cache line.
    #[inline]
    pub(super) fn len(&mut self) -> usize {
        self.end.other = self.ring.taken.load(Acquire);
        (self.end.position - self.end.other) as usize
    }

    /// Whether at least `count` values are queued. Saying no is usually free.
    #[inline]
    pub(super) fn holds(&mut self, count: usize) -> bool {
        (self.end.position - self.end.other) as usize >= count && self.len() >= count
    }

    /// Appends a value. If the ring is full this locks the head, to grow it.
    ///
    /// The value is made last, so that it goes from registers straight into its slot.
    #[inline(always)]
    pub(super) fn push(&mut self, stamp: u64, make: impl FnOnce() -> T) {
        if self.holds(self.end.slots.len()) {
            self.grow();
        }
        let end = &mut *self.end;
        let (position, len) = (end.position, end.slots.len());
        if position + AHEAD - end.other < len as u64 {
            prefetch_for_write(end.slot(position + AHEAD));
        }
        let slot = end.slot(position);
        // SAFETY: the ring is not full, so the head has finished with this slot, and it will not
        // look inside again before the store below.
        slot.value.with_mut(
            #[inline(always)]
            |cell| unsafe { cell.cast::<T>().write(make()) },
        );
        slot.word.store(stamp << 1 | lap(position, len), Release);
        end.position = position + 1;
    }

    #[cold]
    fn grow(&mut self) {
        self.reserve(&mut self.ring.head(), 1);
    }

    /// Makes room, so that the next `more` pushes do not lock the head.
    #[cold]
    pub(super) fn reserve(&mut self, head: &mut Head<'_, T, C>, more: usize) {
        assert!(std::ptr::eq(head.taken, &*self.ring.taken), "the head of another ring");
        let needed = self.len() + more;
        if needed <= self.end.slots.len() {
            return;
        }
        let slots = allocate(needed);
        (self.end.slots, self.end.position, self.end.other) = (slots.clone(), 0, 0);
        while let Some((stamp, value)) = head.pop() {
            self.push(stamp, || value);
        }
        (head.end.slots, head.end.position, head.end.other) = (slots, 0, 0);
        self.ring.taken.store(0, Release);
    }
}

pub(super) struct Head<'a, T, C> {
    end: SpinGuard<'a, End<T, C>>,
    taken: &'a AtomicU64,
}

/// Shows the front value to `prepare`, and then takes it.
///
/// # Safety
///
/// `slots` and `position` are those of a locked head, which has seen that the front slot is filled.
#[inline(always)]
unsafe fn take_front<T, C, X>(
    slots: &[Slot<T>],
    position: &mut u64,
    state: &C,
    prepare: impl FnOnce(&C, &T) -> X,
) -> (X, T) {
    slots[*position as usize & (slots.len() - 1)].value.with_mut(
        #[inline(always)]
        |cell| {
            // SAFETY: the slot stays filled while the head is locked.
            let prepared = prepare(state, unsafe { &*cell.cast::<T>() });
            *position += 1;
            // SAFETY: as above; the position has moved on, so this is the value's only read.
            (prepared, unsafe { cell.cast::<T>().read() })
        },
    )
}

impl<T, C> Head<'_, T, C> {
    /// The stamp of the value that is `index` places from the front, if there is one.
    #[inline(always)]
    pub(super) fn stamp(&self, index: usize) -> Option<u64> {
        let End { slots, position, .. } = &*self.end;
        stamp_at(slots, position + index as u64).filter(|_| index < slots.len())
    }

    /// Applies `look` to the value that is `index` places from the front, if there is one.
    #[inline]
    pub(super) fn peek<R>(&mut self, index: usize, look: impl FnOnce(&T) -> R) -> Option<R> {
        self.stamp(index)?;
        let slot = self.end.slot(self.end.position + index as u64);
        // SAFETY: the slot is filled, and stays so while the head is locked.
        Some(slot.value.with_mut(|cell| look(unsafe { (*cell).assume_init_ref() })))
    }

    pub(super) fn pop(&mut self) -> Option<(u64, T)> {
        let stamp = self.stamp(0)?;
        let value = self.pop_with(|_, _| (), |(), value| value)?;
        self.free_slots();
        Some((stamp, value))
    }

    /// Takes the front value in two steps: `prepare` sees it in its slot, and `finish` gets it.
    ///
    /// So whatever can fail comes first, and the value goes from its slot straight to the caller.
    /// Copying it to the stack on the way would cost as much as both locks.
    #[inline(always)]
    pub(super) fn pop_with<X, R>(
        &mut self,
        prepare: impl FnOnce(&C, &T) -> X,
        finish: impl FnOnce(X, T) -> R,
    ) -> Option<R> {
        self.stamp(0)?;
        let End { slots, position, state, .. } = &mut *self.end;
        // SAFETY: the front slot has a stamp.
        let (prepared, value) = unsafe { take_front(slots, position, state, prepare) };
        Some(finish(prepared, value))
    }

    /// The same for up to `max` values, each when the iterator comes to it.
    #[inline(always)]
    pub(super) fn pop_many<X, R>(
        &mut self,
        max: usize,
        prepare: impl Fn(&C, &T) -> X,
        finish: impl Fn(X, T) -> R,
    ) -> impl ExactSizeIterator<Item = R> {
        let count = self.len().min(max);
        let End { slots, position, state, .. } = &mut *self.end;
        let slots = &**slots;
        (0..count).map(
            #[inline(always)]
            move |_| {
                // SAFETY: `count` values were queued, and only this iterator can take any.
                let (prepared, value) = unsafe { take_front(slots, position, state, &prepare) };
                finish(prepared, value)
            },
        )
    }

    /// Lets the tail reuse the slots of what was popped. Unlocking does not.
    #[inline(always)]
    pub(super) fn free_slots(&self) {
        self.taken.store(self.end.position, Release);
    }

    /// How many values are queued. It looks at each slot once, however often it is called.
    #[inline]
    pub(super) fn len(&mut self) -> usize {
        let (slots, first) = (&*self.end.slots, self.end.position);
        let mut end = self.end.other.max(first);
        // It stops within a lap, since the front slot has the wrong one for its next position.
        while stamp_at(slots, end).is_some() {
            end += 1;
        }
        self.end.other = end;
        (end - first) as usize
    }
}

impl<T, P, C> Deref for Tail<'_, T, P, C> {
    type Target = P;

    #[inline]
    fn deref(&self) -> &P {
        &self.end.state
    }
}

impl<T, P, C> DerefMut for Tail<'_, T, P, C> {
    #[inline]
    fn deref_mut(&mut self) -> &mut P {
        &mut self.end.state
    }
}

impl<T, C> Deref for Head<'_, T, C> {
    type Target = C;

    #[inline]
    fn deref(&self) -> &C {
        &self.end.state
    }
}

impl<T, C> DerefMut for Head<'_, T, C> {
    #[inline]
    fn deref_mut(&mut self) -> &mut C {
        &mut self.end.state
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::collections::VecDeque;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn behaves_as_a_deque(steps in prop::collection::vec((0..9u64, 0..9usize), 0..60)) {
            let (ring, mut model) = (Ring::new(1, (), ()), VecDeque::new());
            let alive = Arc::new(());
            for (pushes, pops) in steps {
                for stamp in 0..pushes {
                    ring.tail().push(stamp, || alive.clone());
                    model.push_back(stamp);
                }
                for _ in 0..pops {
                    prop_assert_eq!(ring.head().pop().map(|(stamp, _)| stamp), model.pop_front());
                }
                let (mut head, most) = (ring.head(), pops / 2);
                let taken = head.pop_many(most, |_, _| (), |(), value| value).count();
                prop_assert_eq!(taken, model.drain(..most.min(model.len())).count());
                head.free_slots();
                drop(head);
                prop_assert_eq!(ring.tail().len(), model.len());
                prop_assert_eq!(ring.head().len(), model.len());
            }
            drop(ring);
            prop_assert_eq!(Arc::strong_count(&alive), 1);
        }
    }
}
