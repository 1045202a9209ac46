//! One connection, from its connect or accept to its end.

#![allow(unsafe_code)]

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use dapl_evd::{
    Disconnect, Error,
    provider::{Connection, End, Operation, Submission, Ticket, Verdict, Work},
};

use crate::{
    codes,
    libdat::{Completion, Ep, Event, Failure, Family, Ia, abi::*},
    transfers::Transfers,
};

/// The most events that a link takes in one poll.
pub(crate) const TURN: usize = 32;
/// How long an abrupt disconnect waits for the library's final event. Freeing the endpoint ends it as
/// well, but the OpenFabrics provider then waits this long for the peer, with the lane locked.
const ABORT_WAIT: Duration = Duration::from_millis(250);

/// An error says that the link is over, and why.
pub(crate) type Step<T = ()> = Result<T, End>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// It is connecting, or connected.
    Open,
    /// A graceful disconnect waits for the requests.
    AwaitingRequests,
    /// The endpoint has stopped, and the library has yet to say why.
    AwaitingCause,
    /// The library has been asked for a graceful disconnect.
    Disconnecting,
    /// It has been asked for an abrupt one.
    Aborting,
}

/// What the lane must do to a link's one timer.
pub(crate) enum Timer {
    Start(Duration),
    Cancel,
}

pub(crate) struct Link {
    transfers: Transfers,
    ia: Arc<Ia>,
    phase: Phase,
    has_connected: bool,
    /// By the library's own word. A message can come before that, and no request may.
    is_established: bool,
    /// A request has succeeded.
    has_sent: bool,
    /// Why the library refused a post, until [`advance`](Self::advance) acts on that.
    refusal: Option<Failure>,
    disconnect_timeout: Duration,
    pub(crate) timer: Option<Timer>,
}

impl Link {
    /// Gives the endpoint the receives that are waiting. The caller then connects or accepts.
    pub(crate) fn new(
        ia: &Arc<Ia>,
        transfers: Transfers,
        connection: &mut Connection<'_>,
        has_connected: bool,
    ) -> Self {
        let settings = connection.settings();
        let mut link = Self {
            transfers,
            ia: ia.clone(),
            phase: Phase::Open,
            has_connected,
            is_established: false,
            has_sent: false,
            refusal: None,
            disconnect_timeout: settings.disconnect_timeout,
            timer: Some(Timer::Start(settings.connect_timeout)),
        };
        connection.submit_receives(|ticket, work| link.submit(ticket, work));
        link
    }

    pub(crate) fn ep(&self) -> &Ep {
        &self.transfers.ep
    }

    #[inline]
    pub(crate) fn submit(&mut self, ticket: Ticket, work: &Work) -> Submission {
        let has_room = *work.operation() == Operation::Receive
            || self.is_established && self.transfers.has_room();
        if !has_room || self.refusal.is_some() || self.phase == Phase::AwaitingCause {
            return Submission::Later;
        }
        // SAFETY: the work stays where it is until it is completed, or until the link is drained,
        // which follows `free`.
        self.refusal = unsafe { self.transfers.post(ticket, work) }.err();
        if self.refusal.is_none() { Submission::Started } else { Submission::Later }
    }

    /// Posts what is waiting, and goes on with a graceful disconnect.
    pub(crate) fn advance(&mut self, connection: &mut Connection<'_>) -> Step {
        connection.submit_receives(|ticket, work| self.submit(ticket, work));
        connection.submit_requests(|ticket, work| self.submit(ticket, work));
        match self.refusal.take() {
            // The peer's disconnect may be under way.
            Some(failure) if failure.kind() == INVALID_STATE => self.await_cause(),
            Some(failure) => return Err(self.failed(failure)),
            None => {}
        }
        if self.phase == Phase::AwaitingRequests
            && self.is_established
            && connection.unfinished_requests() == 0
        {
            self.phase = Phase::Disconnecting;
            self.ep().disconnect(CLOSE_GRACEFUL_FLAG).map_err(|failure| self.failed(failure))?;
        }
        Ok(())
    }

    /// Acts on at most `most` events, and returns how many there were.
    #[inline]
    pub(crate) fn poll(&mut self, connection: &mut Connection<'_>, most: usize) -> Step<usize> {
        let mut taken = 0;
        while taken < most
            && let Some(event) = self.transfers.dequeue().map_err(|failure| self.failed(failure))?
        {
            taken += 1;
            match event {
                Event::Completion(done) => self.complete(connection, done),
                Event::Connection {
                    number: CONNECTION_EVENT_ESTABLISHED, private_data, ..
                } => {
                    self.establish(connection, &private_data);
                }
                Event::Connection { number, private_data, .. } => {
                    let is_attempt = self.has_connected && !self.is_established;
                    return Err(codes::ending(number, private_data, is_attempt));
                }
                _ => {}
            }
        }
        if taken > 0 {
            self.advance(connection)?;
        }
        Ok(taken)
    }

    #[inline]
    fn complete(&mut self, connection: &mut Connection<'_>, done: Completion) {
        match self.transfers.complete(connection, done) {
            Verdict::Done => self.has_sent = true,
            Verdict::Flushed => self.await_cause(),
            Verdict::Failed(fault, _) => {
                connection.end(End::Broken(Error::Transfer(fault)));
                self.abort();
            }
            _ => {}
        }
    }

    fn establish(&mut self, connection: &mut Connection<'_>, private_data: &[u8]) {
        self.is_established = true;
        if self.phase == Phase::Open {
            self.timer = Some(Timer::Cancel);
        }
        if self.has_connected
            && let Ok(qualifier) = self.ep().local_qualifier()
        {
            connection.set_local(self.ia.address(), qualifier);
        }
        connection.established(private_data);
    }

    fn await_cause(&mut self) {
        // Otherwise the timer of the connect or the disconnect is running.
        if self.phase == Phase::Open && self.is_established {
            self.timer = Some(Timer::Start(self.disconnect_timeout));
        }
        if matches!(self.phase, Phase::Open | Phase::AwaitingRequests) {
            self.phase = Phase::AwaitingCause;
        }
    }

    /// The requests are waited for here, since the OpenFabrics provider flushes them.
    pub(crate) fn disconnect(&mut self, connection: &mut Connection<'_>, how: Disconnect) -> Step {
        if how != Disconnect::Graceful {
            self.abort();
        } else if self.phase == Phase::Open {
            self.phase = Phase::AwaitingRequests;
            self.timer = Some(Timer::Start(self.disconnect_timeout));
            self.advance(connection)?;
        }
        Ok(())
    }

    pub(crate) fn abort(&mut self) {
        // The OpenFabrics provider's two kinds differ only in that the abrupt one blocks.
        let flag = match (self.ia.family(), self.phase) {
            (_, Phase::Aborting) => return,
            (Family::OpenFabrics, Phase::Disconnecting) => None,
            (Family::OpenFabrics, _) => Some(CLOSE_GRACEFUL_FLAG),
            _ => Some(CLOSE_ABRUPT_FLAG),
        };
        self.phase = Phase::Aborting;
        let is_refused = flag.is_some_and(|flag| self.ep().disconnect(flag).is_err());
        let wait = if is_refused { Duration::ZERO } else { ABORT_WAIT };
        self.timer = Some(Timer::Start(wait.min(self.disconnect_timeout)));
    }

    /// Its timer has passed. That ends it, unless what has arrived meanwhile stops the timer.
    pub(crate) fn expire(&mut self, connection: &mut Connection<'_>) -> Step {
        self.poll(connection, usize::MAX)?;
        Err(match self.phase {
            _ if self.timer.is_some() => return Ok(()),
            Phase::AwaitingCause if self.is_established => codes::broken(),
            Phase::Open | Phase::AwaitingRequests | Phase::AwaitingCause => End::TimedOut,
            Phase::Disconnecting | Phase::Aborting => End::Disconnected,
        })
    }

    /// An async error has named its handle, which may have been an earlier endpoint's. For an endpoint
    /// that has failed in this way, the OpenFabrics provider gives no final event.
    pub(crate) fn check_state(&mut self, connection: &mut Connection<'_>) -> Step {
        let is_over = self.ep().state() == Ok(EP_STATE_DISCONNECTED);
        self.poll(connection, usize::MAX)?;
        if is_over { Err(codes::broken()) } else { Ok(()) }
    }

    fn failed(&self, failure: Failure) -> End {
        End::Broken(codes::error(&self.ia, failure))
    }

    /// Reports the completions that are left, frees the endpoint, and drains the connection.
    pub(crate) fn finish(mut self, mut connection: Connection<'_>, reason: End) {
        // Nothing orders the final event with the completions on another EVD.
        while let Ok(Some(event)) = self.transfers.dequeue() {
            if let Event::Completion(done) = event
                && let Verdict::Failed(fault, _) = self.transfers.complete(&mut connection, done)
            {
                connection.end(End::Broken(Error::Transfer(fault)));
            }
        }
        self.free();
        connection.end(reason);
        connection.drained();
    }

    pub(crate) fn free(self) {
        self.transfers.free();
    }

    /// Starts a graceful disconnect, if the peer may lack something that has succeeded. Returns when
    /// to stop waiting for its end.
    pub(crate) fn start_delivery(&mut self) -> Option<Instant> {
        if !self.has_sent || matches!(self.phase, Phase::AwaitingCause | Phase::Aborting) {
            return None;
        }
        if self.phase != Phase::Disconnecting {
            self.ep().disconnect(CLOSE_GRACEFUL_FLAG).ok()?;
            self.phase = Phase::Disconnecting;
        }
        Instant::now().checked_add(self.disconnect_timeout)
    }

    /// Waits for the final event. Completions are not reported: the library flushes every post next.
    pub(crate) fn await_end(&self, deadline: Instant) {
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let goes_on = match self.transfers.wait(left) {
                Ok(event) => event.is_some_and(|it| !matches!(it, Event::Connection { .. })),
                Err(failure) => failure.kind() == INTERRUPTED_CALL,
            };
            if !goes_on {
                return;
            }
        }
    }
}
