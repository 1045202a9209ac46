//! What C passes in and gets back.
//!
//! The pointers in these types come only from C, as arguments, and DAT's contract makes them null
//! or valid for the length of the call. That is their invariant, and it
//! lets the rest of the crate be safe code.

#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_char},
    marker::PhantomData,
    mem::{self, MaybeUninit},
    net::SocketAddr,
    panic::{AssertUnwindSafe, catch_unwind},
    ptr, slice,
};

use crate::{
    abi,
    failure::{Failure, Result},
    handle::Handle,
};

/// An address that we hand to C, or carry for it, and never follow.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(crate) struct Pointer(usize);

impl Pointer {
    pub(crate) const NULL: Self = Self(0);

    pub(crate) fn to<T: ?Sized>(target: *const T) -> Self {
        Self(target.expose_provenance())
    }

    /// Bytes that C may also write. Null if there are none.
    pub(crate) fn to_bytes(bytes: &mut [u8]) -> Self {
        if bytes.is_empty() { Self::NULL } else { Self::to(bytes.as_mut_ptr()) }
    }
}

/// Where C wants a result.
#[repr(transparent)]
pub(crate) struct Out<T>(*mut T);

impl<T> Out<T> {
    pub(crate) const NOWHERE: Self = Self(ptr::null_mut());

    /// The place, which argument `position` must give.
    #[inline]
    pub(crate) fn required(&mut self, position: u32) -> Result<&mut MaybeUninit<T>> {
        self.optional().ok_or(Failure::argument(position))
    }

    #[inline]
    pub(crate) fn optional(&mut self) -> Option<&mut MaybeUninit<T>> {
        // SAFETY: the module's invariant.
        unsafe { self.0.cast::<MaybeUninit<T>>().as_mut() }
    }

    /// Stores `value`, if the caller wants it.
    pub(crate) fn offer(mut self, value: T) {
        self.optional().map(|place| place.write(value));
    }

    /// The place for a query's answer: its third argument, after a mask that lies within `all`.
    pub(crate) fn answer(&mut self, mask: u32, all: u32) -> Result<&mut MaybeUninit<T>> {
        Failure::check_flags(mask, all, 2)?;
        self.required(3)
    }
}

/// Stores a software event in `place`: only the fields that one has, which is a fifth of the bytes.
#[inline]
pub(crate) fn write_software_event(place: &mut MaybeUninit<abi::Event>, evd: Handle, value: u64) {
    let event = place.as_mut_ptr();
    // SAFETY: each is a field of `place`, and none has a destructor.
    unsafe {
        (*event).event_number = abi::SOFTWARE_EVENT;
        (*event).evd_handle = evd;
        (*event).event_data.software[0] = value;
    }
}

/// The events that C passes in are initialised only as far as their number says.
impl In<abi::Event> {
    /// The value of a software event, given as argument `position`.
    #[inline]
    pub(crate) fn software_value(self, position: u32) -> Result<u64> {
        // SAFETY: the module's invariant, and the number says which member of the union is set.
        unsafe {
            if self.0.is_null() || (*self.0).event_number != abi::SOFTWARE_EVENT {
                return Err(Failure::argument(position));
            }
            Ok((*self.0).event_data.software[0])
        }
    }
}

/// One value from C, or the first of an array.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct In<T>(*const T);

impl<T: Copy> In<T> {
    pub(crate) fn optional(self) -> Option<T> {
        // SAFETY: the module's invariant. Every `T` here is valid with any bits.
        (!self.0.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    pub(crate) fn required(self, position: u32) -> Result<T> {
        self.optional().ok_or(Failure::argument(position))
    }

    /// The array that follows its `count`, which is argument `position`.
    #[inline]
    pub(crate) fn array(&self, count: impl TryInto<u32>, position: u32) -> Result<&[T]> {
        match count.try_into().map_err(|_| Failure::argument(position))? {
            0 => Ok(&[]),
            _ if self.0.is_null() || !self.0.is_aligned() => Err(Failure::argument(position + 1)),
            // SAFETY: the module's invariant, for as many elements as the caller says.
            count => Ok(unsafe { slice::from_raw_parts(self.0, count as usize) }),
        }
    }
}

impl In<c_char> {
    pub(crate) fn text(&self) -> Option<&CStr> {
        // SAFETY: the module's invariant, and DAT's strings end in a zero.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) })
    }
}

impl In<libc::sa_family_t> {
    /// The socket address that starts with this family, given as argument `position`.
    pub(crate) fn socket_address(self, position: u32) -> Result<SocketAddr> {
        match self.required(position)?.into() {
            libc::AF_INET => {
                let socket = In(self.0.cast::<libc::sockaddr_in>()).required(position)?;
                Ok((socket.sin_addr.s_addr.to_ne_bytes(), u16::from_be(socket.sin_port)).into())
            }
            libc::AF_INET6 => {
                let socket = In(self.0.cast::<libc::sockaddr_in6>()).required(position)?;
                let (ip, port) = (socket.sin6_addr.s6_addr.into(), u16::from_be(socket.sin6_port));
                Ok(std::net::SocketAddrV6::new(ip, port, 0, socket.sin6_scope_id).into())
            }
            _ => Err(Failure::new(abi::INVALID_ADDRESS, abi::INVALID_ADDRESS_UNSUPPORTED)),
        }
    }
}

/// A handle that open both reads and writes.
#[repr(transparent)]
pub(crate) struct InOut<T>(*mut T);

impl<T: Copy> InOut<T> {
    pub(crate) fn split(self) -> (In<T>, Out<T>) {
        (In(self.0), Out(self.0))
    }
}

/// The variable arguments of an extension. They are those that DAT gives for its operation.
#[repr(transparent)]
pub(crate) struct Arguments<'a>(va_list::VaList<'a>);

impl Arguments<'_> {
    pub(crate) fn next<T: va_list::VaPrimitive>(&mut self) -> T {
        // SAFETY: the module's invariant, as each operation asks for its arguments in order.
        unsafe { self.0.get() }
    }

    pub(crate) fn input<T: 'static>(&mut self) -> In<T> {
        In(self.next())
    }

    pub(crate) fn output<T: 'static>(&mut self) -> Out<T> {
        Out(self.next::<*const T>().cast_mut())
    }
}

/// The first argument of an extension: a handle, or for one operation an adapter's name.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Subject(*const c_char);

impl Subject {
    pub(crate) fn handle(self) -> Handle {
        Handle::from_token(self.0.addr() as u64)
    }

    pub(crate) fn name(self) -> In<c_char> {
        In(self.0)
    }
}

/// Runs one call from C. A panic stops here.
#[inline]
pub(crate) fn guard(call: impl FnOnce() -> Result) -> u32 {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => abi::SUCCESS,
        Ok(Err(failure)) => failure.code(),
        Err(_) => Failure::bare(abi::INTERNAL_ERROR).code(),
    }
}

/// A function that can fill a slot of the provider's table.
pub(crate) trait Entry<Signature>: Copy {
    /// The address of a C function with the same arguments, which calls it under [`guard`].
    fn entry(self) -> Pointer;
}

macro_rules! entries {
    () => {};
    ($first:ident $($rest:ident)*) => {
        entries!(@ $first $($rest)*);
        entries!($($rest)*);
    };
    (@ $($argument:ident)+) => {
        impl<F, $($argument),+> Entry<PhantomData<($($argument,)+)>> for F
        where
            F: Fn($($argument),+) -> Result + Copy,
        {
            fn entry(self) -> Pointer {
                #[allow(non_snake_case, reason = "each argument is named after its type")]
                extern "C" fn call<F, $($argument),+>($($argument: $argument),+) -> u32
                where
                    F: Fn($($argument),+) -> Result,
                {
                    const { assert!(size_of::<F>() == 0) };
                    // SAFETY: `F` has no bytes, and `entry` was given a value of it to copy.
                    guard(|| unsafe { mem::zeroed::<F>() }($($argument),+))
                }
                Pointer::to(call::<F, $($argument),+> as *const ())
            }
        }
    };
}

entries!(A1 A2 A3 A4 A5 A6 A7 A8 A9 A10 A11 A12);

/// A function of the libdat2 that loaded us.
///
/// It is looked up by hand, since a program may have loaded libdat2 with local symbols.
///
/// # Safety
///
/// `F` is the type of a pointer to that function.
pub(crate) unsafe fn libdat<F: Copy>(name: &CStr) -> Option<F> {
    // SAFETY: both names end in a zero. libdat2 stays loaded while it can call us.
    unsafe {
        let library = libc::dlopen(c"libdat2.so.2".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let library = ptr::NonNull::new(library)?.as_ptr();
        let function = libc::dlsym(library, name.as_ptr());
        libc::dlclose(library);
        mem::transmute_copy(&function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_an_internal_error() {
        fn divide(dividend: u32, divisor: u32) -> Result {
            Err(Failure::argument(dividend / divisor))
        }
        // SAFETY: the entry has the arguments of `divide`.
        let call: extern "C" fn(u32, u32) -> u32 =
            unsafe { mem::transmute(ptr::with_exposed_provenance::<()>(divide.entry().0)) };
        assert_eq!(call(6, 2), Failure::argument(3).code());
        assert_eq!(call(6, 0), abi::CLASS_ERROR | abi::INTERNAL_ERROR);
    }
}
