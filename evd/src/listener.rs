//! Listening for connections, and answering them.

use std::{
    fmt,
    sync::{Arc, Weak},
};

use crate::{
    Address, Endpoint, Error, Evd, Quantity, Refused, Result, Stream,
    adapter::AdapterCore,
    connection::Role,
    dispatch::{Body, Port, Traits},
    event::Origin,
    progress::{Aftermath, LaneCore},
    provider::{ConnectRequest, ListenerKey},
    sync::Mutex,
};

/// Describes a [`Listener`].
#[must_use = "call `listen` to start listening"]
pub struct ListenerBuilder<'a> {
    lane: &'a Arc<LaneCore>,
    evd: &'a Evd,
    token: u64,
    backlog: usize,
}

impl<'a> ListenerBuilder<'a> {
    pub(crate) fn new(lane: &'a Arc<LaneCore>, evd: &'a Evd) -> Self {
        Self { lane, evd, token: 0, backlog: 1024 }
    }

    /// The number that its [`Incoming`]s carry. The default is 0.
    pub fn token(mut self, token: u64) -> Self {
        self.token = token;
        self
    }

    /// How many requests may be unanswered, queued or not; more are refused. It is from 1 to
    /// [`Evd::MAX_CAPACITY`], and the default is 1024.
    pub fn backlog(mut self, backlog: usize) -> Self {
        self.backlog = backlog;
        self
    }

    /// Starts listening on `qualifier`, or on any free one if that is 0.
    ///
    /// # Errors
    ///
    /// [`Error::QualifierInUse`], [`Error::OutOfRange`], [`Error::Closed`], or a lack of resources.
    pub fn listen(self, qualifier: u64) -> Result<Listener> {
        let Self { lane, evd, token, backlog } = self;
        Quantity::Backlog.check(backlog, 1, Evd::MAX_CAPACITY)?;
        let port =
            Port::new(evd, Traits::new(Origin::without_endpoint(token), Arc::downgrade(lane)));
        let stream = port.stream();
        let (key, qualifier) = lane.with(|state| {
            let vacant = state.context.listeners.vacant_entry();
            let key = ListenerKey(vacant.key() as u32);
            let qualifier = state.driver.listen(key, qualifier)?;
            vacant.insert(Listening {
                port,
                backlog,
                identity: Arc::new(Identity { token, qualifier }),
            });
            Ok::<_, Error>((key, qualifier))
        })?;
        tracing::debug!(qualifier, "listening");
        Ok(Listener { lane: lane.clone(), key, qualifier, stream })
    }
}

impl fmt::Debug for ListenerBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ListenerBuilder").finish_non_exhaustive()
    }
}

/// Turns peers' connects into [`Incoming`] events.
///
/// # Drop
///
/// Dropping stops listening. Requests that it has reported can still be answered.
#[must_use = "it stops listening when it is dropped"]
pub struct Listener {
    lane: Arc<LaneCore>,
    key: ListenerKey,
    qualifier: u64,
    stream: Stream,
}

impl Listener {
    /// The qualifier that peers connect to.
    pub fn qualifier(&self) -> u64 {
        self.qualifier
    }

    /// Its stream of incoming connections.
    pub fn stream(&self) -> Stream {
        self.stream.clone()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.lane.with(|state| {
            if state.context.listeners.try_remove(self.key.0 as usize).is_some() {
                state.driver.unlisten(self.key);
            }
        });
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Listener({})", self.qualifier)
    }
}

/// A listener's state inside its lane.
pub(crate) struct Listening {
    port: Port,
    backlog: usize,
    /// Each unanswered request holds a reference, so the count is the backlog in use.
    identity: Arc<Identity>,
}

struct Identity {
    token: u64,
    qualifier: u64,
}

impl Listening {
    pub(crate) fn offer(
        &mut self,
        request: Box<dyn ConnectRequest>,
        peer: (Address, u64),
        private_data: &[u8],
        adapter: &Arc<AdapterCore>,
        after: &mut Aftermath,
    ) {
        if Arc::strong_count(&self.identity) > self.backlog {
            tracing::debug!(peer = %peer.0, backlog = self.backlog, "refused: the backlog is full");
            return after.discard(request);
        }
        let incoming = Incoming(Box::new(Request {
            listener: self.identity.clone(),
            answer: Mutex::new(Some(request)),
            peer,
            private_data: private_data.into(),
            reject_limit: adapter.info.limits.reject_data,
            adapter: Arc::downgrade(adapter),
        }));
        self.port.push_one(Body::Incoming(incoming), after);
    }
}

/// A peer's request to connect.
///
/// # Drop
///
/// Dropping rejects it, with no private data.
pub struct Incoming(Box<Request>);

struct Request {
    listener: Arc<Identity>,
    /// `None` once answered. The mutex only makes events `Sync`.
    answer: Mutex<Option<Box<dyn ConnectRequest>>>,
    peer: (Address, u64),
    private_data: Box<[u8]>,
    reject_limit: usize,
    adapter: Weak<AdapterCore>,
}

impl Incoming {
    /// The listener's token.
    pub fn token(&self) -> u64 {
        self.0.listener.token
    }

    /// The listener's qualifier.
    pub fn qualifier(&self) -> u64 {
        self.0.listener.qualifier
    }

    /// The peer's address and qualifier, as the peer claims them.
    pub fn peer(&self) -> (Address, u64) {
        self.0.peer
    }

    /// What the peer sent with its connect.
    pub fn private_data(&self) -> &[u8] {
        &self.0.private_data
    }

    /// Accepts it on an unconnected endpoint of any lane of the same adapter. The outcome is a
    /// connection event of that endpoint.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] for too much private data, [`Error::WrongState`], or
    /// [`Error::InvalidArgument`] for another adapter's endpoint. Nothing has changed then.
    pub fn accept(self, endpoint: &Endpoint, private_data: &[u8]) -> Result<(), Refused<Self>> {
        self.try_accept(endpoint, private_data).map_err(|error| Refused::new(error, self))
    }

    fn try_accept(&self, endpoint: &Endpoint, private_data: &[u8]) -> Result<()> {
        let adapter = &endpoint.lane.adapter;
        if Arc::as_ptr(adapter) != self.0.adapter.as_ptr() {
            return Err(Error::InvalidArgument("the endpoint belongs to another adapter"));
        }
        Quantity::PrivateData.check(private_data.len(), 0, adapter.info.limits.accept_data)?;
        endpoint.begin(Role::Accepting, self.peer(), |driver, context| {
            if let Some(request) = self.0.answer.lock().take() {
                driver.accept(context, endpoint.key, request, private_data);
            }
            Ok(())
        })
    }

    /// Turns it away as a full backlog would: the peer sees it refused, not rejected.
    pub fn refuse(self) {
        let request = self.0.answer.lock().take();
        drop(request);
    }

    /// Rejects it, telling the peer why.
    ///
    /// # Errors
    ///
    /// [`Error::OutOfRange`] for too much private data. Nothing has changed then.
    pub fn reject(self, private_data: &[u8]) -> Result<(), Refused<Self>> {
        match Quantity::PrivateData.check(private_data.len(), 0, self.0.reject_limit) {
            Ok(_) => self.0.reject(private_data),
            Err(error) => return Err(Refused::new(error, self)),
        }
        Ok(())
    }
}

impl Request {
    fn reject(&self, private_data: &[u8]) {
        let request = self.answer.lock().take();
        request.into_iter().for_each(|request| request.reject(private_data));
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.reject(&[]);
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Incoming(from {} to {})", self.0.peer.0, self.qualifier())
    }
}
