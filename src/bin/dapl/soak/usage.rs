//! What a process holds, and whether that has grown.

use std::fs;

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;

/// What the allocator may keep from a busier moment than any during the warm-up.
const MEMORY_SLACK: u64 = 2 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Usage {
    /// Resident bytes, private or shared, that no file backs.
    pub(super) memory: u64,
    pub(super) descriptors: usize,
}

impl Usage {
    pub(super) fn of(pid: Pid) -> Result<Self> {
        let context = || format!("cannot inspect process {pid}");
        let status = fs::read_to_string(format!("/proc/{pid}/status")).with_context(context)?;
        let bytes = |field| -> Option<u64> {
            let line = status.lines().find_map(|line| line.strip_prefix(field))?;
            Some(line.trim_end_matches("kB").trim().parse::<u64>().ok()? << 10)
        };
        let (private, shared) = bytes("RssAnon:").zip(bytes("RssShmem:")).with_context(context)?;
        let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).with_context(context)?.count();
        Ok(Self { memory: private + shared, descriptors })
    }

    pub(super) fn check_flat_since(self, before: Self) -> Result<()> {
        let (from, to) = (before.descriptors, self.descriptors);
        ensure!(to <= from, "a worker at rest grew from {from} to {to} descriptors");
        let (from, to) = (before.memory, self.memory);
        ensure!(to <= from + MEMORY_SLACK, "a worker at rest grew from {from} to {to} bytes");
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_of_either_kind_is_caught() {
        let before = Usage::of(rustix::process::getpid()).unwrap();
        assert!(before.check_flat_since(before).is_ok());
        let one_more = Usage { descriptors: before.descriptors + 1, ..before };
        assert!(one_more.check_flat_since(before).is_err());

        let _leak = std::hint::black_box(vec![1_u8; 4 * MEMORY_SLACK as usize]);
        let memory = Usage::of(rustix::process::getpid()).unwrap().memory;
        assert!(Usage { memory, ..before }.check_flat_since(before).is_err());
    }
}
