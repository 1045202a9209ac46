//! Starts an endpoint's requests, and completes them when the peer answers.

use std::collections::VecDeque;

use dapl_evd::{
    Error, Fault, Flags,
    provider::{End, Operation, Ticket, Verdict},
};

use super::{Phase, Turn, memory};
use crate::{
    Fact,
    packet::{Body, Request},
};

/// No request starts while this many bytes are unanswered, which bounds the copies in packets.
const WINDOW: usize = 4 << 20;

/// Requests that are started and not answered, oldest first.
#[derive(Default)]
pub(super) struct Flight {
    requests: VecDeque<(Ticket, usize, bool)>,
    bytes: usize,
    fetches: usize,
}

impl Flight {
    fn push(&mut self, ticket: Ticket, size: usize, fetches: bool) {
        self.requests.push_back((ticket, size, fetches));
        self.bytes += size;
        self.fetches += usize::from(fetches);
    }

    fn remove(&mut self, ticket: Ticket) {
        let index = self.requests.iter().position(|request| request.0 == ticket);
        if let Some((_, size, fetches)) = index.and_then(|index| self.requests.remove(index)) {
            self.bytes -= size;
            self.fetches -= usize::from(fetches);
        }
    }

    pub(super) fn pop(&mut self) -> Option<Ticket> {
        self.requests.front().map(|request| request.0).inspect(|&ticket| self.remove(ticket))
    }
}

/// Whether `operation` brings something back, and so counts against the read depth.
pub(super) fn fetches(operation: &Operation) -> bool {
    !matches!(operation, Operation::Send | Operation::Write { .. })
}

impl Turn<'_> {
    pub(super) fn start_requests(&mut self) {
        while matches!(self.pair.phase, Phase::Open | Phase::Closing) && self.may_start() {
            self.start_request();
        }
        let idle = self.pair.flight.requests.is_empty() && self.connection.peek_request().is_none();
        if idle && matches!(self.pair.phase, Phase::Closing) {
            self.hang_up();
        }
    }

    fn may_start(&self) -> bool {
        let Some(work) = self.connection.peek_request() else { return false };
        let flight = &self.pair.flight;
        // A request that is to fail waits for the earlier ones, so that exactly those succeed.
        let doomed = matches!(self.network.ports[self.pair.id.host].doom, Some((0, _)));
        let held = flight.bytes >= WINDOW
            || doomed && !flight.requests.is_empty()
            || work.flags().contains(Flags::FENCE) && flight.fetches > 0
            || fetches(work.operation()) && flight.fetches >= self.pair.read_depth;
        !held
    }

    fn start_request(&mut self) {
        let Some((ticket, work)) = self.connection.take_request() else { return };
        let doom = &mut self.network.ports[self.pair.id.host].doom;
        match doom.take() {
            Some((0, fault)) => return self.fail(ticket, fault),
            later => *doom = later.map(|(spared, fault)| (spared - 1, fault)),
        }
        let (operation, size) = (*work.operation(), work.size());
        let solicited = work.flags().contains(Flags::SOLICITED);
        let mut bytes = self.network.payload();
        if !fetches(&operation) {
            memory::gather(work, &mut bytes);
        }
        self.pair.flight.push(ticket, size, fetches(&operation));
        let request = Request { ticket, operation, solicited, size, bytes };
        self.send(Body::Request { from: self.pair.id, request });
    }

    pub(super) fn answered(&mut self, ticket: Ticket, verdict: Verdict, bytes: Vec<u8>) {
        if let Some(work) = self.connection.request(ticket) {
            memory::scatter(&bytes, work);
        }
        self.network.recycle(bytes);
        self.pair.flight.remove(ticket);
        self.report(Fact::Request(ticket, verdict));
        self.start_requests();
    }

    /// The retries have run out.
    pub(super) fn give_up(&mut self) {
        if let Some(ticket) = self.pair.flight.pop() {
            self.network.abandon_requests(self.pair.id);
            self.fail(ticket, Fault::Transport);
        }
    }

    pub(super) fn fail(&mut self, ticket: Ticket, fault: Fault) {
        self.pair.flight.remove(ticket);
        self.report(Fact::Request(ticket, Verdict::Failed(fault, 0)));
        // Some devices fail the requests behind a failure, where others flush them.
        while self.network.chance.one_in(2)
            && let Some(later) = self.pair.flight.pop()
        {
            self.report(Fact::Request(later, Verdict::Failed(Fault::Other, 0)));
        }
        let cause = Error::PeerLost(format!("one of its transfers failed: {fault}").into());
        self.pair.leave(self.network, End::Broken(cause));
        self.end_for(fault);
    }
}
