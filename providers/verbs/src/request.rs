//! A peer's request to connect.

use std::{net::SocketAddr, sync::Arc};

use dapl_evd::{Error, Result, provider::ConnectRequest};

use crate::{
    device::Device,
    ffi::{Tag, cm},
};

/// It owns the new id, which keeps its event channel open, so it needs no listener or lane.
///
/// An answer fails only if the peer or the device has gone, and then nobody is waiting for it.
pub(crate) struct Request {
    /// `None` once answered.
    id: Option<cm::Id>,
    /// The most that the peer will make and take.
    reads: cm::Reads,
}

impl Request {
    pub(crate) fn new(id: cm::Id, reads: cm::Reads) -> Self {
        Self { id: Some(id), reads }
    }

    /// Who asks, if it is one that `device` can answer.
    pub(crate) fn peer(&self, device: &Device) -> Option<SocketAddr> {
        self.id.as_ref().filter(|id| device.context.serves(id))?.peer()
    }

    /// Moves its id to the lane that accepts it.
    pub(crate) fn assign(
        mut self,
        channel: &Arc<cm::Channel>,
        tag: Tag,
    ) -> Result<(cm::Id, SocketAddr, cm::Reads)> {
        let moved = self.id.iter_mut().try_for_each(|id| id.assign(channel, tag));
        moved.map_err(|error| Error::os("move the request to its lane", error))?;
        let parts = self.id.take().and_then(|id| id.peer().map(|peer| (id, peer, self.reads)));
        parts.ok_or(Error::Provider("a request was answered twice"))
    }
}

impl ConnectRequest for Request {
    fn reject(mut self: Box<Self>, private_data: &[u8]) {
        self.id.take().inspect(|id| _ = id.reject(private_data));
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.id.take().inspect(|id| _ = id.refuse());
    }
}
