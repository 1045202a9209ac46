//! Data that overtakes the last message of InfiniBand's handshake.

#![allow(unsafe_code)]

use std::{
    ffi::{c_int, c_void},
    mem, ptr,
    sync::atomic::{AtomicBool, AtomicPtr, Ordering::SeqCst},
};

use dapl_evd::{Disconnect, EndpointId, Progress};
use dapl_verbs::Verbs;

use crate::rig::{Host, PATIENCE, run};

static WITHHOLDS_NEXT: AtomicBool = AtomicBool::new(false);
static WITHHELD: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());

/// Stands in front of librdmacm's call, which sends that message, to delay it as a network could.
#[unsafe(no_mangle)]
unsafe extern "C" fn rdma_establish(id: *mut c_void) -> c_int {
    if WITHHOLDS_NEXT.swap(false, SeqCst) {
        WITHHELD.store(id, SeqCst);
        return 0;
    }
    // SAFETY: librdmacm is loaded, and has this function with this type. The caller vouches for `id`.
    unsafe {
        let real = libc::dlsym(libc::RTLD_NEXT, c"rdma_establish".as_ptr());
        mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut c_void) -> c_int>(real)(id)
    }
}

fn open() -> Host {
    Host::over(Verbs::open("lab0").unwrap(), Progress::Manual, 32)
}

/// Connects, and sends without confirming. Returns the server's end the moment that it has the data.
fn overtake(client: &mut Host, server: &mut Host) -> EndpointId {
    WITHHOLDS_NEXT.store(true, SeqCst);
    let sender = client.dial(server.listener.qualifier());
    client.send(sender);
    // One wait then drives both adapters.
    let _driven = client.adapter.subscribe(&server.evd, 0);
    let request = server.request();
    // No timeout may say the goodbye in its place.
    let endpoint = server.adapter.endpoint(&server.evd).disconnect_timeout(10 * PATIENCE);
    let endpoint = server.adopt(endpoint.connect_timeout(PATIENCE).build().unwrap());
    request.accept(endpoint, &[]).unwrap();
    let id = endpoint.id();
    server.until(|host| host.established == 1);
    id
}

#[test]
#[ignore = "needs rdma-vm"]
fn a_disconnect_before_the_confirmation_reaches_the_peer() {
    // Outranks the kernel's workers, so that none runs between the data and the disconnect.
    run(&format!("chrt --fifo --pid 1 {}", rustix::thread::gettid().as_raw_nonzero()));
    // Twice, since the first time page faults give them their chance.
    for how in [Disconnect::Graceful, Disconnect::Abrupt].repeat(2) {
        let (mut client, mut server) = (open(), open());
        let id = overtake(&mut client, &mut server);
        server.endpoints[&id].0.disconnect(how);
        // SAFETY: the client has heard of no disconnect, so its id is alive.
        assert_eq!(unsafe { rdma_establish(WITHHELD.swap(ptr::null_mut(), SeqCst)) }, 0);
        let _driven = server.adapter.subscribe(&client.evd, 0);
        assert_eq!([client.ending(), server.ending()], ["disconnected"; 2], "{how:?}");
    }
    // The kernel logs an id that has waited ten seconds to be destroyed.
    run("! dmesg | grep cm_destroy_id");
}

#[test]
#[ignore = "needs rdma-vm"]
fn a_close_before_the_confirmation_is_a_disconnect() {
    let (mut client, mut server) = (open(), open());
    overtake(&mut client, &mut server);
    server.adapter.close();
    assert_eq!(client.ending(), "disconnected");
}
