//! Runs of bytes that links copy from and to, and that may not be ours alone.
//!
//! Exposed memory and shared rings can change at any moment, so no slice may refer to them. These
//! two types stand in for slices: each is made from something that vouches for its memory, and
//! borrows from it.

#![allow(unsafe_code)]

use std::{marker::PhantomData, ptr, sync::atomic::AtomicU64};

use dapl_evd::{
    Access,
    provider::{Denied, Grant, KeyTable, Operation, Work, copy_racy},
};

use crate::wire::{fault::Fault, header::Place};

/// Bytes that can be read.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source<'a> {
    start: *const u8,
    len: usize,
    /// Whether another thread or process may use the bytes meanwhile.
    shared: bool,
    _borrow: PhantomData<&'a [u8]>,
}

/// Bytes that can be written, like a `&[Cell<u8>]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sink<'a>(Source<'a>);

impl<'a> Source<'a> {
    pub(crate) const EMPTY: Self = Self::new(ptr::dangling(), 0, false);

    const fn new(start: *const u8, len: usize, shared: bool) -> Self {
        Self { start, len, shared, _borrow: PhantomData }
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    /// The first `count` bytes, or all if there are fewer.
    #[inline]
    pub(crate) fn take(self, count: usize) -> Self {
        Self { len: self.len.min(count), ..self }
    }

    /// What follows the first `count` bytes.
    #[inline]
    pub(crate) fn skip(self, count: usize) -> Self {
        let count = count.min(self.len);
        Self { start: self.start.wrapping_add(count), len: self.len - count, ..self }
    }

    pub(crate) fn iovec(self) -> libc::iovec {
        libc::iovec { iov_base: self.start.cast_mut().cast(), iov_len: self.len }
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self::new(bytes.as_ptr(), bytes.len(), false)
    }
}

impl<'a> Sink<'a> {
    pub(crate) const EMPTY: Self = Self(Source::EMPTY);

    #[inline]
    pub(crate) fn atomic(words: &'a [AtomicU64]) -> Self {
        Self(Source::new(words.as_ptr().cast(), size_of_val(words), true))
    }

    #[inline]
    pub(crate) fn as_source(self) -> Source<'a> {
        self.0
    }

    #[inline]
    pub(crate) fn len(self) -> usize {
        self.0.len
    }

    /// The first `count` bytes, or all if there are fewer.
    #[inline]
    pub(crate) fn take(self, count: usize) -> Self {
        Self(self.0.take(count))
    }

    /// What follows the first `count` bytes.
    #[inline]
    pub(crate) fn skip(self, count: usize) -> Self {
        Self(self.0.skip(count))
    }

    /// Copies as much of `source` as fits. One of the two is always a link's or a lane's own
    /// buffer, so they never overlap.
    #[inline(always)]
    pub(crate) fn copy_from(self, source: Source<'_>) {
        let (from, to, len) = (source.start, self.0.start.cast_mut(), source.len.min(self.len()));
        // SAFETY: both ranges hold `len` bytes, and only those that are `shared` can be raced for.
        unsafe {
            if source.shared || self.0.shared {
                copy_racy(from, to, len);
            } else if (8..=16).contains(&len) {
                // Two words that may overlap, where a call would cost more than the copy.
                for at in [0, len - 8] {
                    ptr::copy(from.add(at), to.add(at), 8);
                }
            } else {
                ptr::copy(from, to, len);
            }
        }
    }
}

impl Sink<'_> {
    /// As [`copy_from`](Self::copy_from), but the bytes go to memory and not to this core's cache.
    ///
    /// An ordinary store first takes its line back from the core that last read it. Between cores
    /// that share no cache, that halves the speed of a ring.
    pub(crate) fn stream_from(self, source: Source<'_>) {
        let streamed = self.stream_lines(source);
        self.skip(streamed).copy_from(source.skip(streamed));
    }

    #[cfg(target_arch = "x86_64")]
    fn stream_lines(self, source: Source<'_>) -> usize {
        let is_aligned = self.0.start.addr().is_multiple_of(64);
        let len = if is_aligned { source.len.min(self.len()) / 64 * 64 } else { 0 };
        if len > 0 {
            // SAFETY: both ranges hold `len` bytes, and the stores are aligned. In assembly, racing
            // accesses are harmless. The fence puts these stores before any that follow.
            unsafe {
                std::arch::asm!(
                    "2:",
                    "movups {a}, [{from}]", "movups {b}, [{from} + 16]",
                    "movups {c}, [{from} + 32]", "movups {d}, [{from} + 48]",
                    "movntps [{to}], {a}", "movntps [{to} + 16], {b}",
                    "movntps [{to} + 32], {c}", "movntps [{to} + 48], {d}",
                    "add {from}, 64", "add {to}, 64", "sub {left}, 64", "jnz 2b",
                    "sfence",
                    a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
                    from = inout(reg) source.start => _, to = inout(reg) self.0.start => _,
                    left = inout(reg) len => _, options(nostack),
                );
            }
        }
        len
    }

    #[cfg(not(target_arch = "x86_64"))]
    fn stream_lines(self, _: Source<'_>) -> usize {
        0
    }
}

impl<'a> From<&'a mut [u8]> for Sink<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(Source::new(bytes.as_mut_ptr(), bytes.len(), false))
    }
}

/// The memory of `len` bytes of a post, from `offset`.
#[inline]
pub(crate) fn sources(work: &Work, offset: usize, len: usize) -> impl Iterator<Item = Source<'_>> {
    // A post cannot complete, and so give its memory back, while it is borrowed.
    work.range(offset, len).map(|extent| Source::new(extent.start, extent.len, false))
}

/// The memory of a post that has a single segment, as most have.
#[inline(always)]
pub(crate) fn only_source(work: &Work) -> Option<Source<'_>> {
    let mut extents = work.extents();
    let only = (extents.len() == 1).then(|| extents.next())??;
    Some(Source::new(only.start, only.len, false))
}

/// The same for a receive, which may be written.
#[inline(always)]
pub(crate) fn only_sink(work: &Work) -> Option<Sink<'_>> {
    only_source(work).filter(|_| matches!(work.operation(), Operation::Receive)).map(Sink)
}

/// As [`sources`], for a receive or a read. Other posts may not be written, and yield nothing.
#[inline]
pub(crate) fn sinks(work: &Work, offset: usize, len: usize) -> impl Iterator<Item = Sink<'_>> {
    let writable = matches!(work.operation(), Operation::Receive | Operation::Read { .. });
    sources(work, offset, if writable { len } else { 0 }).map(Sink)
}

/// Copies `bytes` into a receive or a read, from `offset`, as far as they fit.
pub(crate) fn fill(work: &Work, offset: usize, bytes: &[u8]) {
    let mut rest = Source::from(bytes);
    for sink in sinks(work, offset, bytes.len()) {
        sink.copy_from(rest);
        rest = rest.skip(sink.len());
    }
}

/// Exposed memory that a peer has shown its right to, and that cannot be revoked while this lives.
#[derive(Debug)]
pub(crate) struct Granted<'a> {
    pub(crate) grant: Grant<'a>,
    right: Access,
}

impl<'a> Granted<'a> {
    #[inline]
    pub(crate) fn ask(
        keys: &'a KeyTable,
        at: Place,
        len: usize,
        right: Access,
    ) -> Result<Self, Fault> {
        match keys.grant(at.key, at.address, len as u64, right) {
            Ok(grant) => Ok(Self { grant, right }),
            Err(Denied::OutOfBounds) => Err(Fault::OutOfBounds),
            Err(Denied::Wraps) => Err(Fault::Wraps),
            Err(Denied::MissingRight) => Err(Fault::NoRight),
            Err(_) => Err(Fault::UnknownKey),
        }
    }

    pub(crate) fn source(&self) -> Source<'_> {
        let memory = self.grant.as_ptr();
        Source::new(memory.cast(), memory.len(), true)
    }

    /// Empty unless the right to write was asked for.
    pub(crate) fn sink(&self) -> Sink<'_> {
        if self.right.contains(Access::REMOTE_WRITE) { Sink(self.source()) } else { Sink::EMPTY }
    }
}
