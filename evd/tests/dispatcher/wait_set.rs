use std::{thread, time::Duration};

use dapl_evd::{Error, Evd, Progress, WaitSet};

use crate::{NOW, PATIENTLY, drain, support::Bench, until_owned, value};

fn set_of(count: u64) -> (WaitSet, Vec<Evd>) {
    let (set, evds) = (WaitSet::new(), Vec::from_iter((0..count).map(|_| Evd::new(8))));
    evds.iter().zip(0..).for_each(|(evd, key)| set.insert(evd, key).unwrap());
    (set, evds)
}

#[test]
fn busy_evds_are_served_in_rotation() {
    let (set, evds) = set_of(3);
    evds.iter().zip([3, 1, 2]).for_each(|(evd, count)| _ = evd.post_batch(&[0; 3][..count]));
    let turns = std::iter::from_fn(|| set.try_wait());
    let turns = turns.inspect(|&key| assert!(evds[key as usize].dequeue().unwrap().is_some()));
    assert_eq!(Vec::from_iter(turns), [0, 1, 2, 0, 2, 0]);
}

#[test]
fn an_empty_batch_leaves_its_evd_ready() {
    let (set, evds) = set_of(1);
    evds[0].post(0).unwrap();
    for _ in 0..2 {
        assert_eq!(set.try_wait(), Some(0));
        assert_eq!(evds[0].dequeue_batch(&mut Vec::new(), 0).unwrap(), 0);
    }
}

#[test]
fn there_is_no_limit_on_members() {
    let (set, evds) = set_of(5000);
    evds[4321].post(0).unwrap();
    assert_eq!((set.len(), set.wait(NOW).unwrap()), (5000, 4321));
    assert!(matches!(set.wait(Some(Duration::from_millis(1))), Err(Error::TimedOut)));
}

#[test]
fn an_evd_that_was_emptied_or_removed_is_not_reported() {
    let (set, evds) = set_of(3);
    evds.iter().for_each(|evd| evd.post(0).unwrap());
    drain(&evds[0]);
    assert!(set.remove(&evds[1]) && !set.remove(&evds[1]));
    assert_eq!([set.try_wait(), set.try_wait()], [Some(2), None]);
}

#[test]
fn a_disabled_evd_is_reported_once_it_is_enabled() {
    let (set, evds) = set_of(1);
    assert!(set.set_enabled(&evds[0], false));
    evds[0].post(0).unwrap();
    assert_eq!(set.try_wait(), None);
    set.set_enabled(&evds[0], true);
    assert_eq!(set.try_wait(), Some(0));
}

#[test]
fn an_evd_moves_between_sets_with_its_events() {
    let ((old, evds), new) = (set_of(1), WaitSet::new());
    evds[0].post(0).unwrap();
    new.insert(&evds[0], 9).unwrap();
    assert_eq!((old.try_wait(), old.len(), new.try_wait()), (None, 0, Some(9)));
}

#[test]
fn a_blocked_waiter_keeps_the_set_silent_until_it_leaves() {
    let (set, evds) = set_of(1);
    let evd = &evds[0];
    thread::scope(|scope| {
        let waiter = scope.spawn(|| evd.wait_threshold(2, PATIENTLY));
        until_owned(evd);
        evd.post(1).unwrap();
        assert_eq!(set.try_wait(), None);
        evd.set_unwaitable(true);
        waiter.join().unwrap().unwrap_err();
    });
    assert_eq!(set.try_wait(), Some(0));
}

#[test]
fn the_last_evd_to_go_releases_the_waiters() {
    let set = WaitSet::new();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| set.wait(PATIENTLY));
        // Nothing shows when the wait has begun, so members come and go until it ends.
        while !waiter.is_finished() {
            set.insert(&Evd::new(1), 0).unwrap();
            thread::yield_now();
        }
        assert!(matches!(waiter.join().unwrap(), Err(Error::Deserted)));
    });
    set.close();
    assert!(matches!(set.wait(PATIENTLY), Err(Error::Closed)));
}

#[test]
fn a_waiter_drives_the_lanes_of_several_adapters() {
    let (set, evds) = set_of(2);
    let benches = [(); 2].map(|()| Bench::new(Progress::Manual));
    let _endpoints = [0, 1].map(|at| benches[at].connect(&evds[at], 1));
    for at in [1, 0] {
        thread::scope(|scope| {
            let waiter = scope.spawn(|| set.wait(PATIENTLY).unwrap());
            benches[at].wire.arrive(0, 1);
            assert_eq!(waiter.join().unwrap(), at as u64);
        });
        assert_eq!(value(evds[at].dequeue().unwrap().unwrap()), 0);
    }
}
