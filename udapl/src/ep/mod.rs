//! Endpoints.
//!
//! A DAT endpoint can be modified, reset and connected again, and learns its timeout only when it
//! connects. A [`dapl::Endpoint`] serves one connection, so each attempt builds its own, and
//! receives that are posted earlier wait here until then.

mod config;
mod connection;
mod post;
mod reservation;

use std::sync::Arc;

use dapl::{Disconnect, Endpoint, StreamKind};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use self::{
    config::Config,
    connection::{Dial, Farewell},
    post::Waiting,
};
pub(crate) use self::{
    connection::{common_connect, connect, disconnect, dup_connect, reset},
    post::{
        Action, COMPLETION_FLAGS, post_rdma_read, post_rdma_read_to_rmr, post_rdma_write,
        post_recv, post_send, post_send_with_invalidate,
    },
    reservation::Reservation,
};
use crate::{
    abi::*,
    address::StoredAddress,
    boundary::{In, Out},
    evd::Accept,
    failure::{Failure, Result, count},
    handle::Handle,
    ia::Ia,
    object::{Kind, Object, handle_of, table},
    srq::Srq,
};

pub(crate) struct Ep {
    /// `None` once it is freed.
    state: Mutex<Option<State>>,
}

struct State {
    phase: Phase,
    config: Config,
    /// The latest attempt or connection, until a reset.
    connection: Option<Endpoint>,
    /// Whether the consumer was told that it is established.
    established: bool,
    /// Set while a connect that finds no listener would be tried again.
    dial: Option<Dial>,
    accept: Option<Accept>,
    farewell: Option<Farewell>,
    /// Posts that are flushed from here if the connection ends: all of them until it is
    /// established, and after that those that came too late for it.
    waiting: Vec<Waiting>,
    /// Each completion that is announced from here holds a reference, so that they are bounded.
    slots: Arc<()>,
    local_qualifier: u64,
    remote_qualifier: u64,
    remote_address: StoredAddress,
    /// What the last connection event points to.
    private_data: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Unconnected,
    /// A reserved service point waits for its request.
    Reserved,
    /// That request has come.
    Passive,
    /// The provider made the endpoint for a request.
    Tentative,
    Connecting,
    Accepting,
    Connected,
    Disconnecting(Disconnect),
    Disconnected,
}

impl Phase {
    /// DAT's state, and the subtype that says that a call is not allowed in it.
    fn numbers(self) -> (u32, u32) {
        match self {
            Self::Unconnected => (EP_STATE_UNCONNECTED, INVALID_STATE_EP_UNCONNECTED),
            Self::Reserved => (EP_STATE_RESERVED, INVALID_STATE_EP_RESERVED),
            Self::Passive => {
                (EP_STATE_PASSIVE_CONNECTION_PENDING, INVALID_STATE_EP_PASSCONNPENDING)
            }
            Self::Tentative => {
                (EP_STATE_TENTATIVE_CONNECTION_PENDING, INVALID_STATE_EP_TENTCONNPENDING)
            }
            Self::Connecting => {
                (EP_STATE_ACTIVE_CONNECTION_PENDING, INVALID_STATE_EP_ACTCONNPENDING)
            }
            Self::Accepting => (EP_STATE_COMPLETION_PENDING, INVALID_STATE_EP_COMPLPENDING),
            Self::Connected => (EP_STATE_CONNECTED, INVALID_STATE_EP_CONNECTED),
            Self::Disconnecting(_) => (EP_STATE_DISCONNECT_PENDING, INVALID_STATE_EP_DISCPENDING),
            Self::Disconnected => (EP_STATE_DISCONNECTED, INVALID_STATE_EP_DISCONNECTED),
        }
    }

    fn refusal(self) -> Failure {
        Failure::state(self.numbers().1)
    }

    fn require(self, needed: Self) -> Result {
        if self == needed { Ok(()) } else { Err(self.refusal()) }
    }
}

impl Kind for Ep {
    const INVALID: u32 = INVALID_HANDLE_EP;
    table!(Ep);

    fn handle_type(&self) -> u32 {
        HANDLE_TYPE_EP
    }

    fn release(ep: &Object<Self>) {
        let state = ep.state.lock().take();
        state.inspect(|state| state.abandon(&ep.ia));
    }
}

impl Ep {
    fn create(ia: &Arc<Ia>, config: Config, phase: Phase) -> Result<Arc<Object<Self>>> {
        let state = State {
            phase,
            config,
            connection: None,
            established: false,
            dial: None,
            accept: None,
            farewell: None,
            waiting: Vec::new(),
            slots: Arc::default(),
            local_qualifier: 0,
            remote_qualifier: 0,
            remote_address: StoredAddress::new(std::net::Ipv4Addr::UNSPECIFIED.into(), 0),
            private_data: Vec::new(),
        };
        Object::create(ia, |_, _| Ok(Self { state: Mutex::new(Some(state)) }))
    }

    #[inline]
    fn lock(&self) -> Result<MappedMutexGuard<'_, State>> {
        MutexGuard::try_map(self.state.lock(), Option::as_mut)
            .map_err(|_| Failure::handle(Self::INVALID))
    }
}

impl State {
    /// How many posts of one stream have not ended, or have a completion that is not yet taken.
    fn outstanding(&self, stream: StreamKind) -> usize {
        let waiting = self.waiting.iter().filter(|post| post.stream() == stream).count();
        let connection = self.connection.as_ref().filter(|_| self.established);
        waiting + connection.map_or(0, |connection| connection.outstanding(stream))
    }
}

pub(crate) fn create(
    ia: Handle,
    pz: Handle,
    recv_evd: Handle,
    request_evd: Handle,
    connect_evd: Handle,
    attributes: In<EpAttr>,
    mut handle: Out<Handle>,
) -> Result {
    let (ia, handle) = (Ia::get(ia)?, handle.required(7)?);
    let evds = [recv_evd, request_evd, connect_evd];
    let config = Config::new(&ia, Some(pz), evds, None, attributes.optional(), 6)?;
    handle.write(Ep::create(&ia, config, Phase::Unconnected)?.handle);
    Ok(())
}

#[allow(clippy::too_many_arguments, reason = "they are DAT's")]
pub(crate) fn create_with_srq(
    ia: Handle,
    pz: Handle,
    recv_evd: Handle,
    request_evd: Handle,
    connect_evd: Handle,
    srq: Handle,
    attributes: In<EpAttr>,
    mut handle: Out<Handle>,
) -> Result {
    let (ia, handle) = (Ia::get(ia)?, handle.required(8)?);
    let (evds, srq) = ([recv_evd, request_evd, connect_evd], Srq::get_in(&ia, srq)?.hold()?);
    let config = Config::new(&ia, Some(pz), evds, Some(srq), attributes.optional(), 7)?;
    handle.write(Ep::create(&ia, config, Phase::Unconnected)?.handle);
    Ok(())
}

pub(crate) fn query(ep: Handle, mask: u64, mut param: Out<EpParam>) -> Result {
    let ep = Ep::get(ep)?;
    Failure::check_flags(mask, EP_FIELD_ALL, 2)?;
    let state = ep.lock()?;
    let Config { pz, recv_evd, request_evd, connect_evd, srq, attributes, .. } = &state.config;
    param.required(3)?.write(EpParam {
        ia_handle: ep.ia.consumer_handle(),
        ep_state: state.phase.numbers().0,
        comm: ep.ia.address.comm(),
        local_ia_address_ptr: ep.ia.address.pointer(),
        local_port_qual: state.local_qualifier,
        remote_ia_address_ptr: state.remote_address.pointer(),
        remote_port_qual: state.remote_qualifier,
        pz_handle: handle_of(pz),
        recv_evd_handle: handle_of(recv_evd),
        request_evd_handle: handle_of(request_evd),
        connect_evd_handle: handle_of(connect_evd),
        srq_handle: handle_of(srq),
        ep_attr: *attributes,
    });
    Ok(())
}

pub(crate) fn modify(ep: Handle, mask: u64, param: In<EpParam>) -> Result {
    let (ep, param) = (Ep::get(ep)?, param.required(3)?);
    let mut state = ep.lock()?;
    match state.phase {
        Phase::Unconnected | Phase::Tentative => {}
        Phase::Reserved | Phase::Passive if mask & EP_FIELD_PZ_HANDLE == 0 => {}
        other => return Err(other.refusal()),
    }
    let State { config, waiting, .. } = &mut *state;
    config.modify(&ep.ia, mask, &param, waiting)
}

pub(crate) fn get_status(
    ep: Handle,
    phase: Out<u32>,
    recv_idle: Out<u32>,
    request_idle: Out<u32>,
) -> Result {
    let ep = Ep::get(ep)?;
    let state = ep.lock()?;
    phase.offer(state.phase.numbers().0);
    recv_idle.offer((state.outstanding(StreamKind::Receives) == 0).into());
    request_idle.offer((state.outstanding(StreamKind::Requests) == 0).into());
    Ok(())
}

/// Messages arrive in order, so the buffers that are allocated are also their span.
pub(crate) fn recv_query(ep: Handle, allocated: Out<i32>, span: Out<i32>) -> Result {
    let ep = Ep::get(ep)?;
    let state = ep.lock()?;
    let receives = match state.config.srq {
        Some(_) => VALUE_UNKNOWN,
        None => count(state.outstanding(StreamKind::Receives)),
    };
    allocated.offer(receives);
    span.offer(receives);
    Ok(())
}

/// An endpoint takes one shared buffer at a time, so there is no high watermark to set.
pub(crate) fn set_watermark(ep: Handle, soft: i32, hard: i32) -> Result {
    Ep::get(ep)?;
    if [soft, hard] == [WATERMARK_INFINITE; 2] { Ok(()) } else { Err(Failure::UNSUPPORTED) }
}

pub(crate) fn free(ep: Handle) -> Result {
    let ep = Ep::get(ep)?;
    let phase = ep.lock()?.phase;
    ep.free(phase.numbers().1)
}
