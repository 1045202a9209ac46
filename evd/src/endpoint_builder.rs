//! The choices that an endpoint is created with.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use crate::{
    Capabilities, Endpoint, EndpointId, Error, Evd, Quantity, Result, SharedQueue, StreamKind,
    Zone,
    connection::{Record, Signalling},
    dispatch::{Port, Traits},
    event::Origin,
    progress::LaneCore,
    provider::{ConnectionKey, Settings},
};

const DEFAULT_DEPTH: usize = 256;
const DEFAULT_SEGMENTS: usize = 4;
/// Timeouts are cut to this, so that a provider can add them to the clock without overflow.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// Describes an [`Endpoint`]. Defaults are lowered to the adapter's [`Limits`](crate::Limits).
#[derive(Clone)]
#[must_use = "call `build` to create the endpoint"]
pub struct EndpointBuilder<'a> {
    lane: &'a Arc<LaneCore>,
    routes: [&'a Evd; 4],
    zone: &'a Zone,
    shared: Option<&'a SharedQueue>,
    token: u64,
    settings: Settings,
    signalling: Signalling,
}

impl<'a> EndpointBuilder<'a> {
    pub(crate) fn new(lane: &'a Arc<LaneCore>, evd: &'a Evd) -> Self {
        let limits = &lane.adapter.info.limits;
        let depth = DEFAULT_DEPTH.min(limits.queue_depth);
        let settings = Settings {
            request_depth: depth,
            receive_depth: depth,
            segments: DEFAULT_SEGMENTS.min(limits.segments),
            read_depth: limits.read_depth,
            connect_timeout: Duration::from_secs(10),
            disconnect_timeout: Duration::from_secs(5),
        };
        let (zone, signalling) = (&lane.adapter.zone, Signalling::default());
        Self { lane, routes: [evd; 4], zone, shared: None, token: 0, settings, signalling }
    }

    /// The number that its events carry. The default is 0.
    pub fn token(mut self, token: u64) -> Self {
        self.token = token;
        self
    }

    /// Routes one of its streams to another EVD than the rest.
    pub fn route(mut self, kind: StreamKind, evd: &'a Evd) -> Self {
        self.routes[kind as usize] = evd;
        self
    }

    /// The zone whose memory it and its peer can use. The default is the adapter's.
    pub fn zone(mut self, zone: &'a Zone) -> Self {
        self.zone = zone;
        self
    }

    /// Takes its receives from `queue`, which must be of the same zone.
    pub fn shared_queue(mut self, queue: &'a SharedQueue) -> Self {
        self.shared = Some(queue);
        self
    }

    /// Slots for sends, writes, reads and atomics. The default is 256.
    pub fn request_depth(mut self, depth: usize) -> Self {
        self.settings.request_depth = depth;
        self
    }

    /// Slots for receives. The default is 256.
    pub fn receive_depth(mut self, depth: usize) -> Self {
        self.settings.receive_depth = depth;
        self
    }

    /// The most segments in one post. The default is 4.
    pub fn segments(mut self, segments: usize) -> Self {
        self.settings.segments = segments;
        self
    }

    /// The most reads and atomics in flight each way; more wait their turn. The default is the
    /// adapter's limit.
    pub fn read_depth(mut self, depth: usize) -> Self {
        self.settings.read_depth = depth;
        self
    }

    /// How long a connect or an accept may take. The default is 10 seconds.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.connect_timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// How long a disconnect may take, whatever the peer does. The default is 5 seconds.
    pub fn disconnect_timeout(mut self, timeout: Duration) -> Self {
        self.settings.disconnect_timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// Allows [`Flags::UNSIGNALLED`](crate::Flags::UNSIGNALLED) on its posts.
    pub fn unsignalled(mut self, allowed: bool) -> Self {
        self.signalling.unsignalled = allowed;
        self
    }

    /// Makes receives queue without waking anybody, unless the sender marked the message
    /// [`Flags::SOLICITED`](crate::Flags::SOLICITED).
    pub fn solicited_only(mut self, only: bool) -> Self {
        self.signalling.solicited_only = only;
        self
    }

    /// Creates the endpoint, unconnected.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`], [`Error::WrongZone`], [`Error::Unsupported`],
    /// [`Error::InvalidArgument`] for a connect timeout of zero, or [`Error::Closed`].
    pub fn build(mut self) -> Result<Endpoint> {
        self.check()?;
        let Self { lane, token, signalling, .. } = self;
        let (id, shared) = (EndpointId::fresh(), self.shared.map(SharedQueue::core));
        if shared.is_some() {
            self.settings.receive_depth = 0;
        }
        let ports = StreamKind::ALL.map(|kind| {
            let mut traits = Traits::new(Origin { endpoint: id, token }, Arc::downgrade(lane));
            if kind == StreamKind::Receives {
                traits.quiet = signalling.unsignalled || signalling.solicited_only;
                traits.shared = shared.as_ref().map(|shared| shared.slots.clone());
            }
            traits.quiet |= kind == StreamKind::Requests && signalling.unsignalled;
            Port::new(self.routes[kind as usize], traits)
        });
        let streams = ports.each_ref().map(Port::stream);
        let key = lane.with(|state| {
            if state.context.closed {
                return Err(Error::Closed);
            }
            let vacant = state.context.records.vacant_entry();
            let key = ConnectionKey(vacant.key() as u32);
            let zone = self.zone.clone();
            vacant.insert(Record::new((id, key), self.settings, signalling, ports, zone, shared));
            Ok(key)
        })?;
        Ok(Endpoint { lane: lane.clone(), key, id, token, streams, peer: OnceLock::new() })
    }

    fn check(&self) -> Result<()> {
        let (adapter, settings) = (&self.lane.adapter, &self.settings);
        let limits = &adapter.info.limits;
        Quantity::QueueDepth.check(settings.request_depth, 1, limits.queue_depth)?;
        Quantity::QueueDepth.check(settings.receive_depth, 1, limits.queue_depth)?;
        Quantity::Segments.check(settings.segments, 1, limits.segments)?;
        Quantity::ReadDepth.check(
            settings.read_depth,
            limits.read_depth.min(1),
            limits.read_depth,
        )?;
        if settings.connect_timeout.is_zero() {
            return Err(Error::InvalidArgument("the connect timeout must be above zero"));
        }
        if self.signalling.solicited_only {
            adapter.info.require(Capabilities::SOLICITED)?;
        }
        let foreign_queue = self.shared.is_some_and(|queue| queue.zone().id() != self.zone.id());
        if foreign_queue || !self.zone.belongs_to(&adapter.provider) {
            return Err(Error::WrongZone);
        }
        Ok(())
    }
}

impl std::fmt::Debug for EndpointBuilder<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("EndpointBuilder").field(&self.settings).finish_non_exhaustive()
    }
}
