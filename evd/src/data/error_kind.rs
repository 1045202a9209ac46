//! The sorts of fault that every adapter can tell apart.

use std::{fmt, io};

/// What sort of fault an [`Error`](crate::Error) is. The same fault has the same kind on every adapter.
///
/// For a connection that has ended, ask [`ConnectionEvent::error`](crate::ConnectionEvent::error).
/// Faults that some device cannot tell apart share a kind. On iWARP a full backlog looks like a
/// reject, and a peer that dies during a send can look like a faulty request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, an address or a setting is wrong, or beyond a limit.
    InvalidInput,
    /// The call is not allowed now, or not from here.
    WrongState,
    /// The adapter or the system cannot do it.
    Unsupported,
    /// The process lacks a right on this host.
    PermissionDenied,
    /// A queue or a pool is used up. The call can succeed once events are taken or buffers dropped.
    Full,
    /// Memory, locked memory, descriptors or ports have run out.
    OutOfResources,
    /// A wait, a connect, an accept or a disconnect outlasted its timeout.
    TimedOut,
    /// The EVD or adapter was closed.
    Closed,
    /// Something else listens on the qualifier.
    QualifierInUse,
    /// The peer's host answered, and made no connection: no listener, a full backlog, or a reject.
    Refused,
    /// The peer's address could not be resolved or reached.
    Unreachable,
    /// A connection failed: its peer has gone or broke the protocol, or a transfer failed.
    Broken,
    /// The local device is absent, down, forbidden or gone.
    Device,
    /// Anything else, such as a provider that broke its contract. A later version may give such an
    /// error another kind.
    Other,
}

impl ErrorKind {
    /// A name such as `timed_out`, for a log's field or a metric's label. It will not change.
    pub fn name(self) -> &'static str {
        match self {
            Self::InvalidInput => "invalid_input",
            Self::WrongState => "wrong_state",
            Self::Unsupported => "unsupported",
            Self::PermissionDenied => "permission_denied",
            Self::Full => "full",
            Self::OutOfResources => "out_of_resources",
            Self::TimedOut => "timed_out",
            Self::Closed => "closed",
            Self::QualifierInUse => "qualifier_in_use",
            Self::Refused => "refused",
            Self::Unreachable => "unreachable",
            Self::Broken => "broken",
            Self::Device => "device",
            Self::Other => "other",
        }
    }

    pub(super) fn of_errno(errno: i32) -> Self {
        use libc::*;
        match errno {
            ENOSYS | EOPNOTSUPP | EAFNOSUPPORT => Self::Unsupported,
            EACCES | EPERM => Self::PermissionDenied,
            // No call blocks, so `EAGAIN` is reported only for a limit, such as that of threads.
            ENOMEM | EADDRNOTAVAIL | ENOBUFS | ENOSPC | EMFILE | ENFILE | EAGAIN => {
                Self::OutOfResources
            }
            EADDRINUSE => Self::QualifierInUse,
            ECONNREFUSED => Self::Refused,
            // `ETIMEDOUT` is the network giving up. A timeout that the caller set has its own variant.
            ENETUNREACH | ENETDOWN | EHOSTUNREACH | EHOSTDOWN | ETIMEDOUT => Self::Unreachable,
            ECONNRESET | ECONNABORTED | ENOTCONN | EPIPE => Self::Broken,
            ENODEV => Self::Device,
            _ => Self::Other,
        }
    }
}

/// Writes its [`name`](Self::name).
impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl From<ErrorKind> for io::ErrorKind {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidInput => Self::InvalidInput,
            ErrorKind::Unsupported => Self::Unsupported,
            ErrorKind::PermissionDenied => Self::PermissionDenied,
            ErrorKind::Full => Self::WouldBlock,
            ErrorKind::OutOfResources => Self::OutOfMemory,
            ErrorKind::TimedOut => Self::TimedOut,
            ErrorKind::Closed => Self::NotConnected,
            ErrorKind::QualifierInUse => Self::AddrInUse,
            ErrorKind::Refused => Self::ConnectionRefused,
            ErrorKind::Unreachable => Self::HostUnreachable,
            ErrorKind::Broken => Self::ConnectionReset,
            ErrorKind::Device => Self::NetworkDown,
            ErrorKind::WrongState | ErrorKind::Other => Self::Other,
        }
    }
}
