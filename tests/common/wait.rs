//! Waits for a condition.

use std::{
    thread,
    time::{Duration, Instant},
};

/// Polls for something that no call can wait for.
#[track_caller]
pub(crate) fn eventually(mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !is_done() {
        assert!(Instant::now() < deadline, "it never happened");
        thread::sleep(Duration::from_millis(1));
    }
}
