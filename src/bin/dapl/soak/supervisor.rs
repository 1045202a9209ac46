//! Starts the workers, torments some of them, and weighs the others.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use fastrand::Rng;
use rustix::process::{Signal, kill_process};

use super::{
    orders::{Order, Tally},
    usage::Usage,
};
use crate::child::Child;

/// The first workers are never stopped or killed.
pub(super) const CALM: usize = 2;
pub(super) const WORKERS: usize = 4;
/// The longest time between torments, and the longest stop. It is above the workers' timeouts.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long a provider may keep a connection's descriptor after its final event.
const LINGER: Duration = Duration::from_secs(35);

pub(super) struct Supervisor<'a> {
    adapter: &'a str,
    rng: Rng,
    /// Each with its port.
    workers: Vec<(Child, u64)>,
    pub(super) tally: Tally,
    pub(super) kills: u64,
    pub(super) stops: u64,
}

impl<'a> Supervisor<'a> {
    pub(super) fn start(adapter: &'a str, seed: u64) -> Result<Self> {
        let (rng, tally) = (Rng::with_seed(seed), Tally::default());
        let mut this = Self { adapter, rng, workers: Vec::new(), tally, kills: 0, stops: 0 };
        (0..WORKERS).try_for_each(|_| this.hire())?;
        Ok(this)
    }

    fn hire(&mut self) -> Result<()> {
        let seed = self.rng.u64(..).to_string();
        self.workers.push(Child::listener(&["soak", "--adapter", self.adapter, "--seed", &seed])?);
        Ok(())
    }

    /// Keeps the workers busy for `time`, killing and stopping by turns, at least once each.
    pub(super) fn torment(&mut self, time: Duration, tick: impl Fn(&Tally)) -> Result<()> {
        let (start, longest) = (Instant::now(), LONGEST_PAUSE.min(time / 4));
        loop {
            let [busy, stopped] = [(); 2].map(|()| longest.mul_f64(self.rng.f64()));
            self.direct(WORKERS)?;
            thread::sleep(busy);

            self.workers.swap(self.rng.usize(CALM..WORKERS), WORKERS - 1);
            let victim = self.workers[WORKERS - 1].0.pid();
            kill_process(victim, Signal::STOP).context("cannot stop a worker")?;
            thread::sleep(stopped);
            kill_process(victim, Signal::CONT).context("cannot resume a worker")?;
            self.stops += 1;
            thread::sleep(busy);

            // Its connections are still busy, but nobody dials a port that another may take next.
            self.workers.swap(self.rng.usize(CALM..WORKERS), WORKERS - 1);
            self.direct(WORKERS - 1)?;
            self.workers.pop();
            self.kills += 1;
            self.hire()?;

            tick(&self.tally);
            if start.elapsed() >= time {
                return Ok(());
            }
        }
    }

    /// Lets every connection end, and says what the calm workers hold then. Given what they held
    /// `before`, it fails if that has grown.
    pub(super) fn rest(&mut self, before: Option<&[Usage]>) -> Result<Vec<Usage>> {
        // After the first round nobody dials, and after the second nobody is being dialled.
        self.direct(0)?;
        self.direct(0)?;
        let start = Instant::now();
        loop {
            let calm = self.workers[..CALM].iter().map(|(worker, _)| Usage::of(worker.pid()));
            let now = calm.collect::<Result<Vec<_>>>()?;
            let mut pairs = now.iter().zip(before.unwrap_or_default());
            match pairs.try_for_each(|(now, before)| now.check_flat_since(*before)) {
                Err(_) if start.elapsed() < LINGER => self.direct(0)?,
                flat => return flat.map(|()| now),
            }
        }
    }

    /// Tells every worker to dial the first `dialled` of them, and collects their tallies.
    fn direct(&mut self, dialled: usize) -> Result<()> {
        let ports = Vec::from_iter(self.workers[..dialled].iter().map(|(_, port)| *port));
        for (index, (worker, _)) in self.workers.iter_mut().enumerate() {
            let others = ports.iter().enumerate().filter(|(other, _)| *other != index);
            let peers = others.map(|(other, &port)| (port, index.max(other) < CALM)).collect();
            worker.tell(&Order { peers }.to_json());
        }
        for (worker, _) in &mut self.workers {
            self.tally.add_json(&worker.read()?);
        }
        Ok(())
    }
}
