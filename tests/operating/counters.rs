//! Exact counts, on every adapter.

use std::{
    sync::{
        Barrier,
        mpsc::{Sender, channel},
    },
    task::{Context, Waker},
    thread,
};

use dapl::{
    Access, Adapter, Buffers, Change, Completion, Counters, Disconnect, Evd, Handler, Policy, Post,
    Progress, Statistics,
};
use itertools::Itertools;

use crate::{
    link::{ADAPTERS, LONG, Outcome, connect},
    rig::{Rig, next_change, take},
    wait::eventually,
    wire::Bench,
};

/// The counters that are not 0, without those that depend on timing.
fn shown(counters: Counters) -> String {
    let is_timed = |name| ["sleeps", "wake_ups", "helper_polls"].contains(&name);
    let counted = counters.iter().filter(|&(name, value)| value > 0 && !is_timed(name));
    counted.map(|(name, value)| format!("{name}={value}")).join(" ")
}

#[test]
fn every_kind_of_post_is_counted_with_its_bytes() -> Outcome {
    for name in ADAPTERS {
        let rig = Rig::open(name)?;
        let [client, server] = rig.endpoints()?;
        let exposed = rig.adapter.zone().expose(vec![0; 32], Access::all())?;
        let part = |len| exposed.remote().slice(0..len);
        client.send_slice(b"abc")?;
        client.post_batch(&mut vec![
            Post::send(b"hello"),
            Post::write(vec![1; 16], part(16)?),
            Post::write_immediate(vec![2; 4], part(4)?, 7),
            Post::read(vec![0; 32], part(32)?),
            Post::read_list(vec![0; 24], [part(8)?; 3]),
            Post::fetch_add(part(8)?, 1),
            Post::compare_swap(part(8)?, 0, 1),
        ])?;
        for _ in 0..5 {
            server.recv(vec![0; 64])?;
        }
        assert_eq!(
            shown(client.counters()),
            "requests_posted=8 pending_requests=8 peak_requests=10"
        );

        rig.join(&client, &server)?;
        take(&rig.near, 7).and(take(&rig.far, 3))?;
        // A software adapter finishes this one within its post.
        client.send(b"twelve bytes")?;
        take(&rig.near, 1).and(take(&rig.far, 1))?;
        let requests = "requests_posted=9 completions=9 sends=3 writes=2 reads=2 atomics=2 \
                        bytes_sent=20 bytes_written=20 bytes_read=56 established=1";
        assert_eq!(shown(client.counters()), format!("{requests} connections=1 peak_requests=10"));
        assert_eq!(
            shown(server.counters()),
            "receives_posted=5 completions=4 receives=4 bytes_received=20 established=1 \
             connections=1 pending_receives=1 peak_receives=5",
            "on {name}"
        );

        client.disconnect(Disconnect::Graceful);
        next_change(&rig.near).and(next_change(&rig.far))?;
        assert_eq!(shown(client.counters()), format!("{requests} disconnected=1 peak_requests=10"));
        drop((client, server));
        assert_eq!(
            shown(rig.adapter.lane().counters()),
            "requests_posted=9 receives_posted=5 completions=14 sends=3 writes=2 reads=2 atomics=2 \
             receives=4 bytes_sent=20 bytes_written=20 bytes_read=56 bytes_received=20 flushed=1 \
             established=2 disconnected=2 peak_requests=10 peak_receives=5 incoming=1",
            "on {name}"
        );
        assert_eq!(rig.adapter.counters(), rig.adapter.lane().counters());
    }
    Ok(())
}

#[test]
fn a_message_that_waits_for_a_receive_is_counted_once() -> Outcome {
    for (name, is_shared) in ADAPTERS.into_iter().cartesian_product([false, true]) {
        let rig = Rig::open(name)?;
        let shared = rig.adapter.shared_queue(&rig.far).build()?;
        let (client, server) = (rig.adapter.endpoint(&rig.near), rig.adapter.endpoint(&rig.far));
        let server = if is_shared { server.shared_queue(&shared) } else { server };
        let (client, server) = (client.build()?, server.build()?);
        rig.join(&client, &server)?;
        let receive = || match is_shared {
            true => shared.recv(vec![0; 8], 0),
            false => server.recv(vec![0; 8]),
        };
        let waits = || {
            rig.adapter.lane().poll();
            server.counters().receive_waits
        };
        for late in 1..=3 {
            client.send_slice(b"early")?;
            eventually(|| waits() >= late);
            assert!((0..50).all(|_| waits() == late), "on {name}");
            receive()?;
            take(&rig.far, 1)?;

            receive()?;
            client.send_slice(b"in time")?;
            take(&rig.far, 1)?;
            assert_eq!(waits(), late, "on {name}");
        }
        assert_eq!(
            shown(server.counters()),
            "receives_posted=6 completions=6 receives=6 bytes_received=36 receive_waits=3 \
             established=1 connections=1 peak_receives=1",
            "on {name}"
        );
    }
    Ok(())
}

#[test]
fn a_failed_post_is_counted_by_its_fault() -> Outcome {
    for name in ADAPTERS {
        let rig = Rig::open(name)?;
        let [client, server] = rig.endpoints()?;
        for _ in 0..3 {
            server.recv(vec![0; 4])?;
        }
        rig.join(&client, &server)?;
        client.send(b"too long")?;
        assert_eq!(next_change(&rig.far)?.change(), Change::Broken);
        assert_eq!(
            shown(server.counters()),
            "receives_posted=3 completions=3 flushed=2 failed=1 failed_message_too_long=1 \
             established=1 broken=1 peak_receives=3",
            "on {name}"
        );
    }
    Ok(())
}

#[test]
fn failed_attempts_are_counted_by_their_final_events() -> Outcome {
    for name in ADAPTERS {
        let rig = Rig::open(name)?;
        let [first, second] = rig.endpoints()?;
        rig.dial(&first)?;
        let unanswered = rig.incoming()?;
        rig.dial(&second)?;
        next_change(&rig.far)?;
        unanswered.reject(&[])?;
        next_change(&rig.near)?;
        assert_eq!([first, second].map(|it| shown(it.counters())), ["rejected=1", "refused=1"]);
        rig.adapter.close();
        assert_eq!(
            shown(rig.adapter.counters()),
            "async_events=1 rejected=1 refused=1 incoming=1 backlog_refusals=1",
            "on {name}"
        );
    }
    Ok(())
}

#[test]
fn a_provider_that_knows_nothing_of_counters_has_them() -> Outcome {
    let (bench, evd) = (Bench::new(Progress::Manual), Evd::new(4));
    let endpoint = bench.connect(&evd, 3);
    endpoint.send(b"four")?;
    bench.wire.arrive(0, 2);
    take(&evd, 3)?;
    // This driver does not say that it takes receives only for messages.
    bench.wire.arrive(0, 1);
    bench.wire.0.lock().unwrap().script = Some(|context| {
        let mut connection = context.connection(dapl::provider::ConnectionKey(0)).unwrap();
        for _ in 0..2 {
            connection.report(dapl::AsyncKind::PathChanged, 0);
        }
    });
    take(&evd, 2)?;
    assert_eq!(
        shown(bench.adapter.counters()),
        "requests_posted=1 receives_posted=3 completions=4 sends=1 receives=3 bytes_sent=4 \
         async_events=2 established=1 connections=1 peak_requests=1 peak_receives=3"
    );
    Ok(())
}

#[test]
fn totals_never_fall_while_busy_lanes_come_and_go() -> Outcome {
    const LANES: u64 = 20;
    const MESSAGES: u64 = 50;
    let rig = Rig::on(dapl::open("shm")?)?;
    let traffic = || -> Outcome {
        for _ in 0..LANES {
            let lane = rig.adapter.new_lane()?;
            let (client, server) = (lane.endpoint(&rig.near), lane.endpoint(&rig.far));
            let (client, server) = (client.build()?, server.build()?);
            rig.join(&client, &server)?;
            for _ in 0..MESSAGES {
                server.recv(vec![0; 8])?;
                client.send_slice(b"abc")?;
                take(&rig.far, 1)?;
            }
            client.disconnect(Disconnect::Graceful);
            next_change(&rig.near).and(next_change(&rig.far))?;
            assert_eq!(lane.counters().sends, MESSAGES);
        }
        Ok(())
    };
    thread::scope(|scope| {
        let (traffic, mut last) = (scope.spawn(|| traffic().unwrap()), Counters::default());
        while !traffic.is_finished() {
            let now = rig.adapter.counters();
            assert!(now.totals().zip(last.totals()).all(|(now, last)| now >= last));
            assert_eq!(now.receives_posted, now.receives + now.pending_receives);
            last = now;
            thread::yield_now();
        }
    });
    let all = rig.adapter.counters();
    assert_eq!((all.sends, all.bytes_received), (LANES * MESSAGES, 3 * LANES * MESSAGES));
    assert_eq!((all.established, all.disconnected, all.connections), (2 * LANES, 2 * LANES, 0));
    assert_eq!(rig.adapter.lane().counters().sends, 0);
    Ok(())
}

#[test]
fn endpoints_that_end_during_a_snapshot_are_counted_once() -> Outcome {
    const ENDPOINTS: u64 = 3000;
    let (bench, evd) = (Bench::new(Progress::Manual), Evd::new(4));
    let mut endpoints = Vec::from_iter((0..ENDPOINTS).map(|_| bench.connect(&evd, 0)));
    // So that some end before a sum has reached them, and some after.
    endpoints.sort_by_key(|endpoint| endpoint.id().get() % 100);
    let start = Barrier::new(3);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                start.wait();
                eventually(|| {
                    let Counters { established, connections, disconnected, .. } =
                        bench.adapter.counters();
                    assert_eq!((established, connections + disconnected), (ENDPOINTS, ENDPOINTS));
                    connections == 0
                });
            });
        }
        start.wait();
        drop(endpoints);
    });
    Ok(())
}

#[test]
fn an_upcall_finds_its_own_event_counted() -> Outcome {
    struct Reader(Adapter, Sender<(u64, u64)>);
    impl Handler for Reader {
        fn completion(&self, _: Completion) {
            let Counters { receives, upcalls, .. } = self.0.counters();
            self.1.send((receives, upcalls)).unwrap();
        }
    }
    for name in ADAPTERS {
        let (rig, (sender, seen)) = (Rig::open(name)?, channel());
        let [client, server] = rig.endpoints()?;
        rig.join(&client, &server)?;
        rig.far.post(0)?;
        rig.far.set_handler(Reader(rig.adapter.clone(), sender), Policy::Serial)?;
        for count in 1..=3 {
            server.recv(Buffers::new())?;
            client.send_slice(&[])?;
            eventually(|| {
                rig.adapter.lane().poll();
                server.counters().upcalls >= count
            });
            assert_eq!(Vec::from_iter(seen.try_iter()), [(count, count - 1)], "on {name}");
        }
        rig.far.remove_handler()?;
        // The established event and the software event were queued.
        assert_eq!((rig.far.statistics().taken, server.counters().upcalls), (2, 3));
    }
    Ok(())
}

#[test]
fn an_evd_counts_what_is_taken_from_it_through_growth_and_splits() -> Outcome {
    let (all, part) = (Evd::new(100), Evd::new(100));
    let mut events = all.events();
    assert!(events.poll_recv(&mut Context::from_waker(Waker::noop())).is_pending());
    for burst in [1, 3, 40] {
        (0..burst).try_for_each(|value| all.post(value))?;
        take(&all, 1)?;
    }
    all.split([all.software_stream()], &part)?;
    assert_eq!(part.dequeue_batch(&mut Vec::new(), 30)?, 30);
    all.merge(&part)?;
    take(&all, 4)?;
    let pairs = |pairs: &mut dyn Iterator<Item = (&str, u64)>| {
        pairs.map(|(name, value)| format!("{name}={value}")).join(" ")
    };
    let statistics = all.statistics();
    assert_eq!(pairs(&mut statistics.gauges()), "depth=7 high_water=42");
    assert_eq!(pairs(&mut statistics.totals()), "wake_ups=1 panics=0 taken=7 sleeps=1");
    assert_eq!(part.statistics().taken, 30);
    Ok(())
}

#[test]
fn a_lane_counts_who_slept_on_it() -> Outcome {
    let (bench, evd) = (Bench::new(Progress::Manual), Evd::new(4));
    let _endpoint = bench.connect(&evd, 3);
    for round in 1..=3 {
        thread::scope(|scope| {
            scope.spawn(|| evd.wait(LONG).unwrap());
            eventually(|| bench.adapter.counters().sleeps >= round);
            bench.wire.arrive(0, 1);
        });
        let Counters { sleeps, wake_ups, helper_polls, .. } = bench.adapter.counters();
        assert_eq!((sleeps, wake_ups, helper_polls), (round, round, 0));
    }
    Ok(())
}

#[tokio::test]
async fn a_lane_counts_the_polls_of_the_helper_and_of_a_runtime() -> Outcome {
    let (adapter, evd) = (dapl::open("shm")?, Evd::new(4));
    let _ends = connect(&adapter, [&evd; 2])?;
    eventually(|| adapter.counters().helper_polls > 0);
    assert_eq!(adapter.counters().runtime_polls, 0);

    let (bench, evd) = (Bench::new(Progress::Manual), Evd::new(4));
    let _endpoint = bench.connect(&evd, 0);
    evd.set_spin(std::time::Duration::ZERO);
    assert!(evd.events().poll_recv(&mut Context::from_waker(Waker::noop())).is_pending());
    let polled = async {
        while bench.adapter.counters().runtime_polls == 0 {
            tokio::task::yield_now().await;
        }
    };
    tokio::time::timeout(LONG.unwrap_or_default(), polled).await?;
    assert_eq!(bench.adapter.counters().sleeps, 0);
    Ok(())
}

#[test]
fn the_manual_explains_every_counter() {
    let manual = include_str!("../../docs/operating.md");
    for (name, _) in Counters::default().iter().chain(Statistics::default().iter()) {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
}
