//! Alone in its process, because it counts that process's threads and descriptors.

use std::time::{Duration, Instant};

use dapl_ats::{Administrator, Ats, Lease, Publisher};

fn threads_and_descriptors() -> [usize; 2] {
    ["/proc/self/task", "/proc/self/fd"].map(|list| std::fs::read_dir(list).unwrap().count())
}

#[test]
fn resolvers_load_nothing_unasked_and_leave_nothing_behind() {
    let before = threads_and_descriptors();
    let resolver = dapl_ats::system().unwrap();
    let publisher = Publisher::new(&Ats::new(&Administrator::new().unwrap()), Lease::FOREVER);
    assert_eq!(threads_and_descriptors()[0], before[0] + 5);
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libibumad"));

    drop((resolver, publisher));
    let deadline = Instant::now() + Duration::from_secs(30);
    while threads_and_descriptors() != before {
        assert!(Instant::now() < deadline, "{:?} remain of {before:?}", threads_and_descriptors());
        std::thread::sleep(Duration::from_millis(1));
    }
}
