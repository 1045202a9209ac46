//! The data path: turns a connection's work into work requests, and completions into verdicts.

#![allow(unsafe_code)]

use std::{collections::VecDeque, io, iter, sync::Arc};

use dapl_evd::{
    Access, Error, Fault, Flags, Result,
    provider::{Connection, ConnectionKey, Operation, Ticket, Verdict, Work},
};

use crate::{
    codes,
    device::Device,
    ffi::{Chain, Completion, Mr, Pd, Qp, Segment, Shape, Tag, Words, cm},
    memory::{SharedQueue, Zone, shortage, unpinnable},
    queues::{Booking, Queues},
};

/// Bytes that a request carries in itself. They take the place of four segments, which is what an
/// endpoint has by default, so its slots grow no wider.
const INLINE: usize = 64;

/// What a work request is for. It comes back in the completion, even when the opcode does not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Label {
    pub(crate) purpose: Purpose,
    pub(crate) key: ConnectionKey,
    /// A ticket, or a slot of a shared queue.
    number: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Request,
    Receive,
    /// A receive of a shared queue. Its key means nothing.
    Shared,
    Atomic,
    /// The last segment of an iWARP read.
    Read,
    /// Any other segment of one.
    ReadPart,
    /// See [`Pair::greet`].
    Greeting,
    /// See [`Pair::probe`].
    Probe,
}

impl Label {
    pub(crate) fn shared(slot: u32) -> Self {
        Self { purpose: Purpose::Shared, key: ConnectionKey(0), number: slot }
    }

    /// The key gets 29 bits. No device has that many queue pairs.
    #[inline]
    pub(crate) fn pack(self) -> u64 {
        u64::from(self.key.0) << 35 | (self.purpose as u64) << 32 | u64::from(self.number)
    }

    #[inline]
    pub(crate) fn unpack(wr_id: u64) -> Self {
        use Purpose::*;
        let purposes = [Request, Receive, Shared, Atomic, Read, ReadPart, Greeting, Probe];
        let key = ConnectionKey((wr_id >> 35) as u32);
        Self { purpose: purposes[(wr_id >> 32) as usize & 7], key, number: wr_id as u32 }
    }
}

/// The segments of `work` as a device wants them. On InfiniBand a length of 0 means 2 GiB, so empty
/// ones are left out; but siw needs at least one.
#[inline]
pub(crate) fn segments(work: &Work, is_iwarp: bool) -> impl Iterator<Item = Segment> {
    let filler = (is_iwarp && work.size() == 0).then_some(Segment::EMPTY);
    work.extents().filter(|extent| extent.len > 0).map(Segment::from).chain(filler)
}

/// Why a queue pair carries no more.
pub(crate) enum Halt {
    /// It is in the error state, for a reason that it does not give.
    Stopped,
    /// A transfer has failed, and the library has been told.
    Faulted(Fault),
    /// Work could not be posted.
    Failed(Error),
}

/// A queue pair, with the memory that its work needs.
pub(crate) struct Pair {
    // Fields drop in order: the queue pair lets go before its memory is deregistered.
    /// `None` once destroyed, while its last completions are taken.
    qp: Option<Arc<Qp>>,
    /// Made for the first atomic. A ticket indexes it.
    words: Option<Words>,
    /// iWARP: one for each read request in flight, oldest first.
    sinks: VecDeque<Option<Mr>>,
    pd: Arc<Pd>,
    key: ConnectionKey,
    pub(crate) number: u32,
    pub(crate) shares_receives: bool,
    /// Whether the peer takes reads and atomics at all.
    pub(crate) may_read: bool,
    is_iwarp: bool,
    inline: usize,
    /// Slots of the send queue, and how many are in use.
    slots: usize,
    pub(crate) in_flight: usize,
    pub(crate) booking: Booking,
}

impl Pair {
    pub(crate) fn new(
        (device, queues): (&Device, &mut Queues),
        connection: &Connection<'_>,
        (key, tag): (ConnectionKey, Tag),
    ) -> Result<Self> {
        let pd = connection.domain::<Zone>().ok_or(Error::WrongZone)?.pd.clone();
        let srq = connection.shared_receives::<SharedQueue>().map(|shared| shared.srq.clone());
        let settings = connection.settings();
        // A split read must fit, and so must a probe behind a greeting.
        let least = if device.is_iwarp { settings.segments.max(2) } else { 1 };
        let (slots, receives) = (settings.request_depth.max(least), settings.receive_depth);
        let booking = queues.book(slots + receives, srq.as_ref())?;
        let create = |inline| {
            let shape = Shape { requests: slots, receives, segments: settings.segments, inline };
            Qp::new(&pd, (&booking.queue, srq.as_ref()), shape, tag)
        };
        // A device tells how much it can inline only by refusing more.
        let qp = match create(INLINE).or_else(|_| create(0)) {
            Ok(qp) => Arc::new(qp),
            Err(error) => {
                queues.release(booking);
                return Err(shortage("create a queue pair", error));
            }
        };
        Ok(Self {
            number: qp.number(),
            inline: qp.inline(),
            qp: Some(qp),
            words: None,
            sinks: VecDeque::new(),
            pd,
            key,
            shares_receives: srq.is_some(),
            may_read: false,
            is_iwarp: device.is_iwarp,
            slots,
            in_flight: 0,
            booking,
        })
    }

    #[inline]
    fn qp(&self) -> io::Result<&Qp> {
        self.qp.as_deref().ok_or(io::ErrorKind::NotConnected.into())
    }

    /// Keeps the queue pair's number from being reused, for as long as the result lives.
    pub(crate) fn hold(&self) -> impl Send + use<> {
        self.qp.clone()
    }

    pub(crate) fn initialise(&self, id: &cm::Id) -> io::Result<()> {
        self.qp()?.initialise(id)
    }

    pub(crate) fn start(&mut self, id: &cm::Id, reads: cm::Reads) -> io::Result<()> {
        self.may_read = reads.outbound > 0;
        self.qp()?.start(id, reads)
    }

    /// Makes the device give up all work, and takes the sinks away from the peer.
    pub(crate) fn stop(&mut self) {
        // This fails only when the device has gone, or the queue pair has stopped by itself.
        if let Err(error) = self.qp().and_then(Qp::stop) {
            tracing::debug!(%error, "cannot stop a queue pair");
        }
        self.sinks.clear();
    }

    /// After this no completion is added for it.
    pub(crate) fn destroy_qp(&mut self) {
        self.qp = None;
    }

    #[inline]
    fn label(&self, purpose: Purpose, ticket: Ticket) -> u64 {
        Label { purpose, key: self.key, number: ticket.0 }.pack()
    }

    /// Gives the device all the work that it can take, in one chain.
    #[inline]
    pub(crate) fn post(
        &mut self,
        connection: &mut Connection<'_>,
        chain: &mut Chain,
    ) -> Result<(), Halt> {
        chain.clear();
        while !self.shares_receives
            && let Some((ticket, work)) = connection.take_receive()
        {
            chain.receive(self.label(Purpose::Receive, ticket), segments(work, self.is_iwarp));
        }
        // On InfiniBand a post takes one slot, and the library has counted those.
        while (!self.is_iwarp || connection.peek_request().is_some_and(|work| self.admits(work)))
            && let Some((ticket, work)) = connection.take_request()
        {
            self.describe(ticket, work, chain).map_err(Halt::Failed)?;
        }
        // SAFETY: the library keeps the memory of taken work until it is completed or the connection
        // is drained, and the words outlive the queue pair.
        self.qp().and_then(|qp| unsafe { qp.post(chain) }).map_err(refusal)
    }

    /// Whether an iWARP request can start. Fences are kept here, since siw refuses one on a read.
    fn admits(&self, work: &Work) -> bool {
        let needs = match work.operation() {
            Operation::Read { .. } => segments(work, true).count(),
            _ => 1,
        };
        self.in_flight + needs <= self.slots
            && (self.sinks.is_empty() || !work.flags().contains(Flags::FENCE))
    }

    #[inline]
    fn describe(&mut self, ticket: Ticket, work: &Work, chain: &mut Chain) -> Result<()> {
        let (operation, mut flags) = (work.operation(), work.flags());
        if self.is_iwarp {
            flags.remove(Flags::FENCE);
        }
        match *operation {
            Operation::Read { .. } | Operation::FetchAdd { .. } | Operation::CompareSwap { .. }
                if !self.may_read =>
            {
                return Err(Error::InvalidArgument("the peer allows no reads or atomics"));
            }
            Operation::Read { address, key } if self.is_iwarp => {
                return self.describe_iwarp_read(ticket, work, (address, key), chain);
            }
            Operation::FetchAdd { .. } | Operation::CompareSwap { .. } => {
                let words = match &mut self.words {
                    Some(words) => words,
                    none => none.insert(Words::new(&self.pd, self.slots).map_err(unpinnable)?),
                };
                let word = iter::once(words.segment(ticket.0));
                chain.request(self.label(Purpose::Atomic, ticket), (operation, flags), false, word);
            }
            _ => {
                let inline = (1..=self.inline).contains(&work.size());
                let label = self.label(Purpose::Request, ticket);
                chain.request(label, (operation, flags), inline, segments(work, self.is_iwarp));
            }
        }
        self.in_flight += 1;
        Ok(())
    }

    /// An iWARP read has one segment, which the peer fills as a write would. The pool's key must not
    /// allow that, so each segment is exposed by itself for as long as its read takes.
    fn describe_iwarp_read(
        &mut self,
        ticket: Ticket,
        work: &Work,
        (mut address, key): (u64, u32),
        chain: &mut Chain,
    ) -> Result<()> {
        let mut parts = segments(work, true).peekable();
        while let Some(mut part) = parts.next() {
            // SAFETY: the memory is the read's to write, and its sink goes before it is completed.
            let expose =
                || unsafe { Mr::new(&self.pd, part.start, part.len, Access::REMOTE_WRITE) };
            let sink = (part.len > 0).then(expose).transpose();
            let sink = sink.map_err(|error| unpinnable((error, part)))?;
            part.key = sink.as_ref().map_or(0, |sink| sink.keys().0);
            self.sinks.push_back(sink);
            let purpose = if parts.peek().is_some() { Purpose::ReadPart } else { Purpose::Read };
            let read = (&Operation::Read { address, key }, Flags::empty());
            chain.request(self.label(purpose, ticket), read, false, iter::once(part));
            address = address.wrapping_add(part.len as u64);
            self.in_flight += 1;
        }
        Ok(())
    }

    /// Posts an empty write, which the peer's consumer never sees. An iWARP peer that accepted may
    /// hold back its sends until something has come from this side.
    pub(crate) fn greet(&mut self, chain: &mut Chain) -> Result<(), Halt> {
        let write = Operation::Write { address: 0, key: 0, immediate: None };
        self.post_empty(Purpose::Greeting, &write, chain)
    }

    /// Posts an empty read. An iWARP send completes when TCP has it, but this completes only when
    /// the peer has everything before it.
    pub(crate) fn probe(&mut self, chain: &mut Chain) -> Result<(), Halt> {
        self.post_empty(Purpose::Probe, &Operation::Read { address: 0, key: 0 }, chain)
    }

    fn post_empty(
        &mut self,
        purpose: Purpose,
        what: &Operation,
        chain: &mut Chain,
    ) -> Result<(), Halt> {
        chain.clear();
        let label = self.label(purpose, Ticket(0));
        chain.request(label, (what, Flags::empty()), false, iter::once(Segment::EMPTY));
        self.in_flight += 1;
        // SAFETY: the request has no memory.
        self.qp().and_then(|qp| unsafe { qp.post(chain) }).map_err(refusal)
    }

    /// Reports a completion of this queue pair to the library.
    #[inline]
    pub(crate) fn complete(
        &mut self,
        connection: &mut Connection<'_>,
        Label { purpose, number, .. }: Label,
        completion: &Completion,
    ) -> Result<(), Halt> {
        let ticket = match purpose {
            Purpose::Shared => connection.claim_shared(number),
            Purpose::Receive => Some(Ticket(number)),
            _ => {
                self.in_flight = self.in_flight.saturating_sub(1);
                Some(Ticket(number))
            }
        };
        let Some(ticket) = ticket else { return Ok(()) };
        if completion.code != 0 {
            return Err(fail(connection, purpose, ticket, completion.code));
        }
        match purpose {
            Purpose::Request => connection.complete_request(ticket, Verdict::Done),
            Purpose::Receive | Purpose::Shared => {
                let verdict = match completion.arrival {
                    (len, None) => Verdict::Received { len, solicited: false },
                    (len, Some(immediate)) => {
                        Verdict::Notified { len, immediate, solicited: false }
                    }
                };
                connection.complete_receive(ticket, verdict);
            }
            Purpose::Atomic => {
                let found = self.words.as_ref().map_or(0, |words| words.read(ticket.0));
                connection.complete_request(ticket, Verdict::Fetched(found));
            }
            Purpose::Read | Purpose::ReadPart => {
                self.sinks.pop_front();
                if purpose == Purpose::Read {
                    connection.complete_request(ticket, Verdict::Done);
                }
            }
            Purpose::Greeting | Purpose::Probe => {}
        }
        Ok(())
    }
}

/// Reports work that did not succeed. Flushes are left to the drain.
#[cold]
fn fail(connection: &mut Connection<'_>, purpose: Purpose, ticket: Ticket, code: u32) -> Halt {
    let is_receive = matches!(purpose, Purpose::Receive | Purpose::Shared);
    let Some(fault) = codes::fault(code, is_receive) else { return Halt::Stopped };
    match purpose {
        _ if is_receive => connection.complete_receive(ticket, Verdict::Failed(fault, code)),
        Purpose::Greeting | Purpose::Probe => return Halt::Stopped,
        // Several parts of one read may fail.
        _ if connection.request(ticket).is_none() => {}
        _ => connection.complete_request(ticket, Verdict::Failed(fault, code)),
    }
    Halt::Faulted(fault)
}

#[cold]
fn refusal(error: io::Error) -> Halt {
    match error.kind() {
        // What siw says while its connection is closing.
        io::ErrorKind::NotConnected => Halt::Stopped,
        _ => Halt::Failed(Error::os("post to the device", error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_survives_the_device() {
        for wr_id in (0..8).flat_map(|purpose| [purpose << 32, !(purpose << 32)]) {
            assert_eq!(Label::unpack(wr_id).pack(), wr_id);
        }
        assert_eq!(Label::unpack(Label::shared(u32::MAX).pack()), Label::shared(u32::MAX));
    }
}
