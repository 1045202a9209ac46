//! Lets one process at a time choose service ids for a port.
//!
//! The administrator has no "set unless taken": two publishers that chose the same free id would
//! overwrite each other in silence. So they take turns, by holding a name in the abstract socket
//! namespace. That needs no file and no privilege, and the kernel frees it when its holder dies.

use std::io::{self, ErrorKind, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::Instant;

use crate::Gid;

/// Waits for the port's turn, which lasts until the socket is dropped.
pub(super) fn take(port: Gid, deadline: Instant) -> io::Result<UnixListener> {
    let name = SocketAddr::from_abstract_name(format!("dapl-ats/{port}"))?;
    loop {
        match UnixListener::bind_addr(&name) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            turn => return turn,
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(ErrorKind::TimedOut.into());
        }
        // The holder never accepts, so this read ends when its turn does.
        if let Ok(mut queue) = UnixStream::connect_addr(&name) {
            queue.set_read_timeout(Some(left))?;
            drop(queue.read(&mut [0]));
        }
    }
}
