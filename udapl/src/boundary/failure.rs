//! DAT's return codes.

use std::{env, ffi::CStr, fmt::Display, io, num::NonZeroU32};

use dapl::{Error, ErrorKind, Incoming, Quantity, Refused};

use super::last_error::{Cause, LastError};
use crate::abi::*;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

/// A return code other than success. It is never zero, so a [`Result`] is the code itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Failure(NonZeroU32);

impl Failure {
    /// Without the error bit, because `dtest -p` compares it with the bare constant.
    pub(crate) const EMPTY: Self = Self(NonZeroU32::new(QUEUE_EMPTY).unwrap());
    pub(crate) const UNSUPPORTED: Self = Self::bare(MODEL_NOT_SUPPORTED);

    pub(crate) const fn new(kind: u32, subtype: u32) -> Self {
        Self(NonZeroU32::new(CLASS_ERROR | kind | subtype).expect("the error bit is set"))
    }

    pub(crate) const fn bare(kind: u32) -> Self {
        Self::new(kind, NO_SUBTYPE)
    }

    /// The argument at `position`, counted from 1, is invalid.
    pub(crate) const fn argument(position: u32) -> Self {
        Self::new(INVALID_PARAMETER, INVALID_ARG1 + position - 1)
    }

    pub(crate) const fn handle(subtype: u32) -> Self {
        Self::new(INVALID_HANDLE, subtype)
    }

    pub(crate) const fn state(subtype: u32) -> Self {
        Self::new(INVALID_STATE, subtype)
    }

    pub(crate) const fn resources(subtype: u32) -> Self {
        Self::new(INSUFFICIENT_RESOURCES, subtype)
    }

    /// Refuses the argument at `position` if it has a bit that is not `known`.
    pub(crate) fn check_flags<T: Into<u64>>(flags: T, known: T, position: u32) -> Result {
        if flags.into() & !known.into() == 0 { Ok(()) } else { Err(Self::argument(position)) }
    }

    pub(crate) fn code(self) -> u32 {
        self.0.get()
    }

    /// Gives the words for the thread's last error, if the call goes on to return this.
    #[cold]
    pub(crate) fn because(self, text: &'static str) -> Self {
        Cause::Text(text).explain(self.code());
        self
    }

    /// The code that a call returns. It becomes the thread's last error, unless it only says that
    /// there is no event yet.
    #[inline]
    pub(super) fn report(self) -> u32 {
        if !matches!(self.code() & TYPE_MASK, QUEUE_EMPTY | TIMEOUT_EXPIRED) {
            LastError::set_refusal(self.code());
        }
        self.code()
    }
}

impl From<ErrorKind> for Failure {
    fn from(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidInput => Self::bare(INVALID_PARAMETER),
            ErrorKind::WrongState => Self::state(NO_SUBTYPE),
            ErrorKind::Unsupported => Self::UNSUPPORTED,
            ErrorKind::PermissionDenied => Self::bare(PRIVILEGES_VIOLATION),
            ErrorKind::Full | ErrorKind::OutOfResources => Self::resources(NO_SUBTYPE),
            ErrorKind::TimedOut => Self::bare(TIMEOUT_EXPIRED),
            ErrorKind::Closed => Self::bare(ABORT),
            ErrorKind::QualifierInUse => Self::bare(CONN_QUAL_IN_USE),
            ErrorKind::Device => Self::resources(RESOURCE_DEVICE),
            _ => Self::bare(INTERNAL_ERROR),
        }
    }
}

impl From<Error> for Failure {
    /// The error's kind decides, unless DAT has a more exact code.
    #[cold]
    fn from(error: Error) -> Self {
        let failure = match error {
            Error::TimedOut => return Self::bare(TIMEOUT_EXPIRED),
            Error::Forked => Self::bare(INVALID_HANDLE),
            Error::Busy => Self::state(INVALID_STATE_EVD_WAITER),
            Error::Unwaitable => Self::state(INVALID_STATE_EVD_UNWAITABLE),
            Error::WrongState(_) => Self::state(INVALID_STATE_EP_NOTREADY),
            Error::UnknownAdapter { .. } => Self::bare(PROVIDER_NOT_FOUND),
            Error::InvalidAddress { .. } | Error::Resolve(_) => {
                Self::new(INVALID_ADDRESS, INVALID_ADDRESS_UNSUPPORTED)
            }
            Error::WrongZone => Self::bare(PROTECTION_VIOLATION),
            Error::Os { errno: libc::EACCES | libc::EPERM, .. } => Self::bare(PRIVILEGES_VIOLATION),
            Error::Os { .. } => Self::resources(NO_SUBTYPE),
            Error::OutOfBounds { .. }
            | Error::OutOfRange { what: Quantity::MessageSize | Quantity::RegionSize, .. } => {
                Self::bare(LENGTH_ERROR)
            }
            Error::QueueFull { .. } => Self::resources(RESOURCE_CREDITS),
            Error::LockedMemory { .. } => Self::resources(RESOURCE_MEMORY_REGION),
            _ => error.kind().into(),
        };
        Cause::Error(error).explain(failure.code());
        failure
    }
}

impl<T> From<Refused<T>> for Failure {
    fn from(refused: Refused<T>) -> Self {
        Error::from(refused).into()
    }
}

/// What `DAPL_LOG` asks for, if it is set: every cause, or none.
fn wants_causes() -> Option<bool> {
    env::var_os("DAPL_LOG").filter(|value| !value.is_empty()).map(|value| value != "0")
}

/// Prints a cause that no DAT code can name, if the user has asked for that.
#[cold]
pub(crate) fn log_cause(error: &Error) {
    if wants_causes() == Some(true) {
        print_line(error);
    }
}

/// Prints why the adapter of a line of dat.conf would not open, unless the user has asked for silence.
/// Programs report only the code, from which nobody could tell what to change.
pub(crate) fn log_failed_open(name: &CStr, adapter: &str, error: &Error) {
    if wants_causes() != Some(false) {
        print_line(format_args!(
            "cannot open {name:?}, which dat.conf gives as {adapter:?}: {error:#}"
        ));
    }
}

fn print_line(text: impl Display) {
    // Not through `Stderr`, whose lock a forked child may have inherited.
    _ = rustix::io::write(io::stderr(), format!("dapl: {text}\n").as_bytes());
}

/// Takes the request out of `place` for `answer`, and puts it back if that is refused.
pub(crate) fn try_answer(
    place: &mut Option<Incoming>,
    answer: impl FnOnce(Incoming) -> dapl::Result<(), Refused<Incoming>>,
) -> Result {
    let Some(Err(refused)) = place.take().map(answer) else { return Ok(()) };
    let (error, incoming) = refused.into_parts();
    *place = Some(incoming);
    Err(error.into())
}

/// A count from C, which is argument `position`, if it is at least `least`.
pub(crate) fn at_least(least: usize, count: i32, position: u32) -> Result<usize> {
    usize::try_from(count).ok().filter(|&count| count >= least).ok_or(Failure::argument(position))
}

/// A count for C.
pub(crate) fn count(count: usize) -> i32 {
    count.try_into().unwrap_or(i32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_with_no_code_of_its_own_gets_that_of_its_kind() {
        for (error, expected) in [
            (Error::TooManyDescriptors { limit: 1 }, INSUFFICIENT_RESOURCES),
            (Error::InUpcall, INVALID_STATE),
            (Error::InvalidArgument("a flag"), INVALID_PARAMETER),
            (Error::Closed, ABORT),
            (Error::QualifierInUse(7), CONN_QUAL_IN_USE),
            (Error::new(ErrorKind::PermissionDenied, "no"), PRIVILEGES_VIOLATION),
            (Error::Rejected, INTERNAL_ERROR),
        ] {
            assert_eq!(Failure::from(error.clone()).code() & TYPE_MASK, expected, "{error}");
        }
    }
}
