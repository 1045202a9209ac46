//! The system calls that both links make on their sockets.

#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::{self, MaybeUninit},
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
};

use dapl_evd::{Error, Result, provider::End};
use rustix::{
    cmsg_space,
    event::{self, PollFd, PollFlags, Timespec},
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
    },
};

use crate::{
    engine::MAX_PIECES,
    memory::{Sink, Source},
};

/// The kernel's queue of connections that wait to be accepted. `net.core.somaxconn` caps it.
pub(super) const KERNEL_BACKLOG: i32 = i32::MAX;

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);

pub(super) fn open(family: AddressFamily) -> Result<OwnedFd> {
    net::socket_with(family, SocketType::STREAM, FLAGS, None)
        .map_err(|errno| Error::os("open a socket", errno))
}

pub(crate) fn accept(listener: BorrowedFd<'_>) -> Result<OwnedFd, Errno> {
    net::accept_with(listener, FLAGS)
}

/// Whether a connection may be waiting to be accepted.
pub(crate) fn has_caller(listener: BorrowedFd<'_>) -> bool {
    event::poll(&mut [PollFd::new(&listener, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}

/// What an error from a socket that is still connecting says about the attempt.
pub(crate) fn refusal(errno: Errno, qualifier: u64) -> End {
    let error = Error::os("connect", errno);
    match errno {
        Errno::CONNREFUSED => End::Refused(Error::NoListener(qualifier)),
        Errno::CONNRESET | Errno::PIPE | Errno::AGAIN => End::Refused(Error::BacklogFull),
        Errno::NETUNREACH
        | Errno::NETDOWN
        | Errno::HOSTUNREACH
        | Errno::HOSTDOWN
        | Errno::TIMEDOUT => End::Unreachable(error),
        _ => End::Broken(error),
    }
}

/// Sends a handshake frame, which always fits the empty buffer of a new socket.
pub(crate) fn send_startup(
    socket: BorrowedFd<'_>,
    frame: &[u8],
    attachment: Option<BorrowedFd<'_>>,
) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if attachment.is_some() {
        control.push(SendAncillaryMessage::ScmRights(attachment.as_slice()));
    }
    let sent = net::sendmsg(socket, &[IoSlice::new(frame)], &mut control, SendFlags::NOSIGNAL)?;
    if sent == frame.len() { Ok(()) } else { Err(Errno::NOBUFS) }
}

/// Receives part of a handshake frame. One descriptor that comes with it is kept.
pub(crate) fn receive_startup(
    socket: BorrowedFd<'_>,
    bytes: &mut [u8],
    attachment: &mut Option<OwnedFd>,
) -> Result<usize, Errno> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let bytes = &mut [IoSliceMut::new(bytes)];
    let received = net::recvmsg(socket, bytes, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    if let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = control.drain().next() {
        *attachment = descriptors.next();
    }
    // This is all that the kernel says when it has no descriptor to give us.
    if attachment.is_none() && received.flags.contains(ReturnFlags::CTRUNC) {
        return Err(Errno::MFILE);
    }
    Ok(received.bytes)
}

/// Sends straight from memory that no slice may refer to.
pub(super) fn send(socket: BorrowedFd<'_>, sources: &[Source<'_>]) -> Result<usize, Errno> {
    let fd = socket.as_raw_fd();
    outcome(match sources {
        [only] => {
            let only = only.iovec();
            // SAFETY: a source is valid for reading.
            unsafe { libc::send(fd, only.iov_base, only.iov_len, libc::MSG_NOSIGNAL) }
        }
        // SAFETY: the message lists only sources.
        _ => with_message(sources.iter().copied(), |message| unsafe {
            libc::sendmsg(fd, message, libc::MSG_NOSIGNAL)
        }),
    })
}

/// Receives straight into memory that no slice may refer to.
pub(super) fn receive(socket: BorrowedFd<'_>, sinks: &[Sink<'_>]) -> Result<usize, Errno> {
    let fd = socket.as_raw_fd();
    outcome(match sinks {
        [only] => {
            let only = only.as_source().iovec();
            // SAFETY: a sink is valid for writing.
            unsafe { libc::recv(fd, only.iov_base, only.iov_len, 0) }
        }
        // SAFETY: the message lists only sinks.
        _ => with_message(sinks.iter().map(|sink| sink.as_source()), |message| unsafe {
            libc::recvmsg(fd, message, 0)
        }),
    })
}

fn with_message<'a>(
    pieces: impl Iterator<Item = Source<'a>>,
    call: impl FnOnce(&mut libc::msghdr) -> isize,
) -> isize {
    let mut iovecs = [Source::EMPTY.iovec(); MAX_PIECES];
    let count = iovecs.iter_mut().zip(pieces).map(|(to, piece)| *to = piece.iovec()).count();
    // SAFETY: all zeroes is a message with no address, data or control part.
    let mut message: libc::msghdr = unsafe { mem::zeroed() };
    message.msg_iov = iovecs.as_mut_ptr();
    message.msg_iovlen = count as _;
    call(&mut message)
}

/// Makes `bind` leave the choice of a port to `connect`, which can share one among many peers.
pub(super) fn defer_port(socket: BorrowedFd<'_>) -> Result<(), Errno> {
    let (level, option, on) = (libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT, 1_i32);
    // SAFETY: the option is an `int`, which the call only reads.
    let status =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const on).cast(), 4) };
    outcome(status as isize).map(drop)
}

/// How many bytes that were written the peer's host has not acknowledged.
pub(super) fn unacknowledged(socket: BorrowedFd<'_>) -> Result<i32, Errno> {
    let mut count = 0_i32;
    // SAFETY: this request writes one `int`.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    outcome(status as isize).map(|_| count)
}

fn outcome(result: isize) -> Result<usize, Errno> {
    result
        .try_into()
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

/// Closes a listening socket, and refuses callers at once even if a forked child holds it open.
pub(crate) fn stop_listening(listener: OwnedFd) {
    // It fails only if the socket no longer listens.
    let _ = net::shutdown(listener, net::Shutdown::Both);
}
