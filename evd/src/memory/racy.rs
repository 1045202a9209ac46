//! Copies of memory that another thread, process or device may be using.

#![allow(unsafe_code)]

use std::sync::atomic::{
    AtomicU8,
    Ordering::{Acquire, Relaxed, Release},
    fence,
};

/// Copies `len` bytes as if by an atomic load and store of each, in any order, between a release
/// and an acquire fence. So a later call that stores a flag publishes this one's bytes.
///
/// # Safety
///
/// `from` is valid for reading and `to` for writing `len` bytes, and they do not overlap. Other
/// accesses that race with the copy are atomic, or come from outside this process.
#[inline]
pub unsafe fn copy_racy(from: *const u8, to: *mut u8, len: usize) {
    fence(Release);
    #[cfg(target_arch = "x86_64")]
    if len >= 16 {
        // SAFETY: the caller vouches for both ranges. The instruction moves each byte once, and
        // the compiler assumes nothing about what it finds.
        unsafe {
            std::arch::asm!(
                "rep movsb",
                inout("rsi") from => _,
                inout("rdi") to => _,
                inout("rcx") len => _,
                options(nostack, preserves_flags),
            );
        }
        return fence(Acquire);
    }
    for at in 0..len {
        // SAFETY: `at` is within both ranges. A relaxed load is allowed on read-only memory.
        let (from, to) =
            unsafe { (&*from.add(at).cast::<AtomicU8>(), AtomicU8::from_ptr(to.add(at))) };
        to.store(from.load(Relaxed), Relaxed);
    }
    fence(Acquire);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_the_range() {
        let from: Vec<u8> = (1..=100).collect();
        for len in 0..=98 {
            let mut to = [0; 100];
            // SAFETY: both arrays hold `len` bytes after their first.
            unsafe { copy_racy(from[1..].as_ptr(), to[1..].as_mut_ptr(), len) };
            assert_eq!(to[1..=len], from[1..=len]);
            assert!(to[0] == 0 && to[len + 1..].iter().all(|&byte| byte == 0));
        }
    }
}
