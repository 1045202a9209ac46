//! The event loop of one process. It dials its peers, answers them, and keeps moving the streams
//! between a few EVDs that are far too short for them.

use std::{
    collections::BTreeMap,
    sync::mpsc::{Receiver, Sender, TryRecvError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use dapl::{
    Adapter, Change, ConnectionEvent, EndpointId, Error, Evd, Event, Incoming, Listener, WaitSet,
};
use dapl_conformance::Vantage;
use fastrand::Rng;

use super::{
    conversation::Conversation,
    orders::{Order, Tally},
    script::{Ending, Script},
};

const EVDS: usize = 3;
const EVD_LEN: usize = 4;
const CONNECTIONS_PER_PEER: usize = 3;
/// How often it looks at its orders and at the clock.
const TICK: Duration = Duration::from_millis(10);

pub(super) struct Worker {
    adapter: Adapter,
    listener: Listener,
    set: WaitSet,
    evds: [Evd; EVDS],
    /// Which EVD has the listener's stream, and which has the first EVD's software events.
    own_routes: [usize; 2],
    talks: BTreeMap<EndpointId, Talk>,
    /// Final events that must wait until the other EVDs have been emptied.
    endings: Vec<ConnectionEvent>,
    /// Software events that were posted, and that were taken.
    software: (u64, u64),
    order: Order,
    rng: Rng,
    tally: Tally,
}

struct Talk {
    conversation: Conversation,
    /// Which EVD has each of its streams.
    routes: [usize; 4],
    /// Which EVD gave its final event.
    ended_on: Option<usize>,
}

impl Worker {
    pub(super) fn new(adapter: Adapter, seed: u64) -> Result<Self> {
        let (set, evds) = (WaitSet::new(), std::array::from_fn(|_| Evd::new(EVD_LEN)));
        evds.iter().zip(0..).try_for_each(|(evd, key)| set.insert(evd, key))?;
        Ok(Self {
            listener: adapter.listen(0, &evds[0])?,
            adapter,
            set,
            evds,
            own_routes: [0; 2],
            talks: BTreeMap::new(),
            endings: Vec::new(),
            software: (0, 0),
            order: Order::default(),
            rng: Rng::with_seed(seed),
            tally: Tally::default(),
        })
    }

    pub(super) fn port(&self) -> u64 {
        self.listener.qualifier()
    }

    /// Works until the orders end. It answers each with a tally; one with no peers, once all its
    /// connections have ended.
    pub(super) fn run(&mut self, orders: &Receiver<Order>, answers: &Sender<Tally>) -> Result<()> {
        let mut owes_answer = false;
        loop {
            match orders.try_recv() {
                Ok(order) => (self.order, owes_answer) = (order, true),
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return Ok(()),
            }
            let until = Instant::now() + TICK;
            while let Some(left) = until.checked_duration_since(Instant::now()) {
                self.turn(left)?;
            }
            for Talk { conversation, .. } in self.talks.values() {
                conversation.mind_the_time().with_context(|| title(conversation))?;
            }
            let resting = self.order.peers.is_empty();
            if owes_answer && (!resting || self.talks.is_empty()) {
                self.empty_all()?;
                self.conclude_endings()?;
                owes_answer = false;
                answers.send(std::mem::take(&mut self.tally))?;
            }
        }
    }

    fn turn(&mut self, timeout: Duration) -> Result<()> {
        self.dial()?;
        match self.set.wait(Some(timeout)) {
            Err(Error::TimedOut) => return Ok(()),
            ready => {
                let most = self.rng.usize(1..32);
                self.take(ready? as usize, most)?;
            }
        }
        self.conclude_endings()?;
        let from = self.rng.usize(..EVDS);
        let into = (from + self.rng.usize(1..EVDS)) % EVDS;
        match self.rng.u32(..1000) {
            0..20 => self.split(from, into)?,
            20..40 => self.merge(from, into)?,
            40..200 => self.post_software()?,
            // Lets the helper thread take the lane over, so that it races with what comes next.
            200 => thread::sleep(Duration::from_millis(2)),
            _ => {}
        }
        Ok(())
    }

    fn dial(&mut self) -> Result<()> {
        let open = |port| {
            self.talks.values().filter(|talk| talk.conversation.dialled() == Some(port)).count()
        };
        let peer = self.rng.choice(&self.order.peers);
        let Some(&(port, calm)) = peer.filter(|peer| open(peer.0) < CONNECTIONS_PER_PEER) else {
            return Ok(());
        };
        let script = Script::new(self.rng.u64(..), calm, self.adapter.info().capabilities);
        let home = self.rng.usize(..EVDS);
        self.adopt(Conversation::dial(&self.adapter, &self.evds[home], script, port)?, home)
    }

    fn answer(&mut self, call: Incoming) -> Result<()> {
        let script = Script::decode(call.private_data(), self.adapter.info().capabilities);
        // Dropping the request rejects it.
        let Some(script) = script.filter(|it| it.ending != Ending::Rejected) else { return Ok(()) };
        let home = self.rng.usize(..EVDS);
        self.adopt(Conversation::accept(&self.adapter, &self.evds[home], script, call)?, home)
    }

    fn adopt(&mut self, conversation: Conversation, home: usize) -> Result<()> {
        let id = conversation.id;
        let talk = Talk { conversation, routes: [home; 4], ended_on: None };
        ensure!(self.talks.insert(id, talk).is_none(), "P4: the endpoint id {id} was used again");
        Ok(())
    }

    fn take(&mut self, evd: usize, most: usize) -> Result<()> {
        let mut events = Vec::new();
        self.evds[evd].dequeue_batch(&mut events, most)?;
        events.into_iter().try_for_each(|event| self.handle(event, evd))
    }

    fn handle(&mut self, event: Event, evd: usize) -> Result<()> {
        self.tally.events += 1;
        let id = match event {
            Event::Incoming(call) => return self.answer(call),
            Event::Software(value) => {
                let expected = self.software.1;
                ensure!(
                    value == expected,
                    "P1: software event {value} came in place of {expected}"
                );
                self.software.1 += 1;
                return Ok(());
            }
            _ => event.endpoint().with_context(|| format!("unexpected {event:?}"))?,
        };
        let talk = self.talks.get_mut(&id).filter(|talk| talk.ended_on != Some(evd));
        let Some(talk) = talk else { bail!("P2: {event:?} came after the final event") };
        ensure!(talk.routes.contains(&evd), "P6: {event:?} came from the wrong EVD");
        let vantage = if talk.routes == [evd; 4] { Vantage::Whole } else { Vantage::Part };
        if let Event::Completion(done) = &event {
            self.tally.bytes += done.transferred() as u64;
        }
        match event {
            Event::Connection(end) if end.is_final() && vantage == Vantage::Whole => {
                self.conclude(&end, vantage)
            }
            Event::Connection(end) if end.is_final() => {
                talk.ended_on = Some(evd);
                self.endings.push(end);
                Ok(())
            }
            event => {
                let heard = talk.conversation.hear(event, vantage);
                heard.with_context(|| title(&talk.conversation))
            }
        }
    }

    /// By P4, what came before these final events is already queued.
    fn conclude_endings(&mut self) -> Result<()> {
        while !self.endings.is_empty() {
            let endings = std::mem::take(&mut self.endings);
            self.empty_all()?;
            endings.iter().try_for_each(|end| self.conclude(end, Vantage::Part))?;
        }
        Ok(())
    }

    /// Takes what is queued now, which must include every software event that was accepted.
    fn empty_all(&mut self) -> Result<()> {
        let queued = self.evds.each_ref().map(Evd::len);
        (0..EVDS).filter(|&evd| queued[evd] > 0).try_for_each(|evd| self.take(evd, queued[evd]))?;
        let (posted, taken) = self.software;
        ensure!(posted == taken, "P5: {} software events were lost", posted - taken);
        Ok(())
    }

    fn conclude(&mut self, end: &ConnectionEvent, vantage: Vantage) -> Result<()> {
        let talk = self.talks.remove(&end.endpoint()).context("P2: a second final event came")?;
        self.tally.connections += u64::from(talk.conversation.dialled().is_some());
        self.tally.broken += u64::from(end.change() == Change::Broken);
        let title = title(&talk.conversation);
        talk.conversation.end(end, vantage).context(title)
    }

    fn post_software(&mut self) -> Result<()> {
        // Only this thread takes events, so an EVD that is full stays so.
        let home = &self.evds[self.own_routes[1]];
        let was_full = home.len() >= EVD_LEN;
        match self.evds[0].post(self.software.0) {
            Err(Error::QueueFull { .. }) => {
                ensure!(home.len() >= EVD_LEN, "P5: an EVD with room refused a software event");
            }
            posted => {
                posted?;
                ensure!(!was_full, "P5: a full EVD took a software event");
                self.software.0 += 1;
            }
        }
        Ok(())
    }

    /// Moves about a quarter of the streams of one EVD.
    fn split(&mut self, from: usize, into: usize) -> Result<()> {
        let own = [self.listener.stream(), self.evds[0].software_stream()];
        let of_talks = self.talks.values_mut().flat_map(|talk| {
            let streams = talk.conversation.endpoint.iter().flat_map(|it| it.streams());
            streams.zip(&mut talk.routes)
        });
        let mut chosen = Vec::new();
        for (stream, route) in own.into_iter().zip(&mut self.own_routes).chain(of_talks) {
            if *route == from && self.rng.u8(..4) == 0 {
                *route = into;
                chosen.push(stream);
            }
        }
        self.tally.splits += 1;
        self.evds[from].split(chosen, &self.evds[into]).context("P6: a split failed")
    }

    fn merge(&mut self, from: usize, into: usize) -> Result<()> {
        let of_talks = self.talks.values_mut().flat_map(|talk| &mut talk.routes);
        let routes = self.own_routes.iter_mut().chain(of_talks);
        routes.filter(|route| **route == from).for_each(|route| *route = into);
        self.tally.merges += 1;
        self.evds[into].merge(&self.evds[from]).context("P6: a merge failed")
    }
}

/// Names a connection in a failure.
fn title(conversation: &Conversation) -> String {
    let side = if conversation.dialled().is_some() { "client" } else { "server" };
    let Script { seed, steps, ending, .. } = conversation.script;
    format!("{side} of script {seed:#x} ({steps} steps, {ending:?})")
}
