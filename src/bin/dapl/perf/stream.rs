//! A one-way stream of messages, paced by credits.
//!
//! The receiver returns a *tally* of the messages and bytes that it has, after it has posted their
//! buffers again. The sender stays within a window of the latest tally. It ends a phase with a
//! *mark*, a message of another length, which the receiver answers at once.

use std::convert::Infallible;

use anyhow::{Context, Result, ensure};
use dapl::{Buffers, Event, Frozen, Pool, Post, Status};

use super::{
    Measured, WARM_UP_PARTS, check,
    pace::{Length, Phase},
    plan::Plan,
    quiet_send,
};
use crate::link::{Link, PATIENCE, pass_over};

pub(super) const TALLY_SIZE: usize = 16;
/// Tallies come a quarter of a window apart, rounded up, and one more answers a mark.
pub(super) const TALLIES_IN_FLIGHT: usize = 8;
/// The most messages that the receiver takes at once.
const GULP: usize = 128;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Tally {
    messages: u64,
    bytes: u64,
}

impl Tally {
    fn add(&mut self, messages: u64, size: usize) {
        self.messages += messages;
        self.bytes += messages * size as u64;
    }

    fn encode(self) -> [[u8; 8]; 2] {
        [self.messages, self.bytes].map(u64::to_be_bytes)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let [messages, bytes] = bytes.as_chunks().0.first_chunk()?.map(u64::from_be_bytes);
        Some(Self { messages, bytes })
    }
}

struct Sender<'a> {
    link: &'a Link,
    window: u64,
    posts: Vec<Post>,
    sent: Tally,
    arrived: Tally,
}

impl Sender<'_> {
    /// Sends `message` `count` times, in batches of `batch`.
    #[inline]
    fn send(&mut self, message: &Frozen, mut count: u64, batch: u64) -> Result<()> {
        while count > 0 {
            let now = batch.min(count);
            self.await_room(now)?;
            if now == 1 {
                self.link.post(quiet_send(message.clone()))?;
            } else {
                self.posts.extend((0..now).map(|_| quiet_send(message.clone())));
                self.link.post_all(&mut self.posts)?;
            }
            self.sent.add(now, message.len());
            count -= now;
        }
        Ok(())
    }

    /// Waits until the receiver has everything.
    fn settle(&mut self, mark: &Frozen) -> Result<()> {
        self.send(mark, 1, 1)?;
        self.await_room(self.window)?;
        let Self { sent, arrived, .. } = self;
        ensure!(sent == arrived, "sent {sent:?}, but the peer counted {arrived:?}");
        Ok(())
    }

    #[inline]
    fn await_room(&mut self, messages: u64) -> Result<()> {
        while self.sent.messages.saturating_sub(self.arrived.messages) + messages > self.window {
            let tally = self.link.next()?.into_buffers();
            let decoded = tally.as_slice().and_then(Tally::decode);
            self.arrived = decoded.context("the peer sent a malformed tally")?;
            self.link.post(Post::recv(tally))?;
        }
        Ok(())
    }
}

/// The largest batch that always finds room, although the receiver may be holding a tally back.
pub(super) fn largest_batch(plan: &Plan) -> usize {
    plan.window.div_ceil(2)
}

/// Streams `message`. The clock stops when the receiver has said that it has the last one.
pub(super) fn measure(
    link: &Link,
    plan: &Plan,
    [message, mark]: [&Frozen; 2],
    batch: usize,
    length: Length,
) -> Result<Measured> {
    let (window, posts, none) = (plan.window as u64, Vec::with_capacity(batch), Tally::default());
    let mut sender = Sender { link, window, posts, sent: none, arrived: none };
    let mut run = |label, length| -> Result<Measured> {
        let batch = batch as u64;
        let phase = Phase::run(label, length, batch, |count| sender.send(message, count, batch))?;
        sender.settle(mark)?;
        Ok(Measured { count: phase.count, elapsed: phase.elapsed(), percentiles: Vec::new() })
    };
    run("warming up", length.part(WARM_UP_PARTS))?;
    run("measuring", length)
}

#[inline]
fn message(event: &Event) -> Option<&Buffers> {
    match event {
        Event::Completion(done) if done.status() == Status::Success => Some(done.buffers()),
        _ => None,
    }
}

/// Receives until the connection ends, counting the messages in `served`. Until the first mark,
/// which ends the warm-up, it checks every byte.
pub(super) fn receive(
    link: &Link,
    plan: &Plan,
    tallies: &Pool,
    served: &mut u64,
) -> Result<Infallible> {
    let (mut events, mut posts) = (Vec::with_capacity(GULP), Vec::with_capacity(GULP));
    let (mut tally, mut told, mut warm) = (Tally::default(), 0, false);
    let step = plan.window.div_ceil(4) as u64;
    loop {
        link.next_batch(&mut events, GULP)?;
        let (before, mut marked) = (tally.messages, false);
        for event in &events {
            let Some(arrived) = message(event) else { continue };
            tally.add(1, arrived.len());
            if arrived.len() != plan.size {
                (marked, warm) = (true, true);
            } else {
                *served += 1;
                if !warm {
                    check(arrived)?;
                }
            }
        }
        if tally.messages - before < events.len() as u64 {
            events.extract_if(.., |event| message(event).is_none()).try_for_each(pass_over)?;
        }
        // One `extend` builds each post in its place, where a `push` would copy it there.
        posts.extend(events.drain(..).map(|event| match event {
            Event::Completion(done) => Post::recv(done.into_buffers()),
            _ => unreachable!("only messages are left"),
        }));
        link.post_all(&mut posts)?;
        if marked || tally.messages - told >= step {
            told = tally.messages;
            let mut buffer = tallies.get_wait(Some(PATIENCE))?;
            buffer.extend_from_slice(tally.encode().as_flattened())?;
            link.post(quiet_send(buffer))?;
        }
    }
}
