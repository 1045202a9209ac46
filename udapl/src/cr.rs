//! Connection requests.

use std::sync::Arc;

use dapl::{Incoming, Refused};
use parking_lot::Mutex;

use crate::{
    abi::*,
    address::StoredAddress,
    boundary::{In, Out, Pointer},
    ep::{Ep, Reservation},
    failure::{Failure, Result, count},
    handle::Handle,
    ia::Ia,
    object::{Any, Kind, Object, table},
    service_point::ServicePoint,
};

/// A request that is still in its EVD's queue. Dropping it rejects the peer.
pub(crate) struct Request {
    pub(crate) ia: Arc<Ia>,
    pub(crate) point: Handle,
    pub(crate) qualifier: u64,
    pub(crate) incoming: Incoming,
    pub(crate) target: Target,
}

/// The endpoint that a request is accepted on.
pub(crate) enum Target {
    /// Whichever the consumer names.
    Consumers,
    Reserved(Reservation),
    /// One that the provider makes.
    ToBeMade,
}

pub(crate) struct Cr {
    param: CrParam,
    qualifier: u64,
    _peer: StoredAddress,
    /// The consumer may edit it in place.
    _private_data: Vec<u8>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` once it is answered.
    incoming: Option<Incoming>,
    _reservation: Option<Reservation>,
}

impl Kind for Cr {
    const INVALID: u32 = INVALID_HANDLE_CR;
    table!(Cr);

    fn handle_type(&self) -> u32 {
        HANDLE_TYPE_CR
    }

    fn release(cr: &Object<Self>) {
        *cr.state.lock() = State::default();
    }
}

impl Request {
    /// Gives it a handle, as the consumer takes its event.
    pub(crate) fn deliver(self) -> Result<CrArrival> {
        let Self { ia, point, qualifier, incoming, target } = self;
        let reservation = match target {
            Target::Consumers => None,
            Target::Reserved(reservation) => Some(reservation),
            Target::ToBeMade => Some(Ep::tentative(&ia)?),
        };
        let (address, remote_port_qual) = incoming.peer();
        let (peer, mut private_data) =
            (StoredAddress::new(address, 0), incoming.private_data().to_vec());
        let param = CrParam {
            remote_ia_address_ptr: peer.pointer(),
            remote_port_qual,
            private_data_size: count(private_data.len()),
            private_data: Pointer::to_bytes(&mut private_data),
            local_ep_handle: reservation.as_ref().map_or(Handle::NULL, Reservation::ep),
        };
        let state = Mutex::new(State { incoming: Some(incoming), _reservation: reservation });
        let cr = Cr { param, qualifier, _peer: peer, _private_data: private_data, state };
        Ok(CrArrival {
            sp_handle: point,
            local_ia_address_ptr: ia.address.pointer(),
            conn_qual: qualifier,
            cr_handle: Object::create(&ia, |_, _| Ok(cr))?.handle,
            truncate_flag: false.into(),
        })
    }
}

impl Object<Cr> {
    /// Destroys the request if `answer` succeeds. If it fails, it must leave the request in place.
    fn conclude(&self, answer: impl FnOnce(&mut Option<Incoming>) -> Result) -> Result {
        let mut state = self.state.lock();
        if state.incoming.is_none() {
            return Err(Failure::handle(Cr::INVALID));
        }
        answer(&mut state.incoming)?;
        drop(state);
        self.destroy();
        Ok(())
    }
}

/// Takes the request out of `place` for `call`, and puts it back if that is refused.
pub(crate) fn spend(
    place: &mut Option<Incoming>,
    call: impl FnOnce(Incoming) -> dapl::Result<(), Refused<Incoming>>,
) -> Result {
    place.take().map_or(Ok(()), call).map_err(|refused| {
        let (error, incoming) = refused.into_parts();
        *place = Some(incoming);
        error.into()
    })
}

pub(crate) fn query(cr: Handle, mask: u32, mut param: Out<CrParam>) -> Result {
    let cr = Cr::get(cr)?;
    param.answer(mask, CR_FIELD_ALL)?.write(cr.param);
    Ok(())
}

pub(crate) fn accept(cr: Handle, ep: Handle, size: i32, private_data: In<u8>) -> Result {
    let cr = Cr::get(cr)?;
    let private_data = private_data.array(size, 3)?;
    let reserved = cr.param.local_ep_handle.non_null();
    if reserved.zip(ep.non_null()).is_some_and(|(reserved, named)| reserved != named) {
        return Err(Failure::handle(INVALID_HANDLE_EP));
    }
    let ep = Ep::get_in(&cr.ia, reserved.unwrap_or(ep))?;
    cr.conclude(|incoming| ep.accept(incoming, cr.qualifier, private_data, reserved.is_some()))
}

pub(crate) fn reject(cr: Handle, size: i32, private_data: In<u8>) -> Result {
    let (cr, private_data) = (Cr::get(cr)?, private_data.array(size, 2)?);
    cr.conclude(|incoming| spend(incoming, |incoming| incoming.reject(private_data)))
}

pub(crate) fn handoff(cr: Handle, qualifier: u64) -> Result {
    let cr = Cr::get(cr)?;
    cr.conclude(|incoming| {
        ServicePoint::hand_to(&cr.ia, qualifier, incoming);
        if incoming.is_none() { Ok(()) } else { Err(Failure::argument(2)) }
    })
}
