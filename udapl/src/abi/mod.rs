//! DAT 2.0's binary interface, declared here so that building needs no headers.
//!
//! The two macros also record what they declare, and `check` has a C compiler compare that with
//! the real headers.

/// Declares constants under DAT's names, without the `DAT_` prefix.
macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)+ })+) => {
        $($(pub(crate) const $name: $type = $value;)+)+

        #[cfg(test)]
        pub(super) const VALUES: &[(&str, u64)] = &[$($((stringify!($name), $name as u64),)+)+];
    };
}

/// Declares structures with DAT's field names, each after the name of its C type.
macro_rules! structures {
    ($($c_name:literal $name:ident { $($field:ident: $type:ty,)+ })+) => {
        $(
            #[derive(Clone, Copy)]
            #[repr(C)]
            pub(crate) struct $name {
                $(pub(crate) $field: $type,)+
            }
        )+

        #[cfg(test)]
        pub(super) const LAYOUTS: &[super::check::Layout] = &[$(super::check::Layout {
            name: $c_name,
            size: size_of::<$name>(),
            fields: &[$(
                (stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>()),
            )+],
        },)+];
    };
}

#[cfg(test)]
mod check;
mod constants;
mod structures;

pub(crate) use self::{constants::*, structures::*};
