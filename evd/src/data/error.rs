//! What can go wrong, in terms that say what to change.

use std::{io, sync::Arc};

use once_cell::race::OnceBox;
use rustix::{io::Errno, process::Resource};

use super::{
    capabilities::Capabilities, error_kind::ErrorKind, quantity::Quantity, state::State,
    status::Fault,
};

/// The result of a call into this library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call was refused, or why a connection ended.
///
/// Decide by its [`kind`](Self::kind), which is the same on every adapter. The variant and the
/// message hold all that this adapter knows.
///
/// A failed system call reads `cannot listen (EACCES)`, and leaves the system's words to its
/// [`source`](std::error::Error::source). `{:#}` writes both: `cannot listen: Permission denied (os error 13)`.
#[derive(Clone, Debug)]
#[non_exhaustive]
#[repr(u64)] // A narrower tag would make every `Result` that holds an event slower to move.
#[allow(missing_docs, reason = "the names of the fields say what they hold")]
pub enum Error {
    /// No provider goes by this name.
    UnknownAdapter { spec: Box<str>, hint: &'static str },
    /// An address is malformed, or of no use to this adapter.
    InvalidAddress { address: Box<str>, reason: &'static str },
    /// An argument makes no sense, whatever the limits.
    InvalidArgument(&'static str),
    /// A number is outside what the adapter or object allows.
    OutOfRange { what: Quantity, asked: u64, min: u64, max: u64 },
    /// The adapter does not declare a capability that the call needs.
    Unsupported(Capabilities),

    /// Every slot of a queue is in use.
    QueueFull { capacity: usize },
    /// Every buffer of a pool is in use.
    PoolEmpty { count: usize },
    /// A deadline passed.
    TimedOut,
    /// A thread is blocked on this EVD, and owns it until its wait ends.
    Busy,
    /// The EVD was made unwaitable.
    Unwaitable,
    /// The last EVD left a wait set while a thread waited on it.
    Deserted,
    /// The EVD or adapter was closed.
    Closed,
    /// The EVD cannot close yet.
    InUse { streams: usize },
    /// A split named a stream of some other EVD.
    NotRouted,
    /// The call could block, and upcalls must not.
    InUpcall,
    /// The endpoint's state does not allow the call.
    WrongState(State),

    /// Objects of different protection zones, or different adapters, were used together.
    WrongZone,
    /// Frozen memory, or memory exposed only for reading, was offered as a destination.
    Frozen,
    /// A range does not lie inside the memory that it refers to.
    OutOfBounds { offset: u64, len: u64, size: u64 },
    /// Memory is mapped, but without the access that its registration asks for.
    NoPermission { address: usize, len: usize, needs: &'static str },
    /// Memory is not mapped, has a hole, or wraps around the address space.
    InvalidRange { address: usize, len: usize, reason: &'static str },
    /// The provider pins memory, and the process may not lock this much.
    LockedMemory { address: usize, len: usize, limit: u64 },
    /// The process or the system has no file descriptor left.
    OutOfDescriptors { action: &'static str, limit: u64 },

    /// Something else listens on this qualifier.
    QualifierInUse(u64),
    /// Nothing listens on the qualifier that was dialled.
    NoListener(u64),
    /// The listener turned the connection away without asking its consumer.
    BacklogFull,
    /// The peer's consumer rejected the attempt to connect.
    Rejected,
    /// The peer or the path to it has gone.
    PeerLost(Box<str>),
    /// The peer sent something that the protocol forbids.
    Protocol(Box<str>),
    /// The peer ended the connection because of something that this side sent.
    Terminated(Box<str>),
    /// A transfer failed, which ends its connection.
    Transfer(Fault),
    /// The device is absent, down, forbidden or gone.
    Device(Box<str>),
    /// A name or a peer's address could not be translated. The inner error is the resolver's own.
    Resolve(Arc<dyn std::error::Error + Send + Sync>),
    /// The provider broke its contract with the library.
    Provider(&'static str),
    /// A system call failed.
    Os { action: &'static str, errno: i32 },
    /// The handle is a forked child's copy of its parent's.
    Forked,
    /// Under manual progress, too many [`Descriptor`](crate::Descriptor)s would watch one lane.
    TooManyDescriptors { limit: usize },
    /// A peer's message waited for a receive for longer than the adapter allows.
    NoReceive,
    /// A setting of an adapter is unknown, or its value is malformed or out of range.
    InvalidSetting { key: Box<str>, reason: Box<str> },
    /// A block of an arena has been taken, and a part of it is still held, posted or granted.
    BlockInUse { index: usize },
    /// A kind of adapter was registered under a malformed name.
    InvalidAdapterKind { name: Box<str> },
    /// A kind of adapter was registered under the name of another.
    DuplicateAdapterKind { name: Box<str> },
    /// What [`Error::new`] makes. It reads as `inner` does.
    #[non_exhaustive]
    Custom { kind: ErrorKind, inner: Arc<dyn std::error::Error + Send + Sync> },
}

impl Error {
    /// An error of a provider's own, for a fault that no variant fits. `inner` is a message or any
    /// error. It is written as it is, so escape what a peer has put in it.
    pub fn new(
        kind: ErrorKind,
        inner: impl Into<Box<dyn std::error::Error + Send + Sync>>,
    ) -> Self {
        Self::Custom { kind, inner: inner.into().into() }
    }

    /// The error for a failed system call. `action` completes the words "cannot …". An error with
    /// no system code counts as `EINVAL`.
    pub fn os(action: &'static str, error: impl Into<io::Error>) -> Self {
        match Errno::from_io_error(&error.into()).unwrap_or(Errno::INVAL) {
            Errno::MFILE | Errno::NFILE => {
                let limit = rustix::process::getrlimit(Resource::Nofile).current;
                Self::OutOfDescriptors { action, limit: limit.unwrap_or(u64::MAX) }
            }
            errno => Self::Os { action, errno: errno.raw_os_error() },
        }
    }

    /// What sort of fault it is.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::UnknownAdapter { .. }
            | Self::InvalidAddress { .. }
            | Self::InvalidAdapterKind { .. }
            | Self::DuplicateAdapterKind { .. }
            | Self::InvalidArgument(_)
            | Self::InvalidRange { .. }
            | Self::InvalidSetting { .. }
            | Self::OutOfRange { .. }
            | Self::OutOfBounds { .. }
            | Self::NotRouted
            | Self::WrongZone
            | Self::Frozen => ErrorKind::InvalidInput,
            Self::WrongState(_)
            | Self::Busy
            | Self::Unwaitable
            | Self::Deserted
            | Self::InUse { .. }
            | Self::InUpcall
            | Self::Forked => ErrorKind::WrongState,
            Self::Unsupported(_) => ErrorKind::Unsupported,
            Self::NoPermission { .. } => ErrorKind::PermissionDenied,
            Self::QueueFull { .. } | Self::PoolEmpty { .. } | Self::BlockInUse { .. } => {
                ErrorKind::Full
            }
            Self::LockedMemory { .. }
            | Self::OutOfDescriptors { .. }
            | Self::TooManyDescriptors { .. } => ErrorKind::OutOfResources,
            Self::TimedOut => ErrorKind::TimedOut,
            Self::Closed => ErrorKind::Closed,
            Self::QualifierInUse(_) => ErrorKind::QualifierInUse,
            Self::NoListener(_) | Self::BacklogFull | Self::Rejected => ErrorKind::Refused,
            Self::Resolve(_) => ErrorKind::Unreachable,
            Self::PeerLost(_)
            | Self::Protocol(_)
            | Self::Terminated(_)
            | Self::Transfer(_)
            | Self::NoReceive => ErrorKind::Broken,
            Self::Device(_) => ErrorKind::Device,
            Self::Provider(_) => ErrorKind::Other,
            Self::Os { errno, .. } => ErrorKind::of_errno(*errno),
            Self::Custom { kind, .. } => *kind,
        }
    }
}

impl std::error::Error for Error {
    /// An [`io::Error`] for [`Os`](Self::Os), and that of `EMFILE` for
    /// [`OutOfDescriptors`](Self::OutOfDescriptors). A variant that holds another error has that
    /// error's message in its own, and so gives that error's source.
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match self {
            Self::Os { errno, .. } => Some(os_error(*errno)?),
            Self::OutOfDescriptors { .. } => Some(os_error(libc::EMFILE)?),
            Self::Resolve(inner) | Self::Custom { inner, .. } => inner.source(),
            _ => None,
        }
    }
}

/// `Error::Os` holds only a number, and a source must be borrowed from somewhere.
fn os_error(errno: i32) -> Option<&'static io::Error> {
    // Linux has no `errno` above 4095. Unlike a `OnceLock`, a `OnceBox` cannot be left locked by a fork.
    static ERRORS: [OnceBox<io::Error>; 4096] = [const { OnceBox::new() }; _];
    let slot = ERRORS.get(usize::try_from(errno).ok()?)?;
    Some(slot.get_or_init(|| Box::new(io::Error::from_raw_os_error(errno))))
}

/// Has the nearest [`io::ErrorKind`], and keeps the error inside for [`io::Error::downcast`].
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match (&error, error.kind()) {
            (Error::Os { errno, .. }, ErrorKind::Other) => Self::from_raw_os_error(*errno).kind(),
            (Error::WrongState(State::Disconnecting | State::Ended), _) => {
                io::ErrorKind::NotConnected
            }
            (_, kind) => kind.into(),
        };
        Self::new(kind, error)
    }
}

impl Quantity {
    /// Passes `asked` through if it lies from `min` to `max`.
    #[inline]
    pub(crate) fn check(self, asked: usize, min: usize, max: usize) -> Result<usize> {
        if (min..=max).contains(&asked) {
            return Ok(asked);
        }
        Err(Error::OutOfRange { what: self, asked: asked as u64, min: min as u64, max: max as u64 })
    }
}

impl Capabilities {
    /// Checks that these include all of `needed`.
    #[inline]
    pub(crate) fn require(self, needed: Self) -> Result<()> {
        let missing = needed.difference(self);
        if missing.is_empty() { Ok(()) } else { Err(Error::Unsupported(missing)) }
    }
}

/// Checks that `len` bytes at `offset` lie within `size` bytes.
#[inline]
pub(crate) fn check_bounds(offset: u64, len: u64, size: u64) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Error::OutOfBounds { offset, len, size }),
    }
}

/// Keeps rare work out of its caller, which then has its registers for the usual case.
#[cold]
#[inline(never)]
pub(crate) fn out_of_line<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Gives a handle a `Debug` that shows its name alone, since its state is behind locks.
macro_rules! opaque_debug {
    ($($name:ident),+) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}
pub(crate) use opaque_debug;

#[cfg(test)]
mod tests {
    use std::error::Error as _;

    use super::*;

    fn errno_behind(error: &dyn std::error::Error) -> Option<i32> {
        error.source()?.downcast_ref::<io::Error>()?.raw_os_error()
    }

    #[test]
    fn the_source_is_the_systems_error() {
        // 524 is the kernel's own `ENOTSUPP`, which RDMA drivers let through.
        for errno in [libc::EACCES, libc::EMFILE, 524] {
            let error = Error::os("listen", io::Error::from_raw_os_error(errno));
            assert_eq!(errno_behind(&error), Some(errno));
            assert_eq!(errno_behind(&Error::new(ErrorKind::Broken, error.clone())), Some(errno));
            assert_eq!(errno_behind(&io::Error::from(error)), Some(errno));
        }
        for errno in [-1, i32::MAX] {
            assert!(Error::Os { action: "listen", errno }.source().is_none());
        }
        assert!(Error::Closed.source().is_none());
    }

    #[test]
    fn an_io_error_has_the_nearest_kind_and_gives_ours_back() {
        let timed_out = Error::Os { action: "connect", errno: libc::ETIMEDOUT };
        for (error, kind) in [
            (Error::NoListener(7), io::ErrorKind::ConnectionRefused),
            (Error::QueueFull { capacity: 1 }, io::ErrorKind::WouldBlock),
            (Error::WrongState(State::Ended), io::ErrorKind::NotConnected),
            (Error::Os { action: "open", errno: libc::ENOENT }, io::ErrorKind::NotFound),
            (timed_out, io::ErrorKind::HostUnreachable),
            (Error::new(ErrorKind::Unsupported, "too old"), io::ErrorKind::Unsupported),
        ] {
            let converted = io::Error::from(error.clone());
            assert_eq!((converted.kind(), converted.to_string()), (kind, error.to_string()));
            assert_eq!(converted.downcast::<Error>().unwrap().kind(), error.kind());
        }
    }
}
