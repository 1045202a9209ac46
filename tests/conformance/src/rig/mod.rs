//! The fixture that scenarios are written in.

#![allow(clippy::missing_errors_doc, reason = "`Rig` says once what an error means")]

mod ends;
mod events;
mod hosts;
mod journal;
mod op;
mod posts;

use std::{collections::VecDeque, fmt, sync::Arc, time::Duration};

use dapl_evd::{Adapter, Disconnect, Error, Incoming, Info, Progress, Result, WaitSet};

use self::{
    ends::EndState,
    hosts::{HostState, QueueState},
    posts::PostState,
};
pub use self::{
    ends::{End, Ending},
    hosts::{Attention, CLIENT, Host, Queue, SERVER},
    op::Op,
    posts::Done,
};
pub(crate) use self::{journal::Journal, op::pattern};
use crate::{Checked, Checker, Failure, Kit, Promise};

pub(crate) type Opener = Arc<dyn Fn(Progress) -> Result<Adapter> + Send + Sync>;

/// How a host's streams are spread over EVDs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// One EVD takes everything.
    Merged,
    /// Connection events, requests, receives and async events each have their own.
    Split,
}

/// One of the four ways in which each scenario runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mode {
    /// Merged or split EVDs.
    pub layout: Layout,
    /// With or without a helper thread.
    pub progress: Progress,
}

impl Mode {
    /// All four.
    pub const ALL: [Self; 4] = [
        Self { layout: Layout::Merged, progress: Progress::Automatic },
        Self { layout: Layout::Merged, progress: Progress::Manual },
        Self { layout: Layout::Split, progress: Progress::Automatic },
        Self { layout: Layout::Split, progress: Progress::Manual },
    ];
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{:?}, {:?}", self.layout, self.progress).to_lowercase())
    }
}

/// Two adapters, [`CLIENT`] and [`SERVER`], driven from one thread and watched throughout.
///
/// # What it checks unasked
///
/// Every event goes through the [`Checker`]. Every message is compared with what the peer sent.
/// Every completion must bring back the buffers that were posted. No wait may end by its timer. At
/// the end of [`run`](Self::run) every endpoint must disconnect, and every buffer come home.
///
/// # Errors
///
/// Any method that returns [`Checked`] fails if a valid call is refused, if what it waits for does
/// not come, or if an event that it takes meanwhile breaks a promise.
pub struct Rig {
    open: Opener,
    mode: Mode,
    patience: Duration,
    step: Option<Box<dyn Fn() -> bool>>,
    journal: Journal,
    checker: Checker,
    set: WaitSet,
    incoming: VecDeque<Incoming>,
    ends: Vec<EndState>,
    /// By cookie.
    posts: Vec<PostState>,
    queues: Vec<QueueState>,
    hosts: Vec<HostState>,
}

impl Rig {
    /// A rig over two adapters, with the kit's default patience.
    pub fn new(client: &Adapter, server: &Adapter, layout: Layout) -> Checked<Self> {
        let (progress, patience) = (client.progress(), Kit::PATIENCE);
        let no_more = Arc::new(|_| Err(Error::InvalidArgument("this rig opens no adapter")));
        let mut rig = Self::empty(no_more, Mode { layout, progress }, patience, Journal::default());
        [client, server].into_iter().try_for_each(|it| rig.adopt(it.clone()).map(drop))?;
        Ok(rig)
    }

    pub(crate) fn open(
        open: Opener,
        mode: Mode,
        patience: Duration,
        journal: Journal,
    ) -> Checked<Self> {
        let mut rig = Self::empty(open, mode, patience, journal);
        [CLIENT, SERVER].into_iter().try_for_each(|_| rig.open_host(mode.progress).map(drop))?;
        Ok(rig)
    }

    fn empty(open: Opener, mode: Mode, patience: Duration, journal: Journal) -> Self {
        Self {
            open,
            mode,
            patience,
            step: None,
            journal,
            checker: Checker::default(),
            set: WaitSet::new(),
            incoming: VecDeque::new(),
            ends: Vec::new(),
            posts: Vec::new(),
            queues: Vec::new(),
            hosts: Vec::new(),
        }
    }

    /// For a transport on a virtual clock: calls `step` where it would sleep. A wait fails when
    /// that returns false, for nothing being left to happen.
    pub fn stepped_by(mut self, step: impl Fn() -> bool + 'static) -> Self {
        self.step = Some(Box::new(step));
        self
    }

    /// Runs a scenario, and then ends whatever it left open. A failure comes with the events seen.
    pub fn run(mut self, scenario: impl FnOnce(&mut Self) -> Checked) -> Checked {
        let outcome = scenario(&mut self).and_then(|()| self.wind_up());
        outcome.map_err(|failure| self.journal.explain(failure))
    }

    /// What the client's adapter declares.
    pub fn info(&self) -> &Info {
        self.adapter(CLIENT).info()
    }

    pub(crate) fn mode(&self) -> Mode {
        self.mode
    }

    pub(crate) fn patience(&self) -> Duration {
        self.patience
    }

    /// Opens an adapter that the rig knows nothing of.
    pub(crate) fn open_adapter(&self, progress: Progress) -> Result<Adapter> {
        (self.open)(progress)
    }

    fn wind_up(&mut self) -> Checked {
        let blame = |promise| move |failure: Failure| failure.or(promise);
        (0..self.queues.len()).try_for_each(|at| self.attend_to(Queue(at), Attention::Reading))?;
        self.ends().for_each(|end| self.disconnect(end, Disconnect::Abrupt));
        self.ends().try_for_each(|end| self.ended(end).map(drop)).map_err(blame(Promise::P9))?;
        self.incoming.clear();
        self.hosts.iter_mut().for_each(|host| host.shared = None);
        let all_home = |rig: &Self| rig.hosts.iter().all(HostState::has_every_buffer);
        self.poll_until("every buffer to return to its pool", all_home)
            .map_err(blame(Promise::P3))?;
        self.hosts.iter().for_each(|host| host.adapter.close());
        self.sweep()?;
        self.checker.finish()
    }
}

impl fmt::Debug for Rig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Rig({}, {})", self.info().name, self.mode)
    }
}
