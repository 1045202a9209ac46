use std::{
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use dapl_evd::{Buffers, Error, Evd, Event, Flags, Pool, Post, Progress, Quantity, StreamKind};

use crate::{NOW, PATIENTLY, drain, support::Bench, until_owned, value};

#[test]
fn a_length_is_checked_or_clamped() {
    for len in [0, Evd::MAX_CAPACITY + 1] {
        assert!(matches!(
            Evd::try_new(len),
            Err(Error::OutOfRange { what: Quantity::EvdCapacity, .. })
        ));
    }
    assert_eq!((Evd::new(0).capacity(), Evd::new(5).capacity()), (1, 5));
}

#[test]
fn a_threshold_wait_takes_one_and_counts_the_rest() {
    let evd = Evd::new(8);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| evd.wait_threshold(3, PATIENTLY).unwrap());
        until_owned(&evd);
        (0..3).for_each(|n| evd.post(n).unwrap());
        let (event, remaining) = waiter.join().unwrap();
        assert_eq!((value(event), remaining), (0, 2));
    });
    for threshold in [0, 9] {
        let result = evd.wait_threshold(threshold, NOW);
        assert!(matches!(result, Err(Error::OutOfRange { what: Quantity::Threshold, .. })));
    }
}

#[test]
fn a_timeout_takes_nothing_and_is_not_cut_short() {
    let evd = Evd::new(8);
    evd.post(1).unwrap();
    let (start, timeout) = (Instant::now(), Duration::from_millis(20));
    assert!(matches!(evd.wait_threshold(2, Some(timeout)), Err(Error::TimedOut)));
    assert!(start.elapsed() >= timeout);
    assert!(matches!(evd.wait_threshold(2, NOW), Err(Error::TimedOut)));
    assert_eq!(value(evd.wait(Some(Duration::MAX)).unwrap()), 1);
}

#[test]
fn arrivals_below_the_threshold_do_not_restart_the_timeout() {
    let evd = Evd::new(10_000);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| evd.wait_threshold(10_000, Some(Duration::from_millis(50))));
        while !waiter.is_finished() && evd.post(0).is_ok() {
            thread::sleep(Duration::from_millis(2));
        }
        assert!(matches!(waiter.join().unwrap(), Err(Error::TimedOut)));
    });
}

#[test]
fn a_blocked_waiter_owns_the_evd() {
    let evd = Evd::new(8);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| evd.wait_threshold(2, PATIENTLY));
        until_owned(&evd);
        evd.post(1).unwrap();
        assert!(matches!(evd.dequeue(), Err(Error::Busy)));
        assert!(matches!(evd.wait(NOW), Err(Error::Busy)));
        assert!(matches!(evd.resize(1), Err(Error::Busy)));
        evd.resize(100).unwrap();
        evd.post(2).unwrap();
        waiter.join().unwrap().unwrap();
    });
    assert_eq!(drain(&evd), [2]);
}

#[test]
fn each_event_goes_to_one_of_many_dequeuers() {
    let evd = Evd::new(20_000);
    assert_eq!(evd.post_batch(&Vec::from_iter(0..20_000)).unwrap(), 20_000);
    let shares = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| drain(&evd))).map(|thread| thread.join().unwrap())
    });
    assert!(shares.iter().all(|share| share.is_sorted()));
    let mut all = shares.concat();
    all.sort_unstable();
    assert!(all.into_iter().eq(0..20_000));
}

#[test]
fn unwaitable_ends_the_wait_and_leaves_the_rest_alone() {
    let evd = Evd::new(8);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| evd.wait(PATIENTLY));
        until_owned(&evd);
        evd.set_unwaitable(true);
        evd.set_unwaitable(false);
        assert!(matches!(waiter.join().unwrap(), Err(Error::Unwaitable)));
    });
    evd.set_unwaitable(true);
    evd.post_batch(&[1, 2]).unwrap();
    assert!(matches!(evd.wait(NOW), Err(Error::Unwaitable)));
    assert_eq!(value(evd.dequeue().unwrap().unwrap()), 1);
    evd.set_unwaitable(false);
    assert_eq!(value(evd.wait(NOW).unwrap()), 2);
}

#[test]
fn resizing_under_traffic_loses_nothing() {
    let evd = Evd::new(1);
    thread::scope(|scope| {
        scope.spawn(|| (0..5000).for_each(|n| evd.post_wait(n, PATIENTLY).unwrap()));
        for n in 0..5000 {
            evd.resize(1 + n as usize * 7 % 300).unwrap();
            assert_eq!(value(evd.wait(PATIENTLY).unwrap()), n);
        }
    });
}

#[test]
fn completions_outgrow_the_length_but_software_events_do_not() {
    let (bench, evd) = (Bench::new(Progress::Manual), Evd::new(4));
    let _endpoint = bench.connect(&evd, 64);
    assert_eq!(evd.post_batch(&[100, 101, 102, 103, 104]).unwrap(), 4);
    assert!(matches!(evd.post(105), Err(Error::QueueFull { capacity: 4 })));
    assert!(matches!(evd.post_wait(105, Some(Duration::from_millis(1))), Err(Error::TimedOut)));
    bench.wire.arrive(0, 64);
    bench.adapter.lane().poll();
    assert!(drain(&evd).into_iter().eq((100..104).chain(0..64)));
    let statistics = evd.statistics();
    assert_eq!((statistics.depth, statistics.high_water), (0, 68));
}

#[test]
fn a_post_holds_its_slot_until_its_completion_is_taken() {
    let (bench, evd, other) = (Bench::new(Progress::Manual), Evd::new(4), Evd::new(4));
    let endpoint = bench.connect(&evd, 0);
    let mut posts = (0..300).map(|n| Post::send(Buffers::new()).cookie(n)).collect();
    assert!(matches!(endpoint.post_batch(&mut posts), Err(Error::QueueFull { capacity: 256 })));
    assert_eq!(posts.len(), 44);
    evd.split([endpoint.stream(StreamKind::Requests)], &other).unwrap();
    other.dequeue_batch(&mut Vec::new(), 43).unwrap();
    assert!(endpoint.post_batch(&mut posts).is_err());
    assert_eq!(posts.len(), 1);
    other.abort();
    endpoint.post_batch(&mut posts).unwrap();
}

#[test]
fn close_waits_for_the_streams_to_end() {
    let (bench, evd) = (Bench::new(Progress::Manual), Evd::new(4));
    let (endpoint, listener) = (bench.connect(&evd, 0), bench.adapter.listen(1, &evd).unwrap());
    assert!(matches!(evd.close(), Err(Error::InUse { streams: 5 })));
    drop((endpoint, listener));
    assert!(matches!(evd.dequeue(), Ok(Some(Event::Connection(event))) if event.is_final()));
    evd.post(1).unwrap();
    evd.close().unwrap();
    assert!(matches!(evd.dequeue(), Err(Error::Closed)));
    assert!(matches!(evd.post(1), Err(Error::Closed)));
}

#[test]
fn abort_releases_the_waiter_and_returns_the_buffers() {
    let (bench, evd) = (Bench::new(Progress::Automatic), Evd::new(4));
    let (endpoint, pool) = (bench.connect(&evd, 0), bench.adapter.pool(2, 8).unwrap());
    endpoint.send(pool.get().unwrap()).unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| evd.wait_threshold(2, PATIENTLY));
        until_owned(&evd);
        evd.abort();
        assert!(matches!(waiter.join().unwrap(), Err(Error::Closed)));
    });
    endpoint.send(pool.get().unwrap()).unwrap();
    assert_eq!(pool.available(), 2);
}

#[test]
fn a_refused_split_moves_nothing() {
    let [evd, other, into] = [(); 3].map(|()| Evd::new(4));
    evd.post(1).unwrap();
    let streams = [evd.software_stream(), other.software_stream()];
    assert!(matches!(evd.split(streams, &into), Err(Error::NotRouted)));
    other.abort();
    assert!(matches!(other.merge(&evd), Err(Error::Closed)));
    evd.merge(&evd).unwrap();
    assert_eq!((drain(&evd), drain(&into)), (vec![1], vec![]));
}

#[test]
fn a_suppressed_buffer_is_back_before_a_later_event_can_be_taken() {
    /// Its drop is the first thing to run once the lane is unlocked, as another thread might.
    struct Witness([u8; 1], Evd, Pool, mpsc::Sender<(usize, usize)>);
    impl AsRef<[u8]> for Witness {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Witness {
        fn drop(&mut self) {
            self.3.send((self.1.len(), self.2.available())).unwrap();
        }
    }

    let (bench, evd, (tell, told)) = (Bench::new(Progress::Manual), Evd::new(4), mpsc::channel());
    let (endpoint, pool) = (bench.connect(&evd, 0), bench.adapter.pool(3, 8).unwrap());
    let witness = Witness([0], evd.clone(), pool.clone(), tell);
    let quietly = |buffers: Buffers| Post::send(buffers).flags(Flags::SUPPRESS);
    let mut posts = vec![
        quietly(bench.adapter.zone().register_read_only(witness).unwrap().into()),
        quietly(pool.get().unwrap().into()),
        quietly([pool.get().unwrap(), pool.get().unwrap()].into()),
        Post::send(Buffers::new()),
    ];
    endpoint.post_batch(&mut posts).unwrap();
    assert_eq!(told.try_recv(), Ok((1, 3)));
}
