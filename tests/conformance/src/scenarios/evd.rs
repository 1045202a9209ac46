//! EVDs that are full, split and merged, with a real transport behind them.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use dapl_evd::{Change, Disconnect, Error, Evd, State, StreamKind};

use super::scenarios;
use crate::{Attention, Checked, Failure, Op, Rig, SERVER, failure::must_be};

scenarios! {
    /// An EVD of 4 takes 64 completions with no reader, and other EVDs carry on.
    "evd/overrun", P5 => overrun;
    /// A wait with a threshold takes nothing until that many events are queued.
    "evd/threshold", P5 => threshold;
    /// A split takes its queued events along, and merging it back restores the order.
    "evd/split-and-merge", P6 => split_and_merge;
    /// Another thread splits and merges without pause while 200 messages arrive.
    "evd/under-traffic", P6 => under_traffic;
}

fn overrun(rig: &mut Rig) -> Checked {
    let ((client, server), (bystander, its_peer)) = (rig.pair()?, rig.pair()?);
    let small = rig.new_queue(4);
    rig.split(server, StreamKind::Receives, small)?;
    let receives = rig.post_many(server, 64, |_| Op::receive(32))?;
    rig.post_many(client, 64, |_| Op::send(32))?;
    rig.poll_until("64 completions to be queued", |rig| rig.evd(small).len() == 64)?;
    must_be!(rig.evd(small).post(1), Err(Error::QueueFull { capacity: 4 }));
    rig.exchange(bystander, its_peer, 8)?;
    rig.attend_to(small, Attention::Reading)?;
    rig.all_succeed(receives)
}

fn threshold(rig: &mut Rig) -> Checked {
    let ((client, server), queue) = (rig.pair()?, rig.new_queue(8));
    rig.split(server, StreamKind::Receives, queue)?;
    rig.post_many(server, 8, |_| Op::receive(8))?;
    rig.post_many(client, 7, |_| Op::send(8))?;
    rig.poll_until("7 completions to be queued", |rig| rig.evd(queue).len() == 7)?;
    must_be!(rig.evd(queue).wait_for(8, Some(Duration::from_millis(1))), Err(Error::TimedOut));

    let (evd, patience) = (rig.evd(queue).clone(), rig.patience());
    let waiter = thread::spawn(move || evd.wait_for(8, Some(patience)));
    rig.perform(client, Op::send(8))?;
    rig.poll_until("the waiter to return", |_| waiter.is_finished())?;
    let (event, left) = waiter.join().map_err(|_| Failure::new("the waiter panicked"))??;
    must_be!(left, 7);
    rig.record(event)
}

fn split_and_merge(rig: &mut Rig) -> Checked {
    let ((client, server), [whole, part]) = (rig.pair()?, [(); 2].map(|()| rig.new_queue(4)));
    StreamKind::ALL.into_iter().try_for_each(|kind| rig.split(server, kind, whole))?;
    let mut posts = rig.post_many(server, 12, |_| Op::receive(8))?;
    let spare = posts.split_off(8);
    // Alternating, so that a merge which put one stream after the other would show.
    for _ in 0..posts.len() {
        let receive = rig.post(client, Op::receive(8))?;
        posts.push(rig.post(server, Op::send(8))?);
        rig.perform(client, Op::send(8))?;
        rig.all_succeed([receive])?;
    }
    rig.poll_until("16 completions to be queued", |rig| rig.evd(whole).len() == 16)?;
    rig.disconnect(client, Disconnect::Graceful);
    rig.poll_until("the server's end", |rig| rig[server].state() == State::Ended)?;

    let queued = rig.evd(whole).len();
    rig.split(server, StreamKind::Receives, part)?;
    must_be!((rig.evd(whole).len(), rig.evd(part).len()), (left, 12) if left == queued - 12);
    rig.merge(whole, part)?;
    must_be!(rig.take(whole, usize::MAX)?, taken if taken == queued);
    rig.ends_in(server, &[Change::Disconnected])?;
    rig.all_succeed(posts)?;
    rig.all_flush(spare)
}

fn under_traffic(rig: &mut Rig) -> Checked {
    let (client, server) = rig.pair()?;
    let (home, away) = (rig.evd(rig.route(SERVER, StreamKind::Receives)).clone(), Evd::new(4));
    let (stream, stop) = (rig[server].stream(StreamKind::Receives), AtomicBool::new(false));
    thread::scope(|scope| {
        let mover = scope.spawn(|| {
            while !stop.load(Relaxed) {
                home.split([stream.clone()], &away)?;
                thread::yield_now();
                home.merge(&away)?;
                // The reader needs a moment in which the stream is at home.
                thread::sleep(Duration::from_micros(50));
            }
            Ok::<(), Error>(())
        });
        let traffic = (0..4).try_for_each(|_| {
            let receives = rig.post_many(server, 50, |_| Op::receive(64))?;
            let sends = rig.post_many(client, 50, |n| Op::send(n + 1))?;
            rig.all_succeed([sends, receives].concat())
        });
        stop.store(true, Relaxed);
        mover.join().map_err(|_| Failure::new("the splitting thread panicked"))??;
        traffic
    })
}
