//! Passes the kernel's notices on to subscribers.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

use super::host::Host;
use super::netlink::Notices;
use super::{Change, Fact, LocalAddress, Netlink};
use crate::{Error, Result, lock, shielded};

type Subscriber = Arc<dyn Fn(&Change) + Send + Sync>;

/// Watches this host's addresses, links and neighbours, in the network namespace where it was made.
///
/// One monitor serves any number of resolvers and subscribers, and lives as long as any of them.
/// It either has [a thread](Self::new) or is driven by [your own loop](Self::manual).
///
/// ```no_run
/// use dapl_ats::{Change, Monitor};
///
/// let _subscription = Monitor::new()?.subscribe(|change| match change {
///     Change::AddressAdded(local) => println!("{} has arrived", local.address()),
///     Change::AddressRemoved(local) => println!("{} has gone", local.address()),
///     _ => {}
/// });
/// # Ok::<(), dapl_ats::Error>(())
/// ```
#[derive(Clone)]
pub struct Monitor {
    shared: Arc<Shared>,
    /// The thread ends when this pipe closes.
    _alive: Option<Arc<PipeWriter>>,
}

struct Shared {
    notices: Notices,
    /// Held while dispatching, which keeps the changes in order.
    reader: Mutex<Reader>,
    host: Mutex<Host>,
    subscribers: Mutex<BTreeMap<u64, Subscriber>>,
    subscriptions: AtomicU64,
}

struct Reader {
    netlink: Netlink,
    has_lost_notices: bool,
}

impl Monitor {
    /// A monitor with a thread of its own, which sleeps until the kernel has something to say.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if a netlink socket or a thread cannot be had.
    pub fn new() -> Result<Self> {
        let Self { shared, .. } = Self::manual()?;
        let (dropped, alive) = io::pipe().map_err(Error::system("make a pipe"))?;
        let watcher = Arc::clone(&shared);
        crate::spawn("dapl-monitor", move || watcher.watch_until(&dropped))?;
        Ok(Self { shared, _alive: Some(Arc::new(alive)) })
    }

    /// A monitor with no thread. Call [`dispatch`](Self::dispatch) whenever its
    /// [descriptor](AsFd) is readable: until then, nothing that follows it hears of a change.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if a netlink socket cannot be had.
    pub fn manual() -> Result<Self> {
        let shared = Shared::new().map_err(Error::system("watch this host's addresses"))?;
        Ok(Self { shared: Arc::new(shared), _alive: None })
    }

    /// Tells the subscribers of every change that is waiting. It must not be called by one of them.
    ///
    /// # Errors
    ///
    /// [`Error::System`] if the kernel cannot be read. The next call catches up.
    pub fn dispatch(&self) -> Result<()> {
        self.shared.dispatch().map_err(Error::system("read the kernel's notices"))
    }

    /// This host's addresses, as of the change that was dispatched last. Subscribe first and then
    /// ask, and no address is missed.
    pub fn addresses(&self) -> Vec<LocalAddress> {
        lock(&self.shared.host).addresses()
    }

    /// Calls `subscriber` with each change, in order, on the thread that dispatches. It must not
    /// block. A call that has begun may end after the subscription is dropped.
    pub fn subscribe(&self, subscriber: impl Fn(&Change) + Send + Sync + 'static) -> Subscription {
        let id = self.shared.subscriptions.fetch_add(1, Ordering::Relaxed);
        lock(&self.shared.subscribers).insert(id, Arc::new(subscriber));
        Subscription { monitor: self.clone(), id }
    }

    #[cfg(test)]
    pub(crate) fn inject(&self, fact: Fact) {
        self.shared.apply(fact);
    }
}

impl AsFd for Monitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.notices.as_fd()
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}

impl Shared {
    fn new() -> io::Result<Self> {
        // Listen before listing, so that nothing can happen unseen in between.
        let (notices, mut netlink, mut host) = (Notices::new()?, Netlink::new()?, Host::default());
        host.replace(netlink.interfaces_and_addresses()?);
        Ok(Self {
            notices,
            reader: Mutex::new(Reader { netlink, has_lost_notices: false }),
            host: Mutex::new(host),
            subscribers: Mutex::default(),
            subscriptions: AtomicU64::new(0),
        })
    }

    fn watch_until(&self, dropped: &PipeReader) {
        loop {
            let mut sources =
                [PollFd::new(&self.notices, PollFlags::IN), PollFd::new(dropped, PollFlags::IN)];
            let waited = retry_on_intr(|| poll(&mut sources, None));
            if !sources[1].revents().is_empty() {
                return;
            }
            if let Err(error) = waited.map_err(io::Error::from).and_then(|_| self.dispatch()) {
                tracing::warn!(%error, "cannot read the kernel's notices");
            }
        }
    }

    fn dispatch(&self) -> io::Result<()> {
        let mut reader = lock(&self.reader);
        loop {
            match self.notices.next() {
                // What is still queued is older than what was lost, and the new list covers it.
                Ok(Some(_)) if reader.has_lost_notices => {}
                Ok(Some(facts)) => facts.into_iter().for_each(|fact| self.apply(fact)),
                Ok(None) if reader.has_lost_notices => {
                    let facts = reader.netlink.interfaces_and_addresses()?;
                    reader.has_lost_notices = false;
                    self.update(|host| host.replace(facts));
                }
                Ok(None) => return Ok(()),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    reader.has_lost_notices = true;
                }
                Err(error) => return Err(error),
            }
        }
    }

    fn apply(&self, fact: Fact) {
        self.update(|host| host.apply(fact));
    }

    fn update(&self, update: impl FnOnce(&mut Host) -> Vec<Change>) {
        let changes = update(&mut lock(&self.host));
        for change in &changes {
            let subscribers: Vec<_> = lock(&self.subscribers).values().cloned().collect();
            subscribers.iter().for_each(|subscriber| shielded(|| subscriber(change)));
        }
    }
}

/// A subscriber's place with a [`Monitor`].
#[derive(Debug)]
#[must_use = "dropping a subscription ends it"]
pub struct Subscription {
    monitor: Monitor,
    id: u64,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        // Dropped with no lock held, since it may own other subscriptions.
        let subscriber = lock(&self.monitor.shared.subscribers).remove(&self.id);
        drop(subscriber);
    }
}
