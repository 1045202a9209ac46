//! Carries out the peer's requests.
//!
//! Sends and writes take effect as they arrive. Reads and atomics are checked then and served a
//! little later, so what follows them without a fence can overtake them.

use std::sync::atomic::Ordering::SeqCst;

use dapl_evd::{
    Access, AsyncKind, Error, Fault,
    provider::{Denied, End, Grant, Operation, Ticket, Verdict},
};

use super::{Turn, memory, requester::fetches};
use crate::{
    Fact, RECEIVE_TIMEOUT,
    agenda::{Task, Timer},
    packet::{Body, Request},
};

/// Why a request was not carried out.
enum Snag {
    NoReceive,
    TooLong(Ticket),
    Denied(Denied),
}

impl Turn<'_> {
    pub(super) fn requested(&mut self, request: Request) {
        self.pair.waiting.push_back(request);
        self.work_off_waiting();
    }

    pub(super) fn work_off_waiting(&mut self) {
        while let Some(request) = self.pair.waiting.pop_front() {
            match self.land(&request) {
                Ok(()) => self.network.cancel_timer(self.pair.id, Timer::Receive),
                Err(Snag::NoReceive) => {
                    self.pair.waiting.push_front(request);
                    return self.network.start_timer(self.pair.id, Timer::Receive, RECEIVE_TIMEOUT);
                }
                Err(snag) => return self.refuse_in_turn(request.ticket, snag),
            }
            if fetches(&request.operation) {
                self.pair.unserved.push_back(request);
                let at = self.network.through(&mut self.pair.serving);
                self.schedule(at, Task::Serve);
            } else {
                self.network.recycle(request.bytes);
                let (ticket, verdict) = (request.ticket, Verdict::Done);
                self.send(Body::Answer { ticket, verdict, bytes: Vec::new() });
            }
        }
    }

    /// Does what a request does on arrival.
    fn land(&mut self, request: &Request) -> Result<(), Snag> {
        let (len, solicited) = (request.size as u32, request.solicited);
        let immediate = match request.operation {
            Operation::Send => None,
            Operation::Write { immediate: Some(immediate), .. } => Some(immediate),
            _ => {
                let grant = self.grant(request).map_err(Snag::Denied)?;
                grant.inspect(|grant| grant.write(&request.bytes));
                return Ok(());
            }
        };
        // A bad key is refused without spending a receive.
        self.grant(request).map_err(Snag::Denied)?;
        let (ticket, receive) = self.connection.take_receive().ok_or(Snag::NoReceive)?;
        let verdict = match immediate {
            Some(immediate) => {
                let grant = self.grant(request).map_err(Snag::Denied)?;
                grant.inspect(|grant| grant.write(&request.bytes));
                Verdict::Notified { len, immediate, solicited }
            }
            None if request.size > receive.size() => return Err(Snag::TooLong(ticket)),
            None => {
                memory::scatter(&request.bytes, receive);
                Verdict::Received { len, solicited }
            }
        };
        self.report(Fact::Receive(ticket, verdict));
        Ok(())
    }

    /// The exposed memory that a request uses, if any. As on a device, no bytes need no key.
    fn grant(&self, request: &Request) -> Result<Option<Grant<'_>>, Denied> {
        let (address, key, len, right) = match request.operation {
            Operation::FetchAdd { address, key, .. }
            | Operation::CompareSwap { address, key, .. } => {
                (address, key, size_of::<u64>(), Access::REMOTE_ATOMIC)
            }
            _ if request.size == 0 => return Ok(None),
            Operation::Write { address, key, .. } => {
                (address, key, request.size, Access::REMOTE_WRITE)
            }
            Operation::Read { address, key } => (address, key, request.size, Access::REMOTE_READ),
            _ => return Ok(None),
        };
        let keys = self.pair.keys.as_ref().ok_or(Denied::UnknownKey)?;
        keys.grant(key, address, len as u64, right).map(Some)
    }

    /// Answers the oldest read or atomic.
    pub(crate) fn serve(&mut self) {
        let Some(mut request) = self.pair.unserved.pop_front() else { return };
        match self.fetch(&mut request) {
            Ok(verdict) => {
                self.send(Body::Answer { ticket: request.ticket, verdict, bytes: request.bytes });
            }
            Err(denied) => self.refuse(request.ticket, Snag::Denied(denied)),
        }
    }

    fn fetch(&self, request: &mut Request) -> Result<Verdict, Denied> {
        let Some(grant) = self.grant(request)? else { return Ok(Verdict::Done) };
        let word = || grant.word().ok_or(Denied::OutOfBounds);
        Ok(match request.operation {
            Operation::FetchAdd { addend, .. } => {
                Verdict::Fetched(word()?.fetch_add(addend, SeqCst))
            }
            Operation::CompareSwap { expected, new, .. } => {
                let (Ok(found) | Err(found)) =
                    word()?.compare_exchange(expected, new, SeqCst, SeqCst);
                Verdict::Fetched(found)
            }
            _ => {
                request.bytes.resize(request.size, 0);
                grant.read(&mut request.bytes);
                Verdict::Done
            }
        })
    }

    /// No receive came in time.
    pub(super) fn refuse_waiting(&mut self) {
        if let Some(request) = self.pair.waiting.pop_front() {
            self.refuse_in_turn(request.ticket, Snag::NoReceive);
        }
    }

    /// Refuses a request, after serving the reads and atomics that came before it.
    fn refuse_in_turn(&mut self, ticket: Ticket, snag: Snag) {
        while !self.pair.unserved.is_empty() {
            self.serve();
        }
        if self.pair.peer.is_some() {
            self.refuse(ticket, snag);
        }
    }

    fn refuse(&mut self, ticket: Ticket, snag: Snag) {
        let fault = match snag {
            Snag::NoReceive => Fault::ReceiverNotReady,
            Snag::TooLong(_) => Fault::RemoteOperation,
            Snag::Denied(_) => Fault::RemoteAccess,
        };
        self.send(Body::Denial { ticket, fault });
        match snag {
            Snag::NoReceive => {
                self.end(End::Broken(Error::Protocol("its message found no receive".into())));
            }
            Snag::TooLong(receive) => {
                self.report(Fact::Receive(receive, Verdict::Failed(Fault::MessageTooLong, 0)));
                self.end_for(Fault::MessageTooLong);
            }
            Snag::Denied(denied) => {
                for _ in 0..self.network.chance.repeats() {
                    self.report(Fact::Async(AsyncKind::AccessViolation));
                }
                self.end(End::Broken(Error::Protocol(denied.to_string().into())));
            }
        }
    }
}
