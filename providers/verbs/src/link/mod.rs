//! One connection, from its address look-up to its close.

mod ending;
mod setup;

use std::{
    collections::BTreeSet,
    io, mem,
    net::SocketAddr,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use dapl_ats::Resolver;
use dapl_evd::{
    AsyncKind, Error, Result,
    provider::{Connection, ConnectionKey, End},
};

use crate::{
    codes::{self, Alert},
    device::{Device, Mailbox},
    ffi::{Chain, Completion, Tag, cm},
    pair::{Halt, Label, Pair, Purpose},
    phase::Phase,
    queues::Queues,
};

/// What the links of a lane share.
pub(crate) struct Tools {
    pub(crate) queues: Queues,
    pub(crate) chain: Chain,
    pub(crate) timers: BTreeSet<(Instant, Tag)>,
    /// The connections that use a shared receive queue, by the number of their queue pair.
    pub(crate) sharers: foldhash::HashMap<u32, ConnectionKey>,
    /// How many lingering links are [stuck](Link::is_stuck).
    pub(crate) abandoned: usize,
    pub(crate) mailbox: Mailbox,
    pub(crate) resolver: Option<Arc<dyn Resolver>>,
    pub(crate) device: Arc<Device>,
}

/// The outcome of a step: an error is the reason to [close](Link::close) the link.
pub(crate) type Step = Result<(), End>;

/// How far a link is from closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Course {
    Running,
    /// A graceful disconnect waits for the requests.
    Finishing,
    /// It then waits for the peer to have them all, and to answer the goodbye.
    Parting,
    /// The peer has disconnected, and its last acknowledgements may still be in the device.
    Forsaken,
    /// It is over, and waits to learn why.
    Doomed,
    /// Its queue pair is stopped, and the library has the reason.
    Stopped,
    /// The device has finished with it.
    Closed,
}

pub(crate) struct Link {
    // Fields drop in order: an iWARP id holds its queue pair, whose destructor would wait for it.
    id: Arc<cm::Id>,
    pub(crate) pair: Option<Pair>,
    pub(crate) tag: Tag,
    key: ConnectionKey,
    peer: SocketAddr,
    phase: Phase,
    course: Course,
    deadline: Option<Instant>,
    /// What to send with the connect.
    private_data: Vec<u8>,
    /// Whether its route came from the resolver, and has yet to prove good.
    unproven_route: bool,
    /// Whether its queue pair has been ready to receive, and has not said that it has finished.
    receiving: bool,
}

impl Link {
    pub(crate) fn new(id: cm::Id, (key, tag): (ConnectionKey, Tag), peer: SocketAddr) -> Self {
        Self {
            id: Arc::new(id),
            pair: None,
            tag,
            key,
            peer,
            phase: Phase::FindingAddress,
            course: Course::Running,
            deadline: None,
            private_data: Vec::new(),
            unproven_route: false,
            receiving: false,
        }
    }

    fn set_timer(&mut self, tools: &mut Tools, timeout: Option<Duration>) {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        mem::replace(&mut self.deadline, deadline)
            .inspect(|&old| _ = tools.timers.remove(&(old, self.tag)));
        tools.timers.extend(deadline.map(|deadline| (deadline, self.tag)));
    }

    #[inline]
    pub(crate) fn post(&mut self, tools: &mut Tools, connection: &mut Connection<'_>) -> Step {
        let Some(pair) = &mut self.pair else { return Ok(()) };
        pair.post(connection, &mut tools.chain).or_else(|halt| self.halt(tools, connection, halt))
    }

    #[inline]
    pub(crate) fn on_completion(
        &mut self,
        tools: &mut Tools,
        connection: &mut Connection<'_>,
        (label, completion): (Label, &Completion),
    ) -> Step {
        // An abandoned queue pair may still flush, under a key that has been reused.
        let Some(pair) = self.pair.as_mut().filter(|it| it.number == completion.qp_number) else {
            return Ok(());
        };
        if let Err(halt) = pair.complete(connection, label, completion) {
            return self.halt(tools, connection, halt);
        }
        if self.phase == Phase::Accepting {
            self.establish_by_data(tools, connection)?;
        }
        if tools.device.is_iwarp && connection.peek_request().is_some() {
            self.post(tools, connection)?;
        }
        match self.course {
            Course::Finishing => self.finish(tools, connection),
            Course::Parting if label.purpose == Purpose::Probe => self.say_goodbye(),
            Course::Forsaken if !self.has_requests_in_flight() => Err(End::Disconnected),
            _ => Ok(()),
        }
    }

    pub(crate) fn on_alert(
        &mut self,
        tools: &mut Tools,
        connection: &mut Connection<'_>,
        code: u32,
    ) -> Step {
        match codes::alert(code) {
            Alert::Noise => {}
            Alert::News(kind) => connection.report(kind, code),
            Alert::FirstData => return self.establish_by_data(tools, connection),
            Alert::LastReceive => {
                self.receiving = false;
                return self.halt(tools, connection, Halt::Stopped);
            }
            Alert::Fatal(kind) => {
                connection.report(kind, code);
                let cause = match kind {
                    AsyncKind::AccessViolation => {
                        Error::Protocol("it used a key, range or right that it lacks".into())
                    }
                    AsyncKind::InvalidRequest => {
                        Error::Protocol("it sent an invalid request".into())
                    }
                    _ => stopped(),
                };
                return self.halt(tools, connection, Halt::Failed(cause));
            }
        }
        Ok(())
    }

    /// The queue pair carries no more.
    #[cold]
    fn halt(&mut self, tools: &mut Tools, connection: &mut Connection<'_>, halt: Halt) -> Step {
        let cause = match halt {
            Halt::Stopped => None,
            Halt::Faulted(fault) => Some(Error::Transfer(fault)),
            Halt::Failed(error) => Some(error),
        };
        match (cause, tools.device.is_iwarp) {
            _ if self.course >= Course::Stopped => return Err(End::Disconnected),
            (None, _) if self.phase == Phase::Disconnecting => return Err(End::Disconnected),
            // The handshake may have succeeded, with its event still on the way.
            (Some(cause), true) if self.phase.is_handshake() => connection.end(End::Broken(cause)),
            (Some(cause), _) => return Err(End::Broken(cause)),
            // An iWARP queue pair also stops when the peer closes in good order.
            (None, true) => {}
            // Nothing more is on its way, but the cause may be among the events that are unread.
            (None, false) => {
                self.course = Course::Doomed;
                self.set_timer(tools, Some(Duration::ZERO));
            }
        }
        self.wind_down(tools, connection, Course::Doomed);
        Ok(())
    }
}

fn stopped() -> Error {
    Error::Device("the queue pair has gone into the error state".into())
}

/// Runs a call that may wait for a peer on a thread of its own, which ends with it.
pub(crate) fn detach(name: &str, call: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(call).map(drop)
}
