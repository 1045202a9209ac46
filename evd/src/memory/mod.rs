//! Registered memory, and who may touch it when.
//!
//! A [`Store`](span::Store) is one registration. Consumers hold parts of it as [`Buffer`]s (one
//! owner, writable) or [`Frozen`] slices (many owners, read-only). A post moves the part into the
//! library, so safe code cannot reach it until the completion moves it back.

mod buffer;
mod buffers;
mod exposed;
mod mappings;
mod owner;
mod pool;
pub(crate) mod racy;
mod region;
mod remote;
mod span;
mod zone;

pub use self::{
    buffer::{Buffer, Frozen},
    buffers::{Buffers, Segment},
    exposed::Exposed,
    pool::Pool,
    region::{Access, Region, Source},
    remote::RemoteRegion,
    zone::Zone,
};
pub(crate) use self::{span::Vacancy, zone::ZoneId};
