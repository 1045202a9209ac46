//! How libdat2 loads us: one registration and one table of functions for each line of dat.conf.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char},
    sync::Arc,
};

use parking_lot::Mutex;

use crate::{
    abi::*,
    boundary::{Entry, In, Pointer, guard, libdat},
    cno, cr, ep, evd, extension,
    failure::{Failure, Result},
    handle::Handle,
    ia, lmr, object, pz, rmr, service_point, srq,
};

/// `DAT_PROVIDER`.
#[repr(C)]
pub(crate) struct Table {
    pub(crate) device_name: Pointer,
    extension: Pointer,
    pub(crate) slots: [Pointer; SLOT_NAMES.len()],
}

macro_rules! slots {
    ($($slot:ident: $function:path,)+) => {
        pub(crate) const SLOT_NAMES: &[&str] = &[$(stringify!($slot)),+];

        impl Table {
            /// Freed handles point to it for ever.
            pub(crate) fn leak(name: &CStr) -> &'static Self {
                let device_name = Pointer::to(Box::leak(Box::<CStr>::from(name)));
                let slots = [$($function.entry()),+];
                Box::leak(Box::new(Self { device_name, extension: Pointer::NULL, slots }))
            }
        }
    };
}

slots! {
    ia_open: ia::open,
    ia_query: ia::query,
    ia_close: ia::close,
    set_consumer_context: object::set_consumer_context,
    get_consumer_context: object::get_consumer_context,
    get_handle_type: object::get_handle_type,
    cno_create: cno::create,
    cno_modify_agent: cno::modify_agent,
    cno_query: cno::query,
    cno_free: cno::free,
    cno_wait: cno::wait,
    cr_query: cr::query,
    cr_accept: cr::accept,
    cr_reject: cr::reject,
    cr_handoff: cr::handoff,
    evd_create: evd::create,
    evd_query: evd::query,
    evd_modify_cno: evd::modify_cno,
    evd_enable: evd::enable,
    evd_disable: evd::disable,
    evd_wait: evd::wait,
    evd_resize: evd::resize,
    evd_post_se: evd::post_se,
    evd_dequeue: evd::dequeue,
    evd_free: evd::free,
    ep_create: ep::create,
    ep_query: ep::query,
    ep_modify: ep::modify,
    ep_connect: ep::connect,
    ep_dup_connect: ep::dup_connect,
    ep_disconnect: ep::disconnect,
    ep_post_send: ep::post_send,
    ep_post_recv: ep::post_recv,
    ep_post_rdma_read: ep::post_rdma_read,
    ep_post_rdma_write: ep::post_rdma_write,
    ep_get_status: ep::get_status,
    ep_free: ep::free,
    lmr_create: lmr::create,
    lmr_query: lmr::query,
    lmr_free: lmr::free,
    rmr_create: rmr::create,
    rmr_query: rmr::query,
    rmr_bind: rmr::bind,
    rmr_free: rmr::free,
    psp_create: service_point::psp_create,
    psp_query: service_point::psp_query,
    psp_free: service_point::psp_free,
    rsp_create: service_point::rsp_create,
    rsp_query: service_point::rsp_query,
    rsp_free: service_point::rsp_free,
    pz_create: pz::create,
    pz_query: pz::query,
    pz_free: pz::free,
    psp_create_any: service_point::psp_create_any,
    ep_reset: ep::reset,
    evd_set_unwaitable: evd::set_unwaitable,
    evd_clear_unwaitable: evd::clear_unwaitable,
    lmr_sync_rdma_read: lmr::sync,
    lmr_sync_rdma_write: lmr::sync,
    ep_create_with_srq: ep::create_with_srq,
    ep_recv_query: ep::recv_query,
    ep_set_watermark: ep::set_watermark,
    srq_create: srq::create,
    srq_free: srq::free,
    srq_post_recv: srq::post_recv,
    srq_query: srq::query,
    srq_resize: srq::resize,
    srq_set_lw: srq::set_lw,
    csp_create: service_point::csp_create,
    csp_query: service_point::csp_query,
    csp_free: service_point::csp_free,
    ep_common_connect: ep::common_connect,
    rmr_create_for_ep: rmr::create_for_ep,
    ep_post_send_with_invalidate: ep::post_send_with_invalidate,
    ep_post_rdma_read_to_rmr: ep::post_rdma_read_to_rmr,
    cno_fd_create: cno::fd_create,
    cno_trigger: cno::trigger,
    ia_ha_related: ia::ha_related,
    handle_extendedop: extension::operate,
}

/// One line of dat.conf.
pub(crate) struct Registration {
    pub(crate) info: ProviderInfo,
    /// The instance text, which names the adapter.
    pub(crate) adapter: String,
    pub(crate) table: &'static Table,
}

/// The latest line that libdat2 loaded under each name.
static REGISTRATIONS: Mutex<Vec<Arc<Registration>>> = Mutex::new(Vec::new());

impl Registration {
    pub(crate) fn find(name: &CStr) -> Result<Arc<Self>> {
        let registrations = REGISTRATIONS.lock();
        let found = registrations.iter().find(|it| name_in(&it.info) == name).cloned();
        found.ok_or(Failure::new(PROVIDER_NOT_FOUND, NAME_NOT_REGISTERED))
    }

    /// Calls `dat_registry_add_provider` or `dat_registry_remove_provider`.
    fn tell_registry(&self, function: &CStr) {
        // SAFETY: both functions have this type, and copy what they keep of `info`.
        let function = unsafe { libdat::<extern "C" fn(&Table, &ProviderInfo) -> u32>(function) };
        // Neither caller can return a failure. The open that follows reports a missing provider.
        function.map(|function| function(self.table, &self.info));
    }
}

fn name_in(info: &ProviderInfo) -> &CStr {
    CStr::from_bytes_until_nul(&info.ia_name).unwrap_or_default()
}

/// The small number that the consumer knows an adapter's handle by.
pub(crate) fn consumer_handle(ia: Handle) -> Handle {
    type Convert = extern "C" fn(Handle, &mut Handle) -> u32;
    let mut converted = ia;
    // SAFETY: the function has this type. It leaves a handle that it does not know alone.
    unsafe { libdat::<Convert>(c"dats_get_ia_handle") }.map(|convert| convert(ia, &mut converted));
    converted
}

/// Called before the first open of each name.
#[unsafe(no_mangle)]
extern "C" fn dat_provider_init(info: In<ProviderInfo>, instance: In<c_char>) {
    guard(|| {
        let info = info.required(1)?;
        let adapter = instance.text().unwrap_or_default().to_string_lossy().into_owned();
        let (name, mut registrations) = (name_in(&info), REGISTRATIONS.lock());
        let earlier = registrations.extract_if(.., |it| name_in(&it.info) == name).next();
        let table = earlier.map_or_else(|| Table::leak(name), |earlier| earlier.table);
        let registration = Arc::new(Registration { info, adapter, table });
        registration.tell_registry(c"dat_registry_add_provider");
        registrations.push(registration);
        Ok(())
    });
}

/// Called after the last close of each name. Every thread ended with its adapter.
#[unsafe(no_mangle)]
extern "C" fn dat_provider_fini(info: In<ProviderInfo>) {
    guard(|| {
        let registration = Registration::find(name_in(&info.required(1)?))?;
        registration.tell_registry(c"dat_registry_remove_provider");
        Ok(())
    });
}
