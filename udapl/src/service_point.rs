//! Public, reserved and common service points.

use std::sync::{Arc, OnceLock};

use dapl::{Incoming, Listener};
use parking_lot::Mutex;

use crate::{
    abi::*,
    address::{StoredAddress, port},
    boundary::{In, Out, Pointer},
    cr::{Request, Target},
    ep::{Ep, Reservation},
    evd::Evd,
    event::Note,
    failure::{Failure, Result},
    handle::Handle,
    hazard::Ref,
    ia::Ia,
    object::{Any, Held, Kind, Object, table},
};

pub(crate) struct ServicePoint {
    flavour: Flavour,
    qualifier: OnceLock<u64>,
    evd: Handle,
    state: Mutex<State>,
}

enum Flavour {
    Public { flags: u32 },
    Reserved { ep: Handle },
    Common { comm: Comm, address: StoredAddress },
}

#[derive(Default)]
struct State {
    /// `None` once it is freed, or is a reserved one that has had its request.
    listener: Option<Listener>,
    reservation: Option<Reservation>,
    evd: Option<Held<Evd>>,
}

impl Kind for ServicePoint {
    const INVALID: u32 = INVALID_HANDLE1;
    table!(ServicePoint);

    fn handle_type(&self) -> u32 {
        match self.flavour {
            Flavour::Public { .. } => HANDLE_TYPE_PSP,
            Flavour::Reserved { .. } => HANDLE_TYPE_RSP,
            Flavour::Common { .. } => HANDLE_TYPE_CSP,
        }
    }

    fn release(point: &Object<Self>) {
        *point.state.lock() = State::default();
    }
}

impl ServicePoint {
    /// Listens on `qualifier`, or on any that is free.
    fn create(
        ia: &Arc<Ia>,
        qualifier: Option<u64>,
        evd: Handle,
        flavour: Flavour,
    ) -> Result<Arc<Object<Self>>> {
        if qualifier == Some(0) {
            return Err(Failure::argument(2));
        }
        let held = Evd::hold(evd, EVD_CR_FLAG, INVALID_HANDLE_EVD_CR)?;
        let (reservation, backlog) = match flavour {
            Flavour::Reserved { ep } => (Some(Ep::get_in(ia, ep)?.reserve()?), 1),
            _ => (None, held.queue.capacity()),
        };
        let state = Mutex::new(State { listener: None, reservation, evd: Some(held) });
        let point = Object::create(ia, |_, _| {
            Ok(Self { flavour, qualifier: OnceLock::new(), evd, state })
        })?;
        point.listen(qualifier, backlog).inspect_err(|_| point.destroy())?;
        Ok(point)
    }

    /// Gives `incoming` to whichever service point of `ia` listens on `qualifier`, if any.
    pub(crate) fn hand_to(ia: &Ia, qualifier: u64, incoming: &mut Option<Incoming>) {
        let points = ia.handles().into_iter().filter_map(|handle| Self::get(handle).ok());
        points.filter(|point| point.qualifier() == qualifier).for_each(|it| it.offer(incoming));
    }

    fn qualifier(&self) -> u64 {
        self.qualifier.get().copied().unwrap_or(0)
    }

    fn get_as(handle: Handle, handle_type: u32) -> Result<Ref<Object<Self>>> {
        let point = Self::get(handle).ok().filter(|point| point.handle_type() == handle_type);
        point.ok_or(Failure::handle(match handle_type {
            HANDLE_TYPE_PSP => INVALID_HANDLE_PSP,
            HANDLE_TYPE_RSP => INVALID_HANDLE_RSP,
            _ => INVALID_HANDLE_CSP,
        }))
    }
}

impl Object<ServicePoint> {
    fn listen(&self, qualifier: Option<u64>, backlog: usize) -> Result {
        // A request that comes at once waits for this lock.
        let mut state = self.state.lock();
        let builder = self.ia.adapter.listener(&self.ia.relay.queue).token(self.handle.token());
        let listener = builder.backlog(backlog).listen(qualifier.map_or(0, port))?;
        self.qualifier.get_or_init(|| qualifier.unwrap_or(listener.qualifier()));
        state.listener = Some(listener);
        Ok(())
    }

    /// Takes `incoming` and tells the consumer of it, if it is still listening.
    pub(crate) fn offer(&self, incoming: &mut Option<Incoming>) {
        let mut state = self.state.lock();
        let (Some(_), Some(evd)) = (&state.listener, state.evd.clone()) else { return };
        let Some(incoming) = incoming.take() else { return };
        let target = match (state.reservation.take(), &self.flavour) {
            (Some(reservation), _) => {
                state.listener = None;
                reservation.note_request();
                Target::Reserved(reservation)
            }
            (None, Flavour::Public { flags: PSP_PROVIDER_FLAG }) => Target::ToBeMade,
            (None, _) => Target::Consumers,
        };
        let (ia, point, qualifier) = (self.ia.clone(), self.handle, self.qualifier());
        evd.announce(Note::Request(Request { ia, point, qualifier, incoming, target }));
    }
}

fn public(flags: u32) -> Result<Flavour> {
    Failure::check_flags(flags, PSP_PROVIDER_FLAG, 4).map(|()| Flavour::Public { flags })
}

pub(crate) fn psp_create(
    ia: Handle,
    qualifier: u64,
    evd: Handle,
    flags: u32,
    mut handle: Out<Handle>,
) -> Result {
    let (ia, handle) = (Ia::get(ia)?, handle.required(5)?);
    handle.write(ServicePoint::create(&ia, Some(qualifier), evd, public(flags)?)?.handle);
    Ok(())
}

pub(crate) fn psp_create_any(
    ia: Handle,
    mut qualifier: Out<u64>,
    evd: Handle,
    flags: u32,
    mut handle: Out<Handle>,
) -> Result {
    let (ia, qualifier, handle) = (Ia::get(ia)?, qualifier.required(2)?, handle.required(5)?);
    let point = ServicePoint::create(&ia, None, evd, public(flags)?)?;
    qualifier.write(point.qualifier());
    handle.write(point.handle);
    Ok(())
}

pub(crate) fn rsp_create(
    ia: Handle,
    qualifier: u64,
    ep: Handle,
    evd: Handle,
    mut handle: Out<Handle>,
) -> Result {
    let (ia, handle) = (Ia::get(ia)?, handle.required(5)?);
    handle.write(ServicePoint::create(&ia, Some(qualifier), evd, Flavour::Reserved { ep })?.handle);
    Ok(())
}

pub(crate) fn csp_create(
    ia: Handle,
    comm: In<Comm>,
    address: In<libc::sa_family_t>,
    evd: Handle,
    mut handle: Out<Handle>,
) -> Result {
    let (ia, comm) = (Ia::get(ia)?, comm.required(2)?);
    let (socket, handle) = (address.socket_address(3)?, handle.required(5)?);
    if comm.r#type != libc::SOCK_STREAM {
        return Err(Failure::bare(COMM_NOT_SUPPORTED));
    }
    let own = ia.adapter.info().address;
    if !socket.ip().is_unspecified() && own != socket.into() {
        return Err(Failure::new(INVALID_ADDRESS, INVALID_ADDRESS_UNSUPPORTED));
    }
    let flavour = Flavour::Common { comm, address: StoredAddress::new(own, socket.port()) };
    handle.write(ServicePoint::create(&ia, Some(socket.port().into()), evd, flavour)?.handle);
    Ok(())
}

pub(crate) fn psp_query(psp: Handle, mask: u32, mut param: Out<PspParam>) -> Result {
    let psp = ServicePoint::get_as(psp, HANDLE_TYPE_PSP)?;
    if let Flavour::Public { flags } = psp.flavour {
        param.answer(mask, PSP_FIELD_ALL)?.write(PspParam {
            ia_handle: psp.ia.consumer_handle(),
            conn_qual: psp.qualifier(),
            evd_handle: psp.evd,
            psp_flags: flags,
        });
    }
    Ok(())
}

pub(crate) fn rsp_query(rsp: Handle, mask: u32, mut param: Out<RspParam>) -> Result {
    let rsp = ServicePoint::get_as(rsp, HANDLE_TYPE_RSP)?;
    if let Flavour::Reserved { ep } = rsp.flavour {
        param.answer(mask, RSP_FIELD_ALL)?.write(RspParam {
            ia_handle: rsp.ia.consumer_handle(),
            conn_qual: rsp.qualifier(),
            evd_handle: rsp.evd,
            ep_handle: ep,
        });
    }
    Ok(())
}

pub(crate) fn csp_query(csp: Handle, mask: u32, mut param: Out<CspParam>) -> Result {
    let csp = ServicePoint::get_as(csp, HANDLE_TYPE_CSP)?;
    if let Flavour::Common { comm, address } = &csp.flavour {
        param.answer(mask, CSP_FIELD_ALL)?.write(CspParam {
            ia_handle: csp.ia.consumer_handle(),
            comm: Pointer::to(comm),
            address_ptr: address.pointer(),
            evd_handle: csp.evd,
        });
    }
    Ok(())
}

pub(crate) fn psp_free(psp: Handle) -> Result {
    ServicePoint::get_as(psp, HANDLE_TYPE_PSP)?.free(NO_SUBTYPE)
}

pub(crate) fn rsp_free(rsp: Handle) -> Result {
    ServicePoint::get_as(rsp, HANDLE_TYPE_RSP)?.free(NO_SUBTYPE)
}

pub(crate) fn csp_free(csp: Handle) -> Result {
    ServicePoint::get_as(csp, HANDLE_TYPE_CSP)?.free(NO_SUBTYPE)
}
