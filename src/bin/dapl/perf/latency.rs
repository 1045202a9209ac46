//! Ping-pong. Each side sends from one buffer that never changes, as ucx_perftest does.

use std::{convert::Infallible, time::Instant};

use anyhow::{Result, ensure};
use dapl::{Buffers, Frozen, Post};

use super::{
    Measured, WARM_UP_PARTS, check,
    pace::{Length, Phase},
    quiet_send,
};
use crate::link::Link;

/// The most round trips that are timed one by one.
const MOST_SAMPLES: u64 = 1 << 20;
const PERCENTILES: [(&str, f64); 6] =
    [("min", 0.0), ("p50", 0.5), ("p90", 0.9), ("p99", 0.99), ("p99.9", 0.999), ("max", 1.0)];

/// One side of the game. Between a message's arrival and the answer it does nothing but post.
struct Player<'a> {
    link: &'a Link,
    message: &'a Frozen,
}

impl Player<'_> {
    /// Sends `next`, then posts `spent` again while the message travels. Returns the following send.
    #[inline]
    fn hit(&self, next: Post, spent: Buffers) -> Result<Post> {
        self.link.post(next)?;
        self.link.post(Post::recv(spent))?;
        Ok(quiet_send(self.message.clone()))
    }

    #[inline]
    fn catch(&self) -> Result<Buffers> {
        let arrived = self.link.next()?.into_buffers();
        ensure!(arrived.len() == self.message.len(), "a message came with the wrong length");
        Ok(arrived)
    }

    /// Plays `rounds` round trips, showing each answer to `observe`.
    #[inline]
    fn rally(&self, rounds: u64, mut observe: impl FnMut(&Buffers) -> Result<()>) -> Result<()> {
        self.link.post(quiet_send(self.message.clone()))?;
        let mut next = quiet_send(self.message.clone());
        for _ in 1..rounds {
            let answer = self.catch()?;
            observe(&answer)?;
            next = self.hit(next, answer)?;
        }
        let answer = self.catch()?;
        observe(&answer)?;
        self.link.post(Post::recv(answer))
    }
}

/// The mean comes from a phase that reads the clock every few milliseconds, and the percentiles
/// from a second one that reads it every round trip.
pub(super) fn measure(link: &Link, message: &Frozen, length: Length) -> Result<Measured> {
    let player = Player { link, message };
    Phase::run("warming up", length.part(WARM_UP_PARTS), 1, |rounds| player.rally(rounds, check))?;

    let phase = Phase::run("measuring", length, 1, |rounds| player.rally(rounds, |_| Ok(())))?;
    let (elapsed, count) = (phase.elapsed(), phase.count);
    drop(phase);

    let wanted = count.div_ceil(4).min(MOST_SAMPLES);
    // Filled, so that no page fault lands in a sample.
    let mut samples = vec![f64::NAN; wanted as usize];
    samples.clear();
    Phase::run("sampling", Length::Count(wanted), 1, |rounds| {
        let mut before = Instant::now();
        player.rally(rounds, |_| {
            let now = Instant::now();
            samples.push((now - before).as_nanos() as f64 / 2.0);
            before = now;
            Ok(())
        })
    })?;
    samples.sort_unstable_by(f64::total_cmp);
    let percentiles = PERCENTILES.map(|(name, share)| (name, nearest_rank(&samples, share)));
    Ok(Measured { count, elapsed, percentiles: percentiles.into() })
}

/// Answers until the connection ends, counting the messages in `served`.
pub(super) fn answer(link: &Link, message: &Frozen, served: &mut u64) -> Result<Infallible> {
    let player = Player { link, message };
    let mut next = quiet_send(message.clone());
    loop {
        let arrived = player.catch()?;
        *served += 1;
        next = player.hit(next, arrived)?;
    }
}

/// The least sample that `share` of the samples do not exceed.
fn nearest_rank(sorted: &[f64], share: f64) -> f64 {
    sorted[((sorted.len() as f64 * share).ceil() as usize).saturating_sub(1)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let samples = Vec::from_iter((1..=1000).map(f64::from));
        let found = PERCENTILES.map(|(_, share)| nearest_rank(&samples, share));
        assert_eq!(found, [1.0, 500.0, 900.0, 990.0, 999.0, 1000.0]);
        assert_eq!(PERCENTILES.map(|(_, share)| nearest_rank(&[7.0], share)), [7.0; 6]);
    }
}
