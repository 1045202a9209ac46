//! The unit of progress, as consumers hold it.

use std::{sync::Arc, time::Duration};

use super::zone::Zone;
use crate::{
    data::{Counters, Error, Info, Origin, Result, opaque_debug},
    lane::{AdapterCounters, LaneCore},
    provider::{Context, Provider, Subscribers},
    queue::{DriveMode, FeedingLane, Lanes, Producer, StreamConfig},
    sync::{Mutex, ProcessBound},
    wait::{Evd, Helper, LaneList, block},
};

/// What the lanes of an adapter share.
pub(super) struct AdapterState {
    pub(super) info: Info,
    /// Tells it from every other adapter of the process.
    pub(super) serial: u64,
    pub(super) spin: Duration,
    /// Held while drivers are closed, so that a second close does not return before the first.
    pub(super) closing: Mutex<()>,
    pub(super) helper: Option<Helper>,
    pub(super) lanes: Arc<LaneList>,
    pub(super) counters: Arc<AdapterCounters>,
    pub(super) subscribers: Arc<Subscribers>,
    pub(super) zone: Zone,
    pub(super) provider: Arc<dyn Provider>,
}

/// Connections that are driven together: one completion queue, or one epoll set.
///
/// One thread at a time is inside a lane, so a server that scales makes one for each worker. Lanes
/// share their adapter's memory. Waiting on an EVD drives the lanes that feed it, so few programs
/// call [`poll`](Self::poll) or [`run_for`](Self::run_for) themselves.
#[derive(Clone)]
pub struct Lane {
    pub(super) core: Arc<LaneCore>,
    pub(super) adapter: Arc<ProcessBound<AdapterState>>,
}

opaque_debug!(Lane);

impl Lane {
    pub(super) fn open(
        adapter: &Arc<ProcessBound<AdapterState>>,
        vector: Option<usize>,
    ) -> Result<Self> {
        let context = Context::new(adapter.subscribers.clone());
        let reporter = adapter.counters.add_lane();
        let inbox = adapter.helper.as_ref().map(Helper::inbox);
        let driver = |waker| match vector {
            Some(vector) => adapter.provider.open_lane_on_vector(waker, vector),
            None => adapter.provider.open_lane(waker),
        };
        let open = |key| {
            LaneCore::open(adapter.clone(), driver, context, reporter, (inbox, key), adapter.spin)
        };
        let core = adapter.lanes.add(open)?;
        core.hand_over();
        Ok(Self { core, adapter: adapter.clone() })
    }

    /// A plain stream that this lane feeds.
    pub(super) fn stream_config(&self, origin: Origin) -> StreamConfig {
        let lane = Arc::downgrade(&self.core);
        StreamConfig { origin, lane: Some(lane), unsignalled: false, shared: None }
    }

    /// Opens such a stream, of no endpoint, and routes it to `evd`.
    pub(super) fn producer(&self, evd: &Evd, token: u64) -> Result<Producer> {
        self.core.check_process()?;
        Producer::new(&evd.queue, self.stream_config(Origin::without_endpoint(token)))
    }

    /// The same, for a call that has no error to give. If need be, the EVD's consumers do not drive
    /// this lane.
    pub(super) fn producer_or_unfed(&self, evd: &Evd, token: u64) -> Producer {
        self.producer(evd, token).unwrap_or_else(|error| {
            // A forked child may have inherited the log's lock.
            if !matches!(error, Error::Forked) {
                tracing::error!(
                    target: "dapl::dispatch",
                    cause = format_args!("{error:#}"),
                    "the consumers of a new stream will not drive its lane"
                );
            }
            Producer::without_lane(&evd.queue, Origin::without_endpoint(token))
        })
    }

    /// Drives the lane once and runs the upcalls that are due, unless another thread is doing so:
    /// one such call in 256 waits its turn. It never waits for events, and returns whether anything happened.
    #[inline]
    pub fn poll(&self) -> bool {
        self.core.check_process().is_ok() && self.core.drive(DriveMode::Poll)
    }

    /// Drives the lane for a while, sleeping whenever it is idle.
    ///
    /// # Errors
    ///
    /// [`Error::InUpcall`].
    pub fn run_for(&self, time: Duration) -> Result<()> {
        self.core.check_process()?;
        match block(&Lanes::One(self.core.clone()), None, Some(time), |_| {}, || None) {
            Err(Error::TimedOut) => Ok(()),
            other => other,
        }
    }

    /// Its counters, over all the endpoints that it has had. Any thread may ask, in an upcall too.
    ///
    /// The lane goes on working meanwhile: it is locked for only a few endpoints at a time.
    pub fn counters(&self) -> Counters {
        self.core.check_process().map(|()| self.core.report_counters()).unwrap_or_default()
    }

    /// Lets the helper thread take the lane now, rather than a millisecond after it was last
    /// driven. Call it before spinning on memory that a peer writes.
    pub fn hand_over(&self) {
        self.core.hand_over();
    }
}
