//! A shared pointer that threads read with no atomic exchange: hazard pointers, with the fence
//! moved to the writer.
//!
//! A reader shows the pointer in a cell of its own, and checks that it is still current. Whoever
//! removes it then has the kernel fence every thread, and drops it only once no cell shows it. A
//! reference count or an ordinary fence would cost as much as posting an event does.

#![allow(unsafe_code)]

use std::{
    cell::Cell,
    iter,
    marker::PhantomData,
    mem::ManuallyDrop,
    ops::Deref,
    ptr,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicPtr, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst},
            compiler_fence,
        },
    },
};

use parking_lot::Mutex;
use rustix::thread::{MembarrierCommand, membarrier};

/// One thread's chain of cells. It has as many as the thread has ever held references at once.
#[derive(Default)]
#[repr(align(128))]
struct Hazard {
    /// The address that is in use, or 0.
    shown: AtomicUsize,
    next: OnceLock<Box<Hazard>>,
}

struct Registry {
    chains: Vec<&'static Hazard>,
    /// The chains of threads that have ended.
    spare: Vec<&'static Hazard>,
    /// Removed and fenced, but perhaps still shown.
    retired: Vec<Arc<dyn Send + Sync>>,
}

static REGISTRY: Mutex<Registry> =
    Mutex::new(Registry { chains: Vec::new(), spare: Vec::new(), retired: Vec::new() });
/// How many values are removed and not yet dropped.
static PENDING: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static CHAIN: Cell<Option<&'static Hazard>> = const { Cell::new(None) };
    static RETURN_CHAIN: ReturnChain = const { ReturnChain };
}

struct ReturnChain;

impl Drop for ReturnChain {
    fn drop(&mut self) {
        REGISTRY.lock().spare.extend(CHAIN.take());
    }
}

/// Must succeed once before anything is removed.
pub(crate) fn prepare() -> rustix::io::Result<()> {
    membarrier(MembarrierCommand::RegisterPrivateExpedited)
}

impl Hazard {
    #[inline]
    fn vacant() -> &'static Self {
        CHAIN.get().filter(|first| first.shown.load(Relaxed) == 0).unwrap_or_else(Self::search)
    }

    #[inline(never)]
    fn search() -> &'static Self {
        let mut cell = CHAIN.get().unwrap_or_else(|| {
            let mut registry = REGISTRY.lock();
            let chain = registry.spare.pop().unwrap_or_else(|| {
                let chain: &Self = Box::leak(Box::default());
                registry.chains.push(chain);
                chain
            });
            CHAIN.set(Some(chain));
            _ = RETURN_CHAIN.try_with(|_| ());
            chain
        });
        while cell.shown.load(Relaxed) != 0 {
            cell = cell.next.get_or_init(Box::default);
        }
        cell
    }
}

/// Drops what is retired and no longer shown.
#[cold]
fn collect() {
    let mut registry = REGISTRY.lock();
    let Registry { chains, retired, .. } = &mut *registry;
    let is_shown = |address| {
        let cells =
            |&first| iter::successors(Some(first), |it: &&Hazard| it.next.get().map(|it| &**it));
        chains.iter().flat_map(cells).any(|cell| cell.shown.load(Acquire) == address)
    };
    let unused = Vec::from_iter(retired.extract_if(.., |it| !is_shown(Arc::as_ptr(it).addr())));
    drop(registry);
    PENDING.fetch_sub(unused.len(), Relaxed);
}

/// An `Option<Arc<T>>` for statics: it does not drop its value.
#[repr(transparent)]
pub(crate) struct Shared<T>(AtomicPtr<T>);

impl<T: Send + Sync + 'static> Shared<T> {
    pub(crate) const fn empty() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// Replaces the value. The old one is dropped by the last thread that is using it.
    pub(crate) fn store(&self, value: Option<Arc<T>>) {
        let old = self.0.swap(value.map_or(ptr::null(), Arc::into_raw).cast_mut(), AcqRel);
        if old.is_null() {
            return;
        }
        PENDING.fetch_add(1, SeqCst);
        // After this, each reader either has its cell visible or sees the new value; and when it
        // clears the cell, either that is visible or it sees `PENDING`.
        if membarrier(MembarrierCommand::PrivateExpedited).is_ok() {
            // SAFETY: it came from `into_raw`, and the swap gave this thread that reference.
            REGISTRY.lock().retired.push(unsafe { Arc::from_raw(old) });
            collect();
        } else {
            // With no fence, leaking it is all that is safe.
            PENDING.fetch_sub(1, Relaxed);
        }
    }

    #[inline]
    pub(crate) fn load(&self) -> Option<Ref<T>> {
        let seen = self.0.load(Relaxed);
        let shown = Shown(Hazard::vacant(), PhantomData);
        shown.0.shown.store(seen.addr(), Release);
        compiler_fence(SeqCst);
        // A change in between means that the value was absent at some moment of this call.
        let current = self.0.load(Acquire);
        (!current.is_null() && current == seen).then(|| {
            // SAFETY: it came from `into_raw`, and is not dropped while the cell shows it.
            Ref { value: ManuallyDrop::new(unsafe { Arc::from_raw(current) }), _shown: shown }
        })
    }
}

/// A cell in use, which only its own thread may write.
struct Shown(&'static Hazard, PhantomData<*const ()>);

impl Drop for Shown {
    #[inline]
    fn drop(&mut self) {
        self.0.shown.store(0, Release);
        compiler_fence(SeqCst);
        if PENDING.load(Relaxed) != 0 {
            collect();
        }
    }
}

/// Keeps a value in memory, even if another thread removes it.
pub(crate) struct Ref<T> {
    value: ManuallyDrop<Arc<T>>,
    _shown: Shown,
}

impl<T> Deref for Ref<T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        &self.value
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::atomic::AtomicBool, thread};

    use super::*;

    /// Lowers its flag, which outlives it, when it is dropped.
    struct Alive(&'static AtomicBool);

    impl Alive {
        fn new() -> Arc<Self> {
            Arc::new(Self(Box::leak(Box::new(true.into()))))
        }
    }

    impl Drop for Alive {
        fn drop(&mut self) {
            self.0.store(false, SeqCst);
        }
    }

    #[test]
    fn no_reader_sees_a_dropped_value_and_none_is_kept() {
        prepare().unwrap();
        let (shared, done) = (Shared::<Alive>::empty(), AtomicBool::new(false));
        let flags = thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while !done.load(Relaxed) {
                        let nested = [shared.load(), shared.load(), shared.load()];
                        assert!(nested.iter().flatten().all(|alive| alive.0.load(SeqCst)));
                    }
                });
            }
            let values = iter::repeat_with(Alive::new).take(20_000);
            let flags = Vec::from_iter(values.map(|alive| (alive.0, shared.store(Some(alive))).0));
            done.store(true, Relaxed);
            flags
        });
        let last = shared.load().unwrap();
        shared.store(None);
        assert!(last.0.load(SeqCst));
        drop(last);
        // Another test's thread may be the one that is dropping them.
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
        while flags.iter().any(|flag| flag.load(SeqCst)) {
            assert!(std::time::Instant::now() < deadline, "a value was never dropped");
            thread::yield_now();
        }
    }
}
