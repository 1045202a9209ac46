//! Runs a phase of a test for a time or a count, looking at the clock rarely.

use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::ProgressBar;

use crate::output;

/// Work is handed out in runs that last about this long.
const STRIDE: Duration = Duration::from_millis(5);
const BAR_STEPS: u64 = 100;

/// How long a phase lasts.
#[derive(Clone, Copy)]
pub(super) enum Length {
    Time(Duration),
    Count(u64),
}

impl Length {
    /// This length, divided by `parts`.
    pub(super) fn part(self, parts: u32) -> Self {
        match self {
            Self::Time(time) => Self::Time(time / parts),
            Self::Count(count) => Self::Count(count.div_ceil(parts.into())),
        }
    }
}

/// A phase under way.
pub(super) struct Phase {
    start: Instant,
    /// Messages or round trips so far.
    pub(super) count: u64,
    /// Kept so that clearing it is not timed.
    _bar: ProgressBar,
}

impl Phase {
    /// Calls `work` with numbers of messages until `length` is spent. Each number but the last is a
    /// multiple of `unit`.
    pub(super) fn run(
        label: &'static str,
        length: Length,
        unit: u64,
        mut work: impl FnMut(u64) -> Result<()>,
    ) -> Result<Self> {
        let bar = output::progress(label, BAR_STEPS);
        let (start, mut count, mut stride, mut before) = (Instant::now(), 0, unit, Duration::ZERO);
        loop {
            if let Length::Count(total) = length {
                stride = stride.min(total - count);
            }
            work(stride)?;
            count += stride;
            let now = start.elapsed();
            let (done, share) = match length {
                Length::Time(time) => (now >= time, now.div_duration_f64(time)),
                Length::Count(total) => (count == total, count as f64 / total as f64),
            };
            if done {
                return Ok(Self { start, count, _bar: bar });
            }
            bar.set_position((share * BAR_STEPS as f64) as u64);
            if now - before < STRIDE {
                stride *= 2;
            }
            before = now;
        }
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.start.elapsed()
    }
}
