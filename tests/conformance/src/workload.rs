//! Random calls, of which nothing is expected but that the promises hold.

use dapl_evd::{
    Access, Capabilities, Disconnect, Error, Exposed, Flags, RemoteRegion, State, StreamKind,
};

use crate::{Attention, CLIENT, Checked, End, Failure, Host, Op, Queue, Rig, SERVER};

const STEPS: usize = 96;
const MOST_CONNECTIONS: usize = 3;
const DEPTH: usize = 8;
/// The size of a receive, and of the memory that each host exposes.
const ROOM: usize = 64;

/// Makes about a hundred random calls on `rig`: connects, accepts, rejects, posts of every kind
/// that the adapter declares, splits, merges, disconnects and drops.
///
/// After each it calls `between` with a random number, to move a virtual clock or inject a fault.
/// It never sleeps, so under manual progress a deterministic provider replays a seed exactly.
///
/// # Errors
///
/// The first broken promise.
pub fn workload(rig: &mut Rig, seed: u64, mut between: impl FnMut(u64)) -> Checked {
    let mut run = Run::new(rig, seed)?;
    for _ in 0..STEPS {
        match run.dice.below(100) {
            0..50 => run.post()?,
            50..72 => run.advance()?,
            72..84 => run.take()?,
            84..91 => run.split()?,
            91..94 => run.merge()?,
            94..98 => run.dial()?,
            _ => run.hang_up(),
        }
        between(run.dice.roll());
    }
    Ok(())
}

struct Run<'a> {
    rig: &'a mut Rig,
    dice: Dice,
    /// The endpoints that have dialled. A request's private data is an index into this.
    clients: Vec<End>,
    queues: Vec<Queue>,
    /// The client's, then the server's.
    exposed: Vec<Exposed<Vec<u8>>>,
}

impl<'a> Run<'a> {
    fn new(rig: &'a mut Rig, seed: u64) -> Checked<Self> {
        let (mut queues, mut exposed) = (vec![rig.new_queue(1), rig.new_queue(4)], Vec::new());
        queues.iter().try_for_each(|&queue| rig.attend_to(queue, Attention::Reading))?;
        let access = crate::scenarios::declared_access(rig);
        for host in [CLIENT, SERVER] {
            queues.extend(StreamKind::ALL.map(|kind| rig.route(host, kind)));
            if access != Access::empty() {
                exposed.push(rig.zone(host).expose(vec![0; ROOM], access)?);
            }
        }
        let mut run = Self { rig, dice: Dice::new(seed), clients: Vec::new(), queues, exposed };
        if run.declares(Capabilities::SHARED_QUEUES) && run.dice.one_in(4) {
            run.rig.share(SERVER, DEPTH * MOST_CONNECTIONS)?;
        }
        run.dial().map(|()| run)
    }

    fn declares(&self, capability: Capabilities) -> bool {
        self.rig.info().capabilities.contains(capability)
    }

    fn endpoint(&mut self, host: Host) -> Checked<End> {
        let end =
            self.rig.endpoint_with(host, |it| it.request_depth(DEPTH).receive_depth(DEPTH))?;
        (0..self.dice.below(DEPTH)).try_for_each(|_| self.receive(end))?;
        Ok(end)
    }

    /// Mostly one that has not ended, since those only refuse.
    fn any_end(&mut self) -> Option<End> {
        let (rig, ended_too) = (&*self.rig, self.dice.one_in(8));
        let fits =
            |&end: &End| !rig.is_dropped(end) && (ended_too || rig[end].state() != State::Ended);
        let ends = Vec::from_iter(rig.ends().filter(fits));
        (!ends.is_empty()).then(|| self.dice.pick(&ends))
    }

    fn dial(&mut self) -> Checked {
        if self.clients.len() == MOST_CONNECTIONS {
            return Ok(());
        }
        let (client, index) = (self.endpoint(CLIENT)?, self.clients.len() as u8);
        self.clients.push(client);
        let (address, qualifier) = self.rig.listening(SERVER)?;
        // A fault may have taken the device away, and then this is refused at the call.
        let _ = self.rig[client].connect(address, qualifier, &[index]);
        Ok(())
    }

    /// Drives the lanes, and answers whoever has asked to connect.
    fn advance(&mut self) -> Checked {
        self.rig.poll(CLIENT);
        self.rig.poll(SERVER);
        self.rig.take(self.rig.route(SERVER, StreamKind::Connection), 2)?;
        while let Some(incoming) = self.rig.try_incoming() {
            let client =
                incoming.private_data().first().and_then(|&at| self.clients.get(at as usize));
            let client = *client.ok_or_else(|| Failure::new("a request lost its private data"))?;
            if !self.dice.one_in(10) {
                let server = self.endpoint(SERVER)?;
                self.rig.accept(incoming, client, server, &[])?;
            }
        }
        Ok(())
    }

    fn take(&mut self) -> Checked {
        self.rig.take(self.dice.pick(&self.queues), 1 + self.dice.below(8)).map(drop)
    }

    fn split(&mut self) -> Checked {
        let Some(end) = self.any_end() else { return Ok(()) };
        self.rig.split(end, self.dice.pick(&StreamKind::ALL), self.dice.pick(&self.queues))
    }

    fn merge(&mut self) -> Checked {
        // Only the two spare EVDs, so that the listener stays where `advance` looks for it.
        self.rig.merge(self.dice.pick(&self.queues), self.dice.pick(&self.queues[..2]))
    }

    fn hang_up(&mut self) {
        let Some(end) = self.any_end() else { return };
        match self.dice.below(3) {
            0 => self.rig.disconnect(end, Disconnect::Graceful),
            1 => self.rig.disconnect(end, Disconnect::Abrupt),
            _ => self.rig.drop_endpoint(end),
        }
    }

    fn post(&mut self) -> Checked {
        let Some(end) = self.any_end() else { return Ok(()) };
        if self.dice.one_in(3) {
            return self.receive(end);
        }
        let flags =
            self.dice.pick(&[Flags::SUPPRESS, Flags::FENCE, Flags::empty(), Flags::empty()]);
        let op = self.request(end).flags(flags);
        tolerate(self.rig.try_post(end, op)?)
    }

    fn receive(&mut self, end: End) -> Checked {
        let host = self.rig.host(end);
        match self.rig.shares(host) {
            true => tolerate(self.rig.post_shared(host, ROOM)?),
            false => tolerate(self.rig.try_post(end, Op::recv(ROOM))?),
        }
    }

    /// Mostly a sound request; rarely one that is too long or has a wrong key.
    fn request(&mut self, end: End) -> Op {
        let (len, unsound) = (self.dice.below(ROOM + 1), self.dice.one_in(40));
        let send = Op::send(if unsound { ROOM + 1 } else { len });
        let Some(target) = self.exposed.get(usize::from(self.rig.host(end) == CLIENT)) else {
            return send;
        };
        let (address, key) = (target.remote().address(), target.remote().key());
        let part = |len| RemoteRegion::from_raw(address, if unsound { !key } else { key }, len);
        let (needs, op) = match self.dice.below(8) {
            0 => (Capabilities::WRITE, Op::write(part(len as u64))),
            1 => (Capabilities::READ, Op::read(part(len as u64))),
            2 => (Capabilities::IMMEDIATE, Op::write_immediate(part(len as u64), len as u32)),
            3 => (Capabilities::ATOMICS, Op::fetch_add(part(8), 1)),
            _ => return send,
        };
        if self.declares(needs) { op } else { send }
    }
}

/// The refusals that a post made at a random moment may get.
fn tolerate(posted: Result<u64, Error>) -> Checked {
    use Error::{Device, QueueFull, WrongState};
    match posted {
        Ok(_) | Err(QueueFull { .. } | Device(_)) => Ok(()),
        Err(WrongState(State::Disconnecting | State::Ended)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// SplitMix64. Its own few lines keep a seed's meaning from changing with a dependency.
pub(crate) struct Dice(u64);

impl Dice {
    pub(crate) fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub(crate) fn roll(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    fn below(&mut self, bound: usize) -> usize {
        (self.roll() % bound as u64) as usize
    }

    fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
