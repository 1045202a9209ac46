//! The adapter `dat:NAME` on `tests/lab/rare-dat.c`. `tests/lab/dat` runs each test in its own process.

#[path = "common/wait.rs"]
mod wait;

use std::{
    thread,
    time::{Duration, Instant},
};

use dapl::{Change, Evd, Event, Lane, Options, Progress};

use crate::wait::eventually;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// For a wait that must end by itself. Only a failing test lasts this long.
const LONG: Duration = Duration::from_secs(30);

fn drive_until_async_error(lane: &Lane) {
    eventually(|| {
        lane.run_for(Duration::from_millis(1)).is_ok() && lane.counters().async_events == 1
    });
}

#[test]
#[ignore = "needs tests/lab/dat"]
fn the_oldest_open_lane_reads_the_async_errors() -> Outcome {
    let adapter = Options::new().progress(Progress::Manual).open("dat:rare")?;
    let (second, third, fourth) = (adapter.new_lane()?, adapter.new_lane()?, adapter.new_lane()?);
    let mut zones = vec![adapter.new_zone()?, adapter.new_zone()?, adapter.new_zone()?];
    let mut raise_error = || drop(zones.pop());

    drop(third);
    raise_error();
    drive_until_async_error(adapter.lane());

    drop(adapter);
    raise_error();
    drive_until_async_error(&second);

    drop(second);
    raise_error();
    drive_until_async_error(&fourth);
    Ok(())
}

#[test]
#[ignore = "needs tests/lab/dat"]
fn an_async_error_that_a_closed_lane_left_wakes_the_next() -> Outcome {
    let (adapter, evd) = (Options::new().progress(Progress::Manual).open("dat:rare")?, Evd::new(1));
    let (second, third) = (adapter.new_lane()?, adapter.new_lane()?);
    let (stream, sleeping_evd) = (second.user_stream(&evd, 0), evd.clone());
    let sleeper = thread::spawn(move || sleeping_evd.wait(None).is_ok());
    eventually(|| second.counters().sleeps > 0);

    drop(adapter.new_zone()?);
    drop(adapter);
    third.poll();
    eventually(|| second.counters().async_events == 1);
    assert_eq!(third.counters().async_events, 0);
    stream.post(());
    assert!(sleeper.join().unwrap());
    Ok(())
}

#[test]
#[ignore = "needs tests/lab/dat"]
fn a_signal_does_not_cut_short_the_wait_for_delivery() -> Outcome {
    let (adapter, evd) = (dapl::open("dat:rare")?, Evd::new(4));
    let timeout = Duration::from_millis(200);
    let endpoint = adapter.endpoint(&evd).disconnect_timeout(timeout).build()?;
    endpoint.connect(adapter.info().address, 1, &[])?;
    let event = evd.wait(Some(LONG))?;
    assert!(matches!(&event, Event::Connection(it) if it.change() == Change::Established));
    endpoint.send(adapter.pool(1, 8)?.get()?)?;
    assert!(matches!(evd.wait(Some(LONG))?, Event::Completion(_)));

    let start = Instant::now();
    adapter.close();
    assert!(start.elapsed() >= timeout, "it gave up after {:?}", start.elapsed());
    Ok(())
}
