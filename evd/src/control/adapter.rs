//! An opened provider.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    closing,
    endpoint_builder::EndpointBuilder,
    lane::{AdapterState, Lane},
    listener::{Listener, ListenerBuilder},
    shared_queue::SharedQueueBuilder,
    user_stream::UserStream,
    zone::Zone,
};
use crate::{
    data::{
        AsyncKind, Capabilities, Counters, Info, MAX_MESSAGE_SIZE, Result, memory::Pool,
        opaque_debug,
    },
    provider::{AsyncStream, Provider, Subscribers},
    queue::Stream,
    sync::{Mutex, ProcessBound},
    wait::{DEFAULT_SPIN, Evd, Helper},
};

/// Who keeps an adapter's connections moving when no thread is waiting on them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Progress {
    /// One helper thread takes over any lane that no consumer has driven for about a millisecond.
    /// So peers' reads, writes and disconnects are served while the program computes. Where the
    /// device [does that](crate::Capabilities::OFFLOADS), it may take 32 ms after a long spell of polling.
    #[default]
    Automatic,
    /// There is no thread. Nothing happens on a lane unless the program waits on or polls it, or
    /// an EVD that it feeds.
    Manual,
}

/// Describes an [`Adapter`].
#[must_use = "call `open` to open the adapter"]
pub struct AdapterBuilder {
    provider: Arc<dyn Provider>,
    progress: Progress,
    spin: Duration,
}

opaque_debug!(AdapterBuilder, Subscription);

impl AdapterBuilder {
    /// Chooses whether there is a helper thread.
    pub fn progress(mut self, progress: Progress) -> Self {
        self.progress = progress;
        self
    }

    /// Sets how long a thread that waits on its lanes may poll, after the last sign of traffic,
    /// before it sleeps. The default is 100 µs, and zero never spins.
    ///
    /// A thread whose spins keep ending in a sleep, as they do when its peer needs the same CPU,
    /// sleeps at once, and spins only now and then to see whether that has changed.
    pub fn spin(mut self, spin: Duration) -> Self {
        self.spin = spin;
        self
    }

    /// Opens the adapter, with one lane and one zone.
    ///
    /// # Errors
    ///
    /// Whatever the provider lacks, or a lack of descriptors or threads.
    pub fn open(self) -> Result<Adapter> {
        static OPENED: AtomicU64 = AtomicU64::new(0);
        let Self { provider, progress, spin } = self;
        let mut info = provider.info();
        info.limits.message_size = info.limits.message_size.min(MAX_MESSAGE_SIZE);
        if info.capabilities.contains(Capabilities::DELIVERY) {
            info.capabilities |= Capabilities::CONFIRMATION;
        }
        let lanes = Arc::default();
        let zone = Zone::new(&provider, info.capabilities, &lanes)?;
        let helper =
            (progress == Progress::Automatic).then(|| Helper::spawn(&lanes, &info)).transpose()?;
        let subscribers =
            Arc::new(Subscribers { adapter: info.name.as_str().into(), streams: Mutex::default() });
        let serial = OPENED.fetch_add(1, Relaxed);
        let state = AdapterState {
            info,
            serial,
            spin,
            closing: Mutex::default(),
            helper,
            lanes,
            counters: Arc::default(),
            subscribers,
            zone,
            provider,
        };
        Ok(Adapter { lane: Lane::open(&Arc::new(ProcessBound::new(state)), None)? })
    }
}

/// An opened provider: the source of endpoints, listeners and registered memory.
///
/// Clones share it. What is made from it keeps it open, so handles can be dropped in any order.
///
/// # Fork
///
/// In a forked child, it and everything made from it give [`Error::Forked`](crate::Error::Forked),
/// or do nothing where a call has no error. Dropping them does nothing to the parent. The child can
/// open adapters of its own.
#[derive(Clone)]
pub struct Adapter {
    lane: Lane,
}

impl Adapter {
    /// Starts to describe an adapter over `provider`.
    pub fn builder(provider: impl Provider) -> AdapterBuilder {
        AdapterBuilder {
            provider: Arc::new(provider),
            progress: Progress::default(),
            spin: DEFAULT_SPIN,
        }
    }

    fn state(&self) -> &AdapterState {
        &self.lane.adapter
    }

    /// Its name, address, limits and capabilities.
    pub fn info(&self) -> &Info {
        &self.state().info
    }

    /// Whether it has a helper thread.
    pub fn progress(&self) -> Progress {
        if self.state().helper.is_some() { Progress::Automatic } else { Progress::Manual }
    }

    /// Its counters, over all the lanes that it has had. It asks each in turn, as
    /// [`Lane::counters`] does.
    pub fn counters(&self) -> Counters {
        if self.lane.core.check_process().is_err() {
            return Counters::default();
        }
        for lane in self.state().lanes.all() {
            lane.report_counters();
        }
        self.state().counters.sum()
    }

    /// Its first lane.
    pub fn lane(&self) -> &Lane {
        &self.lane
    }

    /// Opens another lane, as a thread-per-core server does for each worker.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`](crate::Error::Closed), or a lack of resources.
    pub fn new_lane(&self) -> Result<Lane> {
        self.open_lane(None)
    }

    /// Opens another lane, whose interrupts come by this completion vector of an RDMA device, and so
    /// to the CPU that serves it. Other adapters have no vectors, and open an ordinary lane.
    ///
    /// # Errors
    ///
    /// As [`new_lane`](Self::new_lane), or [`Error::InvalidSetting`](crate::Error::InvalidSetting),
    /// which says how many vectors the device has.
    pub fn new_lane_on_vector(&self, vector: usize) -> Result<Lane> {
        self.open_lane(Some(vector))
    }

    fn open_lane(&self, vector: Option<usize>) -> Result<Lane> {
        self.lane.core.check_process()?;
        Lane::open(&self.lane.adapter, vector)
    }

    /// Its default protection zone.
    pub fn zone(&self) -> &Zone {
        &self.state().zone
    }

    /// Opens another protection zone.
    ///
    /// # Errors
    ///
    /// An error of the device.
    pub fn new_zone(&self) -> Result<Zone> {
        self.lane.core.check_process()?;
        Zone::new(&self.state().provider, self.info().capabilities, &self.state().lanes)
    }

    /// `count` buffers of `size` bytes in the default zone.
    ///
    /// # Errors
    ///
    /// As [`Zone::pool`].
    pub fn pool(&self, count: usize, size: usize) -> Result<Pool> {
        self.zone().pool(count, size)
    }

    /// Starts to describe an endpoint on the first lane, with all its streams routed to `evd`.
    pub fn endpoint<'a>(&'a self, evd: &'a Evd) -> EndpointBuilder<'a> {
        self.lane.endpoint(evd)
    }

    /// Starts to describe a listener on the first lane, routed to `evd`.
    pub fn listener<'a>(&'a self, evd: &'a Evd) -> ListenerBuilder<'a> {
        self.lane.listener(evd)
    }

    /// Listens on `qualifier` with the default choices.
    ///
    /// # Errors
    ///
    /// As [`ListenerBuilder::listen`].
    pub fn listen(&self, qualifier: u64, evd: &Evd) -> Result<Listener> {
        self.listener(evd).listen(qualifier)
    }

    /// Starts to describe a shared receive queue, with its own async events routed to `evd`.
    pub fn shared_queue<'a>(&'a self, evd: &'a Evd) -> SharedQueueBuilder<'a> {
        SharedQueueBuilder::new(&self.lane, evd)
    }

    /// Routes the adapter's own async events, such as a port going down, to `evd` with `token`.
    ///
    /// If that would be [too many descriptors](crate::Error::TooManyDescriptors) on the first lane,
    /// they come only while something else drives that lane.
    pub fn subscribe(&self, evd: &Evd, token: u64) -> Subscription {
        let producer = self.lane.producer_or_unfed(evd, token);
        let (stream, subscribers) = (producer.stream(), &self.state().subscribers.streams);
        let add = |()| subscribers.lock().insert(AsyncStream::new(Box::new(producer)));
        let key = self.lane.core.check_process().map(add).ok();
        Subscription { adapter: self.clone(), key, stream }
    }

    /// Opens a stream of the program's own events on the first lane, routed to `evd` with `token`.
    pub fn user_stream(&self, evd: &Evd, token: u64) -> UserStream {
        self.lane.user_stream(evd, token)
    }

    /// Closes it for all clones. Every endpoint gets its flushes and its final event, each listener
    /// and subscription gets [`AsyncKind::AdapterClosed`], and the helper thread has ended when this
    /// returns.
    ///
    /// Where a send can succeed before it has left, as on tcp, this first waits until each peer's host
    /// has all such sends, for at most the endpoint's disconnect timeout. So the process may exit
    /// next. It does not wait inside an upcall, or for a peer in this process.
    pub fn close(&self) {
        let state = self.state();
        if self.lane.core.check_process().is_err() {
            return;
        }
        if state.lanes.close() {
            self.lane.core.with(|lane| lane.context.report(AsyncKind::AdapterClosed, 0));
        }
        if let Some(helper) = &state.helper {
            helper.stop();
        }
        closing::close_lanes(state);
    }
}

impl fmt::Debug for Adapter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Adapter({})", self.info().name)
    }
}

/// Routes an adapter's async events to an EVD until it is dropped.
#[must_use = "the events stop when this is dropped"]
pub struct Subscription {
    adapter: Adapter,
    /// `None` if it was made in a forked child.
    key: Option<usize>,
    stream: Stream,
}

impl Subscription {
    /// Its stream.
    pub fn stream(&self) -> Stream {
        self.stream.clone()
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        if let (Some(key), Ok(())) = (self.key, self.adapter.lane.core.check_process()) {
            let stream = self.adapter.state().subscribers.streams.lock().remove(key);
            drop(stream);
        }
    }
}
