//! Alone in its process, because it counts that process's threads and descriptors.

use std::time::{Duration, Instant};

use dapl_ats::{Administrator, Ats, Lease, Publisher};

fn threads_and_descriptors() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|list| std::fs::read_dir(list).unwrap().count())
}

fn blocks_sigterm(status: &str) -> bool {
    let mask = status.lines().find_map(|it| it.strip_prefix("SigBlk:\t")).unwrap();
    u64::from_str_radix(mask, 16).unwrap() >> (libc::SIGTERM - 1) & 1 == 1
}

/// A thread blocks every signal while it starts, or starts another, as the harness's may still be doing.
/// So only those with our names count, and it waits for the names.
fn threads_that_block_sigterm() -> usize {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        let all =
            tasks.map(|it| std::fs::read_to_string(it.unwrap().path().join("status")).unwrap());
        let ours = Vec::from_iter(all.filter(|status| status.starts_with("Name:\tdapl-")));
        if ours.len() == 5 {
            return ours.iter().filter(|status| blocks_sigterm(status)).count();
        }
        assert!(Instant::now() < deadline, "the threads never started");
        std::thread::yield_now();
    }
}

#[test]
fn resolvers_load_nothing_unasked_take_no_signal_and_leave_nothing_behind() {
    let before = threads_and_descriptors();
    let resolver = dapl_ats::system().unwrap();
    let publisher = Publisher::new(&Ats::new(&Administrator::new().unwrap()), Lease::FOREVER);
    assert_eq!(threads_and_descriptors()[0], before[0] + 5);
    assert_eq!(threads_that_block_sigterm(), 5);
    assert!(!blocks_sigterm(&std::fs::read_to_string("/proc/thread-self/status").unwrap()));
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libibumad"));

    drop((resolver, publisher));
    let deadline = Instant::now() + Duration::from_secs(30);
    while threads_and_descriptors() != before {
        assert!(Instant::now() < deadline, "{:?} remain of {before:?}", threads_and_descriptors());
        std::thread::sleep(Duration::from_millis(1));
    }
}
