//! Protection zones.

use dapl::Zone;

use crate::{
    abi::*,
    boundary::Out,
    failure::Result,
    handle::Handle,
    ia::Ia,
    object::{Kind, Object, table},
};

pub(crate) struct Pz {
    pub(crate) zone: Zone,
}

impl Kind for Pz {
    const INVALID: u32 = INVALID_HANDLE_PZ;
    table!(Pz);

    fn handle_type(&self) -> u32 {
        HANDLE_TYPE_PZ
    }
}

pub(crate) fn create(ia: Handle, mut handle: Out<Handle>) -> Result {
    let (ia, handle) = (Ia::get(ia)?, handle.required(2)?);
    handle.write(Object::create(&ia, |_, _| Ok(Pz { zone: ia.adapter.new_zone()? }))?.handle);
    Ok(())
}

pub(crate) fn query(pz: Handle, mask: u32, mut param: Out<PzParam>) -> Result {
    let pz = Pz::get(pz)?;
    param.answer(mask, PZ_FIELD_ALL)?.write(PzParam { ia_handle: pz.ia.consumer_handle() });
    Ok(())
}

pub(crate) fn free(pz: Handle) -> Result {
    Pz::get(pz)?.free(INVALID_STATE_PZ_IN_USE)
}
